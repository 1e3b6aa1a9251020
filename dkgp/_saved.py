"""The names by which files know dkgp's classes. A name, once written to a file, is kept for good."""

from dkgp import infinite, kernels, likelihoods
from dkgp.estimators import DeepKernelClassifier, DeepKernelRegressor, GPClassifier, GPRegressor
from dkgp.infinite.base import Finite
from dkgp.kernels.coregional import Coregional
from dkgp.kernels.standardized import Standardized
from dkgp.models import ExactPosterior
from dkgp.models.deep.posterior import DeepPosterior
from dkgp.models.gp.correlated import CorrelatedOutputs
from dkgp.models.gp.inducing import Inducing
from dkgp.models.gp.iterative import Iterative
from dkgp.models.gp.latent import GPPosterior
from dkgp.models.gp.means import Plane, StandardizedMean
from dkgp.models.gp.process import Conditioned, Prior
from dkgp.networks import Residual
from dkgp.predictive import IndependentOutputs
from dkgp.storage import register, register_module
from dkgp.tables import Encoder, fields
from dkgp.tables.images import ImageEncoder
from dkgp.training import History

register("GPRegressor", GPRegressor)
register("ExactPosterior", ExactPosterior)
register("IndependentOutputs", IndependentOutputs)
register("GPClassifier", GPClassifier)
register("GPPosterior", GPPosterior)
register("CorrelatedOutputs", CorrelatedOutputs)
register("Prior", Prior)
register("Conditioned", Conditioned)
register("Inducing", Inducing)
register("Iterative", Iterative)
register("DeepKernelRegressor", DeepKernelRegressor)
register("DeepKernelClassifier", DeepKernelClassifier)
register("DeepPosterior", DeepPosterior)
register("ImageEncoder", ImageEncoder)
register("History", History)
register("Encoder", Encoder)
register("Quantity", fields.Quantity)
register("Category", fields.Category)
register("Empty", fields.Empty)
for _name in (
    *("Sequential", "Residual", "Dense", "Conv", "AvgPool", "GlobalAvgPool", "Flatten", "LayerNorm"),
    *("ReLU", "LeakyReLU", "Abs", "Erf", "GELU", "Sin", "Tanh", "SiLU", "Activation"),
):
    register(f"infinite.{_name}", getattr(infinite, _name))

register_module("RBF", kernels.RBF, "columns")
register_module("Matern", kernels.Matern, "nu columns")
register_module("RationalQuadratic", kernels.RationalQuadratic, "columns")
register_module("Periodic", kernels.Periodic, "columns")
register_module("SpectralMixture", kernels.SpectralMixture, "n_components columns")
register_module("Linear", kernels.Linear, "columns")
register_module("ArcCosine", kernels.ArcCosine, "columns bias")
register_module("DeepKernel", kernels.DeepKernel, "network base columns input_shape")
register_module("Standardized", Standardized, "base_kernel center scale variance")
register_module("Plane", Plane, "slopes")
register_module("StandardizedMean", StandardizedMean, "base_mean center scale y_center y_scale")
register_module("GaussianLikelihood", likelihoods.Gaussian, "learned", variance=lambda noise: noise.variance.item())
register_module("StudentT", likelihoods.StudentT, "degrees_of_freedom")
register_module("Poisson", likelihoods.Poisson)
register_module("Heteroscedastic", likelihoods.Heteroscedastic)
register_module("Bernoulli", likelihoods.Bernoulli)
register_module("Softmax", likelihoods.Softmax, "n_classes")
register_module("Coregional", Coregional, "base n_outputs")
register_module("Residual", Residual, "main shortcut")
register_module("infinite.Finite", Finite, "layer weight bias")
register_module("NNGP", kernels.NNGP, "input_shape columns", net=lambda kernel: kernel.architecture)
register_module("NTK", kernels.NTK, "input_shape columns", net=lambda kernel: kernel.architecture)
register_module("EmpiricalNTK", kernels.EmpiricalNTK, "network outputs input_shape weights columns")
