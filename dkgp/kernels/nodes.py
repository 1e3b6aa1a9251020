"""Kernels whose one column holds the numbers of a graph's nodes. Those are names, with no order and no distance."""

from typing import Any

import torch
from torch import Tensor

from dkgp.graphs import Graph, NodeMatrix
from dkgp.kernels.base import Kernel
from dkgp.kernels.summary import DataSummary


class MayReadNodes(Kernel):
    """A kernel that, if it has a `graph`, is `variance` times a fixed matrix between that graph's nodes."""

    graph: Graph | None = None
    _has_column_terms = False

    @property
    def rank(self) -> int:
        """The rank of that matrix, less any diagonal term: the number of its inducing nodes, or else of all."""
        raise NotImplementedError

    def node_matrix(self) -> NodeMatrix:
        """Return the kernel between all the graph's nodes, without its variance."""
        raise NotImplementedError

    def nodes(self, x: Tensor) -> Tensor:
        """Return the node numbers `(..., n)` in the kernel's own column `x` `(..., n, 1)`, or refuse it."""
        assert self.graph is not None
        return self.graph._nodes(x)

    def _check_column(self, data: DataSummary) -> None:
        """Refuse training `data` whose column a table's encoder has recoded, or which names no node."""
        if any(column.kind != "number" or column.is_date for column in data.columns):
            raise ValueError(
                "A model on a graph reads node numbers, but X has categories, text, dates or missing cells. Pass "
                "whole numbers, which are rows of the Graph's features."
            )
        self.nodes(data.x)

    def _looked_up(self, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        """Look up `covariance`, with its arguments `x1`, `x2` and `diag`."""
        first, second = self.nodes(x1), self.nodes(x2)
        return self.variance * self.node_matrix().between(first, second, diag)


def node_kernels(kernel: Any) -> list[MayReadNodes]:
    """Return the parts of a kernel, which may be `None`, that read node numbers."""
    parts = kernel.modules() if isinstance(kernel, torch.nn.Module) else ()
    return [part for part in parts if isinstance(part, MayReadNodes) and part.graph is not None]


def at_nodes(kernel: Any, x: Tensor) -> Tensor:
    """Return made-up inputs `x` `(n, d)`, with each number that the kernel reads as a node moved to the nearest one."""
    for part in node_kernels(kernel):
        assert part.graph is not None
        x, column = x.clone(), slice(None) if part.column_index is None else part.column_index
        x[:, column] = x[:, column].round().clamp(0, part.graph.n_nodes - 1)
    return x
