"""A whole default fit beside BoTorch's SingleTaskGP and a tuned scikit-learn GP: time and accuracy."""

import argparse
import time
import warnings
from contextlib import ExitStack

import numpy as np
from common import Report, Split, Worker, scores, splits, standard_error

LEAST_LL = {"yacht": 0.05, "boston": -2.37, "energy": -0.70, "concrete": -3.00}
MOST_RMSE = {"wine": 0.64}


def ours(data: Split) -> dict[str, float]:
    import dkgp

    began = time.perf_counter()
    model = dkgp.GPRegressor().fit(data.x_train, data.y_train)
    seconds = time.perf_counter() - began
    return {"seconds": seconds, **scores(data.y_test, *model.predict(data.x_test, return_std=True))}


def botorch(data: Split) -> dict[str, float]:
    import torch
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from botorch.models.transforms import Normalize
    from gpytorch.mlls import ExactMarginalLogLikelihood

    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    x, y = torch.tensor(data.x_train), torch.tensor(data.y_train)[:, None]
    began = time.perf_counter()
    model = SingleTaskGP(x, y, input_transform=Normalize(x.shape[1]))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    seconds = time.perf_counter() - began
    with torch.no_grad():
        posterior = model.posterior(torch.tensor(data.x_test), observation_noise=True)
        mean, std = posterior.mean[:, 0].numpy(), posterior.variance[:, 0].sqrt().numpy()
    return {"seconds": seconds, **scores(data.y_test, mean, std)}


def scikit_learn(data: Split) -> dict[str, float]:
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    warnings.simplefilter("ignore")
    kernel = ConstantKernel() * Matern(np.ones(data.x_train.shape[1]), nu=2.5) + WhiteKernel(0.1)
    model = make_pipeline(StandardScaler(), GaussianProcessRegressor(kernel, normalize_y=True))
    began = time.perf_counter()
    model.fit(data.x_train, data.y_train)
    seconds = time.perf_counter() - began
    return {"seconds": seconds, **scores(data.y_test, *model.predict(data.x_test, return_std=True))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", default=[*LEAST_LL, *MOST_RMSE], choices=[*LEAST_LL, *MOST_RMSE])
    parser.add_argument("--splits", type=int, default=20, help="the targets are for all 20")
    parser.add_argument("--write", action="store_true", help="replace the file under results/")
    options = parser.parse_args()
    report, speedups = Report("exact_fit", options.write), []
    with ExitStack() as stack:
        workers = {side: stack.enter_context(Worker()) for side in (ours, botorch, scikit_learn)}
        for side, worker in workers.items():
            worker(side, Split(*(part[:60] for part in splits(options.sets[0])[0])))
        for name in options.sets:
            sides = list(workers) if name in LEAST_LL else [ours]
            runs = [[workers[side](side, data) for side in sides] for data in splits(name)[: options.splits]]
            seconds, ll, rmse, coverage = (
                np.array([[result[key] for result in run] for run in runs]).T
                for key in ("seconds", "ll", "rmse", "coverage")
            )
            for i, side in enumerate(sides):
                report.row(
                    set=name,
                    model="dkgp" if side is ours else side.__name__,
                    seconds=np.median(seconds[i]),
                    ratio=np.median(seconds[i]) / np.median(seconds[0]),
                    ll=ll[i].mean(),
                    ll_error=standard_error(ll[i]),
                    rmse=rmse[i].mean(),
                    coverage=coverage[i].mean(),
                )
            report.target("95% intervals cover 90 to 98%", 0.90 <= coverage[0].mean() <= 0.98)
            if name in MOST_RMSE:
                report.target(f"RMSE at most {MOST_RMSE[name]}", rmse[0].mean() <= MOST_RMSE[name])
                continue
            speedups.append(np.median(seconds[1:], axis=1).min() / np.median(seconds[0]))
            report.target(f"{speedups[-1]:.1f} times faster than the faster peer; at least 3", speedups[-1] >= 3)
            report.target(f"LL at least {LEAST_LL[name]}", ll[0].mean() >= LEAST_LL[name])
            for side, gain in zip(sides[1:], ll[0] - ll[1:], strict=True):
                text = f"LL less {side.__name__}'s is {gain.mean():+.3f} ± {standard_error(gain):.3f} (paired)"
                report.target(f"{text}; at most one standard error below 0", gain.mean() >= -standard_error(gain))
    if speedups:
        overall = float(np.exp(np.mean(np.log(speedups))))
        report.row(set="geometric mean", speedup=overall)
        report.target("at least 5 times faster in geometric mean", overall >= 5)
    report.finish()


if __name__ == "__main__":
    main()
