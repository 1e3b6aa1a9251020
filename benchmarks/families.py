"""Every family and peer on the same rows, with the same seconds; and the time of `dkgp.compare(None, X, y)`.

python benchmarks/families.py {peers,compare} [--write]
"""

import argparse
import importlib.util
import time
import warnings
from functools import partial
from typing import Any

import deep_peers
import exact_fit
import large_fit
import numpy as np
import torch
from common import Report, Split, Worker, scores, splits

SECONDS = {"concrete": 10, "kin8nm": 20}
# The peers' exact GPs take no budget, and need far longer than this one beyond these rows.
MOST_EXACT_ROWS = 2000


def ours(family: str, data: Split, seconds: float) -> dict[str, float]:
    """The model that `compare` takes for that family."""
    from dkgp.comparison import _every_family

    model = _every_family("regression", images=False)[family].set_params(max_time=seconds)
    return scores(data.y_test, *model.fit(data.x_train, data.y_train).predict(data.x_test, return_std=True))


def in_units(moments: Any, data: Split, seconds: float) -> dict[str, float]:
    """The scores of a peer that gives a standardised mean and variance."""
    mean, variance = (part.detach().double().numpy() for part in moments(data, seconds))
    return scores(data.y_test, mean * data.y_train.std() + data.y_train.mean(), np.sqrt(variance) * data.y_train.std())


def deep_gp(data: Split, seconds: float) -> tuple[torch.Tensor, torch.Tensor]:
    """GPyTorch's, of depth 3 on 100 points, with 3 draws a step. It is scored by its mixture's mean and variance."""
    import gpytorch
    from process_peer import Model

    x, y, x_test = deep_peers.standardized(data)
    model = Model(x.shape[1], 3, 100)
    bound = gpytorch.mlls.DeepApproximateMLL(gpytorch.mlls.VariationalELBO(model.likelihood, model, len(x)))
    with gpytorch.settings.num_likelihood_samples(3):
        deep_peers.descend(
            torch.optim.Adam(model.parameters(), 0.03), lambda i: -bound(model(x[i]), y[i]), len(x), seconds
        )
    draws = model.likelihood(model.eval()(x_test))
    return draws.mean.mean(0), draws.variance.mean(0) + draws.mean.var(0, correction=0)


def laplace_torch(data: Split, seconds: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Its default, the last layer, on our default network. The noise is that of a held-out tenth."""
    from laplace import Laplace

    x, y, x_test = deep_peers.standardized(data)
    held = len(x) // 10
    network = deep_peers.train_bare(x[held:], y[held:], 0.8 * seconds)[0].eval()
    noise = (network(x[:held])[:, 0] - y[:held]).detach().square().mean()
    peer = Laplace(network, "regression", sigma_noise=noise.sqrt().item())
    peer.fit(torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x[held:], y[held:, None]), 256))
    peer.optimize_prior_precision(pred_type="glm")
    mean, variance = peer(x_test)
    return mean[:, 0], variance[:, 0, 0] + noise


def unbudgeted(fit: Any, data: Split, _: float) -> dict[str, float]:
    return fit(data)


def timed(work: Any, data: Split, seconds: float) -> dict[str, float]:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    began = time.perf_counter()
    found = work(data, seconds)
    return {key: found[key] for key in ("ll", "rmse", "coverage")} | {"seconds": time.perf_counter() - began}


def peers(report: Report) -> None:
    """One thread each. The seconds include prediction."""
    sides = {
        "dkgp": {
            name: partial(ours, name) for name in ("GP", "NNGP", "NTK", "deep kernel", "process", "machine", "Laplace")
        },
        "GPyTorch": {
            "SVGP": large_fit.svgp,
            "deep kernel": partial(in_units, deep_peers.recipe),
            "deep GP": partial(in_units, deep_gp),
        },
        "torch": {"ensemble of five": partial(in_units, partial(deep_peers.networks, members=5))},
        "laplace-torch": {"last layer": partial(in_units, laplace_torch)}
        if importlib.util.find_spec("laplace")
        else {},
        "BoTorch": {"exact GP": partial(unbudgeted, exact_fit.botorch)},
        "scikit-learn": {"exact GP": partial(unbudgeted, exact_fit.scikit_learn)},
    }
    for library, models in sides.items():
        with Worker() as worker:
            for work in list(models.values())[:1]:
                worker(
                    timed,
                    work,
                    Split(
                        *(
                            part[:60] if library in ("BoTorch", "scikit-learn") else part
                            for part in splits("concrete")[0]
                        )
                    ),
                    0.5,
                )
            for name, seconds in SECONDS.items():
                for model, work in models.items():
                    if model != "exact GP" or len(splits(name)[0].y_train) <= MOST_EXACT_ROWS:
                        report.row(
                            set=name, library=library, model=model, **worker(timed, work, splits(name)[0], seconds)
                        )


def compare(report: Report) -> None:
    """The default call, on 1,000 rows of concrete."""
    import dkgp

    split = splits("concrete")[0]
    x, y = np.vstack([split.x_train, split.x_test])[:1000], np.concatenate([split.y_train, split.y_test])[:1000]
    began = time.perf_counter()
    table = dkgp.compare(None, x, y)
    seconds = time.perf_counter() - began
    for model, row in table.drop(columns=["warning", "error"]).iterrows():
        report.row(model=model, **row.to_dict())
    report.row(total_seconds=seconds, threads=torch.get_num_threads())
    report.target("within ten minutes", seconds < 600)
    sound = (table.error == "") & table.coverage.between(0.88, 0.99) & (table.rmse < 0.4 * y.std())
    report.target("every family has a sound row", sound.all())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["peers", "compare"])
    parser.add_argument("--write", action="store_true", help="replace the file under results/")
    options = parser.parse_args()
    report = Report(f"families_{options.part}", options.write)
    {"peers": peers, "compare": compare}[options.part](report)
    report.finish()
