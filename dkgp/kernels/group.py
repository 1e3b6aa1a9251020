"""The kernel of a random effect, and which of a table's columns it makes columns of labels."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from gpytorch.kernels import Kernel as AnyKernel
from gpytorch.kernels import ProductKernel
from torch import Tensor

from dkgp._state import standard_normal
from dkgp.kernels.base import Hyperparameter, Kernel, Values
from dkgp.kernels.deep import DeepKernel
from dkgp.kernels.summary import DataSummary, position_of
from dkgp.linalg.hashes import bits, mixed


class Group(Kernel):
    """A random effect: `variance` where two rows have equal labels in all its columns, and otherwise 0.

    `Group(["school", "class"])` is nested, `Group("student") + Group("teacher")` is crossed, and
    `Group("subject") * Linear(columns="days")` is a random slope. A new label is a new group, with mean 0 and the whole
    variance. In a model, each of its columns is one column of codes, however many labels it has. Kernels with no
    `columns`, and a linear mean, leave those out.

    Args:
        columns: The columns of labels, by name or by position: text, categoricals or whole numbers.
        variance: The variance of the groups' effects, in the target's units squared. `None` starts from the data.
        **options: `fixed`, to hold the variance; `variance_prior` and `variance_constraint`. See `Kernel`.

    Example:
        >>> import torch
        >>> from dkgp import kernels
        >>> x = torch.tensor([[7.0], [3.0], [7.0]])
        >>> kernels.Group(0, variance=2.0)(x).to_dense().tolist()
        [[2.0, 0.0, 2.0], [0.0, 2.0, 0.0], [2.0, 0.0, 2.0]]
    """

    variance = Hyperparameter()
    _has_column_terms = False
    columns: list[int | str]

    def __init__(self, columns: int | str | Sequence[int | str], variance: Values = None, **options: Any) -> None:
        if columns is None:
            raise ValueError("Group's columns must say where the labels are, not be None. Pass a name or a position.")
        super().__init__(columns, variance=variance, **options)

    def covariance(self, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        if not diag:
            x1, x2 = x1[..., :, None, :], x2[..., None, :, :]
        same = x1[..., 0] == x2[..., 0]
        for i in range(1, x1.shape[-1]):
            same &= x1[..., i] == x2[..., i]
        if x1.requires_grad or x2.requires_grad:  # so that a gradient in x is 0, and not an error
            return self.variance * same + 0 * (x1[..., 0] + x2[..., 0])
        return self.variance * same


def _readers(module: torch.nn.Module) -> Iterator[Kernel]:
    """dkgp's kernels that read the model's inputs, and so not those on a network's features."""
    if isinstance(module, Kernel):
        yield module
    if not isinstance(module, DeepKernel):
        for child in module.children():
            yield from _readers(child)


def groups_in(kernel: Any) -> list[Group]:
    """The `Group` kernels in a kernel, which may be `None`."""
    return [part for part in _readers(kernel) if isinstance(part, Group)] if isinstance(kernel, AnyKernel) else []


def label_positions(kernel: Any, names: dict[str, int], count: int) -> set[int]:
    """Which of the caller's `count` columns hold only labels: a `Group` reads them, and no other kernel names them."""
    if not groups_in(kernel):
        return set()
    labels: set[int] = set()
    others: set[int] = set()
    for part in _readers(kernel):
        (labels if isinstance(part, Group) else others).update(positions_read(part, names, count))
    return labels - others


def positions_read(kernel: Kernel, names: dict[str, int], count: int) -> set[int]:
    """The positions, among `count` columns with these names, of those that a kernel lists in its `columns`."""
    keys = kernel.columns or []
    if not names and kernel.column_index is not None and any(isinstance(key, str) for key in keys):
        keys = kernel.column_index.tolist()  # a fitted kernel on the encoded tensor
    return {position_of(key, names, count, type(kernel).__name__) for key in keys}


def with_labels(kernel: Any, data: DataSummary) -> DataSummary:
    """The summary, with the kernel's columns of labels marked, if no encoder has done so."""
    positions = label_positions(kernel, *data.outline)
    marks = [column.kind == "number" and column.position in positions for column in data.columns]
    if not any(marks):
        return data
    columns = tuple(replace(one, kind="group") if mark else one for one, mark in zip(data.columns, marks, strict=True))
    scale = data.scale.masked_fill(torch.tensor(marks, device=data.x.device), torch.inf)
    return replace(data, columns=columns, scale=scale)


def factors_of(kernel: AnyKernel) -> tuple[list[Group], list[AnyKernel]]:
    """The factors of a product, or the kernel as its one factor: those that are a `Group`, and the others."""
    if type(kernel) is not ProductKernel or kernel.active_dims is not None:
        return ([kernel], []) if type(kernel) is Group else ([], [kernel])
    each = [factors_of(part) for part in kernel.kernels]
    return [one for groups, _ in each for one in groups], [one for _, others in each for one in others]


class RandomSigns:
    """Maps rows of labels `(..., k)` to `count` independent signs, the same whenever the labels are the same."""

    def __init__(self, count: int, like: Tensor, generator: torch.Generator) -> None:
        self._salts = bits(standard_normal(count, like=like, generator=generator))

    def __call__(self, labels: Tensor) -> Tensor:
        key = labels.new_zeros(labels.shape[:-1], dtype=torch.long)
        for column in bits(labels).unbind(-1):
            key = mixed(key ^ column)
        return 1 - 2 * (mixed(key[..., None] ^ self._salts) < 0).to(labels.dtype)
