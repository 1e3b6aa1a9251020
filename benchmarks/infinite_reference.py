"""Write neural-tangents' kernels for 1-D convolution, attention, dropout and concatenation, for the tests to compare.

Run it with the interpreter of an environment that has neural-tangents 0.6.5. It does not import dkgp.
"""

import json
from pathlib import Path

import jax
import numpy as np

jax.config.update("jax_enable_x64", True)
from neural_tangents import stax  # noqa: E402

FILE = Path(__file__).parents[1] / "tests" / "infinite" / "more_layers.json"
SCALES = {"weight_std": 1.3, "bias_std": 0.3}


def layer(name: str, **options) -> dict:
    return {"layer": name, **options}


def conv(size: int, stride: int = 1, padding: str = "same", name: str = "conv1d") -> dict:
    return layer(name, kernel_size=size, stride=stride, padding=padding, **SCALES)


DENSE, RELU, ERF, NORM = layer("dense", **SCALES), layer("relu"), layer("erf"), layer("layer_norm", eps=1e-5)
FLATTEN, MEAN, DROPOUT = layer("flatten"), layer("global_avg_pool"), layer("dropout", rate=0.3)
ATTENTION, POOL = (
    layer("attention", **SCALES, score_scale=1.7),
    layer("avg_pool", kernel_size=3, stride=2, padding="same"),
)
BLOCKS = [layer("residual", main=main) for main in ([NORM, ATTENTION], [NORM, DENSE, layer("gelu"), DROPOUT, DENSE])]
VECTOR, SEQUENCE, IMAGE = (4,), (2, 7), (2, 3, 4)
CASES = {
    "Conv1d, strides": (SEQUENCE, [conv(4), RELU, conv(2, 2), ERF, conv(3, 1, "valid"), FLATTEN, DENSE]),
    "Conv1d, pooling": (SEQUENCE, [conv(3), RELU, POOL, conv(2), NORM, RELU, MEAN, DENSE]),
    "Attention, defaults": (SEQUENCE, [layer("attention"), FLATTEN, DENSE]),
    "Attention, stacked": (SEQUENCE, [conv(3), RELU, ATTENTION, ERF, ATTENTION, MEAN, DENSE]),
    "Attention, images": (IMAGE, [conv(2, name="conv"), RELU, ATTENTION, conv(2, name="conv"), RELU, MEAN, DENSE]),
    "Attention, transformer": (SEQUENCE, [conv(3), *BLOCKS, *BLOCKS, MEAN, DENSE]),
    "Dropout, vectors": (VECTOR, [DENSE, RELU, DROPOUT, DENSE, ERF, DROPOUT, DENSE]),
    "Dropout, sequences": (SEQUENCE, [conv(3), RELU, DROPOUT, conv(2), RELU, FLATTEN, DROPOUT, DENSE]),
    "Dropout, images": (IMAGE, [conv(2, name="conv"), RELU, DROPOUT, conv(2, name="conv"), ERF, MEAN, DENSE]),
    "Concat, vectors": (VECTOR, [DENSE, layer("concat", branches=[[], [RELU], [ERF, DENSE]]), DENSE, RELU, DENSE]),
    "Concat, widths": (
        SEQUENCE,
        [layer("concat", branches=[[conv(2), RELU], [ATTENTION]], widths=[1, 3]), conv(3), RELU, MEAN, DENSE],
    ),
}


def theirs(layers: list[dict], axes: int, width: int = 1) -> tuple:
    """The network in neural-tangents, for inputs with this many spatial `axes`."""

    def one(layer: str, weight_std=1.0, bias_std=0.0, **options) -> tuple:
        if "kernel_size" in options:
            window = (options["kernel_size"],) * axes, (options["stride"],) * axes, options["padding"].upper()
            return stax.AvgPool(*window) if layer == "avg_pool" else stax.Conv(width, *window, weight_std, bias_std)
        if layer == "attention":
            scales = {"W_key_std": options.get("score_scale", 1.0), "W_out_std": weight_std, "b_std": bias_std}
            return stax.GlobalSelfAttention(width, 1, 1, 1, linear_scaling=True, **scales)
        if layer == "dense":
            return stax.Dense(width, weight_std, bias_std)
        if layer == "dropout":
            return stax.Dropout(1 - options["rate"])
        if layer in ("residual", "concat"):
            branches = options.get("branches") or [options["main"], []]
            widths = options.get("widths", [width] * len(branches))
            parts = stax.parallel(*(theirs(branch, axes, own) for branch, own in zip(branches, widths, strict=True)))
            join = stax.FanInSum() if layer == "residual" else stax.FanInConcat()
            return stax.serial(stax.FanOut(len(branches)), parts, join)
        return getattr(stax, layer.title().replace("_", ""))(**options)

    return stax.serial(*(one(**part) for part in layers)) if layers else stax.Identity()


def case(name: str, shape: tuple[int, ...], layers: list[dict]) -> dict:
    """The inputs, which are channels-last as there, and both kernels of x1 with itself and with x2."""
    x1, x2 = np.split(np.random.default_rng(0).normal(size=(5, *shape[1:], shape[0])).round(2), [3])
    kernel_fn = jax.jit(lambda *x: theirs(layers, len(shape) - 1)[2](*x, ("nngp", "ntk")))
    expected = {
        f"{kind}_{ending}": np.asarray(values).tolist()
        for ending, other in (("11", None), ("12", x2))
        for kind, values in kernel_fn(x1, other)._asdict().items()
    }
    given = {"name": name, "kind": "kernel", "layers": layers, "x1": x1.tolist(), "x2": x2.tolist()}
    return given | {"expected": expected, "tolerance": {"nngp": 1e-6, "ntk": 1e-6}}


if __name__ == "__main__":
    lines = ",\n".join(json.dumps(case(name, *settings)) for name, settings in CASES.items())
    FILE.write_text(f'{{"peer": "neural-tangents 0.6.5", "cases": [\n{lines}\n]}}\n')
