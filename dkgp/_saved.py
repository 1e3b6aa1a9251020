"""The schema of every saved class: its name in files, and the names of its fields.

A name, once written to a file, is kept for good. To change a class's fields, raise `FORMAT_VERSION` and add a step in
`storage/migrations.py`.

The registry imports this module when it first needs one of these classes. Those that a plain GP has no use for are
declared by the functions in `DEFERRED`, which it calls in turn while it lacks a class.
"""

import inspect
from functools import cache

from dkgp import estimators, infinite, kernels, likelihoods, posteriors
from dkgp.data.kept import KeptRows
from dkgp.estimators.attributes import Record, WarmState
from dkgp.estimators.stream import Stream
from dkgp.gp.means import DifferentiatedMean, Plane, StandardizedMean
from dkgp.graphs import Graph
from dkgp.infinite.attention import FiniteAttention
from dkgp.infinite.base import Finite, Finite1d
from dkgp.infinite.concat import FiniteConcat
from dkgp.kernels.autoregressive import Autoregressive, Slopes
from dkgp.kernels.basis import Basis
from dkgp.kernels.coregional import Coregional
from dkgp.kernels.derivative import Derivative
from dkgp.kernels.standardized import Standardized
from dkgp.likelihoods.censored import Censored
from dkgp.likelihoods.compressed import CompressedSoftmax
from dkgp.likelihoods.exposed import Exposed
from dkgp.models import ExactPosterior
from dkgp.models.deep.posterior import DeepPosterior
from dkgp.networks import Residual
from dkgp.networks.pooled import Pooled
from dkgp.posteriors.asinh import AsinhWarped
from dkgp.posteriors.averaged import AveragedPosterior
from dkgp.posteriors.class_weights import ClassWeighted
from dkgp.posteriors.collapsed import Collapsed
from dkgp.posteriors.correlated import CorrelatedOutputs
from dkgp.posteriors.effects import Effects
from dkgp.posteriors.gp import GPPosterior
from dkgp.posteriors.gradients import DerivativeTrend, WithGradients
from dkgp.posteriors.inducing import Inducing
from dkgp.posteriors.iterative import Iterative
from dkgp.posteriors.levels import Levels, OnLevels
from dkgp.posteriors.monotone import Constraint, Monotone
from dkgp.posteriors.neighbors import Neighbors
from dkgp.posteriors.process import Conditioned, Prior
from dkgp.posteriors.recorded import Recorded
from dkgp.posteriors.sampled import SampledPriors
from dkgp.posteriors.shared import OnComponents, OutputBasis
from dkgp.posteriors.stack import OnCoordinates, Stack
from dkgp.posteriors.tails import Tailed
from dkgp.posteriors.trend import Trend
from dkgp.solvers.selection import SOLVERS
from dkgp.storage.registry import register_module, register_object
from dkgp.tables import Encoder, fields
from dkgp.tables.images import ImageEncoder
from dkgp.tables.labels import Labels
from dkgp.tables.named import NamedEncoder
from dkgp.training import History


def _arguments(cls: type) -> str:
    """Return the names of a constructor's arguments. They are the schema of a class in a registry."""
    named = inspect.signature(cls).parameters.values()
    return " ".join(one.name for one in named if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD))


def _register_estimators(*families: str) -> None:
    for name in (family + kind for family in families for kind in ("Regressor", "Classifier")):
        register_object(name, getattr(estimators, name), "options attributes encoder record target_names notes")


_register_estimators("GP")
register_object("Record", Record, "warm refit_label n_rows spreads sketch target_label rows stream")
register_object("Stream", Stream, "table y weights noise fitted scheduled extra")
register_object("KeptRows", KeptRows, "x y weights noise fitted")
register_object("WarmState", WarmState, "structure parameters seen finished")
for _solver in SOLVERS:
    register_object(f"solvers.{_solver.__name__}", _solver, _arguments(_solver))
register_object("History", History, "records stopped evaluations recoveries")

# A posterior saves its constructor's arguments, and a probe: its predictions at a few inputs.
register_object("GPPosterior", GPPosterior, "probe", arguments="processes likelihood trend")
_EXACT = "kernel mean likelihood x y weights noise jitter alpha trend"
register_object("ExactPosterior", ExactPosterior, "probe", arguments=_EXACT)
register_object(
    "AveragedPosterior", AveragedPosterior, "probe", arguments=f"{_EXACT} members places evidence added matched"
)
register_object("IndependentOutputs", posteriors.IndependentOutputs, "probe", arguments="outputs")
register_object("Mixture", posteriors.Mixture, "probe", arguments="posteriors weights update evidence added")
register_object("Stack", Stack, "probe", arguments="posteriors weights report background")
register_object("OnCoordinates", OnCoordinates, "probe", arguments="inner kernel probes")
register_object("repairs.AsinhWarped", AsinhWarped, "probe", arguments="inner parameters log_jacobian")
register_object("repairs.Tailed", Tailed, "probe", arguments="inner shape")
register_object("CorrelatedOutputs", CorrelatedOutputs, "probe", arguments="stacked center scale noise")
register_object("OnLevels", OnLevels, "probe", arguments="inner levels")
register_object("WithGradients", WithGradients, "probe", arguments="inner width log_jacobian")
register_object("OnComponents", OnComponents, "probe", arguments="inner basis")
register_object("Monotone", Monotone, "probe", arguments="inner constraint weights")
register_object("DeepPosterior", DeepPosterior, "probe features", arguments="kernel sketch inner probes")
register_object("repairs.Conformal", posteriors.Conformal, "probe", arguments="inner scores")
register_object("repairs.Rescaled", posteriors.Rescaled, "probe", arguments="inner factor")
register_object("repairs.ClassWeighted", ClassWeighted, "probe", arguments="inner values balanced")
register_object("repairs.Tempered", posteriors.Tempered, "probe", arguments="inner temperature")
register_object("repairs.Warped", posteriors.Warped, "probe", arguments="inner knee log_jacobian")
register_object("Recorded", Recorded, "probe", arguments="inner column label")

register_object("Prior", Prior, "kernel mean")
register_object("Trend", Trend, "columns center scale information score is_centered missed")
register_object("DerivativeTrend", DerivativeTrend, "columns center scale information score is_centered missed width")
register_object("OutputBasis", OutputBasis, "center scale directions left_out noise factor optimism")
register_object("Constraint", Constraint, "columns steps low high above below")
register_object("Levels", Levels, "column label values center scale noise")
register_object("SampledPriors", SampledPriors, "kernel mean likelihood trend draws")
register_object("Conditioned", Conditioned, "parent x y noise jitter alpha")
register_object("Iterative", Iterative, "parent x y noise alpha backend")
register_object("Inducing", Inducing, "parent points shift triangles root_diagonal")
register_object("Collapsed", Collapsed, "parent points shift triangles root_diagonal trust")
register_object("Neighbors", Neighbors, "parent x y noise count basis carried origin is_added")
register_object("Effects", Effects, "parent x y noise inducing")


register_object("Encoder", Encoder, "fields names")
register_object("ImageEncoder", ImageEncoder, "shape flat")
register_object("NamedEncoder", NamedEncoder, "keys shapes are_whole")
register_object("Quantity", fields.Quantity, "kind notations zoned fill has_gaps")
register_object("Counts", fields.Counts, "kind notations zoned fill has_gaps")
register_object("Nodes", fields.Nodes, "kind notations zoned fill has_gaps")
register_object("Vector", fields.Vector, "fill has_gaps is_counts")
register_object("Category", fields.Category, "levels")
register_object("Labels", Labels, "count")
register_object("Empty", fields.Empty, "")

for _name, _fields in {
    **dict.fromkeys(["Aggregate", "GlobalAvgPool", "Flatten", "ReLU", "Abs", "Erf", "GELU"], ""),
    "Sequential": "layers",
    "Residual": "main shortcut",
    "Dense": "weight_std bias_std",
    **dict.fromkeys(["Conv", "Conv1d"], "kernel_size stride padding weight_std bias_std"),
    "Attention": "weight_std bias_std score_scale",
    "Dropout": "rate",
    "Concat": "branches widths",
    "AvgPool": "kernel_size stride padding",
    "LayerNorm": "eps",
    "LeakyReLU": "negative_slope",
    "Sin": "a b c",
    "Tanh": "degree",
    "SiLU": "degree",
    "Activation": "function degree",
}.items():
    register_object(f"infinite.{_name}", getattr(infinite, _name), _fields)

register_module("RBF", kernels.RBF, "columns")
register_module("Matern", kernels.Matern, "nu columns")
register_module("RationalQuadratic", kernels.RationalQuadratic, "columns")
register_module("Periodic", kernels.Periodic, "columns")
register_module("SpectralMixture", kernels.SpectralMixture, "n_components columns")
register_module("Geographic", kernels.Geographic, "base latitude longitude")
register_module("Group", kernels.Group, "columns")
register_module("Sum", kernels.Sum, "names")
register_module("Linear", kernels.Linear, "columns")
register_module("Tanimoto", kernels.Tanimoto, "columns")
register_module("Basis", Basis)
register_module("Additive", kernels.Additive, "columns n_pieces log_skewed")
register_module("WarpedKernel", kernels.Warped, "base columns n_pieces log_skewed")
register_module("Thresholds", kernels.Thresholds, "base columns n_pieces log_skewed")
register_module("Mahalanobis", kernels.Mahalanobis, "base columns log_skewed")
register_module("ArcCosine", kernels.ArcCosine, "columns bias")
register_module("DeepKernel", kernels.DeepKernel, "network base columns input_shape")
register_module("Standardized", Standardized, "base_kernel center scale variance")
register_module("Plane", Plane, "slopes")
register_module("StandardizedMean", StandardizedMean, "base_mean center scale y_center y_scale")
register_module("DifferentiatedMean", DifferentiatedMean, "base_mean center scale y_center y_scale")
register_module("GaussianLikelihood", likelihoods.Gaussian, "learned", variance=lambda noise: noise.variance.item())
for _kind in set(likelihoods.NAMED.values()) - {likelihoods.Gaussian}:
    register_module(_kind.__name__, _kind, _kind._saved_arguments or _arguments(_kind))
register_module("Exposed", Exposed, "likelihood")
register_module("Censored", Censored, "likelihood")
register_module("Bernoulli", likelihoods.Bernoulli)
register_module("Ordinal", likelihoods.Ordinal, "order")
register_module("Softmax", likelihoods.Softmax, "n_classes")
register_module("CompressedSoftmax", CompressedSoftmax, "n_classes")
register_module("Coregional", Coregional, "base n_outputs")
register_module("Autoregressive", Autoregressive, "is_flat")
register_module("Derivative", Derivative, "base width")
register_module("Slopes", Slopes)
register_module("Residual", Residual, "main shortcut")
register_module("Pooled", Pooled, "network names shapes are_whole")
register_module("infinite.Finite", Finite, "layer weight bias")
register_module("infinite.Finite1d", Finite1d, "layer weight bias")
register_module("infinite.FiniteAttention", FiniteAttention, "layer keys values output")
register_module("infinite.FiniteConcat", FiniteConcat, "layer takes_sequences", branches=lambda _: [])
register_object("Graph", Graph, "edges features")
register_module("NNGP", kernels.NNGP, "input_shape columns graph n_inducing", net=lambda kernel: kernel.architecture)
register_module("NTK", kernels.NTK, "input_shape columns graph n_inducing", net=lambda kernel: kernel.architecture)
register_module("EmpiricalNTK", kernels.EmpiricalNTK, "network outputs input_shape weights columns")
register_module("NormalizedGaussian", kernels.NormalizedGaussian, "columns bias")


@cache
def _other_families() -> None:
    from dkgp import models
    from dkgp.models.laplace.blockwise import Blockwise
    from dkgp.models.laplace.evidence import Evidence
    from dkgp.models.laplace.full import Full
    from dkgp.models.laplace.heads import ClassHead, Misfit, NoiseHead
    from dkgp.models.laplace.labels import MultiLabelHead
    from dkgp.models.laplace.linearization import Linearization
    from dkgp.models.laplace.subspace import Subspace
    from dkgp.models.machines.graph import GraphConvLayer, NodeFeatures, NodeLayer
    from dkgp.models.machines.kernel import (
        GraphMachineKernel,
        InducingFeatures,
        LowRankPlusDiagonal,
        MachineKernel,
        Stage,
    )
    from dkgp.models.processes.draws import FixedLayer, HiddenDraws, ProcessKernel
    from dkgp.models.processes.posterior import InducingDraws, ProcessPosterior, RowPrior
    from dkgp.models.tabular.spread import Modulated, Spread, VaryingNoise
    from dkgp.networks.graphs import Graphs
    from dkgp.networks.tokens import Tokens

    _register_estimators("AutoGP", "DeepKernel", "DeepKernelProcess", "DeepKernelMachine", "Laplace")
    register_object("ProcessPosterior", ProcessPosterior, "probe", arguments="draws given evidence added")
    register_object(
        "LaplacePosterior",
        models.LaplacePosterior,
        "probe",
        arguments="linearization head evidence prior_precision factor structure skipped steps",
    )
    register_object("RowPrior", RowPrior, "kernel mean")
    register_object("InducingDraws", InducingDraws, "parent points shift triangles root_diagonal")
    register_object("laplace.Linearization", Linearization, "network names example center scale")
    register_object("laplace.NoiseHead", NoiseHead, "level scale variance gaps ratios")
    register_object("laplace.ClassHead", ClassHead, "n_outputs link")
    register_object("laplace.MultiLabelHead", MultiLabelHead, "n_outputs link")
    register_object("laplace.Graphs", Graphs, "parts levels sizes order")
    register_object("laplace.Tokens", Tokens, "sequences owners places length width")
    register_object("laplace.Evidence", Evidence, "curvature misfit norms sizes")
    register_object("laplace.Misfit", Misfit, "constant count squares")
    register_object("laplace.Blockwise", Blockwise, "values left right")
    register_object("laplace.Full", Full, "matrix sizes")
    register_object("laplace.Subspace", Subspace, "rows mix missed")
    register_module("Spread", Spread)
    register_module("Modulated", Modulated, "base spread")
    register_module("VaryingNoise", VaryingNoise, "spread")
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
        "InducingFeatures",
        InducingFeatures,
        "inputs kernel",
        layers=lambda _: [],
        dtype=lambda network: network.precision,
    )
    register_module("LowRankPlusDiagonal", LowRankPlusDiagonal)
    register_module("NodeLayer", NodeLayer, "graph standardize", points=lambda layer: layer.raw_points)
    register_module("GraphConvLayer", GraphConvLayer, "graph n_inducing")
    register_module("NodeFeatures", NodeFeatures, "graph table factor")
    register_module("GraphMachineKernel", GraphMachineKernel, "network base")


@cache
def _searches() -> None:
    from dkgp import bo
    from dkgp.bo.regressors import SearchKernel
    from dkgp.bo.surrogates import Surrogates

    register_object(
        "bo.Optimizer",
        bo.Optimizer,
        "history pending asked fits candidates replaced",
        options="space rules directions surrogate n_constraints n_initial reference_point random_state",
    )
    register_object("bo.Evaluation", bo.Evaluation, "point value constraints noise_variance")
    for name in [
        "Real",
        "Integer",
        "Categorical",
        "Task",
        "Fidelity",
        "Target",
        "Linear",
        "Forbid",
        "AtMost",
        "OnlyIf",
    ]:
        register_object(f"bo.{name}", getattr(bo, name), _arguments(getattr(bo, name)))
    register_object("bo.Surrogates", Surrogates, "models count afresh")
    register_module("bo.SearchKernel", SearchKernel, "nu columns")


@cache
def _transfer() -> None:
    from dkgp.estimators.pretrained import LearnedPrior, PretrainedRegressor
    from dkgp.models.transfer.kernel import TaskKernel
    from dkgp.models.transfer.prior import TaskPrior
    from dkgp.posteriors.scaled_terms import ScaledTerms

    register_object("PretrainedRegressor", PretrainedRegressor, "options attributes encoder record target_names notes")
    register_object("LearnedPrior", LearnedPrior, "encoder learned")
    register_object("TaskPrior", TaskPrior, "kernel noise weight widths center scale reach report")
    register_object("ScaledTerms", ScaledTerms, "kernel mean likelihood trend draws")
    register_module("TaskKernel", TaskKernel, "origins")


DEFERRED = _other_families, _transfer, _searches
