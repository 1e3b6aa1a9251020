"""GPyTorch's doubly stochastic deep GP, set up as in its documentation, with an inducing set for each hidden output."""

from collections.abc import Callable

import gpytorch
import torch
from gpytorch.models.deep_gps import DeepGP, DeepGPLayer


class Layer(DeepGPLayer):
    def __init__(self, inputs: int, outputs: int | None, points: int) -> None:
        batch = torch.Size([] if outputs is None else [outputs])
        law = gpytorch.variational.CholeskyVariationalDistribution(points, batch_shape=batch)
        super().__init__(
            gpytorch.variational.VariationalStrategy(self, torch.randn(*batch, points, inputs), law), inputs, outputs
        )
        self.mean = gpytorch.means.ConstantMean() if outputs is None else gpytorch.means.LinearMean(inputs)
        base = gpytorch.kernels.RBFKernel(batch_shape=batch, ard_num_dims=inputs)
        self.kernel = gpytorch.kernels.ScaleKernel(base, batch_shape=batch)

    def forward(self, x: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


class Model(DeepGP):
    def __init__(self, width: int, depth: int, points: int) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(Layer(width, width if i < depth - 1 else None, points) for i in range(depth))
        self.likelihood = gpytorch.likelihoods.GaussianLikelihood()

    def forward(self, x: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
        for layer in self.layers:
            x = layer(x)
        return x


def stepper(x: torch.Tensor, y: torch.Tensor, depth: int, points: int, samples: int) -> Callable[[int], None]:
    """A function that takes some steps of Adam on all the rows, which it standardises."""
    x, y = (x - x.mean(0)) / x.std(0), (y - y.mean()) / y.std()
    model = Model(x.shape[1], depth, points).double()
    bound = gpytorch.mlls.DeepApproximateMLL(gpytorch.mlls.VariationalELBO(model.likelihood, model, len(x)))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    def steps(count: int) -> None:
        for _ in range(count):
            with gpytorch.settings.num_likelihood_samples(samples):
                optimizer.zero_grad()
                (-bound(model(x), y)).backward()
                optimizer.step()

    return steps
