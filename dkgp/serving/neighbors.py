"""The nearest-neighbour GP in steps that are the same for any rows: with no k-d tree, and no jitter on need."""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor

from dkgp.neighbors.conditionals import among
from dkgp.neighbors.search import Search, Tree
from dkgp.posteriors.neighbors import Neighbors
from dkgp.predictive import Posterior
from dkgp.serving.refusals import parts_of


class _FixedNeighbors(Neighbors):
    def _with_features(self, index: Tensor) -> Iterator[tuple[slice, Tensor | None]]:
        if self.basis is None:
            yield slice(None), None
        else:
            yield slice(None), self.basis.features(self.points[index.flatten()]).T.unflatten(0, index.shape)

    def _factor(self, known: Tensor, noise: Tensor, present: Tensor | None, features: Tensor | None) -> Tensor:
        covariance = among(self.parent.kernel, known) + noise[..., None] * torch.eye(noise.shape[-1]).to(noise)
        return torch.linalg.cholesky_ex(covariance if features is None else covariance - features @ features.mT)[0]


def _exhaustive(search: Search) -> Search:
    """Return the same search, by a product with all the rows."""

    def without_index(tree: Tree) -> Tree:
        (other := copy.copy(tree))._tree = None
        return other

    search = copy.copy(search)
    search._spaces = [space._replace(trees=tuple(map(without_index, space.trees))) for space in search._spaces]
    return search


def with_fixed_neighbors(posterior: Posterior) -> Posterior:
    """Return a posterior with the same predictions, in which any search for neighbours can be recorded."""
    replacements = {}
    for part in parts_of(posterior):
        if isinstance(part, Neighbors):
            replacements[id(part)] = fixed = _FixedNeighbors.__new__(_FixedNeighbors)
            vars(fixed).update(vars(part), search=_exhaustive(part.search))
    return copy.deepcopy(posterior, replacements) if replacements else posterior
