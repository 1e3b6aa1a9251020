"""Choosing the GGN's structure, and refusing one that cannot fit."""

from dataclasses import dataclass

from dkgp import linalg
from dkgp._checks import check_choice, check_count
from dkgp.models.laplace import blockwise, subspace
from dkgp.models.laplace.full import full
from dkgp.models.laplace.sweep import Sweep
from dkgp.models.laplace.terms import Curvature
from dkgp.networks import inputs
from dkgp.networks.inputs import Inputs

STRUCTURES = ["auto", "full", "kron", "diag", "lowrank", "functional"]
# Under "auto", building an exact structure may take this many times the cube of the largest side in multiplications.
_EXACT_WORK = 4
# The copies of a matrix that are alive at once while it is factorised.
_COPIES = 4


@dataclass(frozen=True)
class Structure:
    """The structure of the GGN that the caller asked for; see `linearize`."""

    name: str
    rank: int = 200
    inducing: int | Inputs | None = None
    # The largest side at which "auto" takes an exact structure.
    exact_side: int = 4096

    def __post_init__(self) -> None:
        check_choice("structure", self.name, STRUCTURES)
        check_count("rank", self.rank)
        if self.inducing is not None and self.name not in ("auto", "functional"):
            raise ValueError(
                f"Inducing points need structure='functional', not {self.name!r}. Change one or the other."
            )

    def require_room(self, sweep: Sweep) -> None:
        """Refuse what `build` would refuse. The weights' values play no part, so this can come before training."""
        name = self._chosen(sweep)
        sweep.require_room(singly=name == "kron" and not sweep.linearization.general)

    def _chosen(self, sweep: Sweep) -> str:
        """Return the name of the structure to use, if it fits."""
        name = sweep.data.collect(self._best(sweep))[0] if self.name == "auto" else self.name
        own, free = sweep.linearization, linalg.memory.free_memory(sweep.linearization.device)
        if (size := self._bytes(name, sweep)) > free:
            other = next((one for one in ("kron", "diag") if self._bytes(one, sweep) < free), None)
            remedy = f"Pass structure={other!r}, which would fit" if other else "Pass structure='diag'"
            remedy += "; or n_inducing" if name == "functional" else "; or a lower rank" if name == "lowrank" else ""
            what = f"structure={name!r} for {own.n_weights:,} weights"
            linalg.require_memory(size, own.device, what, f"{remedy}; or weights='last_layer'.")
        return name

    def build(self, sweep: Sweep) -> tuple[str, Curvature]:
        """Return the name of the structure that is used, and the GGN."""
        name = self._chosen(sweep)
        if name == "lowrank":
            return name, subspace.low_rank(sweep, self.rank)
        if name == "functional" and self._points(sweep) is not None:
            given = self.inducing
            points = [batch.x for batch in sweep.data.sample(given)] if isinstance(given, int) else [given]
            return name, subspace.inducing(sweep, points)  # type: ignore[arg-type]
        builders = {"full": full, "kron": blockwise.kronecker, "diag": blockwise.diagonal}
        return name, builders.get(name, subspace.functional)(sweep)

    def _points(self, sweep: Sweep) -> int | None:
        """The number of inducing points, unless all the rows serve."""
        if isinstance(self.inducing, int):
            return self.inducing if self.inducing < sweep.data.n_rows else None
        return None if self.inducing is None else inputs.count(self.inducing)

    def _bytes(self, name: str, sweep: Sweep) -> float:
        own = sweep.linearization
        if name == "functional":
            points = self._points(sweep)
            rows, count = (sweep.data.n_rows, sweep.directions) if points is None else (points, own.n_outputs)
            return 8 * (_COPIES * (rows * count) ** 2 + 2 * rows * subspace.held_for_each_row(own, count))
        sides = blockwise.kronecker_sides(own) if name == "kron" else [0]
        squares = sum(side**2 for side in sides) + _COPIES * max(sides, default=0) ** 2
        columns = {"full": own.n_weights, "lowrank": min(self.rank, own.n_weights)}.get(name, 1)
        return 8 * _COPIES * own.n_weights * columns + own.precision.itemsize * squares

    def _best(self, sweep: Sweep) -> str:
        """Choose an exact structure if one is cheap, then KFAC, then the diagonal."""
        if self.inducing is not None:
            return "functional"
        own, rows = sweep.linearization, sweep.data.n_rows
        side, apart = rows * sweep.directions, all(piece.positions == 1 for piece in own.row.values())
        costs = {
            "full": (own.n_weights, (rows if apart else side) * own.n_weights**2),
            "functional": (side, side**2 * subspace.held_for_each_row(own, sweep.directions) / sweep.directions),
        }
        exact = [name for name in sorted(costs, key=costs.__getitem__) if costs[name][0] <= self.exact_side]
        candidates, free = (
            [name for name in exact if costs[name][1] <= _EXACT_WORK * self.exact_side**3],
            linalg.memory.free_memory(own.device),
        )
        return next((name for name in (*candidates, "kron") if self._bytes(name, sweep) < free / 2), "diag")
