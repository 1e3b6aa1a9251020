"""On a GPU, beside GPyTorch with KeOps: a kernel product, an exact fit and a deep kernel epoch.

python benchmarks/gpu.py [--device cuda] [--toy] [--write]
"""

import argparse
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from common import Report, Worker
from scaling import problem

ROWS, TOY_ROWS = {"product": 200_000, "exact": 10_000, "deep": 500_000}, {"product": 300, "exact": 60, "deep": 1024}
BATCH, PEER_STEPS = 512, 50

Work = Callable[[], torch.Tensor]


def matern() -> Any:
    """GPyTorch's KeOps kernel. It is dense below a size, and so needs no compiler for a toy."""
    import gpytorch

    return gpytorch.kernels.keops.MaternKernel(ard_num_dims=8)


def product(ours: bool, x: torch.Tensor, y: torch.Tensor, query: torch.Tensor) -> Work:
    """Matérn-5/2 times one vector, in float32."""
    import dkgp

    kernel = dkgp.kernels.Matern(lengthscale=1.0) if ours else matern().initialize(lengthscale=1.0)
    kernel, x, vector = kernel.to(x.device).requires_grad_(False), x.float(), y.float()[:, None]
    return lambda: (dkgp.kernels.matrix_free(kernel, x) if ours else kernel(x)) @ vector / len(x)


def exact(ours: bool, x: torch.Tensor, y: torch.Tensor, query: torch.Tensor) -> Work:
    """A whole fit and its means, in float64. The peer takes the 50 Adam steps of its tutorials."""
    import gpytorch

    import dkgp

    class Peer(gpytorch.models.ExactGP):
        def __init__(self) -> None:
            super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
            self.mean, self.kernel = gpytorch.means.ConstantMean(), gpytorch.kernels.ScaleKernel(matern())

        def forward(self, x: torch.Tensor) -> Any:
            return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    def peer() -> torch.Tensor:
        model = Peer().to(x)
        evidence = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        for _ in range(PEER_STEPS):
            optimizer.zero_grad()
            (-evidence(model(x), y)).backward()
            optimizer.step()
        with torch.no_grad(), gpytorch.settings.skip_posterior_variances():
            return model.eval()(query).mean

    own = dkgp.GPRegressor(inference="exact", device=x.device, verbose=False)
    return (lambda: own.fit(x, y).posterior_.mean(query)) if ours else peer


def deep(ours: bool, x: torch.Tensor, y: torch.Tensor, query: torch.Tensor) -> Work:
    """One epoch of the default network under 128 inducing points, in float32."""
    import gpytorch
    from deep_peers import Recipe

    import dkgp

    x, steps = (x - 0.5).float() * 3.5, len(x) // BATCH
    model = dkgp.models.DeepKernelGP.for_data(dkgp.models.residual_mlp(8).to(x.device), x, y)
    recipe = Recipe(x.cpu()).to(x.device)
    bound = gpytorch.mlls.VariationalELBO(recipe.likelihood, recipe, len(x))
    optimizer = torch.optim.AdamW(recipe.parameters(), 4e-3, fused=True)

    def peer() -> torch.Tensor:
        for rows in torch.randperm(len(x), device=x.device).split(BATCH)[:steps]:
            optimizer.zero_grad()
            (loss := -bound(recipe.latent(x[rows]), y[rows].float())).backward()
            optimizer.step()
        return loss.detach()

    options: dict[str, Any] = {"max_iter": steps, "batch_size": BATCH, "learning_rate": 4e-3, "verbose": False}
    return (lambda: torch.tensor(dkgp.train(model, (x, y), **options).loss[-1])) if ours else peer


def timed(task: Any, ours: bool, rows: int, device: str, repeats: int) -> tuple[float, np.ndarray]:
    """The median seconds after a warm-up, and the result. Reading that waits for the GPU."""
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    (x, _, y), query = problem(rows, 0), problem(200, 1)[0]
    work, seconds = task(ours, *(torch.from_numpy(one).to(device) for one in (x, y, query))), []
    for _ in range(1 + repeats):
        began = time.perf_counter()
        result = work().cpu().numpy()
        seconds.append(time.perf_counter() - began)
    return float(np.median(seconds[1:])), result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to check that it runs")
    parser.add_argument("--write", action="store_true", help="replace the file under results/")
    options = parser.parse_args()
    on_gpu = options.device.startswith("cuda")
    if on_gpu and not torch.cuda.is_available():
        parser.error("there is no CUDA GPU. To check the script itself, pass --device cpu --toy.")
    if options.write and (options.toy or not on_gpu):
        parser.error("--write keeps only figures from a GPU, at full size.")
    report, truth = Report("gpu", options.write), problem(200, 1)[1]
    report.content["machine"]["gpu"] = torch.cuda.get_device_name(options.device) if on_gpu else None
    with Worker() as first, Worker() as second:
        for task in product, exact, deep:
            rows, repeats = (TOY_ROWS[task.__name__], 1) if options.toy else (ROWS[task.__name__], 3)
            (own, found), (other, expected) = (
                side(timed, task, side is first, rows, options.device, repeats) for side in (first, second)
            )
            report.row(task=task.__name__, rows=rows, seconds_dkgp=own, seconds_gpytorch=other, speed_up=other / own)
            if task is product:
                report.target("the products agree", np.allclose(found, expected, rtol=1e-3))
            elif task is exact:
                errors = [np.sqrt(np.mean((mean - truth) ** 2)) for mean in (found, expected)]
                report.target(f"an RMSE of {errors[0]:.3g}, beside {errors[1]:.3g}", errors[0] < 1.2 * errors[1])
            else:
                report.target("both losses are finite", np.isfinite([found, expected]).all())
    report.finish()


if __name__ == "__main__":
    main()
