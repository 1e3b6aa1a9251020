"""Any dkgp regressor as a surrogate."""

import copy
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import clone
from torch import Tensor

from dkgp import kernels, linalg
from dkgp._checks import trusting
from dkgp.bo import pretrained
from dkgp.bo.beliefs import BELIEVED_NOISE, LEAST_VARIANCE, Belief, Outcome
from dkgp.bo.goals import SIGNS, Direction, Target
from dkgp.bo.levels import Fidelity, Levels
from dkgp.bo.space import Space
from dkgp.estimators.pretrained import PretrainedRegressor
from dkgp.kernels.base import Typical
from dkgp.kernels.summary import DataSummary, location_and_scale
from dkgp.likelihoods import resolve
from dkgp.tables import Table
from dkgp.tables.cells import Cells

# Points are predicted together with the pending ones, this many at a time.
_TOGETHER = 128
# Until each fidelity has this many results, their links cannot be learned, and its rank is an ordinary column.
_LEAST_OF_LEVEL = 3


class SearchKernel(kernels.Matern):
    """A Matérn kernel with a firm prior on its lengthscales. Files of formats 1 to 5 have it in their default fits."""

    def typical(self, data: DataSummary, variance: Tensor) -> dict[str, Typical]:
        usual = super().typical(data, variance)
        return usual | {"lengthscale": Typical(usual["lengthscale"].value, 0.8)}


def fitted(template: Any, earlier: Any, space: Space, outcome: Outcome, seed: int) -> Any:
    """Fit a copy of the caller's regressor, or go on from a copy of an `earlier` fit."""
    model = _new(template, outcome, seed) if earlier is None else copy.copy(earlier)
    if space.fidelity is not None and "fidelity" in model.get_params():
        counts = outcome.codes[:, space.fidelity].unique(return_counts=True)[1]
        varies = len(counts) == space.kinds[space.fidelity].size and counts.min() >= _LEAST_OF_LEVEL
        model.set_params(fidelity=space.names[space.fidelity] if varies else None)
    noise = None if outcome.noise is None else outcome.noise.numpy()
    return model.fit(_rows(model, space, outcome.codes), outcome.values.numpy(), noise_variance=noise)


def before_any_result(template: PretrainedRegressor, space: Space, direction: Direction) -> Belief:
    """Return what a pretrained regressor believes of an objective that has no measurement yet."""
    middle = space.spread(torch.full((1, len(space.kinds)), 0.5, dtype=torch.float64))
    model = template._before_any_row(rows := _rows(template, space, middle))
    return RegressorBelief(model, space, Outcome(middle, torch.from_numpy(model.predict(rows)), None, direction))


def _rows(model: Any, space: Space, codes: Tensor) -> Table:
    return pretrained.table(model, space, codes) if isinstance(model, PretrainedRegressor) else table(space, codes)


def _new(template: Any, outcome: Outcome, seed: int) -> Any:
    model = clone(template)
    given, options = model.get_params(), dict[str, Any](warm_start=True, checkpoint=None, distributed=False)
    options |= {"random_state": seed % 2**32} if given["random_state"] is None else {}
    if outcome.limit is not None or isinstance(outcome.direction, Target):  # it is compared with a value in its units
        likelihood = resolve(given.get("likelihood", "gaussian"))
        takes_either_sign = likelihood.is_centered and not likelihood.is_discrete
        options |= {"warp": None} if "warp" in given else {}
        options |= {} if takes_either_sign else {"likelihood": "gaussian"}
    return model.set_params(**options | ({"verbose": False} if given["verbose"] == "auto" else {}))


def table(space: Space, codes: Tensor) -> Table:
    """The rows as a regressor sees them: by name, and in raw units or their logarithms. A fidelity is its rank."""
    columns = []
    for (name, one), column in zip(space.dimensions.items(), space.filled(codes).T.numpy(), strict=True):
        if isinstance(one, Fidelity):
            costs = [np.inf if level == one.target else cost for level, cost in one.costs.items()]
            ranks = np.argsort(np.argsort(costs, kind="stable")).astype(float)
            columns.append(Cells(name, "number", np.append(ranks, 0.0)[column.astype(int).clip(max=len(ranks))]))
        elif isinstance(one, Levels):
            columns.append(Cells(name, "category", np.array([f"#{index:.0f}" for index in column], dtype=object)))
        else:
            columns.append(Cells(name, "number", one.span[0] + (one.span[1] - one.span[0]) * column))
    return Table(columns, len(codes), space.names)


def encoding(model: Any, space: Space) -> Callable[[Tensor], Tensor]:
    """`model.encode` as a differentiable function of codes. It is a sum over dimensions, so a few rows reveal it."""
    origin, known = torch.zeros(1, len(space.kinds), dtype=torch.float64), list(space.known.values())
    steps = [torch.arange(one.size + 1.0) if isinstance(one, Levels) else torch.ones(1) for one in known]
    rows = [origin.repeat(len(step), 1).select_scatter(step.double(), 1, i) for i, step in enumerate(steps)]
    encoded = model.encode(table(space, torch.cat([origin, *rows])))
    effects = (encoded[1:] - encoded[0]).split(list(map(len, steps)))
    numbers, levels = ((kind).nonzero()[:, 0].tolist() for kind in (~space.is_level, space.is_level))
    slopes = torch.cat([encoded[:0], *(effects[i] for i in numbers)])

    def encode(codes: Tensor) -> Tensor:
        codes = space.filled(codes).to(encoded, copy=True)
        return sum((effects[i][codes[:, i].round().long()] for i in levels), encoded[0] + codes[:, numbers] @ slopes)

    return encode


class RegressorBelief(Belief):
    """A fitted regressor's latent function, as the one Gaussian process with its mean and covariance."""

    def __init__(self, model: Any, space: Space, outcome: Outcome) -> None:
        self._model, self._space, has_prior = model, space, isinstance(model, PretrainedRegressor)
        self._inputs = (pretrained.encoding if has_prior else encoding)(model, space)
        self._is_centered = resolve(getattr(model, "likelihood", "gaussian")).is_centered
        x = self._inputs(outcome.codes)
        values = outcome.values if self._is_centered else model.posterior_(x, latent=True).mean.cpu()
        center, scale, varies = location_and_scale(values, torch.ones_like(values))
        scale = values.new_tensor(model.prior.learned.scale) if has_prior and not varies else scale
        sign = -1 if isinstance(outcome.direction, Target) else SIGNS[outcome.direction]
        self._center, self._scale = center.item(), sign * scale.item()
        self._known, self._values, self.noise = x[:0], values[:0], 0.0
        if self._is_centered:
            reading, function = (model.posterior_(x[:64], latent=latent).variance for latent in (False, True))
            self.noise = (reading - function).clamp_min(0).median().item() / self._scale**2

    @property
    def width(self) -> int:
        return self._known.shape[1] + 4 * (_TOGETHER + len(self._known))

    def _latent(self, x: Tensor, joint: bool) -> tuple[Tensor, Tensor]:
        with trusting():  # an ascent passes between whole numbers
            found = self._model.posterior_(x, joint, latent=True)
        spread = found.covariance if joint else found.variance
        return (found.mean.cpu() - self._center) / self._scale, spread.cpu() / self._scale**2

    def _conditional(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the covariance, given the believed values."""
        (mean, covariance), k = self._latent(torch.cat([self._known, x]), True), len(self._known)
        if not k:
            return mean, covariance
        lower = linalg.cholesky(covariance[:k, :k].detach() + BELIEVED_NOISE * torch.eye(k, dtype=torch.float64))[0]
        both = torch.cat([covariance[:k, k:], (self._values - mean[:k])[:, None]], 1)
        white = torch.linalg.solve_triangular(lower, both, upper=False)
        return mean[k:] + white[:, -1] @ white[:, :-1], covariance[k:, k:] - white[:, :-1].T @ white[:, :-1]

    def moments(self, codes: Tensor) -> tuple[Tensor, Tensor]:
        if len(self._known):
            parts = [self._conditional(x) for x in self._inputs(codes).split(_TOGETHER)]
            mean, variance = torch.cat([part[0] for part in parts]), torch.cat([part[1].diagonal() for part in parts])
        else:
            mean, variance = self._latent(self._inputs(codes), False)
        return mean[None], variance[None].clamp_min(LEAST_VARIANCE)

    def joint(self, codes: Tensor) -> tuple[Tensor, Tensor]:
        return self._conditional(self._inputs(codes))[1][None], codes.new_full((1, len(codes)), self.noise)

    def believing(self, codes: Tensor, values: Tensor) -> Self:
        new = copy.copy(self)
        new._known, new._values = torch.cat([self._known, self._inputs(codes)]), torch.cat([self._values, values])
        return new

    def modelled(self, value: float, code: Tensor) -> float:
        return (value - self._center) / self._scale

    def predict(self, codes: Tensor) -> np.ndarray:
        """Under a link, the prediction is that of the target's mean."""
        found = self._model.predict_dist(_rows(self._model, self._space, codes), latent=self._is_centered)
        return np.stack([found.mean, found.std if self._is_centered else np.sqrt(found.epistemic_variance)])
