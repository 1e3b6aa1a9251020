"""The options of linearised Laplace."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from dkgp._checks import check_auto, check_choice
from dkgp.families.base import Family
from dkgp.families.deep_kernel.network import check_network
from dkgp.models.laplace.heads import LINKS
from dkgp.models.laplace.structures import Structure


@dataclass(frozen=True, kw_only=True, eq=False)
class LaplaceOptions(Family):
    """The estimators' options. `outputs` sets `known_noise`: that of a new observation `(c,)`, if it is known.

    The option `structure` is called `curvature` here, since every family has a method of that name.
    """

    network: Any
    prefit: bool
    weights: Any
    curvature: str
    prior_precision: Any
    rank: int
    link: str = "probit"
    known_noise: Tensor | None = None

    def check(self) -> None:
        super().check()
        check_network(self.network)
        check_choice("prefit", self.prefit, [False, True])
        if self.prefit and self.network is None:
            raise ValueError("prefit=True needs a trained network. Pass one as network=..., or set prefit=False.")
        check_auto(self, "n_inducing")
        check_choice("link", self.link, LINKS)
        Structure(self.curvature, self.rank, None if self.n_inducing == "auto" else int(self.n_inducing))

    @property
    def n_classes(self) -> int:
        """The number of classes, or 0 for regression."""
        return self.likelihood.n_classes if self.likelihood.is_classifier else 0
