"""Deep kernel processes: priors over each layer's Gram matrix, with global inducing points."""

from dkgp._state.imports import lazy

lazy(__name__)
