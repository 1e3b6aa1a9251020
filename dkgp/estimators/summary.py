"""What a fitted model has learned, as text and as HTML."""

import html
import re
import textwrap
from itertools import chain, repeat
from numbers import Integral, Real
from typing import Any, NamedTuple, Self

import numpy as np

from dkgp._checks import listing
from dkgp.estimators import effects
from dkgp.posteriors import Warped, layers, outputs_of
from dkgp.posteriors.stack import Stack
from dkgp.tables import Encoder
from dkgp.tables.fields import Category, Quantity, Vector
from dkgp.tables.images import ImageEncoder
from dkgp.tables.named import NamedEncoder

_MOST_COLUMNS, _MOST_OUTPUTS, _MOST_VALUES, _WIDTH = 20, 4, 12, 110
# The overview has these already.
_SHOWN = "inference", "reason", "stopped", "converged"
_SCORES = {"log_density": "log density", "rmse": "RMSE"}


class Section(NamedTuple):
    """A titled table of texts. With `headed`, its first row names the columns."""

    title: str
    rows: list[list[str]]
    headed: bool = False


class Summary(str):
    """Text that a notebook shows as tables."""

    _sections: list[Section]

    def __new__(cls, sections: list[Section]) -> Self:
        summary = super().__new__(cls, "\n\n".join(map(_as_text, sections)))
        summary._sections = sections
        return summary

    def __reduce__(self) -> Any:
        return type(self), (self._sections,)

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        # The classes keep MathJax from reading a pair of dollar signs as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(map(_as_html, self._sections))}</div>'


def _as_text(section: Section) -> str:
    widths, lines = [max(map(len, column)) for column in zip(*section.rows, strict=True)], [section.title]
    for *first, last in section.rows:
        start = "  " + "".join(cell.ljust(width + 2) for cell, width in zip(first, widths, strict=False))
        wrapped = textwrap.wrap(last, max(40, _WIDTH - len(start))) or [""]
        lines += [(start + wrapped[0]).rstrip(), *(" " * len(start) + more for more in wrapped[1:])]
    return "\n".join(lines)


def _as_html(section: Section) -> str:
    def row(cells: list[str], tag: str) -> str:
        style = 'style="text-align:left;padding:1px 14px 1px 0"'
        return "<tr>" + "".join(f"<{tag} {style}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    rows = "".join(row(cells, "th" if section.headed and not i else "td") for i, cells in enumerate(section.rows))
    return f"<p><b>{html.escape(section.title)}</b></p><table>{rows}</table>"


def summarize(model: Any) -> Summary:
    """Return the summary of a fitted estimator."""
    diagnostics = [[key, _brief(value)] for key, value in model.diagnostics_.items() if key not in _SHOWN]
    diagnostics = [["natural gradients converged" if key == "settled" else key, value] for key, value in diagnostics]
    sections = [
        Section(type(model).__name__, _overview(model)),
        *(_effects(model) if type(model).__name__.startswith("GP") else []),
        *_members(model),
        Section("Columns", _columns(model), headed=True),
        Section("Diagnostics", diagnostics),
        Section("Warnings", [[message] for message in model.warnings_]),
    ]
    return Summary([section for section in sections if section.rows])


def _brief(value: Any) -> str:
    if isinstance(value, list | tuple | np.ndarray) and np.ndim(np.array(value, dtype=object)):
        more = f", and {len(value) - _MOST_VALUES:,} more" * (len(value) > _MOST_VALUES)
        return ", ".join(map(_brief, value[:_MOST_VALUES])) + more or "none"
    if isinstance(value, bool | np.bool_) or not isinstance(value, Real):
        return str(value)
    if isinstance(value, Integral) or 999.5 <= abs(float(value)) < 1e9:
        return f"{float(value):,.0f}"
    return f"{float(value):.3g}"


def _overview(model: Any) -> list[list[str]]:
    report, adjustments, rows = model.diagnostics_, layers(model.posterior_), {}
    rows["rows"] = model._record.n_rows
    rows["target"] = getattr(model, "_target_names", None) or model._record.target_label
    if hasattr(model, "classes_"):
        rows["classes"] = listing(getattr(model, "class_order_", model.classes_).tolist(), 12)
        rows["cut points"] = getattr(model, "cut_points_", None)
    if isinstance(model._encoder, NamedEncoder):
        rows["inputs"] = model._encoder
    if isinstance(model._encoder, ImageEncoder):
        rows["shape of a row"] = " × ".join(map(str, model._encoder.shape))
    if "inference" in report:
        rows["inference"] = report["inference"] + (f", because {report['reason']}" if "reason" in report else "")
    scale = ", after the warp" if any(isinstance(one, Warped) for one in adjustments) else ""
    if hasattr(model, "noise_variance_"):
        rows[f"noise sd{scale}"] = np.sqrt(model.noise_variance_)
    if type(model).__name__.startswith("GP") and not isinstance(model.kernel_, list):
        if type(model.kernel_).__name__ == "Sum":
            rows |= {f"kernel{scale}: {name}": _kernel(model.kernel_[name], False) for name in model.kernel_.names}
        else:
            rows[f"kernel{scale}"] = _kernel(model.kernel_, brief=hasattr(model, "lengthscales_"))
    rows["prior precision"] = getattr(model, "prior_precision_", None)
    rows["log evidence, or its bound"] = model.log_marginal_likelihood_value_
    settled = "" if report.get("converged") or report["stopped"] == "schedule" else ", before it had converged"
    rows["training"] = f"{model.n_iter_:,} steps; stopped: {report['stopped']}{settled}"
    rows["adjustments"] = "; ".join(one.describe() for one in adjustments) or None
    return [[name, _brief(value)] for name, value in rows.items() if value is not None]


def _effects(model: Any) -> list[Section]:
    """Return the tables of a GP's slopes and variance components, for each of its first few outputs."""
    slopes, variances, sections = effects.slopes(model), effects.variances(model), []
    names = getattr(model, "_target_names", None) or range(len(variances))
    is_averaged = model.diagnostics_.get("hyperparameters") == "averaged"
    for i, (name, parts) in enumerate(zip(names[:_MOST_OUTPUTS], variances, strict=False)):
        of = f" of output {name}" if len(variances) > 1 else ""
        if slopes:
            intercept, named = slopes[i]
            clearest = set(sorted(named, key=lambda key: -abs(named[key][0]) / named[key][1])[:_MOST_COLUMNS])
            shown = [("(intercept)", intercept), *(pair for pair in named.items() if pair[0] in clearest)]
            rows = [[key, f"{value:.4g}", _brief(error)] for key, (value, error) in shown]
            rows += [[f"and {len(named) - len(clearest)} more", "", ""]] * (len(named) > len(clearest))
            sections.append(Section(f"Coefficients{of}", [["name", "estimate", "standard error"], *rows], headed=True))
        if len(parts) > 1 or slopes:
            total = sum(parts.values()) or 1.0
            rows = [[key, _brief(value), _brief(value**0.5), f"{value / total:.1%}"] for key, value in parts.items()]
            title = f"Variance components{of}" + " (most probable values)" * is_averaged
            sections.append(Section(title, [["term", "variance", "sd", "share"], *rows], True))
    return sections


def _members(model: Any) -> list[Section]:
    """Return the table of an AutoGP's candidates, for each of its first few outputs."""
    stacks, sections = [one for one in outputs_of(model.posterior_) if isinstance(one, Stack)], []
    names = getattr(model, "_target_names", None) or range(len(stacks))
    for name, stack in zip(names[:_MOST_OUTPUTS], stacks, strict=False):
        scores = {key: title for key, title in _SCORES.items() if key in stack.report[0]}
        rows = [["name", "weight", *scores.values(), "notes"]]
        for entry, weight in zip(stack.report, chain(stack.weights.tolist(), repeat(0)), strict=False):
            figures = [_brief(entry.get(key, "")) for key in scores]
            rows.append([entry["name"], f"{weight:.0%}", *figures, entry["note"]])
        title = "Members" + f" of output {name}" * (len(stacks) > 1) + ", scored on held-out rows" * bool(scores)
        sections.append(Section(title, rows, headed=True))
    return sections


def _kernel(kernel: Any, brief: bool) -> str:
    if hasattr(kernel, "kernels"):
        product = type(kernel).__name__ == "ProductKernel"
        parts = [(_kernel(part, False), hasattr(part, "kernels")) for part in kernel.kernels]
        return (" × " if product else " + ").join(f"({text})" if product and many else text for text, many in parts)
    if type(kernel).__name__ == "Geographic":
        text, count = re.subn(r"lengthscale=[^,\[]+", r"\g<0> km", _kernel(kernel.base, False))
        text = text if count and kernel.base.has_lengthscale else f"{_kernel(kernel.base, False)} in km"
        return f"Geographic({text}, latitude={kernel.latitude!r}, longitude={kernel.longitude!r})"
    if brief and "variance" in getattr(kernel, "declared", {}):  # the table of columns has its lengthscales
        return f"{type(kernel).__name__}, with a prior sd of {_brief(kernel.variance.sqrt().item())}"
    return textwrap.shorten(repr(kernel), 300, placeholder=" …")


def _columns(model: Any) -> list[list[str]]:
    if not isinstance(encoder := model._encoder, Encoder):
        return []
    origins, spreads = encoder.layout()[1], model._record.spreads
    scales = np.atleast_2d(model.lengthscales_) if hasattr(model, "lengthscales_") else None
    rows = []
    for position, field in enumerate(encoder.fields):
        index = next(i for i, one in enumerate(origins) if one.position == position)
        unit = " days" if isinstance(field, Quantity) and field.kind != "number" else ""
        kind = f"{len(field.levels)} levels" if isinstance(field, Category) else getattr(field, "kind", "empty")
        row = [origins[index].name or f"x{position}", kind + (", with gaps" if getattr(field, "has_gaps", 0) else "")]
        spread = 1.0 if isinstance(field, Category) else spreads and spreads[index]  # levels lie as far apart as that
        if spreads and isinstance(field, Vector):
            spread = np.hypot.reduce(spreads[index : index + len(field.fill)])
        row.append(_brief(spread) + unit if spreads and isinstance(field, Quantity | Vector) else "")
        ratio = np.zeros(1) if scales is None or not spreads else spread / np.abs(scales[:, index])
        if scales is not None:
            row += [_brief(np.abs(scales[:, index])) + unit, _brief(ratio.round(2)) if spreads else ""]
        rows.append((-ratio.max(), position, row))
    shown = [row for *_, row in sorted(rows)[:_MOST_COLUMNS]]
    head = ["name", "kind", "sd", *(["lengthscale", "sd / lengthscale"] if scales is not None else [])]
    more = [[f"and {len(rows) - len(shown)} more", *[""] * (len(head) - 1)]] if len(rows) > len(shown) else []
    return [head, *shown, *more]
