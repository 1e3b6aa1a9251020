"""The calendar's cycles that a column of dates can show."""

from torch import Tensor

# In days, which is the unit of encoded dates.
CALENDAR = {"day": 1.0, "week": 7.0, "year": 365.2425}
_FEWEST_CYCLES, _FEWEST_PER_CYCLE = 1.5, 3.0


def seasons_in(days: Tensor) -> dict[str, float]:
    """Return the periods, by name, that these dates `(n,)` span more than once and sample finely enough."""
    gaps = days.unique().diff()
    if not len(gaps):
        return {}
    span, spacing = gaps.sum().item(), gaps.quantile(0.25).item()
    return {
        name: period
        for name, period in CALENDAR.items()
        if _FEWEST_PER_CYCLE * spacing <= period <= span / _FEWEST_CYCLES
    }
