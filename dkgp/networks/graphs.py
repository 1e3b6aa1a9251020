"""Graphs as rows, and how a network is called on them."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from dkgp._checks import listing
from dkgp.networks.inputs import Arguments, Packed

# As in PyTorch Geometric, these attributes are `None` where a batch lacks them.
_OPTIONAL = "x", "pos", "edge_attr", "edge_weight"


@dataclass(frozen=True, eq=False)
class Graphs(Packed):
    """Graphs, whose nodes and edges lie end to end.

    Attributes:
        parts: The tensors by name. `edge_index` is `(edges, 2)`, and numbers the nodes within each graph.
        levels: What each tensor has an entry for: a `"node"`, an `"edge"` or a `"graph"`. It is empty for one that
            could not be split by graph, and so is not among the parts.
        sizes: How many entries of each level each graph has, on the CPU.
        order: If the caller gave a tuple, the name of each of its places.
    """

    parts: dict[str, Tensor]
    levels: dict[str, str]
    sizes: dict[str, Tensor]
    order: list[str]

    first_axis = None
    remedy = "A row is a graph, so pool the nodes of each. For a label for each node, use a model on a dkgp.Graph."

    def __post_init__(self) -> None:
        totals = {level: int(sizes.sum()) for level, sizes in self.sizes.items()}
        if any(len(part) != totals[self.levels[name]] for name, part in self.parts.items()):
            raise ValueError("The graphs' tensors do not have an entry for each node, edge or graph.")

    def __len__(self) -> int:
        return len(self.sizes["graph"])

    @property
    def extent(self) -> int:
        return int((self.sizes["node"] + self.sizes["edge"]).max()) if len(self) else 1

    @property
    def form(self) -> Any:
        return {name: (part.shape[1:], part.dtype, self.levels[name]) for name, part in self.parts.items()}, self.order

    def tensors(self) -> list[Tensor]:
        return list(self.parts.values())

    def each(self, function: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, parts={name: function(part) for name, part in self.parts.items()})

    def take(self, index: Tensor) -> Self:
        sizes, places = {level: own[index] for level, own in self.sizes.items()}, {}
        for level, own in sizes.items():
            shifts = (starts(self.sizes[level])[index] - starts(own)).repeat_interleave(own)
            places[level] = shifts + torch.arange(len(shifts))
        parts = {name: part[places[self.levels[name]]] for name, part in self.parts.items()}
        return replace(self, parts=parts, sizes=sizes)

    def joined(self, others: Sequence[Self]) -> Self:
        parts = {name: torch.cat([one.parts[name] for one in (self, *others)]) for name in self.parts}
        sizes = {level: torch.cat([one.sizes[level] for one in (self, *others)]) for level in self.sizes}
        return replace(self, parts=parts, sizes=sizes)

    def examples(self, count: int) -> Self:
        """Return the largest graphs, which are the likeliest to pass through every layer."""
        return self.take((self.sizes["node"] + self.sizes["edge"]).argsort(descending=True, stable=True)[:count])

    def arguments(self, network: nn.Module) -> Arguments:
        """Return a tuple's tensors in their order, or those that `forward` names, or else one object that has all."""
        batch, parameters = GraphBatch(self), inspect.signature(network.forward).parameters.values()
        named = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
        needed = [one.name for one in named if one.default is one.empty]
        known = {one.name: batch[one.name] for one in named if one.name in (*self.levels, "batch", *batch.counts)}
        whole = len(needed) <= 1 and len(known.keys() & batch.keys()) <= 1
        if self.order:
            given = tuple(batch[name] for name in self.order)
            return (given,) if len(named) == len(parameters) == 1 else given, {}
        if not named and any(one.kind is one.VAR_KEYWORD for one in parameters):
            return (), dict(batch)
        if whole:
            return (batch,), {}
        unknown = [name for name in needed if name not in known]
        spare = [name for name in ("x", "edge_index", "batch") if name in batch and name not in known]
        if unknown and len(unknown) != len(spare):
            raise ValueError(
                f"network's forward takes {listing(unknown)}, but the graphs have {listing(list(batch))}. "
                "Use the same names in both, or let forward take the whole batch."
            )
        return (), known | {name: batch[own] for name, own in zip(unknown, spare, strict=False)}


class GraphBatch(dict[str, Any]):
    """What a network sees of some graphs: PyTorch Geometric's layout, by key or by attribute.

    Attributes:
        counts: The entries that follow from the others, such as `num_graphs`.
    """

    def __init__(self, graphs: Graphs) -> None:
        edges, nodes = graphs.parts["edge_index"], graphs.sizes["node"]
        offsets = starts(nodes).repeat_interleave(graphs.sizes["edge"]).to(edges)
        batch = torch.repeat_interleave(nodes).to(edges.device)
        super().__init__(graphs.parts, edge_index=(edges.T + offsets).contiguous(), batch=batch)
        counts = {"num_graphs": len(nodes), "batch_size": len(nodes), "num_nodes": len(batch), "num_edges": len(edges)}
        vars(self)["counts"] = counts | {"ptr": nn.functional.pad(nodes.cumsum(0), (1, 0)).to(edges.device)}
        vars(self)["_unclear"] = [name for name, level in graphs.levels.items() if not level]

    def __missing__(self, name: str) -> Any:
        if name in self._unclear and name not in self.counts:
            raise ValueError(
                f"network reads {name!r}, which cannot be split by graph. It needs an entry for each node, edge or "
                "graph, and no indices but edge_index are supported. If it is of nodes or edges, say so in its name."
            )
        return self.counts[name]

    def __getattr__(self, name: str) -> Any:
        if name in self or name in (*vars(self).get("counts", ()), *vars(self).get("_unclear", ())):
            return self[name]
        if name in _OPTIONAL:
            return None
        raise AttributeError(f"The graphs have the tensors {listing(list(self))}, and no {name!r}.")

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def to(self, *_: Any, **__: Any) -> Self:
        """Return the batch, which is on the network's device already."""
        return self


def starts(sizes: Tensor) -> Tensor:
    """Return where each of some runs begins, when they lie end to end."""
    return sizes.cumsum(0) - sizes
