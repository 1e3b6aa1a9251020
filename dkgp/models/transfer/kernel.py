"""The learned prior's kernel: a sum of terms on coordinates that networks give."""

import copy
import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from dkgp import kernels
from dkgp.kernels import DeepKernel
from dkgp.kernels.evaluation import evaluate
from dkgp.kernels.summary import Column
from dkgp.models.deep.backbone import in_chunks

# Besides the mean, each network gives so many basis functions, and so many features for the Matérn term.
N_BASIS, N_FEATURES = 24, 8


class TaskKernel(kernels.Kernel):
    """How a task departs from the mean m(x) that tasks share, which is the first of the coordinates of `embed`.

    The terms of `base` are an `offset`; an `amplitude`, or multiple of m; a `basis` of learned functions; a Matérn
    kernel on learned `features`; another on the `inputs` themselves, which keeps distant rows apart whatever a network
    does; and, for a table with categories, an effect of `new_levels` that no task had.

    With several networks, m is the average of their means, and their departures from it join the basis.

    Args:
        origins: The position and the kind of each column that the networks take.

    Attributes:
        heads: The linear maps `(k, p + 1, 1 + N_BASIS + N_FEATURES)` from the networks' outputs, with the biases last.
        log_lengthscales: Those of the term on the inputs, one for each of the `groups`.
        pivot: The value of m that a change of amplitude leaves as it is, such as that for a yield of 0.
        groups: For each column, which of the caller's columns or indicators of gaps it belongs to.
        known: Which columns the networks take. A new task's table may have more levels and more gaps.
        shares: How common each level is within its category, `(known columns, categories)`.
        novelty: The size of a new level's effect in each category, and then in each further column.
        further: The positions of those further columns.
    """

    _has_column_terms = False
    pivot: Tensor
    groups: Tensor
    known: Tensor
    shares: Tensor
    novelty: Tensor
    further: Tensor

    def __init__(self, origins: Sequence[Sequence[Any]]) -> None:
        super().__init__()
        self.origins = [(position, kind) for position, kind in origins]
        self.base = kernels.Sum(inputs=kernels.Matern())
        self.heads, self.log_lengthscales = nn.Parameter(torch.zeros(0)), nn.Parameter(torch.zeros(0))
        for name in "pivot", "groups", "known", "shares", "novelty", "further":
            self.register_buffer(name, None)

    @property
    def _wraps(self) -> list[str]:
        """The names of the `views`. They are left out of the keyword by which `dkgp.load` asks for the network."""
        return [name for name in self._modules if name.startswith("view_")]

    @property
    def views(self) -> list[DeepKernel]:
        """The networks, each with the scaling of its inputs."""
        return [getattr(self, name) for name in self._wraps]

    @classmethod
    def of(cls, view: DeepKernel, head: Tensor, x: Tensor, columns: Sequence[Column], lengthscales: Tensor) -> Self:
        """Return the kernel of one network, for rows x whose columns have these typical `lengthscales`."""
        kernel = cls([(column.position, column.kind) for column in columns])
        kernel.add_module("view_0", view)
        kernel.groups = kernel._groups_of(kernel.origins).to(x.device)
        logs = x.new_zeros(int(kernel.groups.max()) + 1).index_add(0, kernel.groups, lengthscales.log())
        kernel.heads.data, kernel.log_lengthscales.data = head[None], logs / kernel.groups.bincount()
        members = x.new_tensor([[origin == one for one in kernel._categories] for origin in kernel.origins])
        kernel.shares, kernel.novelty = members * x.mean(0)[:, None], x.new_zeros(members.shape[1])
        kernel.known, kernel.further = torch.arange(x.shape[1], device=x.device), kernel.groups[:0]
        kernel.pivot = x.new_zeros(())
        kernel.lay_out({})
        return kernel

    @classmethod
    @torch.no_grad()
    def pooled(cls, each: Sequence[Self], x: Tensor) -> Self:
        """Return the frozen average of kernels that have one network each. The rows x show how much levels differ."""
        kernel = each[0]._sharing_networks()
        for i, one in enumerate(each):
            kernel.add_module(f"view_{i}", one.views[0])
        kernel.heads.data = torch.cat([one.heads for one in each])
        kernel.log_lengthscales.data = torch.stack([one.log_lengthscales for one in each]).mean(0)
        logs = {name: torch.stack([one.base[name].raw_variance for one in each]).mean() for name in kernel.base.names}
        kernel.lay_out(logs | {"new_levels": x.new_zeros(())})
        kernel.eval().requires_grad_(False)
        means = in_chunks(kernel.embed, x)[:, 0]
        for i, levels in enumerate(kernel.shares.T > 0):
            kernel.novelty[i] = (in_chunks(kernel.embed, x * ~levels)[:, 0] - means).square().mean().sqrt()
        return kernel

    def for_columns(self, columns: Sequence[Column], device: torch.device) -> Self:
        """Return a copy for a new task's columns, in which a category's new levels follow its known ones."""
        is_there = self.heads.device == device
        kernel = self._sharing_networks() if is_there else copy.deepcopy(self).to(device)
        origins, places = [(column.position, column.kind) for column in columns], dict[Any, list[int]]()
        for i, origin in enumerate(origins):
            places.setdefault(origin, []).append(i)
        known = [places[origin].pop(0) for origin in self.origins]
        further = [i for left in places.values() for i in left if origins[i][1] == "level"]
        categories = [*range(len(self._categories)), *(self._categories.index(origins[i]) for i in further)]
        kernel.known, kernel.further, index = (
            torch.tensor(one, dtype=torch.long, device=device) for one in (known, further, categories)
        )
        kernel.novelty, kernel.groups = kernel.novelty[index], self._groups_of(origins).to(device)
        new_gaps = int(kernel.groups.max()) + 1 - len(kernel.log_lengthscales)
        kernel.log_lengthscales.data = nn.functional.pad(kernel.log_lengthscales, (0, new_gaps))
        kernel.lay_out({name: kernel.base[name].raw_variance for name in kernel.base.names})
        return kernel.eval().requires_grad_(False)

    def lay_out(self, log_variances: dict[str, Tensor]) -> None:
        """Make `base`, with a term on each block of the coordinates. A term with no given variance starts at 1."""
        count, terms, start = len(self.views), {}, 1
        widths = {"amplitude": 1, "offset": 1, "basis": count * (N_BASIS + 1), "new_levels": len(self.novelty)}
        for name, width in (widths | {"features": count * N_FEATURES, "inputs": len(self.groups)}).items():
            if not (columns := list(range(start, start := start + width))):
                continue
            is_linear = name in widths
            terms[name] = (
                kernels.Linear(1.0, columns) if is_linear else kernels.Matern(2.5, 1, 1, columns, fixed="lengthscale")
            )
        self.base = kernels.Sum(**terms).to(self.heads.device)
        for name in log_variances.keys() & terms.keys():
            self.base[name].raw_variance.data.fill_(log_variances[name].item())

    def embed(self, x: Tensor) -> Tensor:
        """Map inputs `x` `(..., n, d)` to the coordinates `(..., n, p)` that `base` takes."""
        rows, absent = self._as_known(x)
        pairs = zip(self.views, self.heads, strict=True)
        outputs = torch.stack([view.features(rows) @ head[:-1] + head[-1] for view, head in pairs], -2)
        means, basis, features = outputs.split([1, N_BASIS, N_FEATURES], -1)
        mean, share = means.mean(-2), 1 / math.sqrt(len(self.views))
        basis = torch.cat([means - mean[..., None, :], basis], -1).flatten(-2) * share
        novel = torch.cat([absent, x[..., self.further].clamp_min(0)], -1) * self.novelty
        inputs = x / self.log_lengthscales[self.groups].exp()
        return torch.cat(
            [mean, mean - self.pivot, torch.ones_like(mean), basis, novel, features.flatten(-2) * share, inputs], -1
        )

    def covariance(self, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        left = self.embed(x1)
        return evaluate(self.base, left, left if x2 is x1 else self.embed(x2), diag)

    def extra_repr(self) -> str:
        return f"{len(self.views)} networks, {', '.join(self.base.names)}"

    def _as_known(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the networks' inputs, with the average level for a new one; and which categories have a new one."""
        rows, members = x[..., self.known], self.shares > 0
        if not members.shape[1]:
            return rows, rows[..., :0]
        rows = rows.clamp_min(0).where(members.any(1), rows)  # the encoder puts an unseen level below 0
        absent = 1 - rows @ members.to(rows)
        return rows + absent @ self.shares.T, absent

    @property
    def _categories(self) -> list[tuple[int, str]]:
        return [origin for origin in dict.fromkeys(self.origins) if origin[1] == "level"]

    def _groups_of(self, origins: Sequence[tuple[int, str]]) -> Tensor:
        numbers = {origin: i for i, origin in enumerate(dict.fromkeys([*self.origins, *origins]))}
        return torch.tensor([numbers[origin] for origin in origins])

    def _sharing_networks(self) -> Self:
        return copy.deepcopy(self, {id(view): view for view in self.views})
