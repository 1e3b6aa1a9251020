"""The variational GP on all rows, and the search for its hyperparameters.

The sites settle at every point that is tried, so the loss is the ELBO at its best over them. Its gradient in a kernel
or a mean is then that of the sites' Gaussian evidence. Their average information overstates its curvature, most of all
where a dispersion trades against the kernel, which is why taking turns is slow. L-BFGS learns the difference.
"""

import math
from collections.abc import Sequence

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import Tensor

from dkgp.data import Dataset
from dkgp.data.replicates import Replicates
from dkgp.gp.dense_sites import DenseSites
from dkgp.gp.exact import ExactGP
from dkgp.gp.objective import ExactObjective, differences
from dkgp.gp.priors import LogPrior
from dkgp.kernels.adaptation import Hints, WeakPrior
from dkgp.likelihoods import Gaussian, Likelihood
from dkgp.runtime import Budget
from dkgp.training import Objective, Run
from dkgp.training.lbfgs import DEFAULT_STEPS, InverseHessian
from dkgp.training.objective import flatten
from dkgp.training.run import Stop

# A gain that is too small to matter, in nats for each input. Regression has coefficients to report, and so asks more.
_LABEL_TOLERANCE, _TOLERANCE, _LEAST_TOLERANCE = 2e-4, 1e-5, 2e-3
# The sites settle to this share of what a step should gain, and at first to so many nats.
_SITE_SHARE, _FIRST_PRECISION, _SWEEPS = 0.3, 2.0, 4
_PAIRS, _BACKTRACKS, _GROWTH = 5, 4, 4.0
# The slopes may overrule a rise in the loss of so many nats, but only for so many steps in a row.
_SLACK, _IDLE_STEPS = 1.0, 3
_LEAST_CURVATURE, _MOST_DIFFERENCED = 0.02, 100


class DenseGP(torch.nn.Module):
    """Latent functions on all rows, seen through any likelihood. Its methods take the canonical rows of its sites.

    Args:
        kernels: Each function's kernel. Several may share one.
        means: Each function's prior mean.
        likelihood: The likelihood.
        priors: Weak priors on the hyperparameters.
        precision: The sites' precisions, `(inputs, c)`.
        values: Their values.
    """

    precision: Tensor
    values: Tensor

    def __init__(
        self,
        kernels: Sequence[Kernel],
        means: Sequence[Mean],
        likelihood: Likelihood,
        priors: Sequence[WeakPrior],
        precision: Tensor,
        values: Tensor,
    ) -> None:
        super().__init__()
        self.kernels, self.means = torch.nn.ModuleList(kernels), torch.nn.ModuleList(means)
        self.likelihood, self.priors = likelihood, priors
        self.register_buffer("precision", precision)
        self.register_buffer("values", values)

    def sites(self, rows: Dataset) -> DenseSites:
        """Return the sites under the present hyperparameters, before any sweep."""
        return DenseSites(self.kernels, self.means, self.likelihood, rows, self.precision, self.values)  # type: ignore[arg-type]

    def loss(self, x: Tensor, y: Tensor, weights: Tensor, noise: Tensor | None = None) -> Tensor:
        """Return the negative ELBO less the log priors, differentiable once in the hyperparameters."""
        return _Bound(self, Dataset(x, y, weights, noise)).loss()

    def search(self, run: Run, x: Tensor, y: Tensor, weights: Tensor, noise: Tensor | None = None) -> Stop:
        """Fit the hyperparameters, and return why it stopped. `dkgp.train` calls this."""
        descent = _Descent(_Bound(self, Dataset(x, y, weights, noise)), run)
        try:
            return descent.descend()
        finally:
            descent.bound.set(descent.point)


class _Bound(Objective):
    """The model's loss, with the sites settled from where the model keeps them to within `accuracy` nats."""

    sites: DenseSites

    def __init__(self, model: DenseGP, rows: Dataset) -> None:
        x = rows.distinct()[0]
        tolerance = len(x) * (_LABEL_TOLERANCE if model.likelihood.is_classifier else _TOLERANCE)
        super().__init__(model.parameters(), max(_LEAST_TOLERANCE, tolerance), rows.weights.sum().item())
        self.model, self.data, self.accuracy, self.budget = model, rows, self.tolerance, Budget()
        self._log_prior = LogPrior(model.priors, [*dict.fromkeys(model.kernels), *model.means], x)
        self._of_likelihood: list[Tensor] = [p for p in model.likelihood.parameters() if p.requires_grad]
        sizes = [p.numel() for p in self.parameters]
        self._places = dict(zip(self.parameters, torch.arange(sum(sizes), device=x.device).split(sizes), strict=True))
        self._blocks: dict[ExactObjective, Tensor] = {}
        # The exact GP's objectives give each function's average information. Those of one kernel share out its prior.
        ones, self._exact = torch.ones_like(x[:, 0]), []
        for kernel, mean in zip(model.kernels, model.means, strict=True):
            widening = math.sqrt(sum(one is kernel for one in model.kernels))
            hints = Hints([one._replace(width=one.width * widening) for one in model.priors])
            exact = ExactGP(kernel, mean, Gaussian(0.0).to(x.device), hints)
            self._exact.append(ExactObjective(exact, Replicates(x, ones, ones, 0 * ones, ones, 0 * ones), False))

    def loss(self) -> Tensor:
        vars(self).pop("sites", None)  # frees their matrices before the next are made
        sites = self.sites = self.model.sites(self.data)
        sites.settle(self.accuracy, _SWEEPS, self.budget)
        # This has the loss's gradient, though not its value.
        tangent = -(sites.alpha * sites.level).sum() - (sites.expected() if self._of_likelihood else 0)
        for one in sites.evidences:
            if any(tensor.requires_grad for tensor in one.term.inputs):
                pairs = zip(one.term.inputs, one.term.contract(one), strict=True)
                tangent = tangent + sum((tensor * slope).sum() for tensor, slope in pairs)
        return tangent - tangent.detach() - sites.bound - self._log_prior()

    def _index(self, parameters: list[Tensor]) -> Tensor:
        return torch.cat([self._places[p] for p in parameters])

    def reach(self, point: Tensor) -> Tensor:
        reach = super().reach(point)
        for one in filter(lambda one: one.parameters, self._exact):
            index = self._index(one.parameters)
            reach[index] = one.reach(point[index])
        if (width := self.model.likelihood.log_width) is not None and width in self._places:
            reach[self._places[width]] = 1.0
        return reach

    @torch.no_grad()
    def curvature(self) -> Tensor | None:
        blocks = []
        for one, evidence in zip(self._exact, self.sites.evidences, strict=True):
            if one.parameters:
                one.evidence = evidence
                block, one.evidence = one.curvature(), None
                if block is None and (block := self._blocks.get(one)) is None:  # a costly one is not made at every step
                    return None
                self._blocks[one] = block
                blocks.append((one.parameters, block))
        for raw, _, width, spread in self.model.priors:
            if spread is not None and raw in self._places:
                count, identity = raw.numel(), torch.eye(raw.numel()).to(raw)
                blocks.append(([raw], (identity - 1 / count) / spread**2 - (1 - 1 / count) / count / width**2))
        if self._of_likelihood:
            if len(self._index(self._of_likelihood)) > _MOST_DIFFERENCED:
                return None
            blocks.append((self._of_likelihood, self._likelihood_curvature()))
        total = torch.diag(torch.zeros_like(self.get()))
        for parameters, block in blocks:
            index = self._index(parameters)
            total[index[:, None], index] += block
        return total

    def _likelihood_curvature(self) -> Tensor:
        """Return the Hessian in the likelihood's parameters with the marginals held, made positive definite."""
        own = self._of_likelihood

        @torch.enable_grad()
        def slope() -> Tensor:
            if not (loss := -self.sites.expected() - self._log_prior()).requires_grad:
                return 0 * flatten(own).detach()
            return flatten(torch.autograd.grad(loss, own, materialize_grads=True))

        reach = self.reach(self.get())[self._index(own)]
        hessian = torch.cat(list(differences(slope, own))).nan_to_num(0, 0, 0) * reach * reach[:, None]
        values, vectors = torch.linalg.eigh((hessian + hessian.T) / 2)
        return vectors * values.abs().clamp_min(_LEAST_CURVATURE) @ vectors.T / reach / reach[:, None]


class _Descent:
    """L-BFGS on a loss whose gradient is not quite its own, which would stall the line search of `minimize`.

    The sites are never fully settled, and a likelihood's `newton` may give a safer curvature than the true one. So near
    the optimum the slopes at both ends judge a step.
    """

    gradient: Tensor

    def __init__(self, bound: _Bound, run: Run) -> None:
        self.bound, self.run, self.point, self.loss = bound, run, bound.get(), math.inf
        self.inverse, self.radius, self.step_seconds = InverseHessian(), 1.0, 0.0

    def descend(self) -> Stop:
        bound, run, lowest, idle = self.bound, self.run, math.inf, 0
        if limit := run.spent():
            return limit
        if not self._move_to(self.point, _FIRST_PRECISION):
            return "diverged"
        for step in range(run.max_iter or DEFAULT_STEPS):
            direction, gain, informed = self._direction()
            if gain < bound.tolerance < bound.sites.shortfall and not run.spent(self.step_seconds):
                if not self._move_to(self.point, bound.tolerance):
                    return "stalled"
                direction, gain, informed = self._direction()
            if gain == 0 or (step and informed and gain < bound.tolerance):
                return "converged"
            if limit := run.spent(self.step_seconds):
                return limit
            if not self._search(direction, gain):
                return run.spent(self.step_seconds) or "stalled"
            run.record(bound.note(self.loss))
            lowest, idle = (self.loss, 0) if self.loss < lowest - bound.tolerance else (lowest, idle + 1)
            if idle == _IDLE_STEPS:
                return "converged"
        return "max_iter"

    def _direction(self) -> tuple[Tensor, float, bool]:
        """Return the quasi-Newton step, what it should gain, and whether a curvature matrix is behind it."""
        informed = self.inverse.refresh(self.bound.curvature(), trusted=False)
        if informed:
            self.inverse.pairs = self.inverse.pairs[-_PAIRS:]
        direction = -(self.inverse @ self.gradient)
        return direction, -(self.gradient @ direction).item() / 2, informed

    def _search(self, direction: Tensor, gain: float) -> bool:
        """Backtrack along a direction. A step is at most a few times as long as the last."""
        point, gradient = self.point, self.gradient
        size = (direction.abs() / self.bound.reach(point)).max().item()
        length = min(1.0, self.radius / size)
        for _ in range(_BACKTRACKS if self.inverse.factor is not None else 3 * _BACKTRACKS):
            if self._move_to(point + length * direction, _SITE_SHARE * length * gain, direction):
                self.inverse.learn(self.point - point, self.gradient - gradient)
                self.radius = min(1.0, _GROWTH * length * size)
                return True
            if self.run.spent(self.step_seconds):
                break
            length *= 0.3
        return False

    def _move_to(self, point: Tensor, accuracy: float, direction: Tensor | None = None) -> bool:
        """Accept a point, and its sites, if all is finite and a step in that direction has gone downhill."""
        bound = self.bound
        bound.set(point)
        bound.accuracy = max(accuracy, _SITE_SHARE * bound.tolerance)
        bound.budget = Budget.of(self.run.seconds_left)
        self.run.history.evaluations += 1
        try:
            loss = bound.loss()
        except torch.linalg.LinAlgError:
            return False
        finally:
            self.step_seconds = bound.budget.elapsed
        gradient = bound.gradient(loss) if loss.requires_grad else torch.zeros_like(point)
        if not (math.isfinite(loss.item() + bound.sites.shortfall) and gradient.isfinite().all()):
            return False
        is_uphill = direction is not None and (gradient + self.gradient) @ direction >= 0
        if direction is not None and loss >= self.loss + (0 if is_uphill else _SLACK):
            return False
        self.point, self.loss, self.gradient = point, loss.item(), gradient
        bound.model.precision, bound.model.values = bound.sites.precision, bound.sites.values
        return True
