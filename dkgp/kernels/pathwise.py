"""Random features for BoTorch's pathwise sampler, for its models that hold dkgp's kernels. This imports BoTorch."""

from typing import Any

import gpytorch
import torch
from botorch.sampling.pathwise.features.generators import GenKernelFeatures
from botorch.sampling.pathwise.features.maps import FeatureMap
from gpytorch.kernels import AdditiveKernel, ProductKernel
from torch import Tensor, nn

from dkgp._checks import listing
from dkgp.kernels.base import Kernel
from dkgp.kernels.features import global_features
from dkgp.kernels.sums import Sum


class _Map(FeatureMap):
    """Random Fourier features, or a linear kernel's own. Each term of a sum has `num_outputs` of them."""

    def __init__(self, kernel: gpytorch.kernels.Kernel, num_inputs: int, num_outputs: int, **_: Any) -> None:
        super().__init__()
        like = next(kernel.parameters(), torch.zeros((), dtype=torch.float64))
        origin = torch.zeros(1, num_inputs, dtype=torch.float64, device=like.device)
        # BoTorch's callers seed their paths through torch's global generator.
        generator = torch.Generator().manual_seed(int(torch.randint(2**62, ())))
        with torch.no_grad():
            found = global_features(kernel, origin, generator, max(1, num_outputs // 2))
            if found is None:
                names = [type(part).__name__ for part in kernel.modules() if isinstance(part, gpytorch.kernels.Kernel)]
                raise NotImplementedError(
                    f"BoTorch needs random features to draw paths, and one of {listing(names)} has none. Fit "
                    "dkgp.GPRegressor with that kernel, and draw from dkgp.bo.as_botorch(regressor)."
                )
            self._map, self.num_outputs = found.map, found.map(origin).shape[-1]
        # Around a ScaleKernel, BoTorch chains more transforms onto these.
        self.batch_shape, self.input_transform, self.output_transform = torch.Size(), nn.Identity(), nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self._map(x.double()).to(x.dtype)


def _of_combination(kernel: gpytorch.kernels.Kernel, **options: Any) -> _Map:
    if not any(isinstance(part, Kernel) for part in kernel.modules()):
        raise NotImplementedError(f"BoTorch has no features for {type(kernel).__name__}.")
    return _Map(kernel, **options)


GenKernelFeatures.add((Kernel,), _Map)
for _combination in Sum, AdditiveKernel, ProductKernel:
    if GenKernelFeatures.dispatch(_combination) is None:
        GenKernelFeatures.add((_combination,), _of_combination)
