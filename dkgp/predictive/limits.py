"""Memory checks for draws and for sample paths."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TypeVar

import torch

from dkgp import linalg
from dkgp._state import set_for_block

Part = TypeVar("Part")
Result = TypeVar("Result")

_parts_left: ContextVar[int] = ContextVar("parts_left", default=1)


def for_each(function: Callable[[Part], Result], parts: Sequence[Part]) -> list[Result]:
    """Map over parts of like size, such as outputs. Each part's memory check also counts the parts that follow."""
    results, outer = [], _parts_left.get()
    for done, part in enumerate(parts):
        with set_for_block(_parts_left, len(parts) - done + len(parts) * (outer - 1)):
            results.append(function(part))
    return results


def require_draws(n: int, each: int, copies: float, device: torch.device) -> None:
    """Refuse `n` draws of `each` float64 values, if `copies` copies of them cannot fit on the device."""
    linalg.require_memory(
        int(8 * copies * each) * n,
        device,
        f"Taking {n:,} draws of {each:,} values",
        "Lower n (in sample_y, n_samples), or ask for fewer points. More draws can come from further calls.",
    )


def require_paths(n: int, kept: int, working: int, device: torch.device) -> None:
    """Refuse n sample paths that cannot fit. Each holds `kept` bytes, and needs `working` more while it is drawn."""
    linalg.require_memory(
        n * (kept * _parts_left.get() + working),
        device,
        f"Drawing {n:,} sample paths",
        "Lower n, and draw further paths in further calls. For draws at a few fixed points, "
        "use posterior(x, joint=True, latent=True).sample(n).",
    )


def require_path_values(n: int, values: int, device: torch.device) -> None:
    """Refuse to evaluate `n` paths at `values` values each, unless the result and one copy of it fit."""
    linalg.require_memory(
        16 * n * values * _parts_left.get(),
        device,
        f"Evaluating {n:,} sample paths at {values:,} values",
        "Pass x a few points at a time, since the paths are the same at every call; or draw fewer paths.",
    )


def require_prediction(points: int, numbers: int, device: torch.device) -> None:
    """Refuse a prediction that holds `numbers` float64 numbers for each of `points` points, if they cannot fit."""
    linalg.require_memory(
        8 * points * numbers * _parts_left.get(),
        device,
        f"The prediction at {points:,} points",
        "Pass fewer rows of X at a time. A row's prediction does not depend on the others.",
    )
