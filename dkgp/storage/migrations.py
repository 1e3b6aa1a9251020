"""The steps that turn an older file's document into one of the current format.

A step edits the JSON document in place, so its values are nodes as `Writer` encodes them. It names classes and fields
as the files of its version did, and never imports a class.
"""

from collections.abc import Callable, Iterator
from typing import Any

FORMAT_VERSION = 7


def nodes(document: Any, *class_names: str) -> Iterator[dict[str, Any]]:
    """Yield the node of every object or module of the named classes, outermost first."""
    waiting = [document]
    while waiting:
        if isinstance(node := waiting.pop(), dict):
            if node.get("type") in ("object", "module") and node.get("class") in class_names:
                yield node
            node = list(node.values())
        waiting += [part for part in node if isinstance(part, dict | list)] if isinstance(node, list) else []


def states(document: Any, *class_names: str, within: str | None = None) -> Iterator[dict[str, Any]]:
    """Yield the fields of every object of the named classes, or the constructor's arguments of every such module.

    Args:
        document: The file's document, or any node of it.
        *class_names: The classes' names in files.
        within: A field that holds a dict, such as a posterior's `"arguments"`, whose items to yield instead.
    """
    for node in nodes(document, *class_names):
        state = node["arguments"] if node["type"] == "module" else node["state"]["items"]
        yield state if within is None else state[within]["items"]


def _add(class_name: str, within: str | None = None, **defaults: Any) -> Callable[[Any], None]:
    """Return the step that gives every object of a class these fields, where it lacks them."""

    def step(document: Any) -> None:
        for state in states(document, class_name, within=within):
            state |= defaults | state

    return step


def _split_estimator_state(document: Any) -> None:
    """Sort what an estimator had in `fitted` into the fields of version 3."""
    for family in "GP", "DeepKernel", "DeepKernelProcess", "DeepKernelMachine", "Laplace":
        for state in states(document, f"{family}Regressor", f"{family}Classifier"):
            old = state.pop("fitted")["items"]
            record = _object("Record", **_record(family, old)) if "posterior_" in old else None
            private = {"encoder": old.pop("_encoder", None), "target_names": old.pop("_target_names", None)}
            public = {name: old.pop(name) for name in list(old) if name in _ATTRIBUTES_OF_2}
            attributes = public | {"warnings_": public.get("warnings_", [])} if record else {}
            state |= private | {"attributes": _dict(attributes), "record": record, "notes": _dict(old)}


def _record(family: str, old: dict[str, Any]) -> dict[str, Any]:
    """Take the private fields out of an estimator's, and return those of its `Record`.

    A `_recipe` began with what the driver now compares itself. Where it listed each output's likelihood, each output
    keeps its own.
    """
    recipe, parameters, seen, finished = (
        old.pop(name, None) for name in ("_recipe", "_other_parameters", "_seen", "_finished")
    )
    if family == "DeepKernelProcess":
        structures = [[likelihood, *recipe[2:]] for likelihood in recipe[1]]
    elif family == "DeepKernelMachine":
        structures = [[likelihood, *recipe[3:]] for likelihood in recipe[2]]
    else:
        structures = [recipe[2:] if family == "GP" else recipe[3:]] * len(parameters or seen)
    warm = [
        _object(
            "WarmState",
            structure=structure,
            parameters=parameters[i] if parameters else _dict({}),
            seen=seen and seen[i],
            finished=finished[i] if family == "DeepKernelProcess" else None,
        )
        for i, structure in enumerate(structures)
    ]
    facts = {name: old.pop(f"_{name}", None) for name in ("n_rows", "spreads", "target_label")}
    return facts | {"warm": warm, "refit_label": None, "sketch": old.pop("_sketch", [])}


def _order_lists_of_numbers(document: Any) -> None:
    """Make a search's lists of numbers ordered. Its fits took their levels as unrelated, so they are dropped."""
    for state in states(document, "bo.Optimizer"):
        space = state["options"]["items"]["space"]["items"]
        for name, node in space.items():
            levels = node["state"]["items"].get("levels", [])
            if len(levels) > 1 and all(type(level) in (int, float) for level in levels):
                space[name], state["fits"] = levels, _object("bo.Surrogates", models=[], count=0, afresh=0)


def _name_candidates_columns(document: Any) -> None:
    """Turn a search's candidates from rows in the order of its dimensions into named columns."""
    for state in states(document, "bo.Optimizer"):
        if (rows := state["candidates"]) is not None:
            names = state["options"]["items"]["space"]["items"]
            state["candidates"] = _dict(dict(zip(names, map(list, zip(*rows, strict=True)), strict=True)))


def _drop_failure_model(document: Any) -> None:
    """Drop a search's model of its failures, which is now fitted afresh from its history."""
    for state in states(document, "bo.Surrogates"):
        state.pop("failures", None)


def _dict(items: dict[str, Any]) -> dict[str, Any]:
    return {"type": "dict", "items": items}


def _object(class_name: str, **fields: Any) -> dict[str, Any]:
    return {"type": "object", "class": class_name, "state": _dict(fields)}


_ATTRIBUTES_OF_2 = {
    *("posterior_", "kernel_", "network_", "model_", "lengthscales_", "noise_variance_", "output_correlation_"),
    *("prior_precision_", "log_marginal_likelihood_value_", "history_", "n_iter_", "diagnostics_", "warnings_"),
    *("classes_", "feature_names_in_", "n_features_in_", "encoded_columns_"),
}

# For each older version, the steps that lead to the next, in order.
MIGRATIONS: dict[int, list[Callable[[Any], None]]] = {
    1: [
        # Version 2 keeps the solution α of each exact solve. Without one, loading solves again.
        _add("ExactPosterior", within="arguments", alpha=None),
        _add("Conditioned", alpha=None),
        # The earliest files of version 1 lack these.
        _add("bo.Optimizer", replaced=[]),
        _add("DeepKernel", input_shape=None),
        _add("History", recoveries=0),
        _add("ImageEncoder", flat=False),
    ],
    2: [_split_estimator_state],
    3: [_add("Record", rows=None, stream=None)],
    4: [
        # Version 5 keeps the uncertainty of a GP's mean. Without it the mean is taken as known, as it was.
        _add("GPPosterior", within="arguments", trend=None),
        _add("ExactPosterior", within="arguments", trend=None),
    ],
    5: [
        _add("bo.Real", step=None),
        _add("bo.Integer", step=None),
        _add("bo.Categorical", descriptors=None),
        _add("bo.Optimizer", within="options", rules=[]),
        _order_lists_of_numbers,
        _name_candidates_columns,
        _drop_failure_model,
    ],
    6: [_add(name, graph=None, n_inducing="auto") for name in ("NNGP", "NTK")],
}


def migrate(document: Any, version: int) -> None:
    """Bring a document of a format version up to the current one, in place."""
    for older in range(version, FORMAT_VERSION):
        for step in MIGRATIONS[older]:
            step(document)
