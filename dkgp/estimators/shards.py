"""What the ranks of a distributed fit must agree on before a family sees their rows."""

from typing import Any

import numpy as np
import torch

from dkgp._checks import listing
from dkgp.estimators.examples import Examples, Given
from dkgp.runtime import ranks
from dkgp.storage import digest
from dkgp.tables import Encoder, read_weights
from dkgp.tables.images import ImageEncoder, Images, read_inputs
from dkgp.tables.shards import common_encoder

# A rank with fewer rows borrows this many, so that no family has to think of an empty batch or split.
_LEAST_ROWS = 32
# With no more rows than this, every family's automatic choice is a method that needs them all at once.
_FEW_ROWS = 2000


def read(estimator: Any, X: Any, y: Any, weights: Any, noise: Any, targets: Any) -> tuple[Given | None, Given]:
    """This rank's rows, if it has any, and one row of the first rank that has some. Their targets are those of all."""
    rows = 0 if X is None or (isinstance(X, list | tuple) and not X) else read_inputs(X).rows
    has_rows = rows > 0 and (weights is None or bool(torch.as_tensor(np.array(weights, dtype=float)).any()))
    if targets is None:
        own = (
            estimator._own_targets(y, (read_weights(weights, rows) > 0).numpy()) if has_rows and y is not None else None
        )
        found = [one for one in ranks.gathered(own) if one is not None]
        targets = estimator._common_targets(found) if found else None
    given = estimator._read(X, y, weights, noise, targets) if has_rows else None
    samples = {i: one for i, one in enumerate(ranks.gathered(given and _first_row(given))) if one}
    if not samples:
        raise ValueError("X has no rows on any rank. Give at least one of them some.")
    (first, example), *others = samples.items()
    for rank, other in others:
        for what, theirs in _outline(other).items():
            if theirs != (expected := _outline(example)[what]):
                raise ValueError(
                    f"The ranks differ in {what}: rank {first} has {expected}, and rank {rank} has {theirs}. "
                    "Give every rank rows of the same table."
                )
    return given, example


def _first_row(given: Given) -> Given:
    table = given.table
    table = Images(table.values[:1].clone()) if isinstance(table, Images) else table.take(np.arange(table.rows) == 0)
    noise = None if given.noise is None else given.noise[:1].clone()
    return Given(table, given.y[:1].clone(), given.weights[:1].clone(), noise, given.targets)


def _outline(given: Given) -> dict[str, Any]:
    names = given.table.names
    return {
        "the columns of X": "no names" if names is None else listing(sorted(map(str, names)), len(names)),
        "the shape of a row of X": given.table.shape[1:],
        "the outputs of y": given.targets if isinstance(given.targets, list) else given.y.shape[1],
        "noise_variance": "none" if given.noise is None else "some",
    }


def encoder(given: Given | None) -> Encoder:
    """That of a table."""
    table: Any = given and given.table
    return common_encoder(table, given.weights.numpy() if given else np.zeros(0))


def encoded(given: Given | None, encoder: Encoder | ImageEncoder, owner: str, device: torch.device) -> Examples:
    """The rows of all ranks, such as the held-out ones. Where every rank passed the same, they count once."""
    own = given and given.encoded(encoder, owner, device)
    if own and not ranks.active():
        return own
    same = len(set(ranks.gathered(digest(own or ())))) == 1
    return own if own and same else Examples(*ranks.joined(own))


def shared_out(estimator: Any, data: Examples | None) -> tuple[Examples, bool]:
    """This rank's rows, and `False`; or those of all ranks, and `True`, if rank 0 is to fit them by itself."""
    if data and not ranks.active():
        return data, False
    counts, inference = ranks.gathered(len(data.x) if data else 0), getattr(estimator, "inference", "auto")
    needy, donor = [i for i, count in enumerate(counts) if count < _LEAST_ROWS], int(np.argmax(counts))
    few = sum(counts) <= _FEW_ROWS and inference == "auto" and not getattr(estimator, "prefit", False)
    if few or inference == "exact" or counts[donor] < _LEAST_ROWS * (len(needy) + 1):
        return Examples(*ranks.joined(data)), True
    if needy:
        kept = counts[donor] - _LEAST_ROWS * len(needy)
        gift = Examples(*ranks.joined(data.take(slice(kept, None)) if data and ranks.rank() == donor else None))
        if data and ranks.rank() == donor:
            data = data.take(slice(kept))
        elif ranks.rank() in needy:
            more = gift.take(slice(needy.index(ranks.rank()), None, len(needy)))
            pairs = zip(data or more.take(slice(0)), more, strict=True)
            data = Examples(*(None if own is None else torch.cat([own, lent]) for own, lent in pairs))  # type: ignore[arg-type,list-item]
    assert data is not None
    return data, False
