"""Which posteriors have a quick form, and the prediction through one."""

import math
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

from dkgp.posteriors.asinh import AsinhWarped
from dkgp.posteriors.averaged import AveragedPosterior
from dkgp.posteriors.calibration import Rescaled
from dkgp.posteriors.conformal import Conformal
from dkgp.posteriors.exact import ExactPosterior
from dkgp.posteriors.gp import GPPosterior
from dkgp.posteriors.independent import IndependentOutputs
from dkgp.posteriors.quick.base import Form, Unsupported, view
from dkgp.posteriors.quick.gp import QuickAverage, QuickGP
from dkgp.posteriors.quick.layers import QuickOutputs, QuickRescaled, QuickWarped
from dkgp.posteriors.warp import Warped
from dkgp.predictive import Posterior

# By exact class, since a subclass may predict anything.
_BUILDERS: dict[type, Callable[[Any], Form]] = {
    GPPosterior: QuickGP,
    ExactPosterior: QuickGP,
    AveragedPosterior: QuickAverage,
    IndependentOutputs: lambda posterior: QuickOutputs([_build(output) for output in posterior.outputs]),
    Rescaled: lambda posterior: QuickRescaled(posterior, _build(posterior.inner)),
    Conformal: lambda posterior: _build(posterior.inner),
    Warped: lambda posterior: QuickWarped(posterior, _build(posterior.inner)),
    AsinhWarped: lambda posterior: QuickWarped(posterior, _build(posterior.inner)),
}

# Forms are kept apart from their posteriors, so that no copy, update, pickle or file takes one along. A posterior never
# changes, so its form cannot go stale. Threads that build one at the same time build equal ones.
_forms: WeakKeyDictionary[Posterior, Form | None] = WeakKeyDictionary()


def _build(posterior: Posterior) -> Form:
    if type(posterior) not in _BUILDERS or posterior.batch_shape or posterior.device.type != "cpu":
        raise Unsupported
    return _BUILDERS[type(posterior)](posterior)


def form_of(posterior: Posterior) -> Form | None:
    """Return a posterior's quick form, which is built at first use, or `None` if it has none."""
    if type(posterior) not in _BUILDERS:
        return None
    if posterior not in _forms:
        try:
            _forms[posterior] = _build(posterior)
        except Unsupported:
            _forms[posterior] = None
    return _forms[posterior]


def predict_row(posterior: Posterior, x: Tensor, with_std: bool, latent: bool) -> Any:
    """Return the mean as an array `(1,)` or `(1, c)`, or if `with_std` is set the mean and the standard deviation.

    The result is `None` unless x is one point `(1, d)`, the posterior has a quick form, and nothing overflows.
    """
    if x.shape != (1, *posterior.input_shape):
        return None
    with np.errstate(all="ignore"):
        if (form := form_of(posterior)) is None:
            return None
        if not with_std:
            mean = form.mean(view(x)[0])
            return np.array([mean]) if _is_finite(mean) else None
        mean, variance = form.moments(view(x)[0], latent)
        return (np.array([mean]), np.array([variance**0.5])) if _is_finite(mean + variance) else None


def _is_finite(values: Any) -> bool:
    return math.isfinite(values if isinstance(values, float) else values.sum())
