"""The base class of likelihoods: what inference asks of one, with defaults that follow from its `distribution`."""

import copy
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.distributions import Distribution

from dkgp._state import differentiating
from dkgp.likelihoods import generic
from dkgp.predictive import GaussianPredictive, Predictive
from dkgp.predictive.integrated import IntegratedPredictive, support_of

# The logarithms of the factors by which validation rows may widen the noise.
_WIDENINGS = [step / 8 for step in range(-3, 17)]


class Beliefs(NamedTuple):
    """Observations, and the independent Gaussian marginals q(f) of the c latent values behind each.

    Attributes:
        y: The observations, `(..., n)`.
        mean: The latent means, `(..., n, c)`.
        variance: The latent variances, `(..., n, c)`.
        noise: The rows' noise variances `(..., n)`, for a Gaussian likelihood. Under exposure or censoring it holds
            those instead, so always hand on the fourth field of the rows.
    """

    y: Tensor
    mean: Tensor
    variance: Tensor
    noise: Tensor | None = None

    def take(self, index: Tensor | slice) -> "Beliefs":
        """Return the rows that an `index` chooses, of beliefs with no batch."""
        return Beliefs(*(None if part is None else part[index] for part in self))  # type: ignore[arg-type]


class Likelihood(torch.nn.Module):
    """The distribution p(y | f) of an observation, given the values of the latent functions at its input.

    To write one, define `distribution`, and keep anything to be learned in an `nn.Parameter`. Training and
    prediction then follow by quadrature over f. A subclass with closed forms, or with several latent functions,
    defines `expected_log_prob`, `newton` and `predictive` instead.

    Attributes:
        n_latent: The number of latent functions.
        n_shown: How many of them `latent=True` returns.
        damping: The share of a natural-gradient step that is safe to take.
        is_gaussian: Whether it is conjugate, so that the closed-form solvers serve it.
        is_classifier: Whether observations are class labels.
        is_learned: Whether the noise is left to the fit. It is false only for a Gaussian of given variance.
        has_log_link: Whether the mean of an observation is exp(f). Set it to let `exposure=` multiply that mean.

    Example:
        >>> import numpy as np, torch, dkgp
        >>> class Weibull(dkgp.likelihoods.Likelihood):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.log_shape = torch.nn.Parameter(torch.tensor(1.0))
        ...
        ...     def distribution(self, f):  # f is the logarithm of the scale
        ...         return torch.distributions.Weibull(f.exp(), self.log_shape.exp())
        >>> X = np.linspace(0, 3, 40)[:, None]
        >>> y = np.random.default_rng(0).weibull(3, 40) * np.exp(X[:, 0])
        >>> model = dkgp.GPRegressor(likelihood=Weibull()).fit(X, y)
        >>> bool(model.predict_dist(X).interval(0.99)[0].min() > 0)
        True
    """

    n_latent = 1
    n_shown = 1
    damping = 0.6
    is_gaussian = False
    is_classifier = False
    is_learned = True
    has_log_link = False
    # Whether the fourth field of its rows holds their exposure and censoring: see `likelihoods.records`.
    _reads_records = False
    # For a class in `NAMED`: the constructor's arguments that files keep, separated by spaces, if not all of them.
    _saved_arguments = ""

    def distribution(self, f: Tensor) -> Distribution:
        """Return the distribution of an observation at each value of the latent function.

        It needs `log_prob`, `sample`, a finite `variance`, and a `mean` that rises with f. Its `support` is an
        interval or a range of integers, and does not depend on f. It needs no `cdf`.

        Args:
            f: Latent values of any shape, in float64. Quadrature reaches far into the tails, so build the
                distribution with `validate_args=False` if a parameter can round to its bound there.

        Returns:
            A `torch.distributions.Distribution` whose batch shape is f's.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define distribution(f).")

    def _overrides(self, name: str) -> bool:
        return getattr(type(self), name) is not getattr(Likelihood, name)

    def _probe(self) -> tuple[Tensor, Distribution]:
        """Return three values of f, and the distribution there."""
        device = next((tensor.device for tensor in (*self.parameters(), *self.buffers())), None)
        f = torch.tensor([-1.0, 0.0, 1.0], dtype=torch.float64, device=device)
        return f, self.distribution(f)

    def _require_complete(self) -> None:
        """Refuse a subclass that lacks something that training or prediction needs."""
        name = type(self).__name__
        if self._overrides("distribution") and self.n_latent == 1:
            generic.check_distribution(self._probe()[1], name)
        elif missing := [one for one in ("expected_log_prob", "newton", "predictive") if not self._overrides(one)]:
            raise TypeError(
                f"likelihood={name}() is incomplete. For one latent function, define distribution(self, f), which "
                f"returns a torch.distributions.Distribution of y. Otherwise define {', '.join(missing)}."
            )

    @property
    def is_centered(self) -> bool:
        """Whether the mean of an observation is the first latent function, as with an identity link."""
        if not self._overrides("distribution"):
            return True
        f, given = self._probe()
        return torch.allclose(given.mean, f)

    @property
    def is_discrete(self) -> bool:
        """Whether observations are whole numbers: counts or class indices."""
        return self._overrides("distribution") and support_of(self._probe()[1]).is_discrete

    @property
    def constant_variance(self) -> Tensor | None:
        """The noise variance where it is one number, or else `None`. Estimators report it as `noise_variance_`."""
        if not (self._overrides("distribution") and self.is_centered):
            return None
        variance = self._probe()[1].variance
        return variance[0] if (variance == variance[0]).all() else None

    def require_memory(self, rows: int, device: torch.device, draws: int | None = None) -> None:
        """Raise `TooLargeError` if Monte Carlo expectations over many rows cannot fit in memory.

        Args:
            rows: The number of rows that are evaluated at once.
            device: Where they are evaluated.
            draws: The number of draws for each row. The default is the number that calibration takes.
        """

    def limit_draws(self, count: int) -> None:
        """Take at most `count` Monte Carlo draws for a prediction, if predictions take any."""

    def noise(self, x: Tensor) -> Tensor | None:
        """Return the noise variance `(..., m)` at inputs `x` `(..., m, d)`, or `None` if it is not Gaussian."""
        return None

    def check(self, y: Tensor) -> None:
        """Raise `ValueError` if the targets `y` hold a value that this likelihood cannot produce."""
        self._require_complete()
        if self._overrides("distribution"):
            given = self.distribution(y.new_zeros(()))
            bad = ~support_of(given).check(y)
            if bad.any() or (bad := ~given.log_prob(y).isfinite()).any():
                raise ValueError(
                    f"y has {y[bad][0].item():g}, where the {type(self).__name__} likelihood has no finite log density "
                    f"(its support is {given.support}). Drop such rows, or choose another likelihood."
                )

    def stand_in(self, y: Tensor, weights: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the targets of the Gaussian fit from which the first latent function starts.

        By default they are the values of f at which the mean is y, such as log y under a log link.

        Args:
            y: The observations, `(n,)`.
            weights: The rows' weights, `(n,)`.

        Returns:
            The targets `(n,)`, and their noise variances `(n,)`, or `None` to learn one.
        """
        has_link = self._overrides("distribution") and not self.is_centered
        return (generic.link(self.distribution, y) if has_link else y), None

    def _stand_in_for(
        self, x: Tensor | None, y: Tensor, weights: Tensor, noise: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return `stand_in` for rows with all their fields. The inputs may be left out."""
        targets, known = self.stand_in(y, weights)
        return targets, noise if known is None else known

    @differentiating()
    def start(self, noise_variance: Tensor) -> None:
        """Set the starting values of the parameters, given the scalar `noise_variance` of that Gaussian fit.

        By default, noise of a constant variance starts with that variance, and other parameters stay as they are.
        """
        if self._overrides("distribution") and self.constant_variance is not None:
            generic.match_variance(self.distribution, [p for p in self.parameters() if p.requires_grad], noise_variance)

    def further_latents(self, noise_variance: Tensor) -> list[tuple[Tensor, float]]:
        """Return the prior of each latent function after the first, which gets a kernel of its own.

        Args:
            noise_variance: The scalar noise variance of the starting Gaussian fit.

        Returns:
            For each function, its scalar constant mean and its typical prior variance.
        """
        return [(torch.zeros_like(noise_variance), 1.0)] * (self.n_latent - 1)

    def base_rates(self, y: Tensor, weights: Tensor) -> Tensor:
        """Return a classifier's constant logits `(n_latent,)` for labels `y` with `weights`, both `(n,)`."""
        raise NotImplementedError(f"{type(self).__name__} is not a classifier's likelihood.")

    def expected_log_prob(self, beliefs: Beliefs) -> Tensor:
        """Return the ELBO's data term E log p(y | f) of each row, `(..., n)`, under the marginals in `beliefs`."""
        return generic.expected_log_prob(self.distribution, *beliefs[:3])

    def newton(self, beliefs: Beliefs) -> tuple[Tensor, Tensor]:
        """Return what a natural-gradient step needs at the marginals in `beliefs`.

        Returns:
            The slope of `expected_log_prob` in the means, and a positive curvature, both `(..., n, c)`.
        """
        return generic.newton(self.distribution, *beliefs[:3])

    def predictive(self, x: Tensor, latents: list[GaussianPredictive]) -> Predictive[Tensor]:
        """Return the distribution of new observations.

        Args:
            x: The inputs, `(..., m, d)`.
            latents: The distribution of each latent function there.
        """
        return IntegratedPredictive(latents[0], self.distribution)

    def _predictive_for(self, x: Tensor, latents: list[GaussianPredictive], noise: Tensor | None) -> Predictive[Tensor]:
        """Return `predictive` at rows whose fourth field is `noise`, and so at their own exposure."""
        return self.predictive(x, latents)

    def point_prediction(self, predictive: Predictive[Tensor]) -> Tensor:
        """Return what `predict` gives for `predictive` when no error bar is asked for: its mean."""
        return predictive.mean

    def copy(self) -> Self:
        """Return a copy that shares no parameter with this likelihood."""
        return copy.deepcopy(self)

    def misfit(self, y: Tensor, mean: Tensor, shares: Tensor) -> Tensor:
        """Return the scalar validation loss of the latent means alone, on which training stops early.

        Args:
            y: The observations, `(n,)`.
            mean: The latent means, `(n, c)`.
            shares: The rows' weights `(n,)`, which sum to 1.
        """
        return -shares @ self.expected_log_prob(Beliefs(y, mean, torch.zeros_like(mean)))

    def _misfit_for(self, y: Tensor, mean: Tensor, shares: Tensor, noise: Tensor | None) -> Tensor:
        """Return `misfit` for rows whose fourth field is `noise`."""
        return self.misfit(y, mean, shares)

    def log_densities(self, beliefs: Beliefs) -> Tensor:
        """Return the log predictive density log E p(y | f) of each row, `(n,)`, under the marginals in `beliefs`."""
        latents = [GaussianPredictive(*pair) for pair in zip(beliefs.mean.T, beliefs.variance.T, strict=True)]
        return self._predictive_for(beliefs.mean, latents, beliefs.noise).log_prob(beliefs.y)

    @property
    def log_width(self) -> Tensor | None:
        """The parameter that holds the logarithm of the noise's scale, if `recalibrate` may change it."""
        return None

    def calibrate(self, beliefs: Beliefs, weights: Tensor, unexplained: Tensor) -> None:
        """Calibrate on the training rows, by approximate leave-one-out. Only a classifier's likelihood does.

        Args:
            beliefs: The rows' observations and marginals.
            weights: The rows' weights, `(n,)`.
            unexplained: The prior variance `(n,)` that the inducing points miss.
        """

    @torch.no_grad()
    def recalibrate(self, beliefs: Beliefs, weights: Tensor) -> None:
        """Calibrate on validation rows: move `log_width`, if there is one, to where they are likeliest.

        Args:
            beliefs: The rows' observations and marginals.
            weights: The rows' weights, `(n,)`.
        """
        if (width := self.log_width) is not None:
            start, totals = width.clone(), []
            for step in _WIDENINGS:
                width.copy_(start + step)
                totals.append(weights @ self.log_densities(beliefs))
            width.copy_(start + _WIDENINGS[int(torch.stack(totals).argmax())])
