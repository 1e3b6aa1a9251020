"""The one way to fit: read the table, agree across ranks, open the checkpoint, and fit each output by its family."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from dkgp._state import differentiating, seeded
from dkgp._warnings import noting
from dkgp.data import Dataset, copies, sketch
from dkgp.estimators import attributes, checking, identity, left_out, observed, reading
from dkgp.estimators.attributes import Record, WarmState
from dkgp.estimators.gradients import Sloped, read_gradients
from dkgp.estimators.labels import Labels
from dkgp.estimators.options import context_of
from dkgp.families import Family, History, Output, intervals, memory, validation, warping
from dkgp.families.scheme import Scheme
from dkgp.linalg.cache import kernel_cache
from dkgp.linalg.memory import within_memory
from dkgp.posteriors import layers
from dkgp.posteriors.recorded import is_censoring
from dkgp.runtime import ranks
from dkgp.runtime.checkpoint import checkpointing
from dkgp.solvers import FitContext, FitResult
from dkgp.tables import Encoder

_SMALLER = "Use fewer rows, columns or outputs, or lower batch_size, n_inducing or the model's size."


def fit(estimator: Any, X: Any, y: Any, weights: Any, noise: Any, validation_data: Any, classes: Any) -> dict[str, Any]:
    """Return all the fitted attributes of an estimator, public and private. The estimator itself is not changed."""
    options, owner = estimator.get_params(deep=False), type(estimator).__name__
    with ranks.sharing(estimator.distributed), noting() as notes, differentiating(), within_memory("The fit", _SMALLER):
        context, family = context_of(options), estimator._family.of(options)
        estimator._check(family)
        warping.check(options.get("warp"), family)
        identity.check_ranks(estimator)

        gradients, noise = noise if isinstance(noise, Sloped) else (None, noise)
        given, example = reading.read(estimator, X, y, weights, noise, classes)
        encoder = estimator._known_encoder(given)
        encoder = encoder or reading.encoder_for(given, example, family.flattens_images, family.kernel_on_columns())
        if family.reads_nodes and isinstance(encoder, Encoder):
            encoder = encoder.with_nodes(family.kernel)
        scheme = observed.scheme_of(options, encoder, is_censoring(example.noise))
        held_out = reading.validation_rows(estimator, validation_data, example, encoder, context.device, scheme)
        data = given and given.encoded(encoder, owner, context.device)
        family = replace(family, inducing_points=reading.points(family.inducing_points, encoder, owner, context.device))
        slopes = None if gradients is None else read_gradients(gradients, X, weights, example, encoder)
        if slopes is not None:
            family = replace(family, gradients=slopes.to(context.device))
        if is_classifier := estimator._targets_attribute == "classes_":
            kinds = Labels.of(estimator, y, given, example.targets, goes_on=classes is not None)
            family = replace(family, likelihood=kinds.likelihood())
        labels, columns = encoder.layout()

        with checkpointing(estimator.checkpoint, lambda: identity.of_fit(estimator, data, held_out, slopes)) as spent:
            seed, budget = context.decide("seed", lambda: context.seed), context.budget.reserve(spent)
            context = replace(context, seed=seed, budget=budget, validation=held_out, columns=columns)
            # The caller's kernel or mean may draw at its first call, as random Fourier features do.
            modules = [one for name in ("kernel", "mean") if isinstance(one := options.get(name), torch.nn.Module)]
            with seeded(seed, modules), kernel_cache():
                family = identity.with_common_network(family, estimator.checkpoint)
                data, alone = reading.shared_out(family, data)
                work = partial(_fit_rows, estimator, family, data, encoder, context, scheme)
                fitted = ranks.on_first(work, {}) if alone else work()
        fitted = ranks.agreed(fitted | {"warnings_": notes})

    if (names := example.table.names) is not None and all(isinstance(name, str) for name in names):
        fitted["feature_names_in_"] = np.array(getattr(encoder, "names", names), dtype=object)  # in the encoder's order
    fitted = kinds.reweighted(fitted) if is_classifier else fitted
    label = getattr(y, "name", None)
    fitted["_record"] = replace(fitted["_record"], target_label=label if isinstance(label, str) else None, stream=None)
    fitted |= {"n_features_in_": encoder.n_features, "encoded_columns_": labels}
    return fitted | {"_encoder": encoder, estimator._targets_attribute: example.targets}


def _fit_rows(
    estimator: Any, family: Family, data: Dataset, encoder: Any, context: FitContext, scheme: Scheme
) -> dict[str, Any]:
    """Fit encoded rows, behind any warp of their targets. Of several ranks' results, rank 0's is the one to keep."""
    data = data if family.reads_nodes else copies.snapped(data)
    is_regression = estimator._targets_attribute != "classes_"
    earlier, held_out = _earlier(estimator, data, encoder), context.validation
    family = scheme.family(family, encoder.layout()[1])
    scheme.check_some_exact(data)
    warp = warping.choose(getattr(estimator, "warp", None), data, context)
    context = replace(context, validation=held_out and scheme.rows(warping.warped(warp, held_out), family.likelihood))
    family = warping.with_warped_gradients(warp, family, data)
    outputs = family.outputs(inner := scheme.rows(warping.warped(warp, data), family.likelihood), context)
    label = identity.of_refit(estimator, outputs) if family.skips_unchanged_refit and not held_out else None
    if earlier and label and label == earlier["_record"].refit_label and not layers(earlier["posterior_"]):
        kept = {name: value for name, value in earlier.items() if name.endswith("_") or name == "_record"}
        return kept | {"history_": History(stopped=earlier["history_"].stopped), "n_iter_": 0}

    with noting() as notes:
        results = _fit_outputs(outputs, context.share(intervals.BEFORE_CHECK), earlier)
        fitted = scheme.attributes(attributes.of_results(family, results))
        posterior = warping.in_callers_units(warp, fitted["posterior_"], data)
        fitted = attributes.described(type(family), fitted | {"posterior_": posterior})
    if is_regression and not outputs[0].family.checks_intervals:
        options = checking.options_of(estimator, family, data, fitted["history_"].stopped, notes)
        fitted["diagnostics_"] |= intervals.check(outputs, results, warp, options, encoder.layout()[0], context)
    if held_out:
        fitted["diagnostics_"] |= ranks.on_first(lambda: validation.scores(posterior, held_out), {})

    warm = [WarmState.of(output.family, result) for output, result in zip(outputs, results, strict=True)]
    label = label if fitted["diagnostics_"]["converged"] else None
    spreads, hashes = sketch.of(data, is_table=isinstance(encoder, Encoder))
    rows = left_out.rows_after_fit(fitted, inner) if estimator._keeps_rows else None
    return fitted | {"_record": Record(warm, label, data.size(), spreads, hashes, rows=rows)}


def _fit_outputs(outputs: list[Output], context: FitContext, earlier: dict[str, Any] | None) -> list[FitResult]:
    """Fit the outputs in turn, each with an equal share of the time that is left."""
    results: list[FitResult] = []
    warm = earlier["_record"].warm if earlier else []
    for i, (family, data, held_out) in enumerate(outputs):
        if i == 1:
            memory.require_other_outputs(results[0], len(outputs) - 1, data.x)
        same = len(warm) == len(outputs) and warm[i].structure == family.structure()
        previous = attributes.earlier_result(earlier, i) if earlier and same else None
        own = replace(context.share(1 / (len(outputs) - i)), validation=held_out)
        with context.stage(f"output {i}"):
            results.append(family.fit(data, own, previous))
    return results


def _earlier(estimator: Any, data: Dataset, encoder: Any) -> dict[str, Any] | None:
    """Return the last fit's attributes, if a warm start is wanted and the columns and outputs are the same."""
    if not (estimator.warm_start and estimator.__sklearn_is_fitted__()):
        return None
    posterior = estimator.posterior_
    same = (estimator.encoded_columns_, posterior.output_shape.numel()) == (encoder.layout()[0], data.y.shape[1])
    return dict(vars(estimator)) if same and posterior._takes_shape(data.x.shape[1:]) else None
