"""The GP that a graph machine becomes under infinite regularisation. It can stand in for that machine's `FinalGP`."""

from dataclasses import replace
from typing import Any, Self

import gpytorch
import torch
from torch import Tensor

from dkgp.data import Dataset
from dkgp.solvers import FitResult, GPPrior, Problem, Solution, selection
from dkgp.training import FitContext

# The share of the time that is left which a trial on some of the rows may take.
_TRIAL_SHARE = 0.3


class LimitGP:
    """A plain GP with the NNGP `kernel`, in place of the untrained `model`, whose few inducing points would lose much.

    Attributes:
        kernel: The kernel, which `solve` fits.
        likelihood: Likewise.
    """

    # The diagnostics of `solve` name the solver.
    exact = False

    def __init__(
        self, model: Any, kernel: gpytorch.kernels.Kernel, likelihood: Any, rows: Dataset, context: FitContext
    ) -> None:
        self.model, self.kernel, self.likelihood = model, kernel, likelihood
        self._rows, self._context = rows, context

    def calibrate(self, own: Tensor, validation: Dataset | Tensor) -> Tensor:
        """Fit some rows, and give the log densities of others, by index or as rows. The GP calibrates itself."""
        held = self._rows.take(validation).gather() if isinstance(validation, Tensor) else validation
        with self._context.stage("trial of the limit"):
            # While the trial lives, `solve` shares its matrix between the nodes.
            self._trial = self._fit(self._rows.take(own), self._context.share(_TRIAL_SHARE))
        with torch.no_grad():
            return self._trial.posterior(held.x).log_prob(held.y)

    def __deepcopy__(self, memo: Any) -> Self:
        """Return itself, since a trial changes nothing that `solve` gives."""
        return self

    def solve(self) -> Solution:
        """Fit all the rows."""
        with self._context.stage("limit"):
            fit = self._fit(self._rows, self._context)
        self.kernel, self.likelihood = fit.kernel, fit.likelihood
        return Solution(fit.posterior, fit.log_evidence, fit.diagnostics)

    def _fit(self, rows: Dataset, context: FitContext) -> FitResult:
        whole, prior = rows.gather(), GPPrior(self.kernel, standardize=self.model.inputs.standardize)

        def fit() -> FitResult:
            solver = selection.select("auto", Problem(len(whole.x), self.likelihood), self.kernel, (), context)[0]
            found = solver.fit(prior, self.likelihood, whole, context)
            return replace(found, diagnostics={"jitter": 0.0, "inference": solver.name} | found.diagnostics)

        return rows.once(fit)
