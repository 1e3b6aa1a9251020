"""A network's Jacobian with respect to its weights, in pieces that keep the structure of its layers.

A matrix that is applied at some positions has the Jacobian Σ_p g_p a_pᵀ, where a is its input and g the gradient
at its output (Novak, Sohl-Dickstein & Schoenholz 2022). Holding a and g is usually far cheaper than their product.
"""

import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from dkgp._state import differentiating
from dkgp.networks.uses import Watcher


class Piece(NamedTuple):
    """The Jacobian of c outputs at n rows, for one tensor of weights.

    Attributes:
        gradients: `(..., n, c, positions, outputs)`.
        inputs: `(..., n, positions, inputs)`, or `None` if `gradients` is the Jacobian itself, at one position.
    """

    gradients: Tensor
    inputs: Tensor | None = None

    def dense(self) -> "Piece":
        """The same, multiplied out."""
        if self.inputs is None:
            return self
        return Piece(torch.einsum("ncpo,npi->ncoi", self.gradients, self.inputs).flatten(2)[:, :, None])

    def batched(self, shape: Sequence[int]) -> "Piece":
        """The same with its rows shaped `(b, n)`."""
        inputs = None if self.inputs is None else self.inputs.unflatten(0, shape)
        return Piece(self.gradients.unflatten(0, shape), inputs)

    def gram(self, other: "Piece", full: bool) -> Tensor:
        """J Jᵀ for batches `(b, n, ...)`: `(b, n, c, m, c)` if `full`, and otherwise summed over outputs."""
        pattern = "bncpo,bmdqo->bncmdpq" if full else "bncpo,bmcqo->bnmpq"
        products = torch.einsum(pattern, self.gradients, other.gradients)
        if self.inputs is not None:
            overlaps = torch.einsum("bnpi,bmqi->bnmpq", self.inputs, other.inputs)
            products = products.mul_(overlaps[:, :, None, :, None] if full else overlaps)
        return products[..., 0, 0] if products.shape[-1] == 1 else products.sum((-2, -1))


class Jacobians:
    """Gives the pieces for any rows. The network must treat each row by itself, as it does in evaluation mode.

    Args:
        network: Gives one tensor, with a row for each row of its input.
        names: Those of the weights.
        example: A batch of at least one row.

    Attributes:
        general: The weights that have no structure here, and go through `torch.func`.
        n_outputs: c.
    """

    def __init__(self, network: nn.Module, names: Sequence[str], example: Tensor) -> None:
        self.network, weights = network, dict(network.named_parameters())
        self.weights: dict[str, Tensor] = {name: weights[name] for name in names}
        structured = set(names)
        for rows in 2, 3:  # a dimension that has both sizes in turn is the batch's
            with differentiating():
                watcher, output = self._run(example.detach()[[0] * rows], self.weights)
            structured &= watcher.roles.keys() - watcher.others
        self.general, self.n_outputs = [name for name in names if name not in structured], output.shape[1]

    def __call__(self, x: Tensor) -> dict[str, Piece]:
        """The pieces by name. They are differentiable in x."""
        tracked = x.requires_grad and torch.is_grad_enabled()
        # Fused attention has no second derivative, and no rule for `vmap`.
        with differentiating(), sdpa_kernel(SDPBackend.MATH):
            x = x.clone() if tracked else x.detach().clone()
            return self._structured(x, tracked) | self._general(x)

    def _run(self, x: Tensor, weights: dict[str, Tensor]) -> tuple[Watcher, Tensor]:
        with Watcher(weights, len(x)) as watcher:
            output = self.network(x.clone())
        if not isinstance(output, Tensor) or (len(x) > 1 and output.shape[:1] != x.shape[:1]):
            found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise ValueError(
                f"network must give one tensor with a row for each row, but turns shape {tuple(x.shape)} into {found}. "
                "Wrap it in a module that does."
            )
        return watcher, output.reshape(len(x), -1)

    def _structured(self, x: Tensor, tracked: bool) -> dict[str, Piece]:
        if not (weights := {name: weight for name, weight in self.weights.items() if name not in self.general}):
            return {}
        watcher, output = self._run(x, weights)
        targets = [use.output for use in watcher.uses]
        each = [
            torch.autograd.grad(total, targets, retain_graph=True, create_graph=tracked, materialize_grads=True)
            for total in output.sum(0)
        ]
        pieces = {}
        with torch.set_grad_enabled(tracked):
            pulls = [use.by_position(torch.stack(own, 1)) for use, *own in zip(watcher.uses, *each, strict=True)]
            for name, roles in watcher.roles.items():
                gradients = _joined([pulls[i] for _, i in roles], 2)
                if roles[0][0] == "bias":
                    pieces[name] = Piece(gradients if gradients.shape[2] == 1 else gradients.sum(2, keepdim=True))
                else:
                    pieces[name] = Piece(gradients, _joined([watcher.uses[i].inputs() for _, i in roles], 1))
        return pieces

    def _general(self, x: Tensor) -> dict[str, Piece]:
        if not self.general:
            return {}

        def outputs(weights: dict[str, Tensor], row: Tensor) -> Tensor:
            return torch.func.functional_call(self.network, weights, (row[None].clone(),)).flatten()

        weights = {name: self.weights[name].detach() for name in self.general}
        found = None
        # Under vmap, torch's normalisation layers have wrong second derivatives. And vmap cannot follow recurrent
        # layers, or a branch on a value. Those cases go a row at a time.
        if not x.requires_grad:
            with suppress(RuntimeError), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop")
                found = torch.vmap(torch.func.jacrev(outputs), (None, 0))(weights, x)
        if found is None:
            rows = [self._one_row(outputs, weights, row) for row in x]
            found = {name: torch.stack(own) for name, *own in zip(weights, *rows, strict=True)}
        return {name: Piece(one.reshape(len(x), self.n_outputs, 1, -1)) for name, one in found.items()}

    @staticmethod
    def _one_row(outputs: Callable[..., Tensor], weights: dict[str, Tensor], row: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.functional.jacobian(
            lambda *values: outputs(dict(zip(weights, values, strict=True)), row),
            tuple(weights.values()),
            create_graph=row.requires_grad,
        )


def merged(pieces: Iterable[Piece]) -> list[Piece]:
    """Fewer pieces with the same J Jᵀ: a bias whose gradients are a matrix's becomes one more of that one's inputs."""
    found: list[Piece] = []
    for piece in pieces:
        last = found[-1] if found else None
        if last and last.inputs is not None and piece.inputs is None and piece.gradients is last.gradients:
            found[-1] = Piece(last.gradients, nn.functional.pad(last.inputs, (0, 1), value=1))
        else:
            found.append(piece)
    return found


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
