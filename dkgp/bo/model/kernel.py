"""The default surrogate's covariance, at a batch of hyperparameters."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dkgp import gram
from dkgp.bo.descriptors import coordinates
from dkgp.bo.levels import Levels, Source
from dkgp.bo.model import priors
from dkgp.bo.region import Region
from dkgp.bo.space import Space

# The prior variance of each source's constant mean, and the least noise variance.
_OFFSET, LEAST_NOISE = 4.0, 1e-9
# Up to this many descriptors of a category have a weight each.
_MOST_APART = 4


class Rows(NamedTuple):
    """Points as the kernel sees them.

    Attributes:
        features: The numbers' codes and the descriptors' coordinates, `(n, f)`.
        levels: The categories' indices `(n, c)`.
        sources: An index `(n,)` for each pair of a task and a fidelity. The target's is 0.
    """

    features: Tensor
    levels: Tensor
    sources: Tensor


class Kernel:
    """A Matérn kernel of a weighted distance. Its hyperparameters are vectors `(..., p)` of logarithms.

    Each number has a weight, which is its inverse squared lengthscale. Each category has one for two levels being
    different, and one for the distance between their descriptors; a few descriptors have one each.

    With tasks or fidelities, each source is a multiple of one shared function, plus a discrepancy of its own.

    The hyperparameters are the weights, the variance and each source's noise; and with several sources their scales,
    their correlations, and the rate of the discrepancies.

    Args:
        space: The dimensions.
        seen: The codes of the results, whose sources are those that can be told apart.
        nu: The smoothness.

    Attributes:
        n_sources: How many sources have hyperparameters. Those with no results share the last set, at its prior.
    """

    def __init__(self, space: Space, seen: Tensor, nu: float = 2.5) -> None:
        self._space, self._map, kinds = space, gram.MATERN[nu], list(enumerate(space.kinds))
        self._numbers = torch.tensor([i for i, one in kinds if not isinstance(one, Levels)], dtype=torch.long)
        self._categories = [i for i, one in kinds if isinstance(one, Levels) and not isinstance(one, Source)]
        self._origins = [i for i, one in kinds if isinstance(one, Source)]
        usual = priors.Priors(len(self._numbers), len(self._categories))
        each = self._set_features(usual, seen)
        self._n_weighted = len(each)
        each += [usual.category(i in self._tables) for i in self._categories]
        self._n_weights = len(each)
        each += [usual.variance, *self._set_sources(seen)]
        self._centers, self._widths, self._tails = torch.tensor(each, dtype=torch.float64).T

    def _set_features(self, usual: priors.Priors, seen: Tensor) -> list[priors.Prior]:
        """Give each feature its weight, and each described category its coordinates. Return those weights' priors."""
        low, high = seen[:, self._numbers].nan_to_num(0.5).aminmax(dim=0)  # results may reach far beyond the space
        each = list(map(usual.number, (high.clamp_min(1) - low.clamp_max(0)).tolist()))
        groups, self._tables = list(range(len(each))), dict[int, Tensor]()
        for i in self._categories:
            if (rows := getattr(self._space.kinds[i], "descriptors", None)) is not None:
                table = coordinates(rows, _MOST_APART)
                others = int(self._space.known[self._space.names[i]].size) + 1 - len(table)  # they are average ones
                self._tables[i] = torch.nn.functional.pad(table, (0, 0, 0, others))
                own = range(table.shape[1]) if len(rows[0]) <= _MOST_APART else [0] * table.shape[1]
                groups += [len(each) + place for place in own]
                each += [usual.category(True)] * len(set(own))
        self._groups = torch.tensor(groups, dtype=torch.long)
        return each

    def _set_sources(self, seen: Tensor) -> list[priors.Prior]:
        """List the sources, with the target first. Return the priors of their hyperparameters."""
        self.n_sources = 1
        if not self._origins:
            return [priors.NOISE]
        target = Region(self._space).values[self._origins]
        others = self._space.filled(seen)[:, self._origins].unique(dim=0)
        self._sources = torch.cat([target[None], others[(others != target).any(1)]])
        self.n_sources = count = len(self._sources) + 1
        alike = [priors.correlation(not i, self._space.fidelity is not None) for i in range(count)]
        return [*[priors.NOISE] * count, *[priors.SOURCE_SCALE] * count, *alike, priors.DISCREPANCY_RATE]

    def rows(self, codes: Tensor) -> Rows:
        """The rows for codes `(n, dimensions)`."""
        codes = self._space.filled(codes)
        features = codes if len(self._numbers) == codes.shape[1] else codes[:, self._numbers]
        if self._tables:
            features = torch.cat([features, *(table[codes[:, i].long()] for i, table in self._tables.items())], 1)
        sources = torch.zeros(len(codes), dtype=torch.long)
        if self._origins:
            same = (codes[:, None, self._origins] == self._sources).all(2)
            sources = same.long().argmax(1).where(same.any(1), len(self._sources))
        return Rows(features, codes[:, self._categories] if self._categories else codes[:, :0], sources)

    @property
    def start(self) -> Tensor:
        """The most probable hyperparameters, before any results."""
        return self._centers.clone()

    def penalty(self, theta: Tensor) -> Tensor:
        """The negative log prior density `(...)`, up to a constant."""
        return (self._tails * torch.hypot(self._tails, (theta - self._centers) / self._widths)).sum(-1)

    def stiffness(self, theta: Tensor) -> Tensor:
        """The precisions `(p,)` of the normal priors that pull as hard, at these hyperparameters."""
        return self._tails / torch.hypot(self._tails, (theta - self._centers) / self._widths) / self._widths**2

    def noise(self, theta: Tensor) -> Tensor:
        """Each source's noise variance, `(s, sources)`."""
        return theta[:, self._n_weights + 1 : self._n_weights + 1 + self.n_sources].exp() + LEAST_NOISE

    def differences(self, rows: Rows) -> Tensor:
        """What each weight multiplies in the squared distances between the rows, `(weights, n, n)`."""
        columns, levels = rows.features.T, rows.levels.T
        squares = columns.new_zeros(self._n_weighted, *[len(rows.sources)] * 2)
        squares.index_add_(0, self._groups, (columns[:, :, None] - columns[:, None]).square_())
        return torch.cat([squares, levels[:, :, None] != levels[:, None]])

    def among(self, theta: Tensor, rows: Rows, differences: Tensor) -> Tensor:
        """The covariance `(s, n, n)` of rows whose `differences` are known."""
        squared = (theta[:, : self._n_weights].exp() @ differences.flatten(1)).view(-1, *differences.shape[1:])
        return self._of_distances(theta, squared, rows, rows, False)[0]

    def against(self, theta: Tensor, b: Rows) -> Callable[..., tuple[Tensor, Callable[[Tensor], Tensor]]]:
        """The function from other rows to their covariance `(s, m, n)` with these.

        With `differentiable`, its second result carries a gradient in that covariance back to those rows' codes.
        """
        weights = theta[:, : self._n_weights].exp()
        own = weights[:, self._groups, None]
        scaled = own * b.features.T
        norms, factors = (
            (scaled * b.features.T).sum(1, keepdim=True),
            torch.cat([own.expand_as(scaled), -2 * scaled], 1),
        )

        def covariance(a: Rows, differentiable: bool = False) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
            squared = (torch.cat([a.features.square(), a.features], 1) @ factors).add_(norms)
            if self._categories:
                differ = (a.levels.T[:, :, None] != b.levels.T[:, None]).double()
                squared.add_(torch.tensordot(weights[:, self._n_weighted :], differ, 1))
            values, slopes = self._of_distances(theta, squared, a, b, differentiable)

            def back(gradient: Tensor) -> Tensor:
                squares, linear = (gradient.mul_(slopes) @ factors.mT).sum(0).chunk(2, 1)
                found = linear.addcmul(squares, a.features, value=2)[:, : len(self._numbers)]
                return found.new_zeros(len(found), len(self._space.kinds)).index_copy_(1, self._numbers, found)

            return values, back

        return covariance

    def variance(self, theta: Tensor, rows: Rows) -> Tensor:
        """The prior variance `(s, n)`, or `(s, 1)` if it is the same for all rows."""
        size = theta[:, self._n_weights, None].exp()
        return _OFFSET + (size * self._loadings(theta).square().sum(0)[:, rows.sources] if self._origins else size)

    def _loadings(self, theta: Tensor) -> Tensor:
        """The multiples `(2, s, sources)` of the shared function and of the discrepancy."""
        sizes, alike = theta[:, -1 - 2 * self.n_sources : -1].chunk(2, 1)
        return sizes.exp() * torch.stack([alike.tanh(), 1 / alike.cosh()])

    def _of_distances(self, theta: Tensor, squared: Tensor, a: Rows, b: Rows, with_slopes: bool) -> tuple[Tensor, Any]:
        """The covariances at these squared distances, which it overwrites, and if wanted their slopes in those."""
        size = theta[:, self._n_weights, None, None].exp()
        if not self._origins:
            values, slopes = self._correlation(squared, size, with_slopes)
            return values.add_(_OFFSET), slopes
        (shared, own), same = self._loadings(theta), a.sources[:, None] == b.sources
        rate = theta[:, -1, None, None].exp()
        apart, more = self._correlation(squared * rate, size * own[:, a.sources, None].square() * same, with_slopes)
        values, slopes = self._correlation(
            squared, size * shared[:, a.sources, None] * shared[:, None, b.sources], with_slopes
        )
        return values + apart + _OFFSET * same, slopes + rate * more if with_slopes else None

    def _correlation(self, squared: Tensor, size: Tensor, with_slopes: bool) -> tuple[Tensor, Any]:
        if not with_slopes:
            return self._map.consume(squared).mul_(size), None
        values, slopes = self._map.consume_with_slope(squared)
        return values.mul_(size), slopes.mul_(size)
