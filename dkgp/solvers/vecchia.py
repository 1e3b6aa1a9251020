"""The nearest-neighbour GP (Vecchia 1988; Datta et al. 2016), alone or with inducing points."""

from dataclasses import dataclass
from typing import Any

from dkgp._checks import check_auto
from dkgp.data import Dataset
from dkgp.gp.exact import ExactGP
from dkgp.gp.structure import FEW_ROWS, Structure
from dkgp.likelihoods import Gaussian, Likelihood
from dkgp.posteriors.gp import GPPosterior
from dkgp.posteriors.neighbors import Neighbors, require_neighbors
from dkgp.solvers.base import Cost, FitResult, GPPrior, Problem, Solution, exact_result, suited
from dkgp.solvers.effort import affordable_neighbors, block_neighbors
from dkgp.solvers.full_scale import Candidates
from dkgp.solvers.sgpr import Sparse
from dkgp.solvers.site_fit import fit_sites
from dkgp.solvers.sites import Sites
from dkgp.solvers.vecchia_fit import Fitting
from dkgp.solvers.vecchia_pass import Checked, checked
from dkgp.training import FitContext, History


@dataclass(frozen=True)
class Vecchia(Sparse):
    """The nearest-neighbour GP, in time linear in the rows, for any likelihood. It is `inference="vecchia"`.

    Args:
        n_inducing: The most inducing points, which carry what is global or periodic. `"auto"` takes some if the kernel
            has such terms, or if held-out rows gain by them.
        inducing_points: Encoded inputs `(m, d)`, to use in place of chosen points.
        max_inducing: A limit on the number that `"auto"` chooses.
        n_neighbors: The rows that a prediction draws on. `"auto"` takes from 32 to 256: as many as still help.
    """

    n_neighbors: int | str = "auto"

    name = "vecchia"
    search_rows = None
    search_share = 0.7
    takes_shards = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_auto(self, "n_neighbors")

    def cost(self, problem: Problem) -> Cost:
        """Return a cost of 0 for any `problem`. The neighbours' matrices are checked against the memory by `fit`."""
        return Cost()

    def condition(self, prior: GPPrior, likelihood: Likelihood, data: Dataset, context: FitContext) -> Solution:
        self._require_memory(data)
        if not isinstance(likelihood, Gaussian):
            return self._of_sites(Sites.of(prior, likelihood.copy(), data, self._asked_neighbors), context)
        kernel, (mean,) = prior._modules()
        found = self._checked(ExactGP(kernel, mean, likelihood), data, context)
        return self._solution(found, data, context)

    def fit(self, prior: GPPrior, likelihood: Likelihood, data: Dataset, context: FitContext) -> FitResult:
        """Fit the hyperparameters to a sample of the conditionals, check them on all rows, and condition.

        Args:
            prior: The kernel and the mean, as the caller gave them. With no kernel, and over 1,200 rows, held-out rows
                choose the smoothness of a Matérn kernel.
            likelihood: Any likelihood. It is not changed.
            data: The rows: x `(n, d)` and y `(n,)`.
            context: The budget, the seed and the device.
        """
        self._require_memory(data)
        if not likelihood.is_gaussian:
            fitted, history = fit_sites(prior, likelihood, data, context, self._asked_neighbors, self._hyperparameters)
            return FitResult(*self._of_sites(fitted, context), fitted.kernel, fitted.likelihood, history)
        found, history = self._hyperparameters(prior, likelihood, data, context)
        return exact_result(found.model, history, self._solution(found, data, context))

    @property
    def _asked_neighbors(self) -> int | None:
        """The neighbours of a block, if the caller has set those of a row. Its rows share them, so there are more."""
        return None if isinstance(self.n_neighbors, str) else 2 * int(self.n_neighbors)

    def _require_memory(self, data: Dataset) -> None:
        require_neighbors(min(len(data.x), int(1.5 * (self._asked_neighbors or 0))), data.x.device)

    def _hyperparameters(
        self, prior: GPPrior, likelihood: Likelihood, data: Dataset, context: FitContext
    ) -> tuple[Checked, History]:
        model = suited(self, prior, likelihood, data, context)
        rows, learned = model.replicates(data)
        if len(rows.x) <= FEW_ROWS:
            model, history = self._search(prior, likelihood, data, context)
            return self._checked(model, data, context), history
        fitting = Fitting(prior, rows, learned, self._asked_neighbors or block_neighbors(model.kernel, rows.x), context)
        return fitting.run(model), fitting.history

    def _checked(self, model: ExactGP, data: Dataset, context: FitContext) -> Checked:
        rows, learned = model.replicates(data)
        neighbors = self._asked_neighbors or affordable_neighbors(
            block_neighbors(model.kernel, rows.x), len(rows.x), context
        )
        return checked(model, rows, learned, neighbors, context.seed, fit_mean=False)

    def _candidates(self, process: Neighbors, data: Dataset, context: FitContext) -> Candidates:
        count = None if isinstance(self.n_neighbors, str) else int(self.n_neighbors)
        return Candidates(process, count, self._asked(data), self.max_inducing, context)

    def _solution(self, found: Checked, data: Dataset, context: FitContext) -> Solution:
        return self._of_candidates(self._candidates(found.process, data, context), found)

    def _of_candidates(self, candidates: Candidates, found: Checked) -> Solution:
        process, log_density = candidates.best()
        evidence = found.log_evidence if log_density is None else log_density + found.scatter
        diagnostics = _describe(process, found.structure) | candidates.report()
        return Solution(
            GPPosterior([process], found.model.likelihood), evidence, diagnostics | {"jitter": found.jitter}
        )

    def _of_sites(self, fitted: Sites, context: FitContext) -> Solution:
        settled = fitted.settle(context.share(0.7))
        first, *others = fitted.processes()
        candidates = self._candidates(first, fitted.data, context)
        processes = [candidates.best()[0], *(candidates.like_best(one) for one in others)]
        diagnostics = _describe(processes[0], fitted.structure()) | {"jitter": 0.0, "settled": settled}
        return Solution(GPPosterior(processes, fitted.likelihood), fitted.bound(), diagnostics)


def _describe(process: Neighbors, left: Structure) -> dict[str, Any]:
    return {
        "solver": "nearest neighbours" if process.basis is None else "nearest neighbours and inducing points",
        "n_neighbors": min(process.count, len(process.points)),
        "n_inducing": 0 if process.basis is None else len(process.basis.points),
        "residual_correlation": left.correlation,
    }
