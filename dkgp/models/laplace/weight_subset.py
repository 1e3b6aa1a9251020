"""The weight subset: which of a network's weights are random, and whether the network suits its data at all."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dkgp import networks
from dkgp._checks import listing, suggestion
from dkgp._state import differentiating
from dkgp._warnings import warn
from dkgp.exceptions import AccuracyWarning
from dkgp.models.laplace.linearization import Linearization, Runner
from dkgp.networks import inputs
from dkgp.networks.packed import jacobians_for
from dkgp.networks.uses import Watcher

# A larger tensor with no fast rule would cost more for each row than the rest of the network.
_LARGEST_GENERAL = 2**18
_RESHAPES = ("Squeeze", "Unsqueeze", "View", "UnsafeView", "Reshape", "Clone", "Select", "Slice", "IndexBackward")


def own_copy(network: Any, device: torch.device | None = None, dtype: torch.dtype | None = None) -> nn.Module:
    """Return a copy of the network in evaluation mode. Half precision becomes float32."""
    if not isinstance(network, nn.Module):
        hint = "Call the class to make one." if isinstance(network, type) else "Wrap a function in one."
        raise TypeError(f"network must be a torch.nn.Module, not {network!r}. {hint}")
    if any(isinstance(part, torch.jit.ScriptModule) for part in network.modules()):
        raise TypeError("network holds TorchScript, whose layers cannot be watched. Pass the module that it came from.")
    if next(network.parameters(), None) is None:
        raise ValueError("network has no weights to be unsure of. Pass one that has some.")
    coarse = any(p.dtype in (torch.float16, torch.bfloat16) for p in network.parameters())
    with torch.inference_mode(False):
        return networks.copy_of(network).to(device, dtype or (torch.float32 if coarse else None)).eval()


def check_weights(network: nn.Module, weights: Any) -> None:
    """Refuse anything but `"all"`, `"last_layer"`, or the names of parameters or of modules that have some."""
    if not isinstance(weights, str) or weights not in ("all", "last_layer"):
        _named(network, weights)


def _named(network: nn.Module, weights: Any) -> list[str]:
    given = [weights] if isinstance(weights, str) else weights
    if not isinstance(given, Sequence) or not given or not all(isinstance(name, str) for name in given):
        raise ValueError(f"weights must be 'all', 'last_layer' or a list of parameter names, not {weights!r}.")
    known, wanted = dict(network.named_parameters(remove_duplicate=False)), set()
    for name in given:
        if not (found := {id(p) for key, p in known.items() if key == name or key.startswith(f"{name}.")}):
            hint = suggestion(name, [*known, "all", "last_layer"])
            raise ValueError(f"weights names {name!r}, but network has {listing(list(known))}.{hint}")
        wanted |= found
    return [name for name, weight in network.named_parameters() if id(weight) in wanted]


def try_out(runner: Runner, note: str = "") -> Tensor:
    """Return the outputs for the example. A network that does not give each row its own finite ones is refused."""
    x = inputs.take(runner.example, torch.arange(3) % inputs.count(runner.example))
    with torch.no_grad():
        try:
            outputs = runner.run(x)
        except (RuntimeError, IndexError, TypeError, AssertionError, KeyError, AttributeError) as error:
            inputs.refuse_casts_to_half(error)
            raise ValueError(
                f"network cannot take these inputs.{note} Change its input size, or reshape them. On a batch of "
                f"shape {inputs.shape(x)} it raised: {error!r}"
            ) from error
        inputs.require_finite(outputs, "outputs")
        inputs.require_steady(runner.network, runner.prepared(x), outputs)
    return outputs


def linearized(runner: Runner, weights: Any, classes: bool) -> tuple[Linearization, list[str]]:
    """Return the linearisation, and the names of the weights that it skips. It takes over the runner's network."""
    network, chosen = runner.network, not isinstance(weights, str) or weights not in ("all", "last_layer")
    free = [name for name, weight in network.named_parameters() if weight.requires_grad]
    names = _named(network, weights) if chosen else _last_layer(runner) if weights == "last_layer" else None
    if names is None:
        names = free or [name for name, _ in network.named_parameters()]
    elif free and not (names := [name for name in names if name in free]):
        raise ValueError(f"weights={weights!r} are all frozen. Unfreeze them with requires_grad_(), or name others.")
    if classes:
        _warn_of_probabilities(runner, names)
    network.requires_grad_(False)
    general = jacobians_for(network, names, runner.prepared(runner.example)).general
    skipped = [] if chosen else [name for name in general if network.get_parameter(name).numel() > _LARGEST_GENERAL]
    if skipped == names:
        skipped = []
    if skipped:
        warn(
            f"{listing(skipped)}: these weights are large and have no fast rule, so they are skipped, and count as "
            "known. To include one at its cost, name it in weights=[...].",
            AccuracyWarning,
        )
    kept = [name for name in names if name not in skipped]
    for name in free or names:  # the linearisation notes which are frozen
        network.get_parameter(name).requires_grad_()
    return Linearization(network, kept, runner.example, runner.center, runner.scale), skipped


def _last_layer(runner: Runner) -> list[str]:
    """Name the weights of each matrix that feeds the output and no other matrix. A network may have several heads."""
    with differentiating():
        with Watcher(dict(runner.network.named_parameters()), inputs.first_axis(runner.example)) as watcher:
            output = runner.run(runner.example)
        places = sorted({i for roles in watcher.roles.values() for role, i in roles if role == "matrix"})
        uses = [watcher.uses[i] for i in places]

        def feed(values: list[Tensor]) -> set[int]:
            totals = [value.sum() for value in values if value.requires_grad]
            options: dict[str, Any] = {"retain_graph": True, "allow_unused": True}
            found = torch.autograd.grad(totals, [use.output for use in uses], **options) if totals and uses else ()
            return {i for i, gradient in zip(places, found, strict=False) if gradient is not None}

        last = feed([output]) - feed([use.arguments["input"] for use in uses])
    if not last:
        raise ValueError("weights='last_layer' needs a linear or convolutional layer. Name the weights in a list.")
    return [name for name, roles in watcher.roles.items() if any(i in last for _, i in roles)]


def _warn_of_probabilities(runner: Runner, names: list[str]) -> None:
    for name in names:
        runner.network.get_parameter(name).requires_grad_()
    with differentiating():
        node = runner.run(runner.example).grad_fn
    while node is not None and node.name().startswith(_RESHAPES):
        node = node.next_functions[0][0]
    if node is not None and node.name().startswith(("Softmax", "Sigmoid")):
        warn(
            f"network ends in a {node.name()[:7].lower()}, but its outputs are read as logits, so the probabilities "
            "will be too flat. Remove that last layer.",
            AccuracyWarning,
        )
