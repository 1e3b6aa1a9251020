"""The time that a piece of work may take."""

import math
from dataclasses import dataclass, field
from typing import Self

import torch

from dkgp.runtime import clock, ranks


@dataclass(frozen=True)
class Budget:
    """A deadline, which work shares out among its stages. `Budget()` has no limit.

    Args:
        deadline: The `time.perf_counter()` by which the work should end.

    Example:
        >>> from dkgp.solvers import Budget
        >>> 14 < Budget.of(60).reserve(30).share(0.5).seconds <= 15
        True
    """

    deadline: float = math.inf
    _began: float = field(default_factory=clock.now, init=False, repr=False)

    @classmethod
    def of(cls, seconds: float | None) -> Self:
        """Return a budget of that many `seconds` from now, or an unlimited one for `None`."""
        return cls() if seconds is None else cls(clock.now() + seconds)

    @property
    def is_limited(self) -> bool:
        """Whether there is a deadline."""
        return math.isfinite(self.deadline)

    @property
    def seconds(self) -> float:
        """The time that is left: infinite with no deadline, and negative after it."""
        return self.deadline - clock.now()

    @property
    def max_time(self) -> float | None:
        """The time that is left, as `dkgp.train` takes it: positive, or `None` with no deadline."""
        return max(1e-9, self.seconds) if self.is_limited else None

    @property
    def elapsed(self) -> float:
        """The seconds since this object was made."""
        return clock.now() - self._began

    def share(self, fraction: float = 1.0) -> Self:
        """Return a budget that starts now, and has that `fraction` of the time that is left."""
        return self.of(fraction * self.seconds)

    def reserve(self, seconds: float) -> Self:
        """Return a budget that ends that many `seconds` earlier."""
        return type(self)(self.deadline - seconds)

    def expired(self, within: float = 0.0) -> bool:
        """Return whether the deadline has passed, or will `within` that many seconds.

        All processes of a distributed fit must ask together, and get the same answer.
        """
        return bool(ranks.decided(within > self.seconds))

    def flops(self, device: torch.device) -> float:
        """Return how many float64 operations the `device` can do in the time that is left."""
        return max(0.0, self.seconds) * clock.flops_per_second(device) if self.is_limited else math.inf
