"""The network that deep kernel learning starts from: a checked copy of the caller's, or a default one."""

from collections.abc import Sequence
from typing import Any

import gpytorch
import torch
from torch import Tensor, nn

from dkgp import kernels
from dkgp._state import seeded
from dkgp.kernels import DeepKernel
from dkgp.kernels.stationary import is_radial
from dkgp.kernels.summary import Column, DataSummary
from dkgp.models import residual_cnn, residual_mlp
from dkgp.models.deep import backbone
from dkgp.networks import copy_of
from dkgp.networks.pooled import TOKENS, Pooled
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
        network, shape = _pooled(network.to(context.device, precision), x, context.columns)
        kernel = DeepKernel(network, kernels.RBF(), input_shape=shape)
        if not isinstance(network, Pooled):
            backbone.place(kernel, x, table, standardize)
        backbone.try_out(kernel, x)
    return kernel


def _pooled(network: nn.Module, x: Tensor, columns: Sequence[Column]) -> tuple[nn.Module, Sequence[int]]:
    """Wrap a network that takes named inputs, and return it with the shape of a row. A dict's may have any length."""
    if x.ndim > 2 and columns:
        names, shapes = [str(one.name) for one in columns], [one.image or () for one in columns]
        return Pooled(network, names, shapes, [one.kind == "token" for one in columns]), (-1, x.shape[2])
    if isinstance(name := getattr(network, "main_input_name", None), str):  # a Hugging Face model, and its one input
        if name == TOKENS and (x.ndim > 2 or (x != x.round()).any()):
            raise ValueError("network takes tokens, but X is no matrix of whole numbers. Pass its tokenizer's result.")
        return Pooled(network, [name], [x.shape[2:]], [name == TOKENS]), x.shape[1:]
    return network, x.shape[1:]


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
