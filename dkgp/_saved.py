"""The names by which files know dkgp's classes. A name, once written to a file, is kept for good."""

from dkgp import bo, infinite, kernels, likelihoods, models, posteriors
from dkgp.bo.space import Categorical
from dkgp.bo.surrogates import SearchKernel, Surrogates
from dkgp.estimators import (
    DeepKernelClassifier,
    DeepKernelMachineClassifier,
    DeepKernelMachineRegressor,
    DeepKernelProcessClassifier,
    DeepKernelProcessRegressor,
    DeepKernelRegressor,
    GPClassifier,
    GPRegressor,
    LaplaceClassifier,
    LaplaceRegressor,
)
from dkgp.infinite.base import Finite
from dkgp.kernels.coregional import Coregional
from dkgp.kernels.standardized import Standardized
from dkgp.models import ExactPosterior
from dkgp.models.deep.posterior import DeepPosterior
from dkgp.models.gp.means import Plane, StandardizedMean
from dkgp.models.laplace.blockwise import Blockwise
from dkgp.models.laplace.evidence import Evidence
from dkgp.models.laplace.full import Full
from dkgp.models.laplace.heads import ClassHead, NoiseHead
from dkgp.models.laplace.linearization import Linearization
from dkgp.models.laplace.subspace import Subspace
from dkgp.models.laplace.sweep import Misfit
from dkgp.models.machines.kernel import InducingFeatures, LowRankPlusDiagonal, MachineKernel, Stage
from dkgp.models.processes.draws import FixedLayer, HiddenDraws, ProcessKernel
from dkgp.models.processes.posterior import InducingDraws, ProcessPosterior, RowPrior
from dkgp.networks import Residual
from dkgp.posteriors.correlated import CorrelatedOutputs
from dkgp.posteriors.gp import GPPosterior
from dkgp.posteriors.inducing import Inducing
from dkgp.posteriors.iterative import Iterative
from dkgp.posteriors.process import Conditioned, Prior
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
register("DeepKernelProcessRegressor", DeepKernelProcessRegressor)
register("DeepKernelProcessClassifier", DeepKernelProcessClassifier)
register("ProcessPosterior", ProcessPosterior)
register("RowPrior", RowPrior)
register("InducingDraws", InducingDraws)
register("DeepKernelMachineRegressor", DeepKernelMachineRegressor)
register("DeepKernelMachineClassifier", DeepKernelMachineClassifier)
register("LaplaceRegressor", LaplaceRegressor)
register("LaplaceClassifier", LaplaceClassifier)
register("LaplacePosterior", models.LaplacePosterior)
for _part in Linearization, NoiseHead, ClassHead, Evidence, Misfit, Blockwise, Full, Subspace:
    register(f"laplace.{_part.__name__}", _part)
for _piece in bo.Optimizer, bo.Evaluation, bo.Real, bo.Integer, Categorical, Surrogates:
    register(f"bo.{_piece.__name__}", _piece)
for _name in "Conformal", "Rescaled", "Tempered", "Warped":
    register(f"repairs.{_name}", getattr(posteriors, _name))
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
register_module("bo.SearchKernel", SearchKernel, "nu columns")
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
register_module("InputLayer", models.InputLayer, "points")
register_module("WishartLayer", models.WishartLayer, "n_inducing width approximation")
register_module("InverseWishartLayer", models.InverseWishartLayer, "n_inducing")
register_module("GPLayer", models.GPLayer, "n_inducing width")
register_module("OutputLayer", models.OutputLayer, "n_inducing", n_outputs=lambda layer: len(layer.level))
register_module(
    "DeepKernelProcess",
    models.DeepKernelProcess,
    "inputs hidden likelihood n_rows n_samples exact",
    output=lambda model: model.outputs,
    dtype=lambda model: model.precision,
)
register_module("FixedLayer", FixedLayer, "kernel")
register_module("HiddenDraws", HiddenDraws, "inputs", layers=lambda draws: list(draws.layers))
register_module("ProcessKernel", ProcessKernel, "draws base")
register_module("NormalizedGaussian", kernels.NormalizedGaussian, "columns bias")
register_module("PatchLayer", models.PatchLayer, "patches")
register_module("FreeOutputLayer", models.FreeOutputLayer, "n_inducing", n_outputs=lambda layer: len(layer.level))
register_module("KernelLayer", models.KernelLayer)
register_module("GramLayer", models.GramLayer, "n_inducing regularization divergence stochastic decorrelate")
register_module("NormLayer", models.NormLayer)
register_module("ConvLayer", models.ConvLayer, "n_in n_out size stride")
register_module("PoolLayer", models.PoolLayer, "independent")
register_module("SkipLayer", models.SkipLayer, main=lambda _: [])
register_module(
    "DeepKernelMachine",
    models.DeepKernelMachine,
    "inputs output likelihood n_rows column_regularization augment",
    layers=lambda _: [],
    dtype=lambda model: model.precision,
)
register_module("MachineStage", Stage, "kernel")
register_module("MachineKernel", MachineKernel, "inputs", stages=lambda _: [])
register_module(
    "InducingFeatures", InducingFeatures, "inputs kernel", layers=lambda _: [], dtype=lambda network: network.precision
)
register_module("LowRankPlusDiagonal", LowRankPlusDiagonal)
