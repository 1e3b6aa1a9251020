"""The one-line entry to linearised Laplace."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dkgp._checks import as_float64, check_choice, check_count
from dkgp._state import seeded
from dkgp.data.stream import Data, read_inputs
from dkgp.models.laplace import weight_subset
from dkgp.models.laplace.heads import LIKELIHOODS, LINKS, ClassHead, Head, NoiseHead, check_outputs
from dkgp.models.laplace.linearization import PROBES, Linearization, Runner
from dkgp.models.laplace.posterior import LaplacePosterior
from dkgp.models.laplace.structures import Structure
from dkgp.models.laplace.tuning import Tuning, separate_noises
from dkgp.networks import inputs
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
        network: Gives a row of outputs for each row: values, or logits. A Hugging Face model's `logits` count.
        data: The training data, which is not standardised: `(x, y)`, or a `DataLoader` of such pairs. x may be a dict
            of tensors, and a batch may be one dict that has `labels`.
        likelihood: `"gaussian"`; `"categorical"`, for class indices; or `"bernoulli"`, for one logit and 0 or 1.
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
            which is exact; beyond 100 outputs, 16 in random directions.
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
        rows = Data(data, shard=True)
        tuning.validation = None if validation_data is None else Data(validation_data, "validation_data", shard=True)
        if tuning.validation is not None and ranks.active():
            tuning.validation = tuning.validation.pooled()
        runner = Runner(network, inputs.take(rows.first.x, slice(PROBES)))
        check_outputs(likelihood, count := weight_subset.try_out(runner).shape[1])
        head: Head = ClassHead(count, link)
        if likelihood == "gaussian":
            head = NoiseHead.plain(torch.ones(count, dtype=torch.float64, device=runner.device))
        head.targets(rows.first.y.to(runner.device), len(rows.first.y))
        own, skipped = weight_subset.linearized(runner, weights, likelihood != "gaussian")
        if isinstance(head, NoiseHead):
            head, tuning.factor = _first_noise(own, head, rows, noise_variance)
        return tuning.posterior(own, head, rows, skipped)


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
