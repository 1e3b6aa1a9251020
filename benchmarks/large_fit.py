"""Large tables: dkgp's SGPR beside GPyTorch's SVGP in the same time, and the default beside that SGPR."""

import argparse
import time
from typing import Any

import numpy as np
from common import Report, Split, Worker, scores, splits

LEAST_LL = {"kin8nm": 1.21, "pol": -2.62, "elevators": 0.94, "kin40k": 0.57, "protein": -2.71}
MOST_RMSE = {"protein": 3.3, "power": 2.95}


def ours(data: Split, budget: float | None, inference: str = "auto") -> dict[str, Any]:
    import dkgp

    began = time.perf_counter()
    model = dkgp.GPRegressor(max_time=budget, inference=inference).fit(data.x_train, data.y_train)
    found = {"seconds": time.perf_counter() - began, "solver": model.diagnostics_["inference"]}
    return found | scores(data.y_test, *model.predict(data.x_test, return_std=True))


def svgp(data: Split, budget: float) -> dict[str, float]:
    """512 learned points, Matérn-5/2 by column, batches of 1,024, and Adam decaying from 0.02, in float64."""
    import gpytorch
    import torch

    torch.manual_seed(0)
    center, scale = data.x_train.mean(0), np.where(data.x_train.std(0) > 0, data.x_train.std(0), 1)
    x, x_test = (torch.tensor((part - center) / scale) for part in (data.x_train, data.x_test))
    y = torch.tensor((data.y_train - data.y_train.mean()) / data.y_train.std())

    class Model(gpytorch.models.ApproximateGP):
        def __init__(self) -> None:
            q = gpytorch.variational.CholeskyVariationalDistribution(512)
            super().__init__(gpytorch.variational.VariationalStrategy(self, x[torch.randperm(len(x))[:512]], q))
            self.mean = gpytorch.means.ConstantMean()
            self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel(2.5, ard_num_dims=x.shape[1]))
            self.kernel.base_kernel.lengthscale = x.shape[1] ** 0.5

        def forward(self, x: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
            return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    model, likelihood = Model().double(), gpytorch.likelihoods.GaussianLikelihood().double()
    bound = gpytorch.mlls.VariationalELBO(likelihood, model, len(x))
    optimizer, began = torch.optim.Adam(bound.parameters()), time.perf_counter()
    while (spent := (time.perf_counter() - began) / budget) < 1:
        rows, optimizer.param_groups[0]["lr"] = torch.randint(len(x), (1024,)), 0.02 * (1 - spent)
        optimizer.zero_grad()
        (-bound(model(x[rows]), y[rows])).backward()
        optimizer.step()
    with torch.no_grad():
        p = likelihood(model.eval()(x_test))
        mean, std = p.mean.numpy() * data.y_train.std() + data.y_train.mean(), p.stddev.numpy() * data.y_train.std()
    return {"seconds": spent * budget, **scores(data.y_test, mean, std)}


def defaults(report: Report, names: list[str]) -> None:
    """The default fit beside SGPR on a subset's hyperparameters, which was the default of version 0.3."""
    ratios = []
    with Worker() as worker:
        for name in names:
            mine, sparse = (worker(ours, splits(name)[0], None, inference) for inference in ("auto", "sparse"))
            report.row(set=name, model="default", ratio=mine["seconds"] / sparse["seconds"], **mine)
            report.row(set=name, model="SGPR", **sparse)
            report.target("an LL no lower than SGPR's", mine["ll"] >= sparse["ll"])
            report.target("at most three minutes", mine["seconds"] <= 180)
            if name in MOST_RMSE:
                report.target(f"RMSE at most {MOST_RMSE[name]}", mine["rmse"] <= MOST_RMSE[name])
            ratios += [mine["seconds"] / sparse["seconds"]] * (name in LEAST_LL)
    report.target(f"{(ratio := np.exp(np.log(ratios).mean())):.2f} of SGPR's time; at most half", ratio <= 0.5)
    report.finish()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", default=list(LEAST_LL), choices=list(LEAST_LL))
    parser.add_argument("--no-budget", action="store_true", help="time the default fit instead")
    parser.add_argument("--write", action="store_true", help="replace the file under results/")
    options = parser.parse_args()
    report = Report("large_fit_default" if options.no_budget else "large_fit", options.write)
    if options.no_budget:
        defaults(report, [*options.sets, "power"])
    with Worker() as first, Worker() as second:
        for name in options.sets:
            data = splits(name)[0]
            mine = first(ours, data, 60, "sparse")
            report.row(set=name, model="dkgp", **mine)
            theirs = second(svgp, data, 60)
            report.row(set=name, model="svgp", rmse_ratio=theirs["rmse"] / mine["rmse"], **theirs)
            report.target("a better LL and RMSE than SVGP", mine["ll"] > theirs["ll"] and mine["rmse"] < theirs["rmse"])
            report.target(f"LL at least {LEAST_LL[name]}", mine["ll"] >= LEAST_LL[name])
            report.target("at most 15% over the budget", mine["seconds"] <= 69)
    report.finish()


if __name__ == "__main__":
    main()
