"""What deep kernel learning is compared with: a bare network, an ensemble of five, and GPyTorch's recipe."""

import time
from collections.abc import Callable, Iterator

import gpytorch
import numpy as np
import torch
from common import Split
from torch import nn

from dkgp.models import residual_mlp

RATE, DECAY, BATCH = 4e-3, 0.05, 256


def batches(rows: int, size: int) -> Iterator[torch.Tensor]:
    while True:
        yield from torch.randperm(rows).split(size)[: rows // size]


def descend(optimizer: torch.optim.Optimizer, loss: Callable, rows: int, seconds: float, size: int = BATCH) -> int:
    """Step until the time is up, with step sizes that fall linearly to zero. Gives the number of steps."""
    rates, began = [group["lr"] for group in optimizer.param_groups], time.perf_counter()
    for step, batch in enumerate(batches(rows, size)):
        if (spent := (time.perf_counter() - began) / seconds) >= 1:
            return step
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * (1 - spent)
        optimizer.zero_grad()
        loss(batch).backward()
        optimizer.step()
    return 0


def standardized(data: Split) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Shuffled training inputs and targets, and the test inputs."""
    torch.manual_seed(0)
    center, scale = data.x_train.mean(0), np.where(data.x_train.std(0) > 0, data.x_train.std(0), 1)
    x, x_test = (torch.tensor((part - center) / scale).float() for part in (data.x_train, data.x_test))
    y, order = torch.tensor((data.y_train - data.y_train.mean()) / data.y_train.std()).float(), torch.randperm(len(x))
    return x[order], y[order], x_test


def train_bare(x: torch.Tensor, y: torch.Tensor, seconds: float) -> tuple[nn.Module, int]:
    network = residual_mlp(x.shape[1], 1)
    optimizer = torch.optim.AdamW(network.parameters(), RATE, weight_decay=DECAY, fused=True)
    return network, descend(optimizer, lambda i: nn.functional.mse_loss(network(x[i])[:, 0], y[i]), len(x), seconds)


def networks(data: Split, seconds: float, members: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The members' mean, and their variance plus the one noise level that suits a held-out twentieth best."""
    x, y, x_test = standardized(data)
    held = len(x) // 20
    trained = [train_bare(x[held:], y[held:], seconds / members)[0] for _ in range(members)]
    with torch.no_grad():
        own, test = (torch.stack([network(part)[:, 0] for network in trained]) for part in (x[:held], x_test))
    errors = (own.mean(0) - y[:held]).square()
    noises = errors.mean() * torch.logspace(-4, 0, 200)
    variances = own.var(0, correction=0) + noises[:, None]
    return test.mean(0), test.var(0, correction=0) + noises[(errors / variances + variances.log()).sum(1).argmin()]


class Recipe(gpytorch.models.ApproximateGP):
    """The network, its features scaled into [-1, 1], and an RBF SVGP with 128 learned points, in float32."""

    def __init__(self, x: torch.Tensor) -> None:
        network, bounds = residual_mlp(x.shape[1]), gpytorch.utils.grid.ScaleToBounds(-1.0, 1.0)
        q = gpytorch.variational.CholeskyVariationalDistribution(128)
        super().__init__(gpytorch.variational.VariationalStrategy(self, bounds(network(x[:128]).detach()), q))
        self.network, self.bounds, self.likelihood = network, bounds, gpytorch.likelihoods.GaussianLikelihood()
        self.mean = gpytorch.means.ConstantMean()
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())
        self.kernel.base_kernel.lengthscale = 2.0

    def forward(self, z: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean(z), self.kernel(z))

    def latent(self, x: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
        return self(self.bounds(self.network(x)))


def train_recipe(x: torch.Tensor, y: torch.Tensor, seconds: float) -> tuple[Recipe, int]:
    model = Recipe(x)
    bound = gpytorch.mlls.VariationalELBO(model.likelihood, model, len(x))
    others = [p for name, p in model.named_parameters() if not name.startswith("network.")]
    groups = [{"params": model.network.parameters(), "weight_decay": DECAY}, {"params": others, "lr": 0.01}]
    optimizer = torch.optim.AdamW(groups, RATE, weight_decay=0, fused=True)
    return model, descend(optimizer, lambda i: -bound(model.latent(x[i]), y[i]), len(x), seconds)


def recipe(data: Split, seconds: float) -> tuple[torch.Tensor, torch.Tensor]:
    """The predictive mean and variance of GPyTorch's deep kernel."""
    x, y, x_test = standardized(data)
    model = train_recipe(x, y, seconds)[0].eval()
    with torch.no_grad():
        predictive = model.likelihood(model.latent(x_test))
        return predictive.mean, predictive.variance
