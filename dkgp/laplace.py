"""The one-line entry to linearised Laplace."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from dkgp._checks import as_float64, check_choice, check_count
from dkgp._state import seeded
from dkgp.data.stream import Data, read_inputs
from dkgp.models.laplace import weight_subset
from dkgp.models.laplace.heads import LIKELIHOODS, LINKS, ClassHead, Head, NoiseHead
from dkgp.models.laplace.labels import MultiLabelHead
from dkgp.models.laplace.linearization import PROBES, Linearization, Runner
from dkgp.models.laplace.posterior import LaplacePosterior
from dkgp.models.laplace.structures import Structure
from dkgp.models.laplace.tuning import Tuning, separate_noises
from dkgp.networks import inputs
from dkgp.predictive.labels import is_missing
from dkgp.runtime import ranks, transport
from dkgp.storage import digest


def linearize(
    network: nn.Module,
    data: Any,
    likelihood: str = "gaussian",
    weights: str | Sequence[str] = "all",
    structure: str = "kron",
    prior_precision: Any = None,
    noise_variance: Any = None,
    *,
    validation_data: Any = None,
    link: str = "probit",
    rank: int = 200,
    n_inducing: int | None = None,
    inducing_points: Any = None,
    n_directions: int | None = None,
    distributed: bool = False,
) -> LaplacePosterior:
    """Give a trained network error bars, with its own outputs as the mean (Immer, Korzepa & Bauer 2021).

    The network is copied and run in evaluation mode, on its own device and in its own precision. One on Apple's MPS,
    which has no float64, is copied to the CPU.

    Args:
        network: Gives a row of outputs for each row: values, or logits. A Hugging Face model's `logits` count. For a
            label for each token, it gives `(batch, length, classes)`.
        data: The training data, which is not standardised: `(x, y)`, or a `DataLoader` of such pairs. x may be a dict
            of tensors, and a batch may be one dict that has `labels`. x may also be a batch of graphs, each of which is
            a row: PyTorch Geometric's, with its own `y`, or a dict or tuple of `x`, `edge_index` and `batch`.
        likelihood: `"gaussian"`; `"categorical"`, for class indices; or `"bernoulli"`, for a logit for each of a row's
            labels of 0 or 1. A token's label, or one of a row's several, is ignored if it is -100.
        weights: Which are random: `"all"`, `"last_layer"`, or names of parameters or modules. Frozen weights are
            left out, unless the whole network is frozen.
        structure: That of the GGN matrix: `"kron"` (KFAC), `"full"`, `"diag"`, `"lowrank"` or `"functional"`.
            `"auto"` takes an exact one where that is cheap, and otherwise the best that fits in memory.
        prior_precision: That of a zero-mean Gaussian: a number, or a list or dict with one for each tensor.
            `None` tunes one number, and `"per_tensor"` one for each tensor. For classes, `"guarded"` raises the
            evidence's number until the training labels keep nearly all of their probability; otherwise it is `None`.
        noise_variance: A number, or one for each output. `None` tunes it.
        validation_data: Held-out rows, given like `data`. Tuning then goes by their log density, not by the evidence.
        link: How class probabilities average over the logits: by the `"probit"` rule, or by `"sample"`.
        rank: That of `"lowrank"`.
        n_inducing: For `"functional"`, how many random rows serve as inducing points. By default it is exact.
        inducing_points: Inputs to use in their place.
        n_directions: How many backward passes each row gets. By default one for each output, or one fewer for classes,
            which is exact; beyond 100 outputs, 16 in random directions. Those of a sequence's tokens count together.
        distributed: Under `torchrun`, each rank passes its own rows, and all get the posterior of rank 0's network.

    Example:
        >>> import torch, dkgp
        >>> x = torch.linspace(-1, 1, 20)[:, None]
        >>> post = dkgp.linearize(torch.nn.Linear(1, 1), (x, 2 * x), noise_variance=0.01)
        >>> near, far = post(torch.tensor([[0.0], [5.0]]), latent=True).std
        >>> bool(far > 5 * near)
        True
    """
    check_choice("likelihood", likelihood, LIKELIHOODS)
    check_choice("link", link, LINKS)
    if noise_variance is not None and likelihood != "gaussian":
        raise ValueError(f"noise_variance applies to likelihood='gaussian', not to {likelihood!r}. Leave it as None.")
    inducing = None if n_inducing is None else check_count("n_inducing", n_inducing)
    tuning = Tuning(Structure(structure, rank, inducing if inducing_points is None else read_inputs(inducing_points)))
    tuning.prior_precision = prior_precision
    tuning.directions = None if n_directions is None else check_count("n_directions", n_directions)
    # A loader draws on torch's global generator, even if it does not shuffle.
    with ranks.sharing(distributed), torch.inference_mode(False), seeded(0):
        options = {"likelihood": likelihood, "structure": structure, "weights": weights, "rank": rank}
        options |= {"n_inducing": n_inducing, "n_directions": n_directions, "validation_data": validation_data is None}
        ranks.check_same(
            lambda: {name: digest([one]) for name, one in options.items()}, "Give each the same arguments."
        )
        network = weight_subset.own_copy(network)
        network = network.cpu() if any(weight.is_mps for weight in network.parameters()) else network
        if ranks.active():
            transport.work_on(next(network.parameters()).device)
            network.load_state_dict(ranks.agreed(network.state_dict()))
        weight_subset.check_weights(network, weights)
        rows = Data(data, shard=True, gaps=(gaps := likelihood == "bernoulli"))
        if gaps and not distributed and all(is_missing(batch.y).all() for batch in rows):
            raise ValueError("data has no label that is not NaN or -100. Pass the labels that network was trained on.")
        runner = Runner(network, inputs.examples(rows.first.x, PROBES))
        count = weight_subset.try_out(runner).shape[1]
        if per_token := None if likelihood == "gaussian" else _logits_per_token(runner, rows, likelihood):
            rows, count = rows.by_token(per_token), per_token
            runner = Runner(network, inputs.examples(rows.first.x, PROBES))
            if inducing_points is not None:
                tuning.structure = replace(tuning.structure, inducing=runner.every_token(read_inputs(inducing_points)))
        if validation_data is not None:
            held = Data(validation_data, "validation_data", True, gaps, per_token)
            tuning.validation = held.pooled() if ranks.active() else held
        head = _head(likelihood, count, link, runner.device)
        head.targets(rows.first.y.to(runner.device), len(rows.first.y))
        own, skipped = weight_subset.linearized(runner, weights, likelihood != "gaussian")
        if isinstance(head, NoiseHead):
            head, tuning.factor = _first_noise(own, head, rows, noise_variance)
        return tuning.posterior(own, head, rows, skipped)


def _logits_per_token(runner: Runner, data: Data, likelihood: str) -> int | None:
    """Return the number of logits for each token, or `None` unless the data has a label for each."""
    if isinstance(runner.example, inputs.Packed):
        return None
    with torch.no_grad():
        shape = inputs.output_of(runner.network, runner.prepared(inputs.take(runner.example, [0, 0]))).shape[1:]
    labels = shape[:1], shape if likelihood == "bernoulli" else (*shape[:1], 1)
    if len(shape) != 2 or data.first.y.ndim == 1 or all(batch.y[0].numel() == 1 for batch in data):
        return None
    if data.first.y.shape[1:] not in labels:
        raise ValueError(
            f"y has shape {tuple(data.first.y.shape)}, but network gives {tuple(shape)} for each row. For a label for "
            "each token, y must be (batch, length), padded with -100, and the logits (batch, length, classes)."
        )
    if getattr(runner.network, "can_generate", bool)() and not runner.network.config.is_encoder_decoder:  # type: ignore[union-attr]
        raise ValueError(
            "network is a causal language model, whose logits are for the next token's label. Wrap it in a module "
            "that gives the logits, and shift the labels by one place."
        )
    return shape[1]


def _head(likelihood: str, count: int, link: str, device: torch.device) -> Head:
    """Return the head for that many outputs. Gaussian noise begins at 1."""
    if likelihood == "gaussian":
        return NoiseHead.plain(torch.ones(count, dtype=torch.float64, device=device))
    if likelihood == "categorical" and count == 1:
        raise ValueError(
            "likelihood='categorical' needs a logit for each class, but network gives one output. "
            "If that is the log odds of two classes, pass likelihood='bernoulli'."
        )
    return (MultiLabelHead if likelihood == "bernoulli" and count > 1 else ClassHead)(count, link)


def _first_noise(own: Linearization, head: NoiseHead, data: Data, given: Any) -> tuple[NoiseHead, Tensor | None]:
    """Return the noise of the GGN pass over the data, and the factor on it if that is known."""
    if given is None:
        return NoiseHead.plain(separate_noises(own, head, data)) if own.n_outputs > 1 else head, None
    values = as_float64("noise_variance", given, own.device).reshape(-1)
    if len(values) not in (1, own.n_outputs) or not ((values > 0) & (values < math.inf)).all():
        raise ValueError(
            f"noise_variance must be a number above 0, or one for each of the {own.n_outputs} output(s); "
            f"not {values.tolist()}."
        )
    return NoiseHead.plain((values / values.mean()).detach().expand(own.n_outputs).clone()), values.mean()
