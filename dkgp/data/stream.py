"""The caller's tensors or loader, as batches that can be read again."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dkgp._checks import check_finite, listing, off_mps
from dkgp.data.graph_batches import TARGET_KEYS, graph_fields, is_positional, read_graphs
from dkgp.data.sharded import Sharded
from dkgp.networks import inputs
from dkgp.networks.graphs import Graphs
from dkgp.networks.inputs import Inputs, Packed
from dkgp.networks.tokens import Tokens
from dkgp.predictive.labels import is_missing
from dkgp.runtime import ranks
from dkgp.storage import digest

LABEL_KEYS = ("labels", "label")


class Batch(NamedTuple):
    """Rows in the caller's units, with any weights `(n,)` and known noise variances `(n, c)`."""

    x: Inputs
    y: Tensor
    weights: Tensor | None = None
    noise: Tensor | None = None

    def take(self, index: Any) -> "Batch":
        """Return the rows that an index chooses."""
        weights, noise = (None if part is None else part[index] for part in self[2:])
        return Batch(inputs.take(self.x, index), self.y[index], weights, noise)

    def by_token(self, width: int) -> "Batch":
        """Return a row for each token that has a label, for a network that gives `width` logits at each."""
        if self.y.ndim not in (2, 3) or len(self.y) != inputs.count(self.x):
            raise ValueError(
                f"y has shape {tuple(self.y.shape)}, but must be ({inputs.count(self.x)}, length), with a label for "
                "each token. Mark those to ignore by -100."
            )
        missing = is_missing(self.y)
        labelled = ~(missing.all(2) if missing.ndim == 3 else missing)
        weights = None if self.weights is None else self.weights[labelled.nonzero()[:, 0].to(self.weights.device)]
        return Batch(Tokens.where(self.x, labelled, width), self.y[labelled], weights)


class Data(Sharded):
    """Batches from a `Batch`, a pair `(x, y)`, a dict with labels, graphs with targets, or an iterable of these.

    Args:
        name: The argument's name, for messages.
        shard: Whether these are one rank's rows of several, and so may be none. Such a rank borrows a row of weight 0.
        gaps: Whether y may hold NaN.
        per_token: If each labelled token is to be a row, the network's number of logits for it.

    Attributes:
        borrowed: Whether this rank has borrowed such a row.
    """

    def __init__(
        self, source: Any, name: str = "data", shard: bool = False, gaps: bool = False, per_token: int | None = None
    ) -> None:
        self._name, self._gaps, self._per_token, self.borrowed = name, gaps, per_token, False
        self._like: Inputs | None = None
        if isinstance(source, Batch | Mapping) or _is_pair(source) or graph_fields(source):
            source = [source]
        elif isinstance(source, torch.utils.data.Dataset) and not isinstance(source, Iterable):
            source = torch.utils.data.DataLoader(source, None if _holds_graphs(source) else 256)
        elif not isinstance(source, Iterable) or hasattr(source, "__array__") or isinstance(source, str):
            raise TypeError(f"{name} must be a pair (x, y) or a DataLoader of them, not a {type(source).__name__}.")
        self._source = list(source) if isinstance(source, Iterator) else source
        if shard and ranks.active():
            own = next((batch.take([0]) for batch in map(self._read, self._source) if len(batch.y)), None)
            other = next((one for one in ranks.gathered(own) if one), None)
            if other and not own:
                self._source, self.borrowed = [other._replace(weights=other.y.new_zeros(1, dtype=torch.float64))], True
        self.first = next(iter(self))
        self._like = self.first.x

    def by_token(self, width: int) -> "Data":
        """Return the data with a row for each token that has a label, for `width` logits at each."""
        return Data([] if self.borrowed else self._source, self._name, True, self._gaps, width)

    def __iter__(self) -> Iterator[Batch]:
        empty = True
        for item in self._source:
            if len((batch := self._read(item)).y):
                empty = False
                yield batch
        if empty:
            what = "no token with a label other than -100" if self._per_token else "no rows"
            raise ValueError(f"{self._name} is empty: it gave {what}. Pass some, from a source that can be read again.")

    @cached_property
    def _counts(self) -> list[int]:
        return ranks.gathered(0 if self.borrowed else sum(len(batch.y) for batch in self))

    @property
    def n_rows(self) -> int:
        """The number of rows on all ranks, counted by reading them."""
        return sum(self._counts)

    @cached_property
    def n_sequences(self) -> int:
        """If rows are tokens, the number of sequences that they are in, on all ranks."""
        return int(self.total(0 if self.borrowed else sum(inputs.first_axis(batch.x) or 0 for batch in self))[0])

    def sample(self, count: int) -> list[Batch]:
        """Return the inputs and targets of that many rows of all ranks, chosen at random."""
        chosen, done, found = torch.zeros(self.n_rows, dtype=torch.bool), sum(self._counts[: ranks.rank()]), []
        chosen[torch.randperm(self.n_rows, generator=torch.Generator().manual_seed(0))[:count]] = True
        for batch in () if self.borrowed else self:
            found.append(Batch(*batch.take(chosen[done : (done := done + len(batch.y))])[:2]))
        return list(Data(itertools.chain(*ranks.gathered(found))).chunks(lambda _: 2 * count))

    def pooled(self) -> "Data":
        """Return a sample of the validation rows of all ranks. Where every rank has the same, they count once."""
        targets = digest([] if self.borrowed else [torch.cat([batch.y for batch in self])])
        same = len(set(ranks.gathered((targets, digest(inputs.tensors(self.first.x)))))) == 1
        return self if same else Data(iter(self.sample(ranks.SAMPLE_ROWS)))

    def chunks(self, size: Callable[[Inputs], int]) -> Iterator[Batch]:
        """Yield the rows in batches of up to `size(x)`, since a loader's may be too large or wastefully small."""
        waiting: list[Batch] = []
        held = room = 0
        for batch in self:
            most = size(batch.x)
            if waiting and (_form(batch) != _form(waiting[0]) or held + len(batch.y) > min(room, most)):
                yield _joined(waiting)
                waiting = []
            if len(batch.y) > most // 2:
                count = -(-len(batch.y) // most)
                yield from (
                    batch.take(slice(i * len(batch.y) // count, (i + 1) * len(batch.y) // count)) for i in range(count)
                )
            else:
                held, room = (held + len(batch.y), min(room, most)) if waiting else (len(batch.y), most)
                waiting.append(batch)
        if waiting:
            yield _joined(waiting)

    def _read(self, item: Any) -> Batch:
        if isinstance(item, Batch):
            return item
        x, y = self._pair(item)
        x, y = read_inputs(x, self._like), _tensor("y", y)
        if isinstance(x, Graphs):
            y = _for_each_graph(y, x)
        elif any(part.shape[:1] != y.shape[:1] or not part.ndim for part in inputs.tensors(x)):
            hint = " Graphs need an 'edge_index', if only an empty one." if isinstance(x, dict) and "batch" in x else ""
            raise ValueError(
                f"x has shape {inputs.shape(x)} and y {tuple(y.shape)}. Give them the same number of rows.{hint}"
            )
        check_finite("y", y.nan_to_num(0, math.inf, -math.inf) if self._gaps and y.is_floating_point() else y)
        batch = Batch(inputs.each(Tensor.detach, x), y.detach())
        return batch.by_token(self._per_token) if self._per_token else batch

    def _pair(self, item: Any) -> Any:
        """Return a batch's inputs and its targets."""
        if fields := graph_fields(item):
            if is_positional(item) and len(item) > 3 and graph_fields(item[:-1]):
                return item[:-1], item[-1]
            if (key := next((key for key in TARGET_KEYS if key in fields), None)) is None:
                raise ValueError(f"The graphs of {self._name} have no targets. Give them a y, or pass (graphs, y).")
            return item, fields[key]
        if isinstance(item, Mapping):
            if (key := next((key for key in LABEL_KEYS if key in item), None)) is None:
                raise ValueError(f"{self._name} has the keys {listing(list(item))}, and no 'labels'. Pass (inputs, y).")
            item = item, item[key]
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise TypeError(f"Each batch of {self._name} must be a pair (x, y), or a dict with 'labels'.")
        return item


class Batches(Sharded):
    """Tuples of tensors in batches: a loader's own, or those that `cut` makes of a tuple of whole tensors."""

    def __init__(self, source: Any, cut: Callable[[int], Iterable[slice]]) -> None:
        self._source, self._cut = source, cut

    def __iter__(self) -> Iterator[Sequence[Tensor]]:
        if isinstance(source := self._source, tuple | list) and isinstance(source[0], Tensor):
            return ([tensor[part] for tensor in source] for part in self._cut(len(source[0])))
        return iter(source)


def read_inputs(x: Any, like: Inputs | None = None) -> Inputs:
    """Return the inputs without any labels: as a tensor, a dict of tensors, or graphs. `like` is an earlier result."""
    if isinstance(x, Packed):
        return x
    like = like if isinstance(like, Graphs) else None
    if (graphs := read_graphs(x, like)) is not None:
        return graphs
    if _holds_graphs(x):
        each = [read_inputs(one, like) for one in x]
        if any(inputs.form(one) != inputs.form(each[0]) for one in each):
            raise ValueError("The graphs of x differ in their tensors' names, widths or dtypes. Give all the same.")
        return inputs.joined(each)
    if not isinstance(x, Mapping):
        return _tensor("x", x)
    return {key: _tensor(f"x[{key!r}]", value) for key, value in x.items() if key not in LABEL_KEYS}


def read_like(x: Any, example: Inputs) -> Inputs:
    """Return new inputs, if they are of the same kind as the data's."""
    if isinstance(example, dict):
        found = read_inputs(x) if isinstance(x, Mapping) else None
        if not isinstance(found, dict) or not found.keys() >= example.keys():
            raise ValueError(f"x must be a dict of tensors with the keys {listing(list(example))}, as the data was.")
        if len({part.shape[:1] for part in found.values()}) > 1:
            raise ValueError(f"x has shapes {inputs.shape(found)}. Give each tensor the same number of rows.")
        return found
    if isinstance(example, Tensor):
        if (tensor := _tensor("x", x)).ndim != example.ndim or tensor.shape[2:] != example.shape[2:]:
            expected = ", ".join(map(str, ("m", "length", *example.shape[2:])))
            raise ValueError(f"x has shape {tuple(tensor.shape)}, but must be ({expected}) for m sequences.")
        return tensor
    return _graphs_like(x, example) if isinstance(example, Graphs) else read_inputs(x)


def _graphs_like(x: Any, example: Graphs) -> Graphs:
    if example.order and is_positional(x) and graph_fields(x):
        x = x[: len(example.order)]  # without any targets
    graphs = read_inputs(x, example) if graph_fields(x) or _holds_graphs(x) else x
    if not isinstance(graphs, Graphs):
        raise ValueError("x must be graphs, as the data was: a batch with x, edge_index and batch, or a list of them.")
    for name, part in graphs.parts.items():
        if (known := example.parts.get(name, part).shape[1:]) != part.shape[1:]:
            raise ValueError(
                f"The graphs' {name} has entries of shape {tuple(part.shape[1:])}, but the data's had {tuple(known)}."
            )
    return graphs


def _holds_graphs(source: Any) -> bool:
    """Return whether a list, data set or loader begins with a graph or a batch of them."""
    many = isinstance(source, list | tuple | torch.utils.data.Dataset | torch.utils.data.DataLoader)
    return many and graph_fields(next(iter(source), None)) is not None


def _for_each_graph(y: Tensor, graphs: Graphs) -> Tensor:
    """Return targets with a row for each graph. Batching lays each graph's vector end to end."""
    if y.shape[:1] == (len(graphs),):
        return y
    if y.ndim > 1 or not len(graphs) or y.numel() % len(graphs):
        raise ValueError(f"y has shape {tuple(y.shape)}, but the batch has {len(graphs)} graphs. {graphs.remedy}")
    return y.reshape(len(graphs), -1)


def _tensor(name: str, value: Any) -> Tensor:
    try:
        return off_mps(value) if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a tensor or an array of numbers: {error}") from None


def _is_pair(source: Any) -> bool:
    """Return whether a source is `(x, y)`, and not a list of two batches."""
    return (
        isinstance(source, tuple | list)
        and len(source) == 2
        and graph_fields(source[1]) is None
        and (hasattr(source[1], "__array__") or hasattr(source[0], "__array__") or isinstance(source, tuple))
    )


def _form(batch: Batch) -> Any:
    return inputs.form(batch.x), inputs.form(batch.y)


def _joined(batches: list[Batch]) -> Batch:
    """Concatenate batches. Only a loader gives several, and so they have neither weights nor noise."""
    if len(batches) == 1:
        return batches[0]
    return Batch(inputs.joined([batch.x for batch in batches]), torch.cat([batch.y for batch in batches]))
