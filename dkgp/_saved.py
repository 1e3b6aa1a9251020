"""The names by which files know dkgp's classes. A name, once written to a file, is kept for good."""

from dkgp import kernels
from dkgp.estimators import GPRegressor
from dkgp.kernels.standardized import Standardized
from dkgp.likelihoods import Gaussian
from dkgp.models import ExactPosterior
from dkgp.models.gp.means import Plane, StandardizedMean
from dkgp.predictive import IndependentOutputs
from dkgp.storage import register, register_module
from dkgp.tables import Encoder, fields
from dkgp.training import History

register("GPRegressor", GPRegressor)
register("ExactPosterior", ExactPosterior)
register("IndependentOutputs", IndependentOutputs)
register("History", History)
register("Encoder", Encoder)
register("Quantity", fields.Quantity)
register("Category", fields.Category)
register("Empty", fields.Empty)

register_module("RBF", kernels.RBF, "columns")
register_module("Matern", kernels.Matern, "nu columns")
register_module("RationalQuadratic", kernels.RationalQuadratic, "columns")
register_module("Periodic", kernels.Periodic, "columns")
register_module("SpectralMixture", kernels.SpectralMixture, "n_components columns")
register_module("Linear", kernels.Linear, "columns")
register_module("ArcCosine", kernels.ArcCosine, "columns bias")
register_module("DeepKernel", kernels.DeepKernel, "network base columns")
register_module("Standardized", Standardized, "base_kernel center scale variance")
register_module("Plane", Plane, "slopes")
register_module("StandardizedMean", StandardizedMean, "base_mean center scale y_center y_scale")
register_module("GaussianLikelihood", Gaussian, "learned", variance=lambda noise: noise.variance.item())
