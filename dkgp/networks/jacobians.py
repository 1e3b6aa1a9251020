"""A network's Jacobian with respect to its weights, in factored form: one `Piece` for each tensor of weights."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from dkgp._state import differentiating, shared
from dkgp._warnings import silenced
from dkgp.networks import inputs
from dkgp.networks.inputs import Inputs
from dkgp.networks.modules import copy_of
from dkgp.networks.pieces import Piece, joined
from dkgp.networks.uses import Use, Watcher

# Maps outputs `(n, c)` to the k cotangents to back-propagate: `(n, k, c)`, or `(1, k, c)` for all rows.
Directions = Callable[[Tensor], Tensor]
# Turns a layer's values `(its first axis, k, positions, width)` into those of the rows, `(n, k, positions, width)`.
Regrouping = Callable[[Tensor], Tensor]
# Fused attention has no second derivative, and no rule for `vmap`.
_plain_attention = shared(partial(sdpa_kernel, SDPBackend.MATH))


def every_output(outputs: Tensor) -> Tensor:
    """Return the directions that take each output by itself."""
    return torch.eye(outputs.shape[1], dtype=outputs.dtype, device=outputs.device)[None]


def unchanged(values: Tensor) -> Tensor:
    """Return the values of a layer whose first axis is the rows."""
    return values


class Jacobians:
    """Computes per-row Jacobians. The network must treat each row by itself, as it does in evaluation mode.

    Args:
        network: A module from n inputs to one tensor with n rows.
        names: The names of the parameters to differentiate by.
        example: A batch of at least one row, from which the layers' structure is detected.

    Attributes:
        general: The names of the parameters that have no factored rule, and go through `torch.func`.
        partners: For each bias that always goes with one matrix, that matrix's name.
        n_outputs: The number of outputs, c.
    """

    def __init__(self, network: nn.Module, names: Sequence[str], example: Inputs) -> None:
        self.network, weights = network, dict(network.named_parameters())
        self.weights: dict[str, Tensor] = {name: weights[name] for name in names}
        structured, shares = set(names), []
        for rows in 2, 3:  # a dimension that is in proportion to both in turn is the batch's
            copies = inputs.each(Tensor.detach, inputs.take(example, [0] * rows))
            with differentiating(), Watcher(self.weights, inputs.first_axis(copies)) as watcher:
                output = inputs.call(network, copies)
            structured &= watcher.roles.keys() - watcher.others
            shares.append(
                {name: {len(watcher.uses[i].output) / rows for _, i in watcher.roles[name]} for name in structured}
            )
        structured = {name for name in structured if shares[0][name] == shares[1][name]}
        structured = {name for name in structured if len({role for role, _ in watcher.roles[name]}) == 1}
        self.general, self.n_outputs = [name for name in names if name not in structured], output.shape[1]
        self._structured_weights = {name: self.weights[name] for name in names if name in structured}
        roles = {name: tuple(watcher.roles[name]) for name in self._structured_weights}
        matrices = {tuple(("bias", i) for _, i in own): name for name, own in roles.items() if own[0][0] == "matrix"}
        self.partners = {name: matrices[own] for name, own in roles.items() if own in matrices}
        self._works_in_place = False

    def __call__(self, x: Inputs) -> dict[str, Piece]:
        """Return each parameter's Jacobian by name. They are differentiable in x."""
        return self.with_outputs(x)[1]

    def with_outputs(self, x: Inputs, directions: Directions = every_output) -> tuple[Tensor, dict[str, Piece]]:
        """Return the outputs `(n, c)`, and the Jacobians along `directions`; by default, those of every output."""
        outputs, pieces = self.in_groups(x, directions, [slice(None)])
        return outputs, next(pieces)

    def in_groups(
        self, x: Inputs, directions: Directions, groups: Sequence[slice]
    ) -> tuple[Tensor, Iterator[dict[str, Piece]]]:
        """Return the outputs, and an iterator of Jacobians for each group of the directions, from one forward pass."""
        return self._in_groups(x, directions, groups)

    def _in_groups(
        self, x: Inputs, directions: Directions, groups: Sequence[slice], regrouping: Regrouping | None = None
    ) -> tuple[Tensor, Iterator[dict[str, Piece]]]:
        tracked = torch.is_grad_enabled() and any(part.requires_grad for part in inputs.tensors(x))
        with differentiating(), _plain_attention():
            x = x if tracked else inputs.each(Tensor.detach, x)
            watcher, output = self._watched(x)
            seeds = directions(output.detach()).to(output).expand(len(output), -1, -1)
            regroupings = [regrouping] * len(watcher.uses) if regrouping else self._regroupings(watcher.uses, output)
            seen = self._seen(watcher, regroupings, tracked)

        @differentiating()
        def pieces(group: slice) -> dict[str, Piece]:
            found = self._general(x, seeds[:, group], tracked) if self.general else {}
            with torch.set_grad_enabled(tracked):
                pulls = _output_gradients(watcher.uses, output, seeds[:, group], tracked)
                pulls = [regroup(pull) for regroup, pull in zip(regroupings, pulls, strict=True)]
                for name, roles in watcher.roles.items():
                    found[name] = _piece(roles[0][0], joined([pulls[i] for _, i in roles], 2), seen.get(name))
            return {name: found[name] for name in self.weights}

        each = map(pieces, groups)  # a lone group is taken now, which frees the graph before its pieces are used
        return output if tracked else output.detach(), iter(list(each)) if len(groups) == 1 else each

    def _watched(self, x: Inputs) -> tuple[Watcher, Tensor]:
        """Run one recorded forward pass. Activations are copied only once the network is seen to work in place."""
        with Watcher(self._structured_weights, inputs.first_axis(x), self._works_in_place) as watcher:
            output = inputs.call(self.network, x)
        if not watcher.spoiled:
            return watcher, output
        self._works_in_place = True
        del watcher, output
        return self._watched(x)

    def _regroupings(self, uses: list[Use], output: Tensor) -> list[Regrouping]:
        """How each layer's values become those of the rows."""
        return [unchanged] * len(uses)

    def _seen(self, watcher: Watcher, regroupings: list[Regrouping], tracked: bool) -> dict[str, Tensor]:
        """The layer inputs that each weight, other than a bias, has multiplied."""
        if unused := [name for name in self._structured_weights if name not in watcher.roles]:
            raise ValueError(
                f"network uses {unused[0]!r} for some inputs and not for others. Leave it out with weights=[...]."
            )
        with torch.set_grad_enabled(tracked):
            seen = {
                name: joined([regroupings[i](watcher.uses[i].inputs()[:, None])[:, 0] for _, i in roles], 1)
                for name, roles in watcher.roles.items()
                if roles[0][0] != "bias"
            }
        return seen if tracked else {name: one.detach() for name, one in seen.items()}

    @_plain_attention()
    def _general(self, x: Inputs, seeds: Tensor, tracked: bool) -> dict[str, Piece]:
        def outputs(weights: dict[str, Tensor], row: Inputs, own: Tensor) -> Tensor:
            return own @ inputs.call(network, row if packed else inputs.take(row, None), weights)[0]

        def one_row(i: int) -> tuple[Tensor, ...]:
            row = inputs.take(x, [i] if packed else i)
            return torch.autograd.functional.jacobian(
                lambda *values: outputs(dict(zip(weights, values, strict=True)), row, seeds[i]),
                tuple(weights.values()),
                create_graph=tracked,
            )

        # `functional_call` swaps a module's weights for a while, which another thread must not see.
        network = copy_of(self.network, share_tensors=True)
        weights = {name: self.weights[name].detach() for name in self.general}
        found, packed = None, isinstance(x, inputs.Packed)
        # Under vmap, torch's normalisation layers have wrong second derivatives. And vmap cannot follow recurrent
        # layers, a branch on a value, or graphs. Those cases go a row at a time.
        if not tracked and not packed:
            with suppress(RuntimeError), silenced():  # it warns of operations that have no fast rule
                found = torch.vmap(torch.func.jacrev(outputs), (None, 0, 0))(weights, x, seeds)
        if found is None:
            rows = [one_row(i) for i in range(len(seeds))]
            found = {name: torch.stack(own) for name, *own in zip(weights, *rows, strict=True)}
        return {name: Piece(one.reshape(*seeds.shape[:2], 1, -1)) for name, one in found.items()}


def _output_gradients(uses: list[Use], output: Tensor, seeds: Tensor, tracked: bool) -> list[Tensor]:
    """Back-propagate the seeds to each layer's output, as gradients `(n, k, positions, outputs)`."""
    inner = [use for use in uses if not use.gives(output)]
    options = {"retain_graph": True, "create_graph": tracked, "materialize_grads": True}
    targets, count = [use.output for use in inner], seeds.shape[1]
    found: dict[int, Tensor] = {}
    # Each pass goes straight to its place, so that the next can reuse its memory while that is in cache.
    for i, seed in enumerate(seeds.unbind(1) if inner else ()):
        for use, one in zip(inner, torch.autograd.grad(output, targets, seed, **options), strict=True):
            one = use.by_position(one[:, None])
            if not i:
                found[id(use)] = one if count == 1 else one.new_empty(len(one), count, *one.shape[2:])
            if count > 1:
                found[id(use)][:, i] = one[:, 0]
    return [found[id(use)] if id(use) in found else use.by_position(seeds) for use in uses]


def _piece(role: str, gradients: Tensor, seen: Tensor | None) -> Piece:
    """A parameter's Jacobian, from its layer's output gradients and inputs."""
    if role in ("matrix", "table"):  # that of a table is transposed, as if it were a linear layer's weight
        return Piece(gradients, seen)
    gradients = gradients if seen is None else gradients * seen[:, None]
    return Piece(gradients if gradients.shape[2] == 1 else gradients.sum(2, keepdim=True))
