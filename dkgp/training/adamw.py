"""The optimiser of minibatch training: torch's fused AdamW, with SOAP and gradient clipping where a model asks.

It calls torch's functional `adamw`, because the class `torch.optim.AdamW` imports torch's compiler at first use.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from dkgp.training.soap import SOAP, suits_soap

_CONSTANTS: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}


class _Alike:
    """Parameters of one group, precision and device, with their moments and step counts."""

    def __init__(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        self.pace, self.decay = group.get("pace", 1), group.get("weight_decay", 0.0)
        self.counts = parameters[0].new_zeros(len(parameters), dtype=torch.float32)
        self.states = [(p, torch.zeros_like(p), torch.zeros_like(p), self.counts[i]) for i, p in enumerate(parameters)]

    def state(self) -> list[Any]:
        return [self.counts, *(moment for _, *moments, _ in self.states for moment in moments)]

    def restore(self, state: list[Any]) -> None:
        for own, saved in zip(self.state(), state, strict=True):
            own.copy_(saved)

    def step(self, rate: float) -> None:
        used = [(p, p.grad, *rest) for p, *rest in self.states if p.grad is not None]
        if used:
            parameters, grads, means, squares, counts = map(list, zip(*used, strict=True))
            settings = {"lr": rate * self.pace, "weight_decay": self.decay, **_CONSTANTS}
            adamw(parameters, grads, means, squares, [], counts, fused=True, **settings)


class AdamW:
    """Updates a model's trainable parameters. Its `parameter_groups()` may set `pace`, `weight_decay` and `rotate`.

    The matrices of a group with `rotate` take SOAP's steps. If the model has a number `clip`, the gradient's norm is
    clipped at that many times its recent average. Otherwise one rare draw of a stochastic loss would move every
    parameter by some thirty steps.
    """

    def __init__(self, model: Any) -> None:
        groups = model.parameter_groups() if hasattr(model, "parameter_groups") else [{"params": model.parameters()}]
        self._parts: list[_Alike | SOAP] = []
        self._parameters: list[Tensor] = []
        self._clip: float | None = getattr(model, "clip", None)
        self._recent: Tensor | None = None
        for group in groups:
            kinds: dict[Any, list[Tensor]] = {}
            for parameter in group["params"]:
                if parameter.requires_grad:
                    if torch.empty_like(parameter).stride() != parameter.stride():
                        parameter.data = parameter.data.clone()  # the fused update takes memory to have no gaps
                    shape = parameter.shape if group.get("rotate") and suits_soap(parameter) else None
                    kinds.setdefault((shape, parameter.dtype, parameter.device), []).append(parameter)
                    self._parameters.append(parameter)
            self._parts += [(SOAP if shape else _Alike)(alike, group) for (shape, *_), alike in kinds.items()]

    def state(self) -> dict[str, Any]:
        """Return the moments, the step counts and the recent gradient norm, for a checkpoint."""
        return {"parts": [part.state() for part in self._parts], "recent": self._recent}

    def restore(self, state: dict[str, Any]) -> None:
        """Take up a result of `state`."""
        self._recent = None if state["recent"] is None else state["recent"].to(self._parameters[0].device)
        for part, saved in zip(self._parts, state["parts"], strict=True):
            part.restore(saved)

    def zero_grad(self) -> None:
        """Forget the gradients."""
        for parameter in self._parameters:
            parameter.grad = None

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Update the parameters that have a gradient, with the learning rate `rate`."""
        for parameter in self._parameters:
            if parameter.grad is not None and parameter.grad.is_sparse:  # from an embedding with sparse=True
                parameter.grad = parameter.grad.to_dense()
        if self._clip is not None:
            self._clip_gradient(self._clip)
        for part in self._parts:
            part.step(rate)

    def _clip_gradient(self, most: float) -> None:
        grads = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        size = torch.nn.utils.get_total_norm(grads) + 1e-30
        recent = size if self._recent is None else self._recent
        allowed = torch.minimum(size, most * recent)
        factor = allowed / size
        for grad in grads:
            grad.mul_(factor)
        self._recent = recent.lerp(allowed, 0.05)
