"""Internal: the exact and the variational GP as torch modules, which the solvers train. `dkgp.models` has them too."""

from dkgp._state.imports import lazy

lazy(__name__)
