"""A file's inputs, and the nodes that encode them as the model's encoder does."""

import unicodedata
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
from dkgp.tables.fields import Category, Empty, Quantity
from dkgp.tables.images import ImageEncoder
from dkgp.tables.labels import Labels, codes

ROWS = "n"
# What onnxruntime's Python binding makes of None, NaN and pandas' NA in an array of objects.
_MISSING = "", "None", "nan", "<NA>"
_TAKEN = "", "mean", "std", "probabilities"
_LARGEST_LABEL = 10**7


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
    def of(cls, encoder: Encoder | ImageEncoder, posterior: Posterior) -> "Inputs":
        """Describe a model's inputs, or refuse those that a file cannot read."""
        scheme, (labels, origins) = scheme_behind(posterior), encoder.layout()
        groups = [i for i, origin in enumerate(origins) if origin.kind == "group"]
        for part in parts_of(posterior) if groups else ():
            for i in groups if isinstance(part, Updated) else ():
                if ((part.points[..., i].abs() >= _LARGEST_LABEL) & (part.points[..., i] != _no_label())).any():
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
            has_text = any(isinstance(field, Category) for field in encoder.fields)
            return [f"x{i}" for i in range(encoder.n_features)] if has_text else None
        names = list(encoder.names)
        for i in range(len(names)):
            while names[i] in (*_TAKEN, *names[:i]) or (names[i] != encoder.names[i] and names[i] in encoder.names):
                names[i] += "_"
        return names

    def description(self) -> list[dict[str, Any]]:
        """Return the name, the input, the kind and any levels of each column."""
        if isinstance(encoder := self.encoder, ImageEncoder):
            return []
        names, inputs = encoder.names or [None] * encoder.n_features, self.names or ["X"] * encoder.n_features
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
        main, gaps, refused = [], [], []
        for position, (field, cells) in enumerate(zip(encoder.fields, self._columns(g, encoder), strict=True)):
            if isinstance(field, Category):
                main.append(_indicators(g, field, cells))
            elif isinstance(field, Empty):
                main.append(g("Expand", 0.0, g("Shape", cells)))
            else:
                missing, infinite = g("IsNaN", cells), g("IsInf", cells)
                fill = field.fill if isinstance(field, Quantity) else _no_label()
                main.append(g("Where", unusable := g("Or", missing, infinite), fill, cells))
                if isinstance(field, Quantity):
                    refused.append(g.cast(unusable if position in self.required else infinite))
                    gaps += [g.cast(missing)] * field.has_gaps
        encoded = g("Concat", *main, *gaps, axis=1)
        return encoded, _any(g, g("Concat", *refused, axis=1) if refused else g("Mul", encoded, 0.0))

    def _columns(self, g: Graph, encoder: Encoder) -> list[str]:
        """Declare the inputs of a table, and return each column: `(n,)` text, or `(n, 1)` numbers."""
        if (names := self.names) is None:
            table = g.input(DOUBLE, [ROWS, encoder.n_features], "X")
            return [g("Gather", table, [i], axis=1) for i in range(encoder.n_features)]
        return [
            g.input(STRING, [ROWS], name)
            if isinstance(field, Category)
            else g("Unsqueeze", g.input(DOUBLE, [ROWS], name), [1])
            for name, field in zip(names, encoder.fields, strict=True)
        ]


def _any(g: Graph, flags: str) -> str:
    return g.cast(g("ReduceSum", flags, [1], keepdims=0), BOOL)


def _described(field: Any) -> dict[str, Any]:
    if isinstance(field, Category):
        return {"kind": "category", "levels": field.levels}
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
    return list(dict.fromkeys(found))


def _indicators(g: Graph, category: Category, text: str) -> str:
    """Look the labels up in what the encoder itself says of each spelling."""
    known = spellings(category)
    labels = {key: None for key in _MISSING if key not in category.levels}
    labels = {key: key for key in known} | labels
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
