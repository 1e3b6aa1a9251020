"""Deep kernel machines: the infinite-width limit that keeps representation learning."""

from dkgp._state.imports import lazy

lazy(__name__)
