"""Plain values that JSON lacks: arrays, data frames, dates, random generators and the like."""

import datetime
import decimal
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

_BIT_GENERATORS = {
    cls.__name__: cls
    for cls in (np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64)
}
_DTYPES = {str(dtype): dtype for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)}
_FRAME_LIBRARIES = "pandas", "polars"


def describe(value: Any) -> tuple[str, dict[str, Any]] | None:
    """Return the key in `BUILDERS` and the arguments that rebuild a value, or `None` if no builder suits it."""
    library, kind = type(value).__module__.partition(".")[0], type(value).__name__
    if library in _FRAME_LIBRARIES and kind == "DataFrame":
        return "frame", _frame_parts(value, library)
    if library == "pandas" and kind in ("NAType", "NaTType"):
        return "missing", {}
    if library == "pandas" and kind == "Period":
        return describe(value.to_timestamp())
    if library == "pandas" and kind == "Interval":
        return "text", {"value": str(value)}
    match value:
        case np.ndarray() | np.generic():  # dates and durations keep their whole numbers, and so their precision
            items = value.astype(np.int64) if value.dtype.kind in "Mm" else value
            builder = "array" if isinstance(value, np.ndarray) else "scalar"
            return builder, {"dtype": value.dtype.str, "items": items.tolist()}
        case datetime.datetime():
            return "datetime", {"value": value.isoformat()}
        case datetime.date() | datetime.time():
            return "date" if isinstance(value, datetime.date) else "time", {"value": value.isoformat()}
        case datetime.timedelta():
            return "timedelta", {"days": value.days, "seconds": value.seconds, "microseconds": value.microseconds}
        case decimal.Decimal():
            return "Decimal", {"value": str(value)}
        case bytes():
            return "bytes", {"value": value.hex()}
        case dict():  # with keys other than text, such as the labels of class weights
            return "mapping", {"keys": list(value), "items": list(value.values())}
        case range() | set() | frozenset():
            return "list", {"items": list(value)}
        case torch.dtype() | torch.device():
            return kind, {"value": str(value)}
        case np.random.RandomState():
            return "RandomState", {"state": value.get_state(legacy=False)}
        case np.random.Generator():
            return "Generator", {"state": value.bit_generator.state}
        case torch.Generator():
            return "torch.Generator", {"state": value.get_state()}
    return None


def _frame_parts(frame: Any, library: str) -> dict[str, Any]:
    names = list(frame.columns)
    parts = {"library": library, "names": names, "columns": [frame[name].to_list() for name in names]}
    if library == "polars":
        return parts
    return parts | {"index": frame.index.to_list(), "categorical": list(frame.select_dtypes("category"))}


def _frame(library: str, names: list[Any], columns: list[Any], index: Any = None, categorical: Any = ()) -> Any:
    """Rebuild a data frame, with dtypes inferred from its cells, or an array if its library is not installed."""
    if library not in _FRAME_LIBRARIES or importlib.util.find_spec(library) is None:
        return np.array(columns, dtype=object).T
    build, cells = importlib.import_module(library).DataFrame, dict(zip(names, columns, strict=True))
    if library == "polars":
        return build(cells, strict=False)
    return build(cells, index=index).astype(dict.fromkeys(categorical, "category"))


def _numpy_bits(state: dict[str, Any]) -> Any:
    bits: Any = _BIT_GENERATORS[state["bit_generator"]]()
    bits.state = state
    return bits


def _torch_generator(state: Tensor) -> torch.Generator:
    """Rebuild a generator on the CPU. Of a GPU's, whose state is shorter, only the seed is kept."""
    generator = torch.Generator()
    if len(state) == len(generator.get_state()):
        return generator.set_state(state)
    return generator.manual_seed(int.from_bytes(state[:8].tolist(), "little"))


BUILDERS: dict[str, Callable[..., Any]] = {
    "array": lambda dtype, items: np.array(items, dtype=dtype),
    "scalar": lambda dtype, items: np.int64(items).view(dtype),
    "frame": _frame,
    "missing": lambda: None,
    "text": lambda value: value,
    "datetime": lambda value: datetime.datetime.fromisoformat(value),
    "date": lambda value: datetime.date.fromisoformat(value),
    "time": lambda value: datetime.time.fromisoformat(value),
    "timedelta": datetime.timedelta,
    "Decimal": decimal.Decimal,
    "bytes": lambda value: bytes.fromhex(value),
    "mapping": lambda keys, items: dict(zip(keys, items, strict=True)),
    "list": lambda items: items,
    "dtype": lambda value: _DTYPES[value],
    "device": lambda value: torch.device(value),
    "RandomState": lambda state: np.random.RandomState(_numpy_bits(state)),
    "Generator": lambda state: np.random.Generator(_numpy_bits(state)),
    "torch.Generator": _torch_generator,
}
