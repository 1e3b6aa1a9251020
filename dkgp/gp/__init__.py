"""Internal: the exact and the variational GP as torch modules, which the solvers train. `dkgp.models` has them too."""

from dkgp.gp.exact import ExactGP
from dkgp.gp.start import variational_gp
from dkgp.gp.variational import VariationalGP
from dkgp.posteriors.exact import ExactPosterior

__all__ = ["ExactGP", "ExactPosterior", "VariationalGP", "variational_gp"]
