"""The network that deep kernel learning starts from: a checked copy of the caller's, or a default one."""

from typing import Any

import gpytorch
import torch
from torch import Tensor, nn

from dkgp import kernels
from dkgp._state import seeded
from dkgp.kernels import DeepKernel
from dkgp.kernels.stationary import is_radial
from dkgp.kernels.summary import DataSummary
from dkgp.models import residual_cnn, residual_mlp
from dkgp.models.deep import backbone
from dkgp.networks import copy_of
from dkgp.training import FitContext

# Features for a base kernel whose cost and difficulty grow with its columns, such as a spectral mixture.
_FEW_FEATURES = 2


def check_network(network: Any) -> None:
    """Refuse anything but `None` or a module."""
    if network is not None and not isinstance(network, nn.Module):
        hint = "Call the class to make one." if isinstance(network, type) else "Wrap a function in one."
        raise TypeError(f"network must be a torch.nn.Module or None, not {network!r}. {hint}")
    if isinstance(network, gpytorch.kernels.Kernel):
        raise TypeError("network, the first argument, is a kernel. Pass that as kernel=...")


def starting_network(
    given: nn.Module | None, base: Any, x: Tensor, table: DataSummary | None, standardize: bool, context: FitContext
) -> DeepKernel:
    """Return the network and the scaling of its inputs, held in a `DeepKernel` whose base is set later."""
    with seeded(context.seed):
        network = _default_network(x, base) if given is None else copy_of(given)
        coarse = any(p.dtype in (torch.float16, torch.bfloat16) for p in network.parameters())
        precision = context.dtype or (torch.float32 if coarse else None)
        kernel = DeepKernel(network.to(context.device, precision), kernels.RBF(), input_shape=x.shape[1:])
        backbone.place(kernel, x, table, standardize)
        backbone.try_out(kernel, x)
    return kernel


def _default_network(x: Tensor, base: gpytorch.kernels.Kernel | None) -> nn.Module:
    features = None if base is None else _features_for(base)
    if x.ndim > 4:
        raise ValueError(
            f"X has shape {tuple(x.shape)}, but default networks take only tables and 2D images. Pass a network."
        )
    return residual_cnn(tuple(x.shape[1:]), features) if x.ndim > 2 else residual_mlp(x.shape[1], features or 16)


def _features_for(base: gpytorch.kernels.Kernel) -> int | None:
    """Return as many features as the caller's kernel has values for, or `None` if any number is cheap."""
    widths = [part.ard_num_dims or 1 for part in base.modules() if isinstance(part, gpytorch.kernels.Kernel)]
    for part in base.modules():
        if isinstance(part, kernels.Kernel):
            widths += [getattr(part, name).shape[-1] for name, one in part.declared.items() if one.per_column]
            widths += [key + 1 for key in part.columns or [] if isinstance(key, int)]
    return max(widths) if max(widths) > 1 else None if is_radial(base) else _FEW_FEATURES
