"""Internal: which rows are near each other under a kernel, and the small covariance matrices among them."""

from dkgp._state.imports import lazy

lazy(__name__)
