"""What each rank does in the distributed tests. Each case can also run in one process."""

import os
import pickle
import sys
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import torch
from torch import nn

import dkgp
from dkgp import kernels, models
from dkgp.runtime import ranks
from dkgp.solvers import sgpr, svgp
from tests.models.laplace import test_graphs, test_labels
from tests.problems import base, points, real_table, small_network

RANK = int(os.environ.get("RANK", 0))
X, Y, X_TEST, Y_TEST = base(rows=2200)
X, Y = X[X[:, 0].argsort()], Y[X[:, 0].argsort()]  # so that no shard is like the whole
WEIGHTS = 1 + np.arange(len(Y)) % 3 / 2
LABELS = np.digitize(X[:, 0], [0.1, 0.6])
FIXED = {"kernel": kernels.Matern(lengthscale=0.4, variance=1.0), "noise_variance": 0.01, "optimize": False}


def part(distributed, *arrays, share=0.3):
    """This rank's rows."""
    cut = int(share * len(arrays[0]))
    return [array[slice(cut, None) if RANK else slice(cut)] if distributed else array for array in arrays]


def fitted(make, distributed, share=0.3, y=Y, weights=None):
    x, y, weights = part(distributed, X, y, np.ones(len(y)) if weights is None else weights, share=share)
    model = make(distributed=distributed).fit(x, y, sample_weight=weights)
    dist = model.predict_dist(X_TEST[:100])
    return {"mean": dist.mean, "std": dist.std, "evidence": model.log_marginal_likelihood_value_}


def sparse(distributed, share=0.3, **options):
    return fitted(
        partial(dkgp.GPRegressor, inference="sparse", inducing_points=X[::40], **FIXED | options),
        distributed,
        share,
        weights=WEIGHTS,
    )


def sparse_beyond_the_sample(distributed):
    before, ranks.SAMPLE_ROWS = ranks.SAMPLE_ROWS, 300
    try:
        return sparse(distributed, mean="linear")
    finally:
        ranks.SAMPLE_ROWS = before


def automatic(distributed, frequency, **options):
    """Rows beyond the limit of the exact GP, which is lowered, as is the limit on SVGP's inducing points."""
    y = Y + 2 * np.sin(frequency * X).prod(1) + (frequency == 0) * np.random.default_rng(0).normal(size=len(Y))
    y = np.random.default_rng(0).poisson(np.exp(y)) if options else y
    with mock.patch.object(sgpr, "MOST_POINTS", 1500), mock.patch.object(svgp, "_MOST_POINTS", 100):
        model = dkgp.GPRegressor(distributed=distributed, **options).fit(*part(distributed, X, y))
    assert model.diagnostics_["inference"] == ("vecchia" if frequency else "sparse")
    return {"mean": model.predict(X_TEST[:100])}


def messy_table(distributed):
    frame, y = real_table(rows=300)
    frame, y = frame.iloc[order := frame.site.argsort().to_numpy()].reset_index(drop=True), y[order]
    frame.loc[:89, "concentration"] = np.nan
    own, targets = part(distributed, frame, y)
    model = dkgp.GPRegressor(inference="sparse", max_iter=3, distributed=distributed)
    model.fit(own[own.columns[::-1]] if RANK else own, targets)
    model.partial_fit(*part(distributed, frame[:5], y[:5] + 1, share=0.0))
    return {"encoded": model.encode(frame).numpy(), "mean": model.predict(frame)}


def product(distributed, backend="tiles"):
    kernel, x, vectors = kernels.Matern(lengthscale=0.7), points(1100, 3).requires_grad_(), points(1100, 2, seed=1)
    result = kernels.matrix_free(kernel, x, backend=backend, distributed=distributed) @ vectors
    gradients = torch.autograd.grad((result * vectors).sum(), [x, kernel.raw_lengthscale])
    return dict(
        zip(("product", "of x", "of lengthscale"), (one.detach().numpy() for one in (result, *gradients)), strict=True)
    )


def linearized(distributed, structure, classes=False, share=0.3, **options):
    x, y = (
        torch.from_numpy(X[::12]),
        torch.from_numpy(LABELS[::12] if classes else np.column_stack([Y, Y**2, X[:, 0]])[::12]),
    )
    likelihood = "categorical" if classes else "gaussian"
    data = tuple(part(distributed, x, y, share=share))
    post = dkgp.linearize(small_network(), data, likelihood, structure=structure, distributed=distributed, **options)
    return {"std": post(X_TEST[:20], latent=True).std.numpy(), "evidence": post.log_marginal_likelihood.item()}


def linearized_batches(distributed, tokens, share):
    if tokens:
        network, batches, query = test_labels.tagger(), test_labels.BATCHES, test_labels.NEW
    else:
        network, batches, query = test_graphs.made(test_graphs.Rich), test_graphs.BATCHES, test_graphs.QUERY
    (own,), likelihood = part(distributed, batches, share=share), "categorical" if tokens else "gaussian"
    post = dkgp.linearize(network, own, likelihood, validation_data=query, distributed=distributed)
    return {"std": post(query, latent=True).std.numpy(), "evidence": post.log_marginal_likelihood.item()}


def gradients(distributed, family, share=0.3):
    """The gradients of the first two steps, on all rows. Between them the buffers and parameters have moved."""
    x, y = torch.from_numpy(X[::8]), torch.from_numpy(Y[::8])
    if family == "variational":
        model = models.variational_gp(x, y, inducing=x[::20], max_iter=2)
    elif family == "deep":
        model = models.DeepKernelGP.for_data(small_network(), x, y, n_inducing=10)
    elif family == "process":
        model = models.DeepKernelProcess(models.InputLayer(x[::28]), [], models.OutputLayer(10), n_rows=len(x))
    else:
        layers = [models.KernelLayer(), models.GramLayer(10)]
        model = models.DeepKernelMachine(models.InputLayer(x[::28]), layers, models.OutputLayer(10), n_rows=len(x))
    seen, step = [], dkgp.training.adamw.AdamW.step

    def watched(optimizer, rate):
        seen.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]))
        step(optimizer, rate)

    dkgp.training.adamw.AdamW.step = watched
    try:
        dkgp.train(
            model, tuple(part(distributed, x, y, share=share)), optimizer="adam", max_iter=2, distributed=distributed
        )
    finally:
        dkgp.training.adamw.AdamW.step = step
    return {"gradients": torch.stack(seen).numpy()}


def soap_steps(distributed):
    """The ranks share out the eigendecompositions, of which 20 steps have two rounds."""
    weights = list(torch.zeros(3, 4, 5, dtype=torch.float64))
    optimizer = dkgp.training.soap.SOAP(weights, {})
    with ranks.sharing(distributed):
        for step in range(20):
            for weight, grad in zip(weights, points(12, 5, seed=step).split(4), strict=True):
                weight.grad = grad
            optimizer.step(0.1)
    return {"weights": torch.stack(weights).numpy()}


def whole_batch(distributed):
    x, y = torch.from_numpy(X[::40]), torch.from_numpy(Y[::40])
    model = models.ExactGP.for_data(x, y)
    dkgp.train(model, tuple(part(distributed, x, y)), distributed=distributed)
    return {"lengthscale": model.kernel.lengthscale.detach().numpy()}


def own_network(distributed):
    """Its class cannot be pickled, it has batch norm, and each rank draws other weights."""

    class Network(nn.Sequential):
        pass

    with torch.random.fork_rng():
        torch.manual_seed(RANK)
        network = Network(nn.Linear(2, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 4))
    return fitted(partial(dkgp.DeepKernelRegressor, network, max_iter=30, n_inducing=20), distributed)


def refitted(distributed):
    model = dkgp.DeepKernelMachineRegressor(
        max_time=2, n_inducing=20, max_iter=20, warm_start=True, distributed=distributed
    )
    validation = part(distributed, X_TEST[100:], Y_TEST[100:], share=0.0)
    for _ in range(2):
        model.fit(*part(distributed, X, Y), validation_data=validation)
    return {"mean": model.predict(X_TEST[:100]), "held": model.diagnostics_["held_out_rows"]}


# These give what one process gives, to that relative tolerance.
EQUAL = {
    "sparse": (sparse, 1e-6),
    "sparse, with an empty shard": (partial(sparse, share=0.0), 1e-6),
    "sparse, beyond the sample": (sparse_beyond_the_sample, 1e-5),  # the sample scales the slopes' weak prior
    "exact": (lambda d: fitted(partial(dkgp.GPRegressor, **FIXED), d), 1e-6),
    "variational": (
        lambda d: fitted(partial(dkgp.GPRegressor, inference="variational", inducing_points=X[::40], **FIXED), d),
        1e-6,
    ),
    "iterative": (lambda d: fitted(partial(dkgp.GPRegressor, inference="iterative", **FIXED), d), 3e-4),
    "vecchia": (lambda d: fitted(partial(dkgp.GPRegressor, inference="vecchia"), d, weights=WEIGHTS), 1e-6),
    "automatic, smooth": (partial(automatic, frequency=0), 1e-2),
    "automatic, detailed": (partial(automatic, frequency=60), 1e-6),
    "automatic, counts": (partial(automatic, frequency=60, likelihood="poisson"), 1e-6),
    "messy table": (messy_table, 1e-6),
    "kernel product": (product, 1e-10),
    "SOAP steps": (soap_steps, 1e-12),
    "L-BFGS": (whole_batch, 1e-9),
    "prefit Laplace": (
        lambda d: fitted(partial(dkgp.LaplaceRegressor, small_network(2, 1), prefit=True), d, weights=WEIGHTS),
        1e-6,
    ),
    "Laplace on inducing points": (partial(linearized, structure="functional", n_inducing=4), 1e-6),
    "Laplace, the same held-out rows": (
        partial(linearized, structure="kron", validation_data=(X_TEST[:9], np.tile(Y_TEST[:9, None], 3))),
        1e-6,
    ),
    "Laplace on graphs": (partial(linearized_batches, tokens=False, share=0.5), 1e-5),
    "Laplace on tokens, an empty shard": (partial(linearized_batches, tokens=True, share=1.0), 1e-5),
    "gradients, with an empty shard": (partial(gradients, family="variational", share=0.0), 1e-8),
}
for _name in "full", "kron", "diag", "lowrank", "functional":
    EQUAL[f"Laplace, {_name}"] = partial(linearized, structure=_name), 1e-6
    EQUAL[f"Laplace, {_name}, classes, an empty shard"] = (
        partial(linearized, structure=_name, classes=True, share=1.0),
        1e-6,
    )
for _name in "variational", "deep", "process", "machine":
    EQUAL[f"gradients, {_name}"] = partial(gradients, family=_name), 1e-8

# These take other random paths than one process would, and must fit well.
_FEW = {"max_iter": 25, "n_inducing": 30}
_PROCESS = _FEW | {"n_draws": 4, "n_samples": 1, "depth": 2}
REGRESSORS = {
    "sparse GP, budgeted": lambda d: fitted(partial(dkgp.GPRegressor, n_inducing=40, max_time=2), d),
    "Student-t GP": lambda d: fitted(partial(dkgp.GPRegressor, likelihood="student_t", max_iter=5, n_inducing=40), d),
    "deep kernel": own_network,
    "process": lambda d: fitted(partial(dkgp.DeepKernelProcessRegressor, **_PROCESS), d, share=0.001),
    "machine": refitted,
    "Laplace": lambda d: fitted(partial(dkgp.LaplaceRegressor, max_iter=100, weights="last_layer"), d),
}
CLASSIFIERS = {
    "GP classifier": partial(dkgp.GPClassifier, **_FEW),
    "deep kernel classifier": partial(dkgp.DeepKernelClassifier, **_FEW),
    "process classifier": partial(dkgp.DeepKernelProcessClassifier, **_PROCESS),
    "machine classifier": partial(dkgp.DeepKernelMachineClassifier, **_FEW),
    "Laplace classifier": partial(dkgp.LaplaceClassifier, max_iter=60, weights="last_layer"),
}

_FRAME = pd.DataFrame(X, columns=["a", "b"])
# A mistake on rank 1 alone, and what both ranks must say.
MISTAKES = {
    "columns": (
        {},
        _FRAME.rename(columns={"b": "c"}),
        Y,
        "differ in the columns of X: rank 0 has 'a', 'b', and rank 1 has 'a', 'c'",
    ),
    "outputs": ({}, _FRAME, np.column_stack([Y, Y]), "differ in the outputs of y"),
    "kinds": ({}, _FRAME.assign(b=pd.Timestamp("2020-01-01")), Y, "holds date and number values on different ranks"),
    "targets": ({}, _FRAME, Y * np.nan, "y contains NaN"),
    "device": ({"device": "cuda:99"}, _FRAME, Y, "device='cuda:99' cannot be used"),
    "options": ({"max_iter": 3}, _FRAME, Y, "differ in 'max_iter'"),
}


_ROWS = points(9, 2), points(9, 1)
# Other calls in which the ranks differ.
MISMATCHES = {
    "differ in 'learning_rate'": lambda: dkgp.train(
        models.ExactGP.for_data(*_ROWS[:1], _ROWS[1][:, 0]), _ROWS, learning_rate=1 + RANK, distributed=True
    ),
    "differ in 'structure'": lambda: dkgp.linearize(
        small_network(2, 1), _ROWS, structure=["full", "diag"][RANK], distributed=True
    ),
    "differ in 'x1'": lambda: kernels.matrix_free(kernels.RBF(), points(9, 2, seed=RANK), distributed=True),
    "differ in 'kernel'": lambda: dkgp.GPRegressor([kernels.RBF, kernels.Matern][RANK](), distributed=True).fit(X, Y),
    "text labels on some": lambda: dkgp.GPClassifier(distributed=True).fit(X, LABELS.astype([int, str][RANK])),
}


def mistaken(options, x, y, _):
    dkgp.GPRegressor(distributed=True, **options if RANK else {}).fit(*((x, y) if RANK else (_FRAME, Y)))


def refused(call, *arguments):
    try:
        call(*arguments)
    except ValueError as error:
        return str(error)


def main(folder):
    warnings.simplefilter("ignore")
    results = {name: refused(mistaken, *mistake) for name, mistake in MISTAKES.items()}
    results |= {message: refused(call) for message, call in MISMATCHES.items()}
    cases = {name: case for name, (case, _) in EQUAL.items()} | REGRESSORS
    cases |= {name: partial(fitted, make, y=LABELS) for name, make in CLASSIFIERS.items()}
    for name, case in cases.items():
        print(name, flush=True)
        results[name] = case(True)
    (folder / f"{RANK}.pickle").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
