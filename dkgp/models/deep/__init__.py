"""Deep kernel learning: a network and a GP, trained together."""

from dkgp._state.imports import lazy

lazy(__name__)
