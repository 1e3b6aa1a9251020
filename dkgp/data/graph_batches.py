"""Reading a batch of graphs: an object like PyTorch Geometric's, a dict, or a tuple."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dkgp._checks import off_mps
from dkgp.networks.graphs import Graphs, starts

TARGET_KEYS = "y", "labels", "label"
_OF_NODES = "x", "pos", "z"


def graph_fields(item: Any) -> dict[str, Any] | None:
    """Return what a batch of graphs holds, by name; or `None` if it is no such batch."""
    item = item._asdict() if hasattr(item, "_asdict") else item
    if isinstance(item, Mapping):
        lengths = {value.shape[:1] for value in item.values() if isinstance(value, Tensor | np.ndarray)}
        has_edges = getattr(item.get("edge_index"), "ndim", 0) == 2
        return dict(item) if has_edges and (len(lengths) > 1 or ("batch" in item and lengths == {(2,)})) else None
    if isinstance(item, tuple | list):
        return _named(item)
    if isinstance(item, torch.utils.data.Dataset):  # it may offer its graphs' attributes too
        return None
    if hasattr(item, "edge_types"):
        raise TypeError("Heterogeneous graphs are not supported. Convert them with to_homogeneous().")
    if all(not isinstance(getattr(item, name, None), Tensor) for name in ("edge_index", "batch", "pos")):
        return None
    listed = item.keys() if callable(getattr(item, "keys", None)) else getattr(item, "__dict__", ())
    names = *listed, *_OF_NODES, "edge_index", "edge_attr", "batch", "y"
    return {name: value for name in names if (value := getattr(item, name, None)) is not None}


def is_positional(item: Any) -> bool:
    """Return whether a batch is a list, or a tuple whose places have no names."""
    return isinstance(item, tuple | list) and not hasattr(item, "_asdict")


def _named(item: Any) -> dict[str, Any] | None:
    """Name the places of `(x, edge_index, ..., batch, ...)`. Those between the two are likely of edges."""
    if not 3 <= len(item) <= 8 or not all(isinstance(one, Tensor | np.ndarray | int) for one in item):
        return None
    shapes: list[Any] = [np.shape(one) if _is_whole(one) else () for one in item]
    edges = next((i for i, shape in enumerate(shapes) if i and len(shape) == 2 and shape[0] == 2), None)
    if edges is None or np.ndim(item[0]) == 0:
        return None
    of_nodes = [i for i, shape in enumerate(shapes) if i and shape == (len(item[0]),)]
    batch = next((i for i in of_nodes if not item[i][:1].any() and (item[i][1:] >= item[i][:-1]).all()), None)
    if batch is None and not of_nodes:
        return None
    batch = of_nodes[-1] if batch is None else batch
    names = [f"edge_input_{i}" if edges < i < batch else f"input_{i}" for i in range(len(item))]
    names = ["num_graphs" if isinstance(one, int) else name for name, one in zip(names, item, strict=True)]
    names[0], names[edges], names[batch] = "x", "edge_index", "batch"
    return dict(zip(names, item, strict=True))


def _is_whole(value: Any) -> bool:
    return (
        value.dtype in (torch.int32, torch.int64) if isinstance(value, Tensor) else np.asarray(value).dtype.kind == "i"
    )


def read_graphs(item: Any, like: Graphs | None = None) -> Graphs | None:
    """Return a batch's graphs without their targets, or `None` if it is no batch of graphs.

    Args:
        item: The batch. Without a `batch` vector it is one graph.
        like: Earlier graphs, which settle whether a tensor is of nodes or of edges where there are as many of each.
    """
    if (fields := graph_fields(item)) is None:
        return None
    arrays = {name: value for name, value in fields.items() if isinstance(value, Tensor | np.ndarray) and value.ndim}
    given = {name: off_mps(torch.as_tensor(value)) for name, value in arrays.items() if name not in TARGET_KEYS}
    edges = given.pop("edge_index", torch.zeros(2, 0, dtype=torch.long))
    owners = _owners(given.pop("batch", None), given, fields.get("num_nodes"), edges)
    nodes, of_edges = owners.bincount(), _edge_owners(edges.cpu(), owners)
    sizes = {"node": nodes, "edge": of_edges.bincount(minlength=len(nodes)), "graph": torch.ones_like(nodes)}
    orders = {
        "node": owners.argsort(stable=True),
        "edge": of_edges.argsort(stable=True),
        "graph": torch.arange(len(nodes)),
    }
    within = orders["node"].argsort() - starts(nodes)[owners]
    lengths, alike = {level: len(order) for level, order in orders.items()}, owners.equal(of_edges)
    levels = {name: _level(name, len(part), lengths, alike, like) for name, part in given.items()}
    given["edge_index"], levels["edge_index"] = within.to(edges)[edges.T], "edge"
    parts = {name: given[name][orders[level]] for name, level in levels.items() if level}
    order = list(fields) if is_positional(item) else []
    if odd := next((name for name in arrays if name in (*order, *_OF_NODES) and name not in (*parts, "batch")), None):
        raise ValueError(
            f"The graphs' {odd} has shape {tuple(arrays[odd].shape)}, but there are {lengths['graph']} graphs of "
            f"{lengths['node']} nodes and {lengths['edge']} edges in all. Give it an entry for each."
        )
    return Graphs(parts, levels, sizes, order)


def _owners(batch: Tensor | None, given: dict[str, Tensor], count: Any, edges: Tensor) -> Tensor:
    """Return the graph of each node, on the CPU."""
    if batch is None:
        first = next((len(given[name]) for name in _OF_NODES if name in given), count)
        batch = torch.zeros(int(edges.max()) + 1 if first is None else int(first), dtype=torch.long)
    numbers = batch.unique().cpu()
    if batch.ndim != 1 or not _is_whole(batch) or not numbers.long().equal(torch.arange(len(numbers))):
        raise ValueError(
            "batch must be a vector of integers that gives each node's graph, from 0 and with no graph left empty; "
            f"but it has shape {tuple(batch.shape)} and the values {numbers[:8].tolist()}. Number the graphs anew."
        )
    return batch.cpu().long()


def _edge_owners(edges: Tensor, owners: Tensor) -> Tensor:
    """Return the graph of each edge."""
    if edges.ndim != 2 or len(edges) != 2 or not _is_whole(edges):
        raise ValueError(
            f"edge_index must hold integers of shape (2, edges), not {edges.dtype} of shape {tuple(edges.shape)}. "
            "For a list of pairs, pass its transpose."
        )
    if (outside := (edges < 0) | (edges >= len(owners))).any():
        raise ValueError(
            f"edge_index names node {edges[outside][0].item()}, but the batch has {len(owners)} nodes. "
            "Number them from 0, through all the graphs of a batch."
        )
    first, second = owners[edges]
    if (across := first != second).any():
        raise ValueError(
            f"edge_index joins graph {first[across][0].item()} to graph {second[across][0].item()}. Add to each "
            "graph's edges the number of nodes that come before it in the batch."
        )
    return first


def _level(name: str, length: int, lengths: dict[str, int], alike: bool, like: Graphs | None) -> str:
    """Return what a tensor has an entry for, or "" if that is unclear. If `alike`, nodes and edges split equally."""
    if "index" in name or name.endswith(("ptr", "_batch")) or name == "face":  # these count through the whole batch
        return ""
    fitting = [level for level in (["node"] if name in _OF_NODES else lengths) if lengths[level] == length]
    hints = ["" if like is None else like.levels.get(name), *(level for level in ("edge", "node") if level in name)]
    is_clear = alike or not {"node", "edge"} <= set(fitting)
    return next((level for level in (*hints, *(fitting if is_clear else ())) if level in fitting), "")
