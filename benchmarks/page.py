"""Fills the tables of docs/benchmarks.md from the files in results/: `python benchmarks/page.py`.

Each table follows a comment such as `<!-- results large_fit: set=Set; ll=LL; points?=Points -->`, which names the
files by a pattern and gives each column's key and heading. A row needs every key that has no question mark, and
`where split=mean` before the colon selects by a value.
"""

import json
import re
from pathlib import Path
from typing import Any

RESULTS, PAGE = Path(__file__).parent / "results", Path(__file__).parent.parent / "docs/benchmarks.md"
TABLE = re.compile(r"^(<!-- results (\S+)(?: where (\w+)=(\S+))?: (.*) -->)\n(?:\n?\|.*\n)*", re.MULTILINE)
SHARES = {
    "coverage",
    "point_coverage",
    "peer_coverage",
    "matern_coverage",
    "within_two_std",
    "inside",
    "check_share",
    "accuracy",
    "least",
    "classifier",
    "exact",
    "share_used",
    "member_weight",
}
NAMES = {
    "crps": "CRPS",
    "botorch": "BoTorch",
    "scikit_learn": "scikit-learn",
    "sklearn_gp": "scikit-learn's GP",
    "logistic": "logistic regression",
    "svgp": "GPyTorch's SVGP",
    "gpytorch": "GPyTorch",
    "bare": "its network",
    "ab-gw": "Wishart, AB-GW",
    "a-gw": "Wishart, A-GW",
    "gw": "Wishart, GW",
    "wishart": "Wishart",
    "inverse_wishart": "inverse Wishart",
    "gp": "deep GP",
    "nngp": "NNGP limit",
    "cnn": "CNN",
    "mlp": "MLP",
    "small mlp": "small MLP",
    "torch.float32": "float32",
    "torch.float64": "float64",
}


def cell(key: str, value: Any) -> str:
    """Three figures, or a percentage."""
    if value is None or isinstance(value, str):
        return NAMES.get(value or "", (value or "").replace("_", " "))
    if key in SHARES:
        return f"{value:.1%}"
    if isinstance(value, int) or abs(value) >= 999.5:
        return f"{value:,.0f}"
    return (f"{value:.3g}" if not 0 < abs(value) < 1e-4 else f"{value:.0e}").replace("-", "−")


def table(found: re.Match[str]) -> str:
    """A comment, and the table that it asks for."""
    comment, pattern, field, wanted, columns = found.groups()
    keys, headings = zip(*(column.split("=", 1) for column in columns.split("; ")), strict=True)
    rows = [row for path in sorted(RESULTS.glob(f"{pattern}.json")) for row in json.loads(path.read_text())["rows"]]
    rows = [row for row in rows if all(key in row or key.endswith("?") for key in keys)]
    rows = [row for row in rows if field is None or str(row.get(field)) == wanted]
    if not rows:
        raise ValueError(f"No results match {comment}")
    first = list(dict.fromkeys(row[keys[0]] for row in rows))
    lines, last = [headings, ["---"] * len(keys)], None
    for row in sorted(rows, key=lambda row: first.index(row[keys[0]])):
        cells = [cell(key.rstrip("?"), row.get(key.rstrip("?"))) for key in keys]
        lines.append(["" if cells[0] == last else cells[0], *cells[1:]])
        last = cells[0]
    return f"{comment}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def filled() -> str:
    """The page with every table up to date."""
    return TABLE.sub(table, PAGE.read_text("utf-8"))


if __name__ == "__main__":
    PAGE.write_text(filled(), "utf-8")
