"""Optional dependencies, which load on first use."""

import importlib
import importlib.util
from typing import Any


def require(module: str, extra: str, user: str) -> Any:
    """Import an optional module, or raise an `ImportError` that names the extra which installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{user} needs {module.partition('.')[0]}, which cannot be imported ({error}). "
            f"Install it with: pip install 'dkgp[{extra}]'"
        ) from error


def data_frame(rows: list[dict[str, Any]] | dict[str, list[Any]], user: str, index: str | None = None) -> Any:
    """A pandas frame, with that column as its index; or a polars one where only polars is installed."""
    if importlib.util.find_spec("pandas") is None and importlib.util.find_spec("polars") is not None:
        return importlib.import_module("polars").DataFrame(rows, infer_schema_length=None, strict=False)
    frame = require("pandas", "pandas", user).DataFrame(rows)
    return frame if index is None else frame.set_index(index)
