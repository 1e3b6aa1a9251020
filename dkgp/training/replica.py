"""Data-parallel steps: each rank has a copy of the model and its own rows, and all take the same step."""

from typing import Any

import torch
from torch import Tensor

from dkgp.runtime import ranks


class Replica:
    """Keeps one rank's model equal to the others'.

    `DistributedDataParallel` would weight the ranks equally, and copy rank 0's buffers to the rest. Here each counts by
    its rows, and a buffer that a step has changed is averaged, as natural-gradient statistics must be.

    Args:
        model: This rank's copy, which gets rank 0's state.
        rows: The number of this rank's rows, which may be 0.
    """

    def __init__(self, model: torch.nn.Module, rows: int) -> None:
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._places = [
            (module, name)
            for module in model.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None and buffer.is_floating_point()
        ]
        model.load_state_dict(ranks.agreed(model.state_dict()))
        self._portion = ranks.portion(rows / max(1, ranks.count(rows)))
        self._marks = self._mark()
        self._message: _Message | None = None

    def _mark(self) -> list[tuple[Any, int]]:
        return [(buffer := getattr(module, name), buffer._version) for module, name in self._places]

    @torch.no_grad()
    def average(self, loss: float) -> float:
        """Give each rank the mean of the gradients and of the changed buffers, and return the mean loss."""
        # Batch norm changes its statistics without counting a new version.
        changed = [
            buffer is not before
            or version != then
            or (module.training and getattr(module, "track_running_stats", False))
            for (module, _), (buffer, version), (before, then) in zip(
                self._places, self._mark(), self._marks, strict=True
            )
        ]
        used = [parameter.grad is not None for parameter in self._parameters]
        notes = torch.tensor([loss, *used, *changed], dtype=torch.float64)
        grads = [torch.zeros_like(one) if one.grad is None else one.grad.to_dense() for one in self._parameters]
        self._message = self._message or _Message([notes, *grads])
        self._message.average([notes, *grads], self._portion)
        loss, *flags = notes.tolist()
        for parameter, grad, anywhere in zip(self._parameters, grads, flags, strict=False):
            parameter.grad = grad if anywhere else None
        if moved := [getattr(*place) for place, flag in zip(self._places, flags[len(used) :], strict=True) if flag]:
            _Message(moved).average(moved, self._portion)
        self._marks = self._mark()
        return loss


class _Message:
    """A buffer for sending tensors like these, in one piece for each precision and device."""

    def __init__(self, tensors: list[Tensor]) -> None:
        kinds: dict[Any, list[int]] = {}
        for i, tensor in enumerate(tensors):
            kinds.setdefault((tensor.dtype, tensor.device), []).append(i)
        self._kinds, self._flats, self._views = list(kinds.values()), [], []
        for alike in self._kinds:
            sizes = [tensors[i].numel() for i in alike]
            self._flats.append(flat := tensors[alike[0]].new_empty(sum(sizes)))
            self._views.append([part.view(tensors[i].shape) for i, part in zip(alike, flat.split(sizes), strict=True)])

    def average(self, tensors: list[Tensor], portion: float) -> None:
        """Replace each tensor by its mean over the ranks, in which this one has that portion."""
        sorted_out = [[tensors[i] for i in alike] for alike in self._kinds]
        for flat, views, own in zip(self._flats, self._views, sorted_out, strict=True):
            torch._foreach_copy_(views, own)
            flat.mul_(portion)
        ranks.add_up(*self._flats)
        for views, own in zip(self._views, sorted_out, strict=True):
            torch._foreach_copy_(own, views)
