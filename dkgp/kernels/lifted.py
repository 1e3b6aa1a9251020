"""The base of the kernels whose inputs are a point, followed by codes that say how a row sees the function."""

from collections.abc import Callable

import gpytorch
import torch
from torch import Tensor
from torch.nn import Parameter

from dkgp.kernels.base import Kernel, Typical
from dkgp.kernels.summary import DataSummary

# Suits a kernel to some columns and to a variance, and returns it. The dict has, by a hyperparameter's name, the widths
# of any weak priors that are not to be the usual ones.
Adapt = Callable[[gpytorch.kernels.Kernel, DataSummary, Tensor, dict[str, float]], gpytorch.kernels.Kernel]
# A raw parameter, and the mean and the standard deviation of its normal prior.
Prior = tuple[Parameter, Tensor, Tensor | float]
# A simulator may be very smooth and all but ignore some columns, so these weak priors are wider than usual. It often
# has no noise at all.
SIMULATOR_WIDTHS = {"lengthscale": 5.0, "variance": 8.0}
SIMULATOR_NOISE = Typical(torch.tensor(1e-4, dtype=torch.float64), 5.0)


class LiftedKernel(Kernel):
    """A kernel that is built from kernels on the points, which it suits to the data itself."""

    # The weak prior on the noise variance, as a share of the targets' variance, if the usual one does not suit.
    typical_noise: Typical | None = None

    def adapt_parts(self, adapt: Adapt, data: DataSummary, variance: Tensor) -> list[Prior]:
        """Adapt the kernels on the points. Return the priors of its own parameters."""
        raise NotImplementedError
