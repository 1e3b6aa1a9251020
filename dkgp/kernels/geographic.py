"""A kernel on the Earth's surface: latitudes and longitudes in degrees, and distances in kilometres."""

import math
from dataclasses import replace
from typing import Any, Self

import gpytorch
import torch
from torch import Tensor

from dkgp.kernels.base import Kernel
from dkgp.kernels.evaluation import evaluate
from dkgp.kernels.nodes import at_nodes
from dkgp.kernels.stationary import Matern
from dkgp.kernels.summary import DataSummary

# The Earth's mean radius, in km.
RADIUS = 6371.0088
# Degrees by which rounding may carry a latitude past a pole.
_ROUNDING = 1e-5
# Places that spread over less than this many km are one place, which says nothing about a lengthscale.
_ONE_PLACE = 1e-6
# A track may go round the Earth a few times, but larger values are in other units.
_MOST_LONGITUDE = 3600


class Geographic(Kernel):
    """A kernel on the sphere, which takes degrees and has its lengthscales in km.

    It is `base` on the chordal distance: the straight line between two places, through the Earth. That is a valid
    covariance for any base, which the great-circle distance is not. Up to 1,000 km the two differ by about 0.1% at
    most. It has no seam at the date line or the poles, and longitudes may run from −180 to 180 or from 0 to 360.

    Args:
        base: A kernel on Cartesian coordinates in km. By default Matérn-5/2. A lengthscale left as `None` is one
            number, the same in every direction.
        latitude: The column of degrees north, from −90 to 90, by name or by position.
        longitude: The column of degrees east, by name or by position.

    Example:
        >>> import torch
        >>> from dkgp import kernels
        >>> kernel = kernels.Geographic(kernels.RBF(111.2), latitude=0, longitude=1)
        >>> x = torch.tensor([[0.0, 179.5], [0.0, -179.5]])  # 111.2 km apart
        >>> round(kernel(x).to_dense()[0, 1].item(), 3)
        0.607
    """

    _has_column_terms = False
    columns: list[int | str]

    def __init__(
        self, base: gpytorch.kernels.Kernel | None = None, latitude: int | str = "lat", longitude: int | str = "lon"
    ) -> None:
        if not isinstance(base, gpytorch.kernels.Kernel | None):
            raise TypeError(
                f"Geographic's base must be a kernel object, such as dkgp.kernels.Matern(1.5), not {base!r}. "
                "Name the columns through latitude= and longitude=."
            )
        if latitude == longitude:
            raise ValueError(f"Geographic's latitude and longitude are both {latitude!r}. Give each its own column.")
        super().__init__([latitude, longitude])
        self.base = Matern() if base is None else base
        if any(getattr(part, "columns", None) for part in self.base.modules()):
            raise ValueError(
                "Geographic's base has columns=, but it sees only the places' coordinates in km. Remove that, and "
                "multiply or add a kernel on other columns outside the Geographic."
            )

    @property
    def latitude(self) -> int | str:
        """The column of latitudes, as it was given."""
        return self.columns[0]

    @property
    def longitude(self) -> int | str:
        """The column of longitudes, as it was given."""
        return self.columns[1]

    def embed(self, x: Tensor) -> Tensor:
        """Map inputs `x` `(..., d)`, with all their columns, to the Cartesian km `(..., 3)` that `base` takes."""
        return self._cartesian(self.select(x))

    def _cartesian(self, degrees: Tensor) -> Tensor:
        latitudes = degrees[..., 0].detach()
        if (beyond := latitudes.abs() > 90 + _ROUNDING).any():
            raise ValueError(
                f"Geographic's latitude, column {self.latitude!r}, has the value {latitudes[beyond][0].item():g}, but "
                f"must be from -90 to 90 degrees. Check that it is not swapped with column {self.longitude!r}, the "
                "longitude."
            )
        north, east = torch.deg2rad(degrees).unbind(-1)
        across = RADIUS * north.cos()
        return torch.stack([across * east.cos(), across * east.sin(), RADIUS * north.sin()], -1)

    def covariance(self, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        z1 = self._cartesian(x1)
        return evaluate(self.base, z1, z1 if x2 is x1 else self._cartesian(x2), diag)

    def set_params(self, **values: Any) -> Self:
        """Set the base kernel's parameters, so that a grid search can vary `kernel__lengthscale` and `kernel__nu`.

        Args:
            **values: The new value of each parameter. Its name may start with `base__`.

        Returns:
            The kernel itself.
        """
        if not hasattr(self.base, "set_params"):
            raise ValueError(f"Geographic cannot set parameters of a {type(self.base).__name__}. Make a new kernel.")
        self.base.set_params(**{name.removeprefix("base__"): value for name, value in values.items()})
        return self

    def extra_repr(self) -> str:
        return f"{self.base!r}, latitude={self.latitude!r}, longitude={self.longitude!r}"


def places(kernel: Geographic, data: DataSummary) -> DataSummary:
    """The summary of the training rows as the base kernel sees them. Refuse columns that hold no coordinates."""
    assert kernel.column_index is not None
    own = [data.columns[i] for i in kernel.column_index.tolist()]
    for role, key, column in ("latitude", kernel.latitude, own[0]), ("longitude", kernel.longitude, own[-1]):
        kinds = {other.kind for other in data.columns if other.position == column.position}
        if kinds & {"level", "entry"}:
            problem = "is categorical" if "level" in kinds else "holds vectors"
            raise ValueError(f"Geographic's {role}, column {key!r}, {problem}. Convert it to decimal degrees.")
        if "gap" in kinds:
            raise ValueError(
                f"Geographic's {role}, column {key!r}, has missing values, and a mean is no place to put those rows. "
                "Drop them, or fill in their coordinates."
            )
    if (widest := kernel.select(data.x)[:, 1].abs().max().item()) > _MOST_LONGITUDE:
        raise ValueError(
            f"Geographic's longitude, column {kernel.longitude!r}, reaches {widest:g}, which is not in degrees. "
            "Convert it; or, for projected coordinates in metres, use a plain kernel."
        )
    found = DataSummary.of(kernel.embed(data.x), data.y, data.weights, None, data.standardize, data.intercept)
    spread = ((data.weights / data.weights.sum()) @ (found.x - found.center).square().sum(1)).sqrt()
    scale = spread.where(spread > _ONE_PLACE, RADIUS) / math.sqrt(3)
    return replace(found, scale=scale.repeat(3), varies=torch.ones_like(found.varies), isotropic=True)


def on_earth(kernel: gpytorch.kernels.Kernel, x: Tensor) -> Tensor:
    """Made-up inputs x `(n, d)`, with any latitudes that the kernel reads within the poles, and any nodes whole."""
    x = at_nodes(kernel, x).clone()
    for column in _latitudes(kernel, torch.arange(x.shape[-1], device=x.device)):
        x[:, column] = x[:, column].clamp(-90, 90)
    return x


def _latitudes(module: torch.nn.Module, columns: Tensor) -> list[int]:
    """Which of the columns that reach a module are read as latitudes within it."""
    if isinstance(module, Geographic) and module.column_index is not None:
        return [int(columns[module.column_index[0]])]
    if getattr(module, "active_dims", None) is not None:
        columns = columns[module.active_dims.flatten()]  # type: ignore[operator]
    holders = (child for child in module.children() if any(isinstance(one, Geographic) for one in child.modules()))
    return [column for child in holders for column in _latitudes(child, columns)]
