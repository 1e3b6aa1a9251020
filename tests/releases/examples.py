"""Small models of every family, which each release saves, and what the tests observe of them."""

import gpytorch
import numpy as np
import torch
from torch import nn

import dkgp
from dkgp import infinite, kernels
from dkgp.posteriors.stack import OnCoordinates
from tests.graphs.problems import communities
from tests.problems import base, blots, real_table, small_network

FRAME, Y = real_table(rows=30)
IMAGES, INK = blots()
SITE, HIGH, PAIR = FRAME.site.to_numpy(), np.median(Y) < Y, np.column_stack([Y, Y**2])
POINTS, HEIGHTS = base(rows=30)[:2]
VECTORS = FRAME[["day"]].assign(count=np.arange(30) % 4, bits=list(np.sin(np.outer(Y, range(1, 7))) > 0))
STATES = {
    "last_hidden_state": IMAGES[:, 0],
    "attention_mask": np.arange(IMAGES.shape[2]) < 2 + np.arange(30)[:, None] % 3,
}
(GRAPH, TOPICS), NODES = communities(30), np.arange(30)[:, None]


def tables():
    """Unfitted estimators for the table, each with its targets."""
    every_kernel = (
        kernels.RBF(columns="price") * kernels.Periodic(365.0, columns="day", fixed="period")
        + kernels.RationalQuadratic(columns=["site", "treated"])
        + kernels.Linear(columns="concentration")
        + kernels.SpectralMixture(2, columns="day")
        + kernels.ArcCosine(columns=[0, 1])
        + kernels.DeepKernel(small_network(), kernels.Matern(1.5), columns=["price", "day"])
        + gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(), outputscale_prior=gpytorch.priors.GammaPrior(2, 2))
    )
    columns = len(dkgp.GPRegressor().fit(FRAME[:24], Y[:24]).encoded_columns_)
    network, head = dkgp.models.residual_mlp(columns, 2, 4, 1), dkgp.models.residual_mlp(columns, 1, 4, 1).double()
    dense = infinite.Dense(1.2, 0.3)
    activations = [infinite.LeakyReLU(0.2), infinite.Abs(), infinite.Erf(), infinite.GELU(), infinite.Tanh()]
    activations += [infinite.Sin(1.1, 0.9, 0.3), infinite.SiLU(32), infinite.Activation(nn.Softplus())]
    blocks = [infinite.Residual([infinite.LayerNorm(), one, dense]) for one in activations]
    wide, shallow = infinite.Sequential(dense, *blocks, dense), infinite.Sequential(dense, infinite.ReLU(), dense)
    finite = wide.finite(columns, 2, generator=torch.Generator().manual_seed(0))
    networks = kernels.NNGP(wide, column_scales=True) + kernels.NTK(shallow, columns=["price", "day"])
    few, tiny = {"n_inducing": 12, "max_iter": 2}, {"n_inducing": 5, "max_iter": 2}
    named = kernels.Sum(slow=kernels.Linear(columns="price"), local=kernels.Matern(0.5))
    grouped = kernels.Group("site") + kernels.Matern(columns="day")
    tabular = kernels.Additive() + kernels.Warped() + kernels.Thresholds() + kernels.Mahalanobis()
    draws = tiny | {"n_draws": 2}
    return {
        "exact": (dkgp.GPRegressor(hyperparameters="point", max_iter=2), Y),
        "averaged": (dkgp.GPRegressor(hyperparameters="averaged", max_iter=2), Y),
        "exact-two-outputs": (dkgp.GPRegressor(hyperparameters="point", max_iter=2), PAIR),
        "exact-every-kernel": (dkgp.GPRegressor(every_kernel, mean="linear", hyperparameters="point", max_iter=2), Y),
        "network-kernels": (dkgp.GPRegressor(networks + kernels.EmpiricalNTK(finite), max_iter=1), Y),
        "warped": (dkgp.GPRegressor(warp="learned", hyperparameters="point", max_iter=2), np.exp(Y)),
        "asinh-tabular-kernels": (dkgp.GPRegressor(tabular, warp="asinh", hyperparameters="point", max_iter=2), Y**3),
        "auto": (dkgp.AutoGPRegressor(max_iter=2), np.exp(3 * Y)),
        "auto-classes": (dkgp.AutoGPClassifier(max_iter=2), HIGH),
        "sparse": (dkgp.GPRegressor(**few), Y),
        "vecchia": (dkgp.GPRegressor(n_neighbors=4, max_iter=2), Y),
        "vecchia-full-scale": (dkgp.GPRegressor(named, n_neighbors=4, **few), Y),
        "vecchia-classes": (dkgp.GPClassifier(inference=dkgp.solvers.Vecchia(n_neighbors=4), max_iter=2), SITE),
        "iterative": (dkgp.GPRegressor(inference="iterative", max_iter=2), Y),
        "student-t": (dkgp.GPRegressor(likelihood="student_t", **few), Y),
        "heteroscedastic": (dkgp.GPRegressor(likelihood="heteroscedastic", **few), Y),
        "poisson": (dkgp.GPRegressor(likelihood="poisson", **few), (Y**2).round()),
        "correlated": (dkgp.GPRegressor(correlated_outputs=True, max_iter=2), PAIR),
        "dense-classes": (dkgp.GPClassifier(inference=dkgp.solvers.VGP(), max_iter=2), SITE),
        "dense-counts": (dkgp.GPRegressor(likelihood="poisson", max_iter=2), (Y**2).round()),
        "negative-binomial": (dkgp.GPRegressor(likelihood="negative_binomial", max_iter=2), (Y**2).round()),
        "binomial": (dkgp.GPRegressor(likelihood="binomial", max_iter=2), HIGH.astype(float)),
        "beta": (dkgp.GPRegressor(likelihood="beta", **few), 1 / (1 + np.exp(-Y))),
        "gamma-exposure": (dkgp.GPRegressor(likelihood="gamma", exposure="price", max_iter=2), np.exp(Y)),
        "tweedie": (dkgp.GPRegressor(likelihood="tweedie", max_iter=2), (np.quantile(Y, 0.1) < Y) * Y**2),
        "groups": (dkgp.GPRegressor(grouped, mean="linear", max_iter=2), Y),
        "groups-mixed": (dkgp.GPRegressor(grouped, inference=dkgp.solvers.Mixed(), **few), Y),
        "ordered-weighted": (dkgp.GPClassifier(ordered=True, class_weight={0: 2.0}, max_iter=2), Y.argsort() % 3),
        "two-classes": (dkgp.GPClassifier(**few), HIGH),
        "four-classes": (dkgp.GPClassifier(**few), SITE),
        "deep": (dkgp.DeepKernelRegressor(network, max_iter=2), Y),
        "deep-classes": (dkgp.DeepKernelClassifier(network, **tiny), SITE),
        "wishart": (dkgp.DeepKernelProcessRegressor(width=7, **draws), Y),
        "inverse-wishart": (
            dkgp.DeepKernelProcessRegressor(prior="inverse_wishart", inference="variational", **draws),
            Y,
        ),
        "deep-gp-classes": (dkgp.DeepKernelProcessClassifier(prior="gp", width=2, **draws), SITE),
        "machine": (dkgp.DeepKernelMachineRegressor(regularization=[1, 0.1], **tiny), Y),
        "machine-classes": (dkgp.DeepKernelMachineClassifier(regularization=1, stochastic=True, **tiny), HIGH),
        "laplace": (dkgp.LaplaceRegressor(head, max_iter=2), Y),
        "laplace-inducing": (dkgp.LaplaceRegressor(head, structure="functional", n_inducing=15, max_iter=2), Y),
        "laplace-full": (dkgp.LaplaceRegressor(head, weights="last_layer", max_iter=2), Y),
        "laplace-classes": (dkgp.LaplaceClassifier(head, structure="kron", max_iter=2), HIGH),
    }


def sequences():
    convolution, dense = infinite.Conv1d(3, 1, "same", 1.3, 0.2), infinite.Dense(1.2, 0.3)
    branches = infinite.Concat([convolution, infinite.ReLU()], infinite.Attention(1.1, 0.2, 0.7), widths=(1, 2))
    net = infinite.Sequential(branches, infinite.Dropout(0.1), infinite.AvgPool(2), infinite.Flatten(), dense)
    return dkgp.GPRegressor(kernels.NTK(net), max_iter=4)


def images():
    convolution, dense = infinite.Conv((3, 2), 1, "same", 1.3, 0.2), infinite.Dense(1.2, 0.3)
    pooled = infinite.Sequential(convolution, infinite.ReLU(), infinite.AvgPool(2), infinite.GlobalAvgPool(), dense)
    flat = infinite.Sequential(convolution, infinite.Flatten(), dense)
    network = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten())
    return {
        "images-machine": dkgp.DeepKernelMachineRegressor(architecture="resnet", depth=2, n_inducing=3, max_iter=4),
        "images-deep": dkgp.DeepKernelRegressor(network, max_iter=20),
        "images-infinite": dkgp.GPRegressor(kernels.NTK(pooled) + kernels.NNGP(flat), max_iter=4),
    }


def graphs():
    net = infinite.Sequential(infinite.Dense(1.2, 0.3), infinite.ReLU(), infinite.Aggregate(), infinite.Dense())
    options = {"architecture": "graph", "graph": GRAPH, "depth": 1, "n_inducing": 3, "max_iter": 2}
    return {
        "graph-classes": dkgp.GPClassifier(kernels.NNGP(net, graph=GRAPH)),
        "graph-inducing": dkgp.GPRegressor(kernels.NTK(net, graph=GRAPH, n_inducing=20), max_iter=2),
        "graph-machine": dkgp.DeepKernelMachineClassifier(regularization=1, **options),
    }


def optimizer():
    rate, layers = dkgp.bo.Real(1e-5, 1, log=True), dkgp.bo.Integer(1, 8)
    space = {"x": (-5, 10), "solvent": ["a", "b", None], "rate": rate, "layers": layers}
    search = dkgp.bo.Optimizer(space, dkgp.GPRegressor(max_iter=3), n_constraints=1, random_state=0)
    told = search.ask(9)
    search.tell(told, [None] + [p["x"] ** 2 for p in told[1:]], [p["layers"] - 5 for p in told], 0.1)
    search.ask(2)
    return search


def campaign():
    bo = dkgp.bo
    space = {"heat": bo.Real(20, 120, step=5), "dose": [1, 2, 5], "a": (0, 1), "b": (0, 1)}
    space |= {"ligand": bo.Categorical(["x", "y", "z"], [[0.0, 1.0], [1.0, 3.0], [4.0, 2.0]])}
    space |= {"lot": bo.Task(["old", "new"], "new"), "mesh": bo.Fidelity({"coarse": 1, "fine": 9})}
    rules = [bo.Linear({"a": 1, "b": 1}, high=1), bo.Forbid({"ligand": "y", "heat": (80, 120)})]
    rules += [bo.AtMost(1, of=["a", "b"]), bo.OnlyIf("dose", when={"ligand": ["x", "y"]})]
    goals = {"yield": "maximize", "pH": bo.Target(7.4)}
    search = bo.Optimizer(space, directions=goals, random_state=0, n_initial=8, rules=rules)
    told = search.ask(4, fixed={"lot": "old"}) + search.ask(4, fixed={"mesh": "fine"})
    search.tell(told, [None] + [{"yield": p["heat"] * p["a"], "pH": 6 + p["b"]} for p in told[1:]])
    search.set_space(space | {"heat": bo.Real(20, 90, step=5)})
    search.ask(2)
    return search


def fitted():
    """Yields the name and the model of every example."""
    for name, (model, y) in tables().items():
        yield name, model.fit(FRAME[:24], y[:24])
        if name in ("exact", "sparse", "vecchia", "warped", "two-classes", "deep", "wishart", "machine", "laplace"):
            yield f"{name}-more-rows", model.partial_fit(FRAME[24:27], y[24:27])
        if name in ("warped", "four-classes"):
            model.fit(FRAME[:10], y[:10])
            yield f"{name}-calibrated", (mended := dkgp.calibrate(model, FRAME[10:], y[10:]))
            yield f"{name}-conformal", dkgp.conformalize(mended, FRAME[10:], y[10:])
    yield "geographic", dkgp.GPRegressor(kernels.Geographic(latitude=0, longitude=1), max_iter=2).fit(POINTS, HEIGHTS)
    yield "censored", dkgp.GPRegressor(warp="log", max_iter=2).fit(FRAME[:24], np.exp(Y[:24]), censored=HIGH[:24])
    yield "fidelity", dkgp.GPRegressor(fidelity="treated", max_iter=2).fit(FRAME[:24], Y[:24])
    slopes = {"price": np.cos(FRAME.price[:24] / 1e5) / 1e5}
    yield (
        "gradients",
        dkgp.GPRegressor(mean="linear", hyperparameters="point", max_iter=2).fit(FRAME[:24], Y[:24], gradients=slopes),
    )
    yield (
        "output-rank",
        dkgp.GPRegressor(output_rank=2, hyperparameters="point", max_iter=2).fit(
            FRAME[:24], np.sin(np.outer(Y[:24], range(6)) / 9)
        ),
    )
    yield (
        "monotonic",
        dkgp.GPRegressor(monotonic={"day": 1}, hyperparameters="point", max_iter=9).fit(FRAME[:24], Y[:24]),
    )
    tasks, small = [(FRAME, Y), (FRAME[:20], 2 * Y[:20])], dkgp.models.residual_mlp(8, 2, 4, 1)
    yield "pretrained", dkgp.pretrain(tasks, small, max_iter=2).fit(FRAME[:8], Y[:8])
    streamed = dkgp.GPRegressor(max_iter=2).partial_fit(FRAME[:24], Y[:24])
    yield "streamed", streamed.partial_fit(FRAME[24:27], Y[24:27])
    counts = kernels.Tanimoto(["count", "bits"]) + kernels.Matern()
    yield "vectors", dkgp.GPRegressor(counts, hyperparameters="point", max_iter=2).fit(VECTORS[:24], Y[:24])
    states = {name: part[:24] for name, part in STATES.items()}
    yield "named-inputs", dkgp.DeepKernelRegressor(nn.Identity(), max_iter=2).fit(states, INK[:24])
    for name, model in images().items():
        yield name, model.fit(IMAGES[:24], INK[:24])
    yield "sequences", sequences().fit(IMAGES[:24, 0], INK[:24])
    for name, model in graphs().items():
        yield name, model.fit(NODES[:24], TOPICS[:24])
    yield "points-posterior", dkgp.GPRegressor(max_iter=2).fit(POINTS[:24], HEIGHTS[:24]).posterior_
    metric = dkgp.GPRegressor(kernels.Mahalanobis(), max_iter=2).fit(POINTS[:24], HEIGHTS[:24]).kernel_
    inner = dkgp.GPRegressor(hyperparameters="point", max_iter=2).fit(
        metric.embed(torch.tensor(POINTS[:24])), HEIGHTS[:24]
    )
    yield (
        "coordinates-posterior",
        OnCoordinates(inner.posterior_, metric.requires_grad_(False), torch.tensor(POINTS[:4])),
    )
    tags = HEIGHTS[:24, None] > np.array([0.0, 0.5, 1.0])
    yield "tags-posterior", dkgp.linearize(small_network(), (POINTS[:24], tags), "bernoulli", prior_precision=1.0)
    words = POINTS[:24].reshape(6, 4, 2), tags.sum(1).clip(0, 2).reshape(6, 4)
    yield "tokens-posterior", dkgp.linearize(small_network(), words, "categorical", prior_precision=1.0)
    yield "optimizer", optimizer()
    yield "campaign", campaign()


def observe(name, model):
    """The numbers that a model gives, and the plain facts about it."""
    if name == "optimizer":
        told = [[one.point, one.value] for one in model.history[1:]]
        return np.array(model.predict(model.pending)).tolist(), {"told": told, "pending": model.pending}
    if name == "campaign":  # the default surrogate is refitted from the results, so no numbers of its own are saved
        told = [[one.point, dict(one.value)] for one in model.history[1:]]
        return [], {
            "told": told,
            "pending": model.pending,
            "problem": repr((model.space, model.rules, model.directions)),
        }
    if name.endswith("-posterior"):
        dist = model(POINTS[None, 24:] if name.startswith("tokens") else POINTS[24:])
        return [dist.mean.tolist(), dist.std.tolist()], {}
    own = {"images": IMAGES, "geographic": POINTS, "vectors": VECTORS, "sequences": IMAGES[:, 0], "graph": NODES}
    rows = own.get(name.partition("-")[0], FRAME)[24:]
    dist = model.predict_dist({key: part[24:] for key, part in STATES.items()} if name == "named-inputs" else rows)
    widths = [dkgp.metrics.interval_width(dist, 0.8, per_row=True).tolist()] if name.endswith("conformal") else []
    return [np.ravel(part).tolist() for part in (dist.mean, dist.std, *widths)], {"loss": model.history_.loss}


def attributes(model):
    """The public fitted attributes that a model offers."""
    return sorted(key for key in dir(model) if key.endswith("_") and not key.startswith("_") and hasattr(model, key))
