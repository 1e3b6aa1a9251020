"""The NNGP kernel and the NTK of an infinitely wide network, with weight and bias scales that can be fitted."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from dkgp._checks import check_auto, unless_auto
from dkgp.graphs import Graph, NodeMatrix, check_graph
from dkgp.infinite import Activation, Sequential, nodes
from dkgp.infinite.aggregate import require_no_graph
from dkgp.infinite.evaluation import Limit
from dkgp.infinite.layers import Weighted
from dkgp.infinite.network import as_network
from dkgp.kernels.base import LENGTHSCALE_WIDTH, VARIANCE_WIDTH, Columns, Hyperparameter, Kernel, Typical, Values
from dkgp.kernels.network import NetworkKernel
from dkgp.kernels.nodes import MayReadNodes
from dkgp.kernels.summary import DataSummary, by_channel

# Widths of the weak priors around the network's own scales, in natural-log units.
_WEIGHT_WIDTH, _BIAS_WIDTH = 1.0, 2.0
# Standardised inputs are clamped to this size, which keeps their variances finite.
_INPUT_LIMIT = 1e50


class _PerLayer(Hyperparameter):
    def shaped(self, values: Tensor, kernel: Kernel, label: str) -> Tensor:
        count = len(_scales(kernel.architecture)[self.name])
        if values.ndim > 1 or values.numel() not in (1, count):
            raise ValueError(f"{label} must be one number, or one for each of {count} layers, not {values.tolist()}.")
        return values.expand(count)


def _scales(net: Sequential) -> dict[str, list[float]]:
    biases = [layer.bias_std for layer in net.weighted if layer.bias_std]
    return {"weight_std": [layer.weight_std for layer in net.weighted], "bias_std": biases}


class _Infinite(NetworkKernel, MayReadNodes):
    weight_std = _PerLayer()
    bias_std = _PerLayer()
    column_scales = Hyperparameter(per_column=True)
    center: Tensor | None
    scale: Tensor | None
    # Whether a model has had the graph's features standardised.
    standardized: Tensor
    _tangent: ClassVar[bool]
    # The kernel between the graph's nodes, after what it depends on.
    _kept: tuple[Any, NodeMatrix | None] = None, None

    def __init__(
        self,
        net: Sequential,
        input_shape: Sequence[int] | None = None,
        *,
        graph: Graph | None = None,
        n_inducing: int | str = "auto",
        variance: Values = None,
        column_scales: bool | Values = False,
        columns: Columns = None,
        **options: Any,
    ) -> None:
        self.architecture, self.graph, self.n_inducing = as_network(net), graph, n_inducing
        self._check_graph(input_shape is not None, column_scales is not False)
        scales = {name: values for name, values in _scales(self.architecture).items() if values}
        if "bias_std" not in scales:
            others = {name: one for name, one in self.declared.items() if name != "bias_std"}
            self.declared = others  # type: ignore[misc]
        given = {True: None, False: 1.0}[column_scales] if isinstance(column_scales, bool) else column_scales
        super().__init__(input_shape, columns, variance=variance, column_scales=given, **(scales | options))
        if column_scales is False:
            self.raw_column_scales.requires_grad_(False)
        self.register_buffer("center", None)
        self.register_buffer("scale", None)
        self._limits: dict[tuple[int, ...], Limit] = {}
        if self.input_shape is not None:
            self._limit(self.input_shape)
        if graph is not None:
            self.register_buffer("standardized", torch.tensor(False))
            for scale in self.inner_parameters():  # a change in one would need another pass over the whole graph
                scale.requires_grad_(False)

    def _check_graph(self, has_shape: bool, has_column_scales: bool) -> None:
        check_auto(self, "n_inducing")
        if self.graph is None:
            require_no_graph(self.architecture)
            if self.n_inducing != "auto":
                raise ValueError(
                    "n_inducing counts a graph's inducing nodes. Pass graph= too, or give it to the model."
                )
            return
        check_graph(self.graph)
        if has_shape or self.architecture.takes_images:
            raise ValueError("With a graph, each node is a vector. Drop input_shape, and net's layers for images.")
        if has_column_scales:
            raise ValueError("column_scales cannot be used with a graph. Scale the Graph's features instead.")

    @property
    def net(self) -> Sequential:
        """The network with its present scales, which are the fitted ones in a model's `kernel_`."""
        scales = iter(self._variances().sqrt().tolist())

        def rescaled(layer: Any) -> Any:
            if isinstance(layer, Weighted):
                weight_std, bias_std = next(scales)
                return replace(layer, weight_std=weight_std, bias_std=bias_std)  # type: ignore[type-var]
            return layer

        return self.architecture.replacing(rescaled)

    def place(self, data: DataSummary) -> None:
        if self.graph is not None:
            self._check_column(data)
            self.standardized = self.standardized | data.standardize
            return
        self.input_shape = self.input_shape or data.image
        shape = self.shape_of(data.x.shape[1])
        if self.architecture.takes_sequences(shape):
            shape = shape[0], 1, shape[1]
        if self.center is None and data.standardize:
            pooled = len(shape) > 1 and shape != data.image
            center, scale = by_channel(data.x, data.weights, shape) if pooled else (data.center, data.scale)
            self.center, self.scale = center.clone(), scale.clone()

    def typical(self, data: DataSummary, variance: Tensor) -> dict[str, Typical]:
        own, widths = _scales(self.architecture), {"weight_std": _WEIGHT_WIDTH, "bias_std": _BIAS_WIDTH}
        return {name: Typical(variance.new_tensor(own[name]), widths[name]) for name in own if own[name]} | {
            "column_scales": Typical(torch.ones_like(data.scale), LENGTHSCALE_WIDTH),
            "variance": Typical(variance if data.standardize else torch.ones_like(variance), VARIANCE_WIDTH),
        }

    def cost(self, shape: tuple[int, ...]) -> float:
        return self._limit(shape).needs.work if self.graph is None else 0.0  # on a graph, an entry is looked up

    def covariance(self, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        return super().covariance(x1, x2, diag) if self.graph is None else self._looked_up(x1, x2, diag)

    @property
    def rank(self) -> int:
        assert self.graph is not None
        count = self.graph.n_nodes
        return min(count, int(unless_auto(self.n_inducing, nodes.default_points(count, self._tangent))))

    def node_matrix(self) -> NodeMatrix:
        assert self.graph is not None
        standardize, device = bool(self.standardized), self.standardized.device
        key, (known, matrix) = (self._variances().tolist(), self.rank, standardize, device), self._kept
        if matrix is None or key != known:
            matrix = nodes.between_nodes(self.net, self.graph, self._tangent, self.rank, standardize, device)
            self._kept = key, matrix
        return matrix

    def identity(self) -> Iterator[str | Tensor]:
        yield from (*super().identity(), repr(self.architecture))
        probe = torch.linspace(-4, 5, 16, dtype=torch.float64, device="cpu")
        yield from (part.function(probe.clone()) for part in self.architecture.parts() if isinstance(part, Activation))

    def entries(self, x1: Tensor, x2: Tensor | None) -> Tensor:
        limit = self._limit(self.shape_of(x1.shape[-1]))
        return limit(self._inputs(x1), None if x2 is None else self._inputs(x2), self._variances())[-1]

    def extra_repr(self) -> str:
        layers = " ".join(type(layer).__name__ for layer in self.architecture.parts())
        where = "" if self.graph is None else f" on {self.graph!r}"
        return f"<{layers}>{where}, {super().extra_repr()}"

    def _limit(self, shape: tuple[int, ...]) -> Limit:
        if shape not in self._limits:
            seen = shape if self.architecture.takes_images else (math.prod(shape),)
            self._limits[shape] = self.architecture.limit(seen, self._tangent)
        return self._limits[shape]

    def _inputs(self, x: Tensor) -> Tensor:
        if self.center is not None and self.scale is not None:
            x = ((x - self.center) / self.scale).clamp(-_INPUT_LIMIT, _INPUT_LIMIT)
        return x * self.column_scales

    def _variances(self) -> Tensor:
        """The weight and bias variances of each weighted layer, `(layers, 2)`."""
        weights = self.weight_std
        biased = [i for i, layer in enumerate(self.architecture.weighted) if layer.bias_std]
        biases = torch.zeros_like(weights)
        if biased:
            biases = biases.index_copy(0, torch.tensor(biased, device=weights.device), self.bias_std)
        return torch.stack([weights, biases], 1).square()


class NNGP(_Infinite):
    """The NNGP kernel: the covariance of an infinitely wide network with random weights (Neal 1996; Lee et al. 2018).

    Used alone, it equals the first of `net.kernels`. In a model it sees inputs standardised by column, or by channel
    for images and sequences, unless `standardize=False`. Fitting changes `weight_std`, with a value for each layer with
    weights, and `bias_std`, with one for each that has a bias. The attribute `net` is the network with those values.

    Args:
        net: An `infinite.Sequential`. Its scales are where fitting starts.
        input_shape: Each flat row's `(channels, height, width)` or `(channels, length)`. An estimator fills it in.
        graph: A `dkgp.Graph`, for a `net` with `Aggregate` layers. The kernel then reads one column of node numbers,
            and the network sees those nodes' features. Fitting changes only `variance`.
        n_inducing: With a graph, the number of inducing nodes in a Nyström approximation; that of all its nodes is
            exact. `"auto"` is exact up to 5,000 nodes, and then takes 1,024, or fewer on a very large graph.
        variance: The output scale. `None` is 1 alone or with `standardize=False`, and otherwise the target's variance.
        column_scales: `True` also fits a factor for each input column (ARD). Numbers are where those factors start;
            outside dkgp's models, give one for each column.
        columns: The columns to read, by name or by position. `None` is all of them.
        **options: `fixed`, to hold parameters; `<parameter>_prior` and `<parameter>_constraint`. See `Kernel`.
    """

    _tangent = False


class NTK(_Infinite):
    """The neural tangent kernel of an infinitely wide network (Jacot, Gabriel & Hongler 2018).

    Used alone, it equals the second of `net.kernels`. In a model it sees standardised inputs, unless
    `standardize=False`, and fitting changes each layer's `weight_std` and `bias_std`. With a ReLU it has a cusp where
    two points coincide, and there the singular factor of its derivative counts as zero.

    Args:
        net: An `infinite.Sequential`. Its scales are where fitting starts.
        input_shape: Each flat row's `(channels, height, width)` or `(channels, length)`. An estimator fills it in.
        graph: A `dkgp.Graph`, for a `net` with `Aggregate` layers. The kernel then reads one column of node numbers,
            and the network sees those nodes' features. Fitting changes only `variance`.
        n_inducing: With a graph, the number of inducing nodes in a Nyström approximation; that of all its nodes is
            exact. `"auto"` is exact up to 5,000 nodes, and then takes 1,024, or fewer on a very large graph.
        variance: The output scale. `None` is 1 alone or with `standardize=False`, and otherwise the target's variance.
        column_scales: `True` also fits a factor for each input column (ARD). Numbers are where those factors start;
            outside dkgp's models, give one for each column.
        columns: The columns to read, by name or by position. `None` is all of them.
        **options: `fixed`, to hold parameters; `<parameter>_prior` and `<parameter>_constraint`. See `Kernel`.
    """

    _tangent = True
