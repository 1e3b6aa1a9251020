"""A deep kernel process: layers, a likelihood, and their ELBO."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dkgp import linalg
from dkgp._checks import check_count, check_positive
from dkgp._state import seed_from, seeded
from dkgp.data import Dataset, sharded
from dkgp.data.replicates import Replicates
from dkgp.data.stream import Batches
from dkgp.gp.variational import read_batch
from dkgp.gram import Features
from dkgp.gram.wishart import normal
from dkgp.likelihoods import Gaussian, Likelihood
from dkgp.likelihoods.base import Beliefs
from dkgp.likelihoods.classes import FITTING_DRAWS
from dkgp.models.limits import require_hidden_draws, require_process
from dkgp.models.processes.build import calibrate, exact_process, inducing_processes
from dkgp.models.processes.draws import HiddenDraws
from dkgp.models.processes.global_inducing import GPLayer
from dkgp.models.processes.layers import JITTER, HiddenLayer, InputLayer, identity, with_jitter
from dkgp.models.processes.output import OutputLayer, check_output
from dkgp.models.processes.posterior import ProcessPosterior
from dkgp.posteriors.gp import GPPosterior
from dkgp.runtime import Budget

# The noise's least share of the squared scale of the functions, in the bound.
_LEAST_NOISE = 1e-7
# The share of a natural step that the output layer takes with each batch.
_NATURAL_SHARE = 0.2
_ROWS_AT_ONCE = 1024
# A pass over the data uses enough draws to make about this many rows, within limits.
DRAWN_ROWS, MOST_DRAWS = 60_000, 32
_PRIOR_JITTER = 1e-9
# Each component of a posterior has its own draws of the logits, so it needs fewer than a single GP does.
_SOFTMAX_DRAWS = 128


class PriorDraws(NamedTuple):
    """n joint draws from the prior at m points.

    Attributes:
        gram_matrices: The hidden layers' Gram matrices, `(layers, n, m, m)`.
        functions: The latent functions, `(n, m, c)`.
    """

    gram_matrices: Tensor
    functions: Tensor


class DeepKernelProcess(nn.Module):
    """Layers whose Gram matrices are random, with a GP on the last. Fit it with `dkgp.train`.

    A batch is `(x, y)` in the caller's units, optionally followed by weights and known noise variances.
    `dkgp.models.deep_kernel_process` builds one that starts from a fitted plain GP.

    Args:
        inputs: The input layer.
        hidden: Any number of hidden layers, of any kinds, with the input layer's number of inducing points.
        output: The output layer, with an output for each of the likelihood's functions; or several that share them out.
        likelihood: One of `dkgp.likelihoods`; Gaussian with a learned variance by default.
        n_rows: The number of rows in the whole data, by which a minibatch is scaled up.
        n_samples: How many draws of the hidden layers a step averages over.
        exact: Integrate out the output layer at all rows, in place of its inducing points. The ELBO is tighter,
            but needs Gaussian noise and all rows at once, at a cost cubic in them.
        dtype: The precision of the data rows in the hidden layers.

    Attributes:
        kl_weight: Multiplies the hidden layers' KL divergences, for KL annealing. It is 1.

    Example:
        >>> import torch, dkgp
        >>> from dkgp import models
        >>> x = torch.linspace(-2, 2, 50, dtype=torch.float64)[:, None]
        >>> inputs, output = models.InputLayer(x[::5]), models.OutputLayer(10)
        >>> hidden = [models.WishartLayer(10, width=2), models.InverseWishartLayer(10)]
        >>> model = models.DeepKernelProcess(inputs, hidden, output, n_rows=50)
        >>> model.start(x)
        >>> history = dkgp.train(model, (x, x[:, 0].sin()), max_iter=20)
        >>> model.posterior(x, x[:, 0].sin())(x[:3]).mean.shape
        torch.Size([3])
    """

    optimizer, warm_up, recoveries, clip = "adam", 20, 5, 3.0

    def __init__(
        self,
        inputs: InputLayer,
        hidden: Sequence[HiddenLayer],
        output: OutputLayer | Sequence[OutputLayer],
        likelihood: Likelihood | None = None,
        *,
        n_rows: int,
        n_samples: int = 4,
        exact: bool = False,
        dtype: torch.dtype = torch.float64,
    ) -> None:
        super().__init__()
        outputs, likelihood = [output] if isinstance(output, nn.Module) else list(output), likelihood or Gaussian()
        for name, parts, kind in (
            ("inputs", [inputs], InputLayer),
            ("hidden", hidden, HiddenLayer),
            ("output", outputs, OutputLayer),
            ("likelihood", [likelihood], Likelihood),
        ):
            if not isinstance(parts, Sequence) or not all(isinstance(part, kind) for part in parts):
                many = f"a list of {kind.__name__}s" if parts is hidden else f"an instance of {kind.__name__}"
                raise TypeError(f"{name} must be {many}, not {parts!r}.")
        self.inputs, self.likelihood = inputs, likelihood
        self._hidden, self._outputs = nn.ModuleList(hidden), nn.ModuleList(outputs)
        self.n_rows, self.n_samples = check_count("n_rows", n_rows), check_count("n_samples", n_samples)
        self.exact, self.precision, self.kl_weight = exact, dtype, 1.0
        if exact and not likelihood.is_gaussian:
            raise ValueError(f"exact=True needs Gaussian noise, not {type(likelihood).__name__}. Leave it as False.")
        check_output(outputs, likelihood, dtype)
        sizes = {layer.n_inducing for layer in self.hidden} | {layer.n_inducing for layer in self.outputs}
        if len(sizes := sizes | {len(inputs.raw_points)}) > 1:
            raise ValueError(f"The layers have {sorted(sizes)} inducing points. Give every layer the same n_inducing.")

    @property
    def hidden(self) -> list[HiddenLayer]:
        """The hidden layers, from the first."""
        return list(self._hidden)  # type: ignore[arg-type]

    @property
    def outputs(self) -> list[OutputLayer]:
        """The output layers."""
        return list(self._outputs)  # type: ignore[arg-type]

    @torch.no_grad()
    def start(self, x: Tensor, blur: float = 0.01, guide: Tensor | None = None) -> None:
        """Make each hidden layer pass the scaled inputs on.

        Layers begin at their prior, under which they are pure noise, and training from there often learns nothing.

        Args:
            x: Some rows of the inputs, `(n, d)`.
            blur: About how much noise a layer adds to what it passes on.
            guide: Features `(M, k)` of the inducing points. A layer that is narrower than x gets these first, and then
                the main directions of x.
        """
        points, spread, _ = self.inputs(self.rows((x, x[:, 0])).x[:: 1 + len(x) // (4 * _ROWS_AT_ONCE)])
        varies, precision = (spread != spread[0]).any(0), identity(points) / check_positive("blur", blur) ** 2
        shifted, spread = (points - points[0])[:, varies], spread[:, varies]
        for layer in self.hidden:
            width, target = getattr(layer, "width", 1 + spread.shape[1]), shifted
            if width < spread.shape[1]:
                target = target @ torch.linalg.svd(spread - spread.mean(0), full_matrices=False)[2][:width].T
                target = target if guide is None else torch.cat([guide - guide[0], target], 1)[:, :width]
            target = nn.functional.pad(target, (0, width - target.shape[1]))
            # The prior gives each row a length of about 1, and distances do not notice a common shift.
            target[:, min(width - 1, spread.shape[1])] += 1
            lower = layer.factor(Features(points, points))[0]
            layer.start(lower, target, precision)
            with seeded(0, [self]):
                points = lower @ layer.draw(lower, 1).whitened[0]

    def _require_room(self, rows: int, n_draws: int) -> None:
        """Refuse training steps on that many rows, or a posterior of that many draws, if they cannot fit."""
        layers, points, device = len(self.hidden), len(self.inputs.raw_points), self.inputs.unit.device
        width = min((_columns(layer, points) for layer in self.hidden), default=1)
        require_process(layers, points, width, self.n_samples, rows, device)
        require_hidden_draws(layers, points, width, n_draws, device)

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Return the parameters by step size, for `dkgp.train`. No inducing point steps far past its neighbour."""
        paces = {parameter: pace for layer in self.hidden for parameter, pace in layer.paces().items()}
        # Under `exact` the inducing points also shape the correlations of what they leave open, so many would overfit.
        free = not self.exact or 2 * self.inputs.raw_points.any(0).sum() * len(self.inputs.raw_points) <= self.n_rows
        paces[self.inputs.raw_points] = 1.5 * self.inputs.spacing if free else 0.0
        groups: dict[float, list[nn.Parameter]] = {}
        for parameter in self.parameters():
            groups.setdefault(paces.get(parameter, 1.0), []).append(parameter)
        return [{"params": parameters, "pace": pace} for pace, parameters in groups.items()]

    def forward(self, x: Tensor, n: int) -> tuple[Features, Tensor]:
        """Draw the hidden layers.

        Args:
            x: Inputs `(N, d)`.
            n: The number of draws.

        Returns:
            The last hidden layer's features under each draw, and the sum of the layers' KL divergences.
        """
        features, kl = self.inputs(x), x.new_zeros(())
        features = features._replace(data=features.data.to(self.precision))
        for layer in self.hidden:
            features, more = layer(features, n, smooth=self.exact)
            kl = kl + self.kl_weight * more
        return features if self.hidden else Features(features.inducing[None], features.data[None]), kl

    def loss(self, x: Tensor, y: Tensor, weights: Tensor | None = None, noise_variance: Tensor | None = None) -> Tensor:
        """Estimate the negative ELBO per row. In training mode, the output layer also takes a natural-gradient step.

        Args:
            x: Inputs `(n, d)`, in the caller's units.
            y: Targets `(n,)`; class indices for a classifier.
            weights: Row weights `(n,)`, which count as repeats.
            noise_variance: The rows' known noise variances `(n,)`, for a Gaussian likelihood.
        """
        rows = self.rows((x, y, weights, noise_variance))
        if len(x) > self.n_rows:
            raise ValueError(f"The batch has {len(x)} rows, but n_rows={self.n_rows}. Give the whole data's number.")
        self._require_room(len(x) if torch.is_grad_enabled() else 0, 0)
        if self.exact:
            return -self._exact_bound(rows, self.n_samples) / self.n_rows
        scale, (features, kl) = self.n_rows / len(x), self(rows.x, self.n_samples)
        beliefs, more = self._beliefs(features, rows)
        if self.training:
            for layer, best in zip(self.outputs, self._best(features, beliefs, scale * rows.weights, 1), strict=True):
                layer.move(best, _NATURAL_SHARE * self.likelihood.damping)
        return (kl + more - scale * self.likelihood.expected_log_prob(beliefs) @ rows.weights).mean() / self.n_rows

    @torch.no_grad()
    def elbo(self, *data: Any, deadline: float = math.inf) -> float:
        """Return a Monte Carlo estimate of the ELBO, the lower bound on the log evidence.

        Args:
            *data: Tensors `x, y, ...` as for `loss`, or one `DataLoader` of such batches.
            deadline: The `time.perf_counter()` at which the rows so far stand for all.
        """
        batches, budget = _batches(data), Budget(deadline)
        with seeded(0, [self]):
            if self.exact:
                rows, bounds = self.rows(data), list[float]()
                while len(bounds) < MOST_DRAWS // 4 and not (bounds and budget.seconds < 0):
                    bounds.append(self._exact_bound(rows, 4 if len(rows.x) < 500 else 2).item())
                return sum(bounds) / len(bounds)
            total, seen = 0.0, 0
            for rows, features, kl in self._pass(batches, budget):
                beliefs, more = self._beliefs(features, rows)
                fit = self.likelihood.expected_log_prob(beliefs) @ rows.weights
                total, seen = total + (self.n_rows * fit - len(rows.x) * (kl + more)).mean().item(), seen + len(rows.x)
            total, rows_of_all = batches.total(total, seen)
            return total / rows_of_all

    @torch.no_grad()
    def settle(self, *data: Any, passes: int | None = None, deadline: float = math.inf) -> None:
        """Make natural-gradient passes of the output layer over all rows, with everything else fixed.

        Args:
            *data: Tensors `x, y, ...` as for `loss`, or one `DataLoader` of such batches.
            passes: How many to make: by default one for Gaussian noise, or else a few.
            deadline: The `time.perf_counter()` by which to end.
        """
        gaussian, batches, budget = self.likelihood.is_gaussian, _batches(data), Budget(deadline)
        for made in range(0 if self.exact else passes or (1 if gaussian else max(1, min(8, 10**5 // self.n_rows)))):
            if made and budget.expired():
                break
            totals, seen = [layer.shift.new_zeros(()) for layer in self.outputs], 0
            with seeded(made, [self]):
                for rows, features, _ in self._pass(batches, budget, 1 if gaussian else 4):
                    each = self._best(features, self._beliefs(features, rows)[0], rows.weights, None)
                    totals, seen = [a + b for a, b in zip(totals, each, strict=True)], seen + len(rows.x)
            batches.reduce(*totals)
            seen = int(batches.total(seen)[0])
            for layer, total in zip(self.outputs, totals, strict=True):
                layer.move(total * (self.n_rows / seen), self.likelihood.damping)

    def posterior(
        self,
        *data: Any,
        n_draws: int = 32,
        random_state: Any = 0,
        deadline: float = math.inf,
        distributed: bool = False,
    ) -> ProcessPosterior:
        """Return the mixture of GPs over fixed draws of the hidden layers, after the passes of `settle`.

        Args:
            *data: Tensors `x, y, ...` as for `loss`, or one `DataLoader` of such batches.
            n_draws: The number of components.
            random_state: Seeds the draws.
            deadline: The `time.perf_counter()` by which to end the natural-gradient passes.
            distributed: Whether the data is this rank's shard, and the posterior is given all the shards.
        """
        with sharded(distributed):
            self._require_room(0, check_count("n_draws", n_draws))
            self.settle(*data, deadline=deadline)
            first = self.rows(data if self.exact else next(iter(_batches(data)))).gather()
            seed = first.collect(seed_from("random_state", random_state) % 2**62)[0]
        return self._mixture(first, int(n_draws), seed)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _mixture(self, rows: Dataset, n: int, seed: int) -> ProcessPosterior:
        """Return the mixture over n draws. An exact model needs all the rows, and a classifier some to calibrate on."""
        (draws, points), likelihood = HiddenDraws.of(self.inputs, self.hidden, n, seed), self.likelihood.copy()
        if self.exact:
            processes = [exact_process(layer, draws, likelihood, rows) for layer in self.outputs]
        else:
            jitter = JITTER[self.precision]
            processes = [one for layer in self.outputs for one in inducing_processes(layer, points, jitter)]
        likelihood.limit_draws(_SOFTMAX_DRAWS)
        if likelihood.is_classifier:
            calibrate(likelihood, processes, draws(rows.x), rows)
        return ProcessPosterior(draws, GPPosterior(processes, likelihood))

    @torch.no_grad()
    def sample_prior(self, x: Tensor, n: int = 1, random_state: Any = None) -> PriorDraws:
        """Make exact joint draws from the prior, with the present kernels. The inducing points play no part.

        Args:
            x: Inputs `(m, d)`.
            n: The number of draws.
            random_state: Seeds them. With `None` they differ at every call.

        Returns:
            A named tuple of the hidden layers' `gram_matrices` `(layers, n, m, m)`, and the `functions` `(n, m, c)`.
        """
        x, n = self.rows((x, x[:, 0]) if x.ndim == 2 else (x, x)).x, check_count("n", n)
        widest = max([self.likelihood.n_latent, *(_columns(layer, len(x)) for layer in self.hidden)])
        size = 8 * n * len(x) * (len(x) * (4 + 2 * len(self.hidden)) + 2 * widest)
        linalg.require_memory(
            size, x.device, f"{n:,} draws at {len(x):,} points", "Lower n_samples, or ask for fewer points."
        )
        rows, grams, functions = self.inputs(x).data, x.new_empty(len(self.hidden), n, len(x), len(x)), []
        with seeded(seed_from("random_state", random_state)):
            for layer, gram in zip(self.hidden, grams, strict=True):
                rows = linalg.cholesky(with_jitter(layer.kernel, rows, _PRIOR_JITTER))[0] @ layer.prior(len(x), n)
                gram.copy_(rows @ rows.mT)
            for output in self.outputs:
                lower = linalg.cholesky(with_jitter(output.kernel, rows, _PRIOR_JITTER))[0]
                functions.append(output.level + output.scale * lower @ normal(n, len(x), len(output.level), like=x))
        return PriorDraws(grams, torch.cat(functions, -1))

    def rows(self, batch: Sequence[Tensor | None]) -> Dataset:
        """Return `batch`, a sequence `x, y, ...` as for `loss`, checked and in float64 on the model's device."""
        return read_batch(batch, self.inputs.unit)

    def _noise(self, rows: Dataset) -> Tensor | None:
        if self.likelihood._reads_records:
            return rows.noise
        noise = self.likelihood.noise(rows.x) if rows.noise is None else rows.noise
        return None if noise is None else noise.clamp_min(_LEAST_NOISE * self.outputs[0].scale.square())

    def _exact_bound(self, rows: Dataset, n: int) -> Tensor:
        if len(rows.x) != self.n_rows:
            raise ValueError(f"With exact=True a batch is all {self.n_rows} rows, not {len(rows.x)}. Drop batch_size.")
        learned = rows.noise is None and self.likelihood.is_learned
        groups = Replicates.of(rows, None if learned else self._noise(rows))
        level = self._noise(Dataset(groups.x, groups.y, groups.weight, None)) if learned else torch.ones_like(groups.y)
        assert level is not None
        features, kl = self(groups.x, n)
        evidence = self.outputs[0].log_evidence(features.data, groups.y, level / groups.precision)
        return (evidence - kl).mean() - groups.scatter_loss(level)

    def _beliefs(self, features: Features, rows: Dataset) -> tuple[Beliefs, Tensor]:
        parts = [layer(features) for layer in self.outputs]
        mean = torch.cat([part.mean for part in parts], -1)
        variance = torch.cat([part.variance[..., None].expand_as(part.mean) for part in parts], -1)
        return Beliefs(rows.y, mean, variance, self._noise(rows)), torch.stack([part.kl for part in parts]).sum(0)

    @torch.no_grad()
    def _best(self, features: Features, beliefs: Beliefs, weights: Tensor, draws: int | None) -> list[Tensor]:
        """Return what the rows add to each output layer's best pseudo-data, by the first few draws."""
        some = Features(features.inducing[:draws], features.data[:draws])
        beliefs = beliefs._replace(mean=beliefs.mean[:draws], variance=beliefs.variance[:draws])
        slope, curvature = (weights[:, None] * part.expand_as(beliefs.mean) for part in self.likelihood.newton(beliefs))
        sizes = [len(layer.level) for layer in self.outputs]
        columns = (part.split(sizes, -1) for part in (beliefs.mean, slope, curvature))
        return [layer.best(some, *own) for layer, *own in zip(self.outputs, *columns, strict=True)]

    def _pass(self, batches: Batches, budget: Budget, thinning: int = 1) -> Iterator[tuple[Dataset, Features, Tensor]]:
        n = max(1, min(MOST_DRAWS, DRAWN_ROWS // self.n_rows) // thinning)
        for batch in batches:
            rows = self.rows(batch)
            features, kl = self(rows.x, n)
            yield rows, features, kl
            if budget.seconds < 0:
                break


def require_elbo(likelihood: Likelihood, n_rows: int, has_hidden: bool, device: torch.device) -> None:
    """Refuse, before a process is trained on that many rows, an `elbo` whose expectations will not fit in memory."""
    at_once = n_rows // math.ceil(n_rows / _ROWS_AT_ONCE)
    hidden_draws = min(MOST_DRAWS, DRAWN_ROWS // n_rows) if has_hidden else 1
    # The calibration that follows takes twice the draws of an expectation.
    likelihood.require_memory(at_once, device, FITTING_DRAWS * max(2, hidden_draws))


def _batches(data: Sequence[Any]) -> Batches:
    """Split tensors, or one loader, into batches. Each spans all the rows, so the first few can stand for the rest."""

    def spread(rows: int) -> list[slice]:
        stride = math.ceil(rows / _ROWS_AT_ONCE)
        return [slice(first, None, stride) for first in range(stride)]

    return Batches(data if isinstance(data[0], Tensor) else data[0], spread)


def _columns(layer: HiddenLayer, points: int) -> int:
    """Return how many columns a layer holds for so many points. A Gram matrix needs no more than its rank."""
    return layer.width if isinstance(layer, GPLayer) else min(getattr(layer, "width", points), points)
