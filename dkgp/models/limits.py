"""The memory that deep models need at the least, checked before they are built or trained.

Each figure counts only tensors that are certainly alive together, so what is refused could not have run.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from dkgp import linalg

_CPU = torch.device("cpu")
# The Python objects of one layer, in bytes.
_LAYER = 10_000
# A batch that has fewer inputs than this, with each row counted as at least so many, is not worth measuring.
_MEASURED_INPUTS, _LEAST_ROW = 2**16, 64


def require_layer(name: str, size: int, /, **sizes: int) -> None:
    """Refuse to build a layer or a network of `size` bytes. `sizes` are the arguments that make it so large."""
    given = ", ".join(f"{argument}={value:,}" for argument, value in sizes.items())
    linalg.require_memory(size, _CPU, f"{name} with {given}", f"Lower {' or '.join(sizes)}.")


def require_process(layers: int, points: int, width: int, samples: int, rows: int, device: torch.device) -> None:
    """Refuse a deep kernel process whose training step on that many rows cannot fit.

    `width` is the number of columns that a hidden layer holds: for a Wishart layer, at most `points`.
    """
    each = 5 * points**2 + 2 * points * rows + 4 * width * (points + rows)
    linalg.require_memory(
        layers * (_LAYER + 8 * (6 * points**2 + 4 * width * points + samples * each)) + 8 * points * rows,
        device,
        f"A process with depth={layers + 1:,}, width={width:,} and n_inducing={points:,}"
        + f", taking n_samples={samples:,} draws on {rows:,} rows at once," * (rows > 0),
        "Lower depth, width, n_inducing, n_samples or batch_size.",
    )


def require_width(points: int, width: int, device: torch.device) -> None:
    """Refuse to start a hidden layer, which takes a few copies of the inducing points' features."""
    what = f"A hidden layer with width={width:,} and n_inducing={points:,}"
    linalg.require_memory(32 * points * width, device, what, "Lower width or n_inducing.")


def require_hidden_draws(layers: int, points: int, width: int, draws: int, device: torch.device) -> None:
    """Refuse a process's posterior whose draws cannot fit. Each has a factor and rows for every layer."""
    size = 8 * draws * layers * (points * (2 * points + 2 * width) + 64 * width)
    what = f"A posterior of {draws:,} draws, each with {points:,} inducing points,"
    linalg.require_memory(size, device, what, "Lower n_draws, n_inducing or width.")


def require_dense_machine(depth: int, points: int, rows: int, device: torch.device) -> None:
    """Refuse a dense machine whose training step on that many rows cannot fit."""
    what = f"A machine with depth={depth:,}" + f" and n_inducing={points:,}, on {rows:,} rows at once," * (rows > 0)
    size = depth * (_LAYER + 24 * points * (points + rows))
    linalg.require_memory(size, device, what, "Lower depth, n_inducing or batch_size.")


def require_resnet_machine(
    sizes: Sequence[int], blocks: int, shape: Sequence[int], rows: int, device: torch.device
) -> None:
    """Refuse a convolutional machine, with those inducing points in its stages, for batches of images of that shape."""
    pixels = math.prod(shape[-2:])
    stages = (_LAYER + 160 * size**2 + 12 * size * rows * (pixels // 4**stage) for stage, size in enumerate(sizes))
    what = f"A resnet with {blocks:,} block(s) in a stage and up to {max(sizes):,} inducing points, on {rows:,} images,"
    remedy = "Lower batch_size, blocks or n_inducing, or shrink the images."
    linalg.require_memory(2 * blocks * sum(stages), device, what, remedy)


def require_graph_machine(layers: int, points: int, nodes: int, device: torch.device) -> None:
    """Refuse a graph machine whose training step cannot fit. Every node takes part in it."""
    what = f"A machine with {layers:,} graph convolutions and n_inducing={points:,}, on {nodes:,} nodes,"
    size = layers * (_LAYER + 24 * points * (4 * points + nodes))
    linalg.require_memory(size, device, what, "Lower depth, blocks or n_inducing.")


def require_inducing_head(functions: int, points: int | None, rows: int, device: torch.device) -> None:
    """Refuse the GP on a network's features, if its step on that many rows cannot fit. `None` points is exact."""
    size = 40 * rows**2 if points is None else 8 * (2 + functions) * points**2 + 24 * points * rows
    what = "An exact GP" if points is None else f"A GP with {points:,} inducing points"
    linalg.require_memory(size, device, f"{what} on batches of {rows:,} rows", "Lower n_inducing or batch_size.")


def require_batch(run: Callable[[Tensor], Tensor], x: Tensor, rows: int) -> None:
    """Refuse a batch whose activations cannot fit, going by what autograd keeps when a network runs on a few of x."""
    if len(x) < 4 or rows * max(_LEAST_ROW, x[0].numel()) < _MEASURED_INPUTS:
        return
    each = (_saved_bytes(run, x[:4]) - _saved_bytes(run, x[:2])) // 2
    what = f"Training the network on batches of {rows:,} rows of shape {tuple(x.shape[1:])}"
    linalg.require_memory(each * rows, x.device, what, "Lower batch_size, or use smaller inputs or a smaller network.")


def _saved_bytes(run: Callable[[Tensor], Tensor], x: Tensor) -> int:
    kept: dict[int, torch.UntypedStorage] = {}

    def note(tensor: Tensor) -> None:
        if tensor.layout == torch.strided:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    try:
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda _: x):
            run(x.clone())
    except RuntimeError:  # a network that differentiates inside its forward cannot be measured this way
        return 0
    return sum(storage.nbytes() for storage in kept.values())
