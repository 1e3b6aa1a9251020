"""Infinitely wide networks: their NNGP kernels and NTKs, their training dynamics, and their finite counterparts."""

from dkgp.infinite.activations import GELU, Abs, Activation, Erf, LeakyReLU, ReLU, SiLU, Sin, Tanh
from dkgp.infinite.aggregate import Aggregate
from dkgp.infinite.attention import Attention
from dkgp.infinite.concat import Concat
from dkgp.infinite.conversion import from_module
from dkgp.infinite.dropout import Dropout
from dkgp.infinite.dynamics import predict_trained
from dkgp.infinite.layers import AvgPool, Conv, Conv1d, Dense, Flatten, GlobalAvgPool, LayerNorm
from dkgp.infinite.network import Residual, Sequential

__all__ = [
    "GELU",
    "Abs",
    "Activation",
    "Aggregate",
    "Attention",
    "AvgPool",
    "Concat",
    "Conv",
    "Conv1d",
    "Dense",
    "Dropout",
    "Erf",
    "Flatten",
    "GlobalAvgPool",
    "LayerNorm",
    "LeakyReLU",
    "ReLU",
    "Residual",
    "Sequential",
    "SiLU",
    "Sin",
    "Tanh",
    "from_module",
    "predict_trained",
]
