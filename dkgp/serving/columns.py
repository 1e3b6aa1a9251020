"""A file's inputs, and the nodes that encode them as the model's encoder does."""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dkgp._warnings import quietly
from dkgp.estimators.observed import scheme_behind
from dkgp.posteriors.process import Updated
from dkgp.predictive import Posterior
from dkgp.serving.graph import BOOL, DOUBLE, STRING, Graph
from dkgp.serving.refusals import parts_of, refusal
from dkgp.tables import Encoder
from dkgp.tables.cells import Cells
from dkgp.tables.fields import Category, Counts, Empty, Vector
from dkgp.tables.images import ImageEncoder
from dkgp.tables.labels import Labels, codes
from dkgp.tables.named import NamedEncoder

ROWS = "n"
# What onnxruntime's Python binding makes of None, NaN and pandas' NA in an array of objects.
_MISSING = "", "None", "nan", "<NA>"
_TAKEN = "", "mean", "std", "probabilities"
# A group's label is its own code only if it is a whole number below this.
LARGEST_LABEL = 10**7


@dataclass(frozen=True)
class Inputs:
    """The inputs of a model's file.

    Attributes:
        encoder: The model's encoder.
        required: The positions of the columns that may have no missing cell: an exposure or a fidelity.
    """

    encoder: Encoder | ImageEncoder
    required: frozenset[int]

    @classmethod
    def of(cls, encoder: Encoder | ImageEncoder | NamedEncoder, posterior: Posterior) -> "Inputs":
        """Describe a model's inputs, or refuse those that a file cannot read."""
        if isinstance(encoder, NamedEncoder):
            raise refusal(
                "it takes a dict of inputs of any length",
                "Export the network by itself, and a GPRegressor or GPClassifier that is fitted to its embeddings.",
            )
        scheme, (labels, origins) = scheme_behind(posterior), encoder.layout()
        groups = [i for i, origin in enumerate(origins) if origin.kind == "group"]
        for part in parts_of(posterior) if groups else ():
            for i in groups if isinstance(part, Updated) else ():
                if ((part.points[..., i].abs() >= LARGEST_LABEL) & (part.points[..., i] != _no_label())).any():
                    raise refusal(
                        f"its Group kernel keeps only hashes of the labels in column {labels[i]!r}",
                        "Refit with whole numbers of up to seven digits as those labels.",
                    )
        return cls(encoder, frozenset(origins[i].position for i in (scheme.column, scheme.fidelity) if i is not None))

    @property
    def names(self) -> list[str] | None:
        """The name of the input for each column, or `None` if the only input is `X`."""
        encoder = self.encoder
        if isinstance(encoder, ImageEncoder):
            return None
        if encoder.names is None:
            is_mixed = any(isinstance(field, Category | Vector) for field in encoder.fields)
            return [f"x{i}" for i in range(encoder.n_features)] if is_mixed else None
        names = list(encoder.names)
        for i in range(len(names)):
            while names[i] in (*_TAKEN, *names[:i]) or (names[i] != encoder.names[i] and names[i] in encoder.names):
                names[i] += "_"
        return names

    def description(self) -> list[dict[str, Any]]:
        """Return the name, the input, the kind and any levels of each column."""
        if isinstance(encoder := self.encoder, ImageEncoder):
            return []
        names: Sequence[str | None] = encoder.names or (None,) * encoder.n_features
        inputs = self.names or ["X"] * encoder.n_features
        return [
            {"name": name, "input": port, **_described(field)}
            for name, port, field in zip(names, inputs, encoder.fields, strict=True)
        ]

    def encode(self, g: Graph) -> tuple[str, str]:
        """Declare the inputs. Return the encoded rows, and a mask `(n,)` of those that `predict` would refuse.

        Those rows get finite values, so that they cannot spoil any others.
        """
        if isinstance(encoder := self.encoder, ImageEncoder):
            images = g.input(DOUBLE, [ROWS, *encoder.shape], "X")
            bad = g("Or", g("IsNaN", images), g("IsInf", images))
            clean = g("Where", bad, 0.0, images)
            return g("Flatten", clean) if encoder.flat else clean, _any(g, g("Flatten", g.cast(bad)))
        fields, names = encoder.fields, self.names
        numeric = [i for i, field in enumerate(fields) if not isinstance(field, Category | Vector)]
        ports = [_port(g, name, field) for name, field in zip(names or (), fields, strict=False)]
        pieces = {i: _indicators(g, field, ports[i]) for i, field in enumerate(fields) if isinstance(field, Category)}
        vectors = {i: _vector(g, field, ports[i]) for i, field in enumerate(fields) if isinstance(field, Vector)}
        pieces |= {i: entries for i, (entries, _, _) in vectors.items()}
        if names is None:
            numbers = g.input(DOUBLE, [ROWS, len(fields)], "X")
        elif numeric:
            numbers = g("Concat", *(g("Unsqueeze", ports[i], [1]) for i in numeric), axis=1)
        else:
            numbers = g("Slice", pieces[0], [0], [0], [1])
        filled, missing, refused = self._numbers(g, numbers, {i: fields[i] for i in numeric})
        # The position in the table of each column of the pieces, with the indicators of gaps last.
        widths = encoder._widths()
        origins = numeric + [i for i in pieces for _ in range(widths[i])]
        flags = sorted((i, len(origins) + j) for j, i in enumerate([*numeric, *vectors]))
        order = np.argsort(origins, kind="stable").tolist() + [j for i, j in flags if getattr(fields[i], "has_gaps", 0)]
        for _, absent, bad in vectors.values():
            missing, refused = g("Concat", missing, absent, axis=1), g("Or", refused, bad)
        return g("Gather", g("Concat", filled, *pieces.values(), missing, axis=1), order, axis=1), refused

    def _numbers(self, g: Graph, numbers: str, fields: dict[int, Any]) -> tuple[str, str, str]:
        """Return the columns of numbers with their gaps filled, where those gaps are, and the rows that are refused."""

        def row(values: Iterable[Any], dtype: type) -> np.ndarray:
            return np.array([list(values)], dtype)

        fills = row((_no_label() if isinstance(f, Labels) else getattr(f, "fill", 0) for f in fields.values()), float)
        ignored = row((isinstance(field, Empty) for field in fields.values()), bool)
        missing, infinite = g("IsNaN", numbers), g("IsInf", numbers)
        absent = g("And", missing, row((i in self.required for i in fields), bool))
        refused = g("Or", absent, g("And", infinite, ~ignored))
        if (counts := row((isinstance(field, Counts) for field in fields.values()), bool)).any():
            refused = g("Or", refused, g("And", g("Less", numbers, 0.0), counts))
        filled = g("Where", g("Or", g("Or", missing, infinite), ignored), fills, numbers)
        return filled, g.cast(missing), _any(g, g.cast(refused))


def _port(g: Graph, name: str, field: Any) -> str:
    shape: list[int | str] = [ROWS, len(field.fill)] if isinstance(field, Vector) else [ROWS]
    return g.input(STRING if isinstance(field, Category) else DOUBLE, shape, name)


def _vector(g: Graph, field: Vector, entries: str) -> tuple[str, str, str]:
    """Return a column of vectors with its gaps filled, where those gaps are `(n, 1)`, and the rows that are refused."""
    is_nan = g("IsNaN", entries)
    missing, bad = g("Not", _any(g, g.cast(g("Not", is_nan)))), g("Or", is_nan, g("IsInf", entries))
    bad = g("Or", bad, g("Less", entries, 0.0)) if field.is_counts else bad
    refused = g("And", _any(g, g.cast(bad)), g("Not", missing))
    return g("Where", bad, np.array([field.fill]), entries), g("Unsqueeze", g.cast(missing), [1]), refused


def _any(g: Graph, flags: str) -> str:
    """Return which rows of a matrix have a flag."""
    return g.cast(g("ReduceSum", flags, [1], keepdims=0), BOOL)


def _described(field: Any) -> dict[str, Any]:
    if isinstance(field, Category):
        return {"kind": "category", "levels": field.levels}
    if isinstance(field, Vector):
        return {"kind": "vector", "length": len(field.fill)}
    return {"kind": "group" if isinstance(field, Labels) else "ignored" if isinstance(field, Empty) else field.kind}


def _no_label() -> float:
    """The code of a group's missing label."""
    return float(codes(Cells("", "number", np.array([np.nan])))[0])


def spellings(category: Category) -> list[str]:
    """Return each level as it is, in the usual letter cases, with its accents apart, and a whole number as a float."""
    found = []
    for level in filter(None, category.levels):
        cases = [level, level.lower(), level.upper(), level.title(), level.capitalize()]
        found += cases + [unicodedata.normalize("NFD", level)] + [f"{level}.0"] * level.lstrip("-").isdigit()
    return [one for one in dict.fromkeys(found) if one in category.levels or one not in _MISSING]


def _indicators(g: Graph, category: Category, text: str) -> str:
    """Look the labels up in what the encoder itself says of each spelling."""
    known = spellings(category)
    labels = dict.fromkeys(_MISSING) | {key: key for key in known}
    unseen = "?" * (1 + max(map(len, known)))
    cells = Cells("", "category", np.array([*labels.values(), unseen], dtype=object))
    with quietly():
        places = category.positions(cells)
        category.write(cells.take(np.array([-1])), novel := np.zeros((1, len(category.levels))))
    keys = {"keys_strings": list(labels), "values_int64s": places[:-1].tolist(), "default_int64": int(places[-1])}
    place = g("Unsqueeze", g("LabelEncoder", _stripped(g, text), domain="ai.onnx.ml", **keys), [1])
    own = g.cast(g("Equal", place, np.arange(len(category.levels), dtype=np.int64)))
    return g("Where", g("Equal", place, len(category.levels)), novel, own)


def _stripped(g: Graph, text: str) -> str:
    """Remove the spaces around each label. A last one that is not blank keeps the result from having no column."""
    padded = g("Concat", text, g("Constant", value_strings=["?"]), axis=0)
    words = g("Gather", g.several(2, "StringSplit", padded, maxsplit=0)[0], 0, axis=1)
    return g("Slice", words, [0], [-1])
