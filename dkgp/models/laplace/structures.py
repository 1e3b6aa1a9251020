"""Choosing the GGN's structure, and refusing one that cannot fit."""

from dataclasses import dataclass

from dkgp import linalg
from dkgp._checks import check_choice, check_count
from dkgp.models.laplace import blockwise, subspace
from dkgp.models.laplace.full import full
from dkgp.models.laplace.ggn import GGNPass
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

    def require_room(self, ggn: GGNPass) -> None:
        """Refuse what `build` would refuse. The weights' values play no part, so this can come before training."""
        name = self._chosen(ggn)
        ggn.require_room(singly=name == "kron" and not ggn.linearization.general)

    def _chosen(self, ggn: GGNPass) -> str:
        """Return the name of the structure to use, if it fits."""
        name = ggn.data.collect(self._best(ggn))[0] if self.name == "auto" else self.name
        own, free = ggn.linearization, linalg.memory.free_memory(ggn.linearization.device)
        if (size := self._bytes(name, ggn)) > free:
            other = next((one for one in ("kron", "diag") if self._bytes(one, ggn) < free), None)
            remedy = f"Pass structure={other!r}, which would fit" if other else "Pass structure='diag'"
            remedy += "; or n_inducing" if name == "functional" else "; or a lower rank" if name == "lowrank" else ""
            what = f"structure={name!r} for {own.n_weights:,} weights"
            linalg.require_memory(size, own.device, what, f"{remedy}; or weights='last_layer'.")
        return name

    def build(self, ggn: GGNPass) -> tuple[str, Curvature]:
        """Return the name of the structure that is used, and the GGN."""
        name = self._chosen(ggn)
        if name == "lowrank":
            return name, subspace.low_rank(ggn, self.rank)
        if name == "functional" and self._points(ggn) is not None:
            given = self.inducing
            points = [batch.x for batch in ggn.data.sample(given)] if isinstance(given, int) else [given]
            return name, subspace.inducing(ggn, points)  # type: ignore[arg-type]
        builders = {
            "full": full,
            "kron": blockwise.corrected_kfac if ggn.linearization.is_padded else blockwise.kfac,
            "diag": blockwise.diagonal,
        }
        return name, builders.get(name, subspace.functional)(ggn)

    def exact(self, ggn: GGNPass) -> Curvature | None:
        """Return the GGN in an exact structure, if one is cheap."""
        name = ggn.data.collect(self._best(ggn))[0]
        return Structure(name).build(ggn)[1] if name in ("full", "functional") else None

    def _points(self, ggn: GGNPass) -> int | None:
        """The number of inducing points, unless all the rows serve."""
        if isinstance(self.inducing, int):
            return self.inducing if self.inducing < ggn.data.n_rows else None
        return None if self.inducing is None else inputs.count(self.inducing)

    def _bytes(self, name: str, ggn: GGNPass) -> float:
        own = ggn.linearization
        if name == "functional":
            points = self._points(ggn)
            rows, count = (ggn.n_rows, ggn.directions) if points is None else (points, own.n_outputs)
            return 8 * (_COPIES * (rows * count) ** 2 + 2 * rows * subspace.held_for_each_row(own, count))
        sides = blockwise.kfac_sides(own) if name == "kron" else [0]
        squares = sum(side**2 for side in sides) + _COPIES * max(sides, default=0) ** 2
        columns = {"full": own.n_weights, "lowrank": min(self.rank, own.n_weights)}.get(name, 1)
        return 8 * _COPIES * own.n_weights * columns + own.precision.itemsize * squares

    def _best(self, ggn: GGNPass) -> str:
        """Choose an exact structure if one is cheap, then KFAC, then the diagonal."""
        if self.inducing is not None:
            return "functional"
        own, rows = ggn.linearization, ggn.n_rows
        side, apart = rows * ggn.directions, all(piece.positions == 1 for piece in own.row.values())
        costs = {
            "full": (own.n_weights, (rows if apart else side) * own.n_weights**2),
            "functional": (side, side**2 * subspace.held_for_each_row(own, ggn.directions) / ggn.directions),
        }
        exact = [name for name in sorted(costs, key=costs.__getitem__) if costs[name][0] <= self.exact_side]
        candidates = [name for name in exact if costs[name][1] <= _EXACT_WORK * self.exact_side**3]
        free = linalg.memory.free_memory(own.device)
        return next((name for name in (*candidates, "kron") if self._bytes(name, ggn) < free / 2), "diag")
