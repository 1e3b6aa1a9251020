"""The GPyTorch and `torch.nn` classes, and the functions, that files rebuild without the caller's help."""

from operator import attrgetter
from typing import Any

import torch
from gpytorch import constraints, kernels, means, priors
from gpytorch.utils import transforms
from torch import nn

from dkgp.storage.registry import register_module

FUNCTIONS = {
    "exp": torch.exp,
    "log": torch.log,
    "sigmoid": torch.sigmoid,
    "softplus": nn.functional.softplus,
    "inv_sigmoid": transforms.inv_sigmoid,
    "inv_softplus": transforms.inv_softplus,
}


def _allow(namespace: Any, names: str, attributes: str = "", **computed: Any) -> None:
    prefix = "torch" if namespace is nn else "gpytorch"
    for name in names.split():
        register_module(f"{prefix}.{name}", getattr(namespace, name), attributes, **computed)


def _has_bias(module: Any) -> bool:
    return module.bias is not None


_TRANSFORMS: dict[str, Any] = {"transform": attrgetter("_transform"), "inv_transform": attrgetter("_inv_transform")}
_allow(constraints, "Positive", **_TRANSFORMS)
_allow(constraints, "GreaterThan", "lower_bound", **_TRANSFORMS)
_allow(constraints, "LessThan", "upper_bound", **_TRANSFORMS)
_allow(constraints, "Interval", "lower_bound upper_bound", **_TRANSFORMS)

_TRANSFORM: dict[str, Any] = {"transform": attrgetter("_transform")}
_allow(priors, "NormalPrior LogNormalPrior", "loc scale", **_TRANSFORM)
_allow(priors, "GammaPrior", "concentration rate", **_TRANSFORM)
_allow(priors, "HalfNormalPrior HalfCauchyPrior HorseshoePrior", "scale", **_TRANSFORM)
_allow(priors, "SmoothedBoxPrior", "a b sigma", **_TRANSFORM)
_allow(priors, "UniformPrior", a=attrgetter("low"), b=attrgetter("high"), **_TRANSFORM)

_allow(means, "ZeroMean ConstantMean")
_allow(means, "LinearMean", input_size=lambda mean: mean.weights.shape[-2], bias=_has_bias)

_allow(kernels, "AdditiveKernel ProductKernel ConstantKernel CosineKernel")
_allow(kernels, "RBFKernel RQKernel LinearKernel", "ard_num_dims")
_allow(kernels, "PeriodicKernel", ard_num_dims=lambda kernel: kernel.ard_num_dims or 1)
_allow(kernels, "MaternKernel", "nu ard_num_dims")
_allow(kernels, "PolynomialKernel", "power")
_allow(kernels, "PiecewisePolynomialKernel", "q ard_num_dims")
_allow(kernels, "SpectralMixtureKernel", "num_mixtures ard_num_dims")
_allow(kernels, "RFFKernel", "num_samples ard_num_dims")
_allow(kernels, "IndexKernel", num_tasks=lambda k: k.covar_factor.shape[-2], rank=lambda k: k.covar_factor.shape[-1])
_allow(kernels, "ScaleKernel", "base_kernel")

_allow(nn, "Sequential ModuleList Identity Tanh Sigmoid ReLU SiLU Mish SELU PReLU Softsign ReLU6 Hardswish")
_allow(nn, "Linear", "in_features out_features", bias=_has_bias)
_allow(
    nn,
    "Conv1d Conv2d",
    "in_channels out_channels kernel_size stride padding dilation groups padding_mode",
    bias=_has_bias,
)
_allow(nn, "BatchNorm1d BatchNorm2d", "num_features eps momentum affine track_running_stats")
_allow(nn, "LayerNorm", "normalized_shape eps elementwise_affine", bias=_has_bias)
_allow(nn, "GroupNorm", "num_groups num_channels eps affine")
_allow(nn, "Embedding", "num_embeddings embedding_dim padding_idx max_norm norm_type")
_allow(nn, "MaxPool1d MaxPool2d", "kernel_size stride padding dilation ceil_mode")
_allow(nn, "AvgPool1d", "kernel_size stride padding ceil_mode count_include_pad")
_allow(nn, "AvgPool2d", "kernel_size stride padding ceil_mode count_include_pad divisor_override")
_allow(nn, "AdaptiveAvgPool1d AdaptiveAvgPool2d", "output_size")
_allow(nn, "Flatten", "start_dim end_dim")
_allow(nn, "Unflatten", "dim unflattened_size")
_allow(nn, "Dropout Dropout2d", "p")
_allow(nn, "LeakyReLU", "negative_slope")
_allow(nn, "ELU CELU", "alpha")
_allow(nn, "Hardtanh", "min_val max_val")
_allow(nn, "GELU", "approximate")
_allow(nn, "Softplus", "beta threshold")
