"""The variational GP on all rows (VGP; Opper & Archambeau 2009), for small data under any likelihood."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import Tensor

from dkgp import kernels, linalg
from dkgp._state import differentiating, frozen
from dkgp.data import Dataset
from dkgp.data.replicates import for_learning
from dkgp.gp.dense import DenseGP
from dkgp.gp.dense_sites import newton_at_inputs
from dkgp.gp.exact import ExactGP
from dkgp.gp.levels import shift_mean
from dkgp.gp.means import StandardizedMean, constant
from dkgp.gp.start import class_prior, stand_in
from dkgp.kernels.adaptation import WeakPrior, adapt
from dkgp.kernels.summary import DataSummary, location_and_scale
from dkgp.likelihoods import Gaussian, Likelihood
from dkgp.posteriors.gp import GPPosterior
from dkgp.posteriors.process import Conditioned, Prior
from dkgp.solvers.base import Cost, FitResult, GPPrior, Problem, Solution, Solver, held_as_asked, suited
from dkgp.solvers.cholesky import Cholesky
from dkgp.training import FitContext

MEMORY_REMEDY = "Use inference='variational' or 'auto', or fit to a subset."
# A whole fit takes as long as this many operations, for each function and each cubed row.
_FLOPS = 40
# The shares of a budget by whose end the starting fit and the search are done.
_START_SHARE, _TRAINING_SHARE = 0.3, 0.8
# The last sweeps end once a further one would gain less than this many nats for each input.
_SETTLED, _MOST_SWEEPS = 2e-5, 30
# The widths of the weak priors: on the logarithm of a scale, and on a mean's coefficients behind a link.
_SCALE_WIDTH, _LINK_WIDTH = 2.0, 10.0
_STAND_IN = "stand_in."


@dataclass(frozen=True)
class VGP(Solver):
    """The variational GP on all rows, in time n³ and memory n² for each latent function. It is `inference="dense"`.

    It serves any likelihood, and needs no inducing points. Under Gaussian noise it is the exact GP.
    """

    name = "dense"
    search_rows = 1200

    def cost(self, problem: Problem) -> Cost:
        """Return the work and the memory of a whole fit to a `problem`."""
        rows, functions, outputs = problem.n_rows, problem.likelihood.n_latent, problem.n_outputs
        return Cost(_FLOPS * outputs * functions * rows**3, _memory(rows, functions, outputs))

    def condition(self, prior: GPPrior, likelihood: Likelihood, data: Dataset, context: FitContext) -> Solution:
        if likelihood.is_gaussian:
            return Cholesky().condition(prior, likelihood, data, context)
        rows, likelihood = _checked(likelihood, Dataset.of(*data))
        each = [
            (kernel, mean) for kernel, means in (one._modules() for one in (prior, *prior.others)) for mean in means
        ]
        if len(each) != likelihood.n_latent:
            raise ValueError(
                f"prior has {len(each)} mean(s), but {type(likelihood).__name__} has {likelihood.n_latent} latent "
                "function(s). Give a mean for each class, or the priors of further functions as others."
            )
        covariances, means = (list(part) for part in zip(*each, strict=True))
        return _solve(_model(covariances, means, likelihood, [], rows), rows, context)

    @differentiating()
    def fit(self, prior: GPPrior, likelihood: Likelihood, data: Dataset, context: FitContext) -> FitResult:
        """Maximise the ELBO by L-BFGS, in the kernels, the likelihood and a regression's mean together.

        Args:
            prior: The kernel and the mean, as the caller gave them.
            likelihood: Any likelihood. It is not changed.
            data: The rows: x `(n, d)` and y `(n,)`.
            context: The budget, the seed and the device.
        """
        if likelihood.is_gaussian:
            return Cholesky().fit(prior, likelihood, data, context)
        starting, training = context.share(_START_SHARE), context.share(_TRAINING_SHARE)
        every, likelihood = _checked(likelihood, data)
        rows = for_learning(every, likelihood)
        summary = DataSummary.of(*rows[:3], context.columns, prior.standardize)
        kept: dict[str, Tensor] = {}
        if likelihood.is_classifier:
            kernel, hints, means = class_prior(prior.kernel, prior.mean, likelihood, summary)
            means = [mean.requires_grad_(False) for mean in means]  # far from the data, the classes' frequencies
            model = _model([kernel] * len(means), means, likelihood, hints.priors, rows)
        else:
            model, kept = self._start(prior, likelihood, rows, summary, starting)
        own = set(model.kernels[0].parameters())  # a warm start hands these over in the kernel itself
        learned = {name: p for name, p in model.named_parameters() if p.requires_grad and p not in own}
        _take_over(prior.start, learned)
        held = [] if prior.optimize else [model.kernels[0], model.means[0]]
        if not location_and_scale(rows.y, rows.weights)[2]:  # a constant target would shrink all spreads to nothing
            held += [model.kernels, likelihood]
        with frozen(*held):
            history = training.train("hyperparameters", model, rows.tensors)
        kept |= {name: value.detach() for name, value in learned.items()}
        return FitResult(*_solve(model, every, context), model.kernels[0], likelihood, history, parameters=kept)

    def _start(
        self, prior: GPPrior, likelihood: Likelihood, rows: Dataset, summary: DataSummary, context: FitContext
    ) -> tuple[DenseGP, dict[str, Tensor]]:
        """Start a regression from a Gaussian fit, which guards against poor optima. Return that fit's noise too."""
        gaussian = stand_in(likelihood, rows)
        given = Gaussian(None if gaussian.noise is None else gaussian.noise.mean().item())
        first = suited(self, replace(prior, start=None), given, gaussian, replace(context, dtype=None))
        kept = {_STAND_IN + name: value.detach() for name, value in first.likelihood.named_parameters()}
        if not _take_over(prior.start, kept):
            with held_as_asked(first, prior):
                replace(context, max_iter=None, verbose=False).train("start", first, gaussian.tensors)
        noise = first.likelihood.variance.detach()
        likelihood.start(noise)
        covariances, means, priors = [first.kernel], [first.mean], _weak_priors(first, likelihood)
        for level, variance in likelihood.further_latents(noise):
            (kernel, hints), mean = adapt(kernels.Matern(), summary, rows.y.new_tensor(variance)), constant(level)
            covariances.append(kernel)
            means.append(mean)
            priors += [*hints.priors, WeakPrior(mean.intercept, level, _SCALE_WIDTH)]
        with torch.no_grad():
            guess = first.posterior(*gaussian).latent_moments(rows.distinct()[0])
        if prior.optimize:
            place = rows.distinct()[1]
            guess = guess[0] + shift_mean(first.mean, likelihood, rows, guess[0][place], guess[1][place]), guess[1]
        return _model(covariances, means, likelihood, priors, rows, guess), kept


def most_rows(likelihood: Likelihood) -> int:
    """Return the most rows on which it is clearly quicker than SVGP, which gives a classifier fewer inducing points."""
    if not likelihood.is_classifier:
        return 2500 if likelihood.n_latent == 1 else 1500
    return 1500 if likelihood.n_latent == 1 else 1000 if likelihood.n_latent <= 4 else 700


def _memory(rows: int, functions: int, outputs: int) -> int:
    """Return the bytes of a fit: each function keeps a factor, and needs its inverse and a kernel matrix meanwhile."""
    return 8 * rows**2 * (functions * (outputs + 1) + 2 * min(functions, 2))


def _checked(likelihood: Likelihood, data: Dataset) -> tuple[Dataset, Likelihood]:
    """Return the canonical rows and a copy of the likelihood, unless it or the memory refuses them."""
    rows, device = data.canonical(), data.x.device
    likelihood, count = likelihood.copy().to(device, torch.float64), len(rows.distinct()[0])
    likelihood.check(rows.y)
    likelihood.require_memory(len(rows.x), device)
    what = f"inference='dense' on {count:,} rows"
    linalg.require_memory(_memory(count, likelihood.n_latent, 1), device, what, MEMORY_REMEDY)
    return rows, likelihood


@torch.no_grad()
def _take_over(start: dict[str, Tensor] | None, parameters: Mapping[str, Tensor]) -> bool:
    """Give parameters their values from an earlier fit, and say whether it had them all."""
    found = [name for name, value in parameters.items() if start and name in start and start[name].shape == value.shape]
    for name in found:
        parameters[name].copy_(start[name])  # type: ignore[index]
    return len(found) == len(parameters)


def _weak_priors(first: ExactGP, likelihood: Likelihood) -> list[WeakPrior]:
    """Return the priors of the Gaussian fit's kernel and mean, and one that keeps a few rows' noise from vanishing."""
    priors = [one for one in first.hints.priors if one.parameter is not first.likelihood.raw_variances]
    if not likelihood.is_centered and isinstance(first.mean, StandardizedMean):
        # Rare events have a stand-in that hardly varies, though their log rate does.
        width, own = _LINK_WIDTH / first.mean.y_scale.item(), set(first.mean.parameters())
        priors = [one._replace(width=max(one.width, width)) if one.parameter in own else one for one in priors]
    if isinstance(scale := likelihood.log_width, torch.nn.Parameter):
        priors.append(WeakPrior(scale, scale.detach().clone(), _SCALE_WIDTH))
    return priors


@torch.no_grad()
def _model(
    covariances: list[Kernel],
    means: list[Mean],
    likelihood: Likelihood,
    priors: list[WeakPrior],
    rows: Dataset,
    guess: tuple[Tensor, Tensor] | None = None,
) -> DenseGP:
    """Return a model whose sites are a Newton step from the prior means, or from a guess at the first function."""
    x, place = rows.distinct()
    mean = torch.stack([one(x) for one in means], 1)
    variance = torch.zeros_like(mean)  # under the prior's whole variance a likelihood looks flat
    if guess is not None:
        mean[:, :1], variance[:, :1] = guess
    slope, curvature = newton_at_inputs(likelihood, rows, place, mean, variance)
    step = (slope / curvature).nan_to_num(0, 0, 0)
    return DenseGP(covariances, means, likelihood, priors, curvature, mean + step)


@torch.no_grad()
def _solve(model: DenseGP, rows: Dataset, context: FitContext) -> Solution:
    """Settle the sites with the hyperparameters fixed, and condition each function on its own."""
    sites = model.sites(rows)
    settled = sites.settle(_SETTLED * len(sites.x), _MOST_SWEEPS, context.budget)
    model.likelihood.calibrate(sites.beliefs(), rows.weights, torch.zeros_like(rows.weights))
    x, values, noise, bound = sites.x, sites.values.T, 1 / sites.precision.T, sites.bound
    del sites
    each = zip(model.kernels, model.means, values, noise, strict=True)
    processes = [Conditioned.on(Prior(kernel, mean), x, y, v) for kernel, mean, y, v in each]
    jitter = max(process.jitter.max().item() for process in processes)
    # Every distinct input is an inducing point, so nothing is unexplained.
    report = {"solver": "natural gradients on all rows", "jitter": jitter, "settled": settled}
    report |= {"n_inducing": len(x), "unexplained": 0.0}
    return Solution(GPPosterior(processes, model.likelihood), bound, report)
