"""From the caller's tables to data sets, with what the ranks of a distributed fit must agree on."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dkgp._checks import listing
from dkgp.data import Dataset
from dkgp.estimators.observed import Censoring, check_table, read_codes
from dkgp.families import Family
from dkgp.families.scheme import Scheme
from dkgp.posteriors import layers
from dkgp.posteriors.recorded import is_censoring
from dkgp.predictive import Posterior
from dkgp.runtime import ranks
from dkgp.storage import digest
from dkgp.tables import Encoder, Table, read_noise, read_weights
from dkgp.tables.images import ImageEncoder, Images, Inputs, read_inputs
from dkgp.tables.named import Named, NamedEncoder
from dkgp.tables.shards import common_encoder
from dkgp.tables.targets import check_indexes

AnyEncoder = Encoder | ImageEncoder | NamedEncoder
# A rank with fewer rows borrows this many, so that no family has to think of an empty batch or split.
_LEAST_ROWS = 32


class Given(NamedTuple):
    """The rows of non-zero weight before their inputs are encoded, and the targets' names or classes.

    `noise` holds the rows' known noise variances; or, as integers, their censoring codes.
    """

    table: Inputs
    y: Tensor
    weights: Tensor
    noise: Tensor | None
    targets: Any

    def encoded(self, encoder: AnyEncoder, owner: str, device: torch.device) -> Dataset:
        """Return the rows as a family gets them. `owner` is named in messages."""
        parts = encoder.transform(self.table, owner), self.y, self.weights, self.noise
        return Dataset(*(None if part is None else part.to(device) for part in parts))  # type: ignore[arg-type]


def _read_own(estimator: Any, X: Any, y: Any, sample_weight: Any, noise_variance: Any, targets: Any) -> Given:
    table = read_inputs(X)
    shape = table.shape
    if isinstance(table, Named) and not getattr(estimator, "_takes_named_inputs", False):
        raise TypeError(
            "X is a dict of a network's inputs, which only DeepKernelRegressor and DeepKernelClassifier take, with "
            "network= set. Otherwise pass a data frame, an array or a tensor, such as a column of embeddings."
        )
    if table.rows == 0:
        raise ValueError(f"X has no rows: 0 sample(s) (shape={shape}) while a minimum of 1 is required.")
    if 0 in shape:
        raise ValueError(f"X has no columns: 0 feature(s) (shape={shape}) while a minimum of 1 is required.")
    if y is None:
        raise ValueError("Fitting requires y to be passed, but the target y is None.")
    censored, noise_variance = noise_variance if isinstance(noise_variance, Censoring) else (None, noise_variance)
    check_indexes(X, y=y, sample_weight=sample_weight, noise_variance=noise_variance, censored=censored)
    weights = read_weights(sample_weight, table.rows)
    kept = weights > 0
    values, targets = estimator._read_targets(y, kept.numpy(), targets)
    noise = read_noise(noise_variance, table.rows, values.shape[1])
    if censored is not None and (codes := read_codes(censored, y, (table.rows, values.shape[1]), targets))[kept].any():
        if noise is not None:
            raise ValueError(
                "censored cannot be combined with a noise_variance for each row. Drop it, or give one variance for "
                "all rows to the constructor."
            )
        noise = codes
    return Given(table.take(kept.numpy()), values, weights[kept], noise if noise is None else noise[kept], targets)


def read(estimator: Any, X: Any, y: Any, weights: Any, noise: Any, targets: Any) -> tuple[Given | None, Given]:
    """Return this rank's rows, if it has any, and rows that show the form of all. Their targets are those of all."""
    if not ranks.active():
        return (alone := _read_own(estimator, X, y, weights, noise, targets)), alone
    rows = 0 if X is None or (isinstance(X, list | tuple) and not X) else read_inputs(X).rows
    has_rows = rows > 0 and (weights is None or bool(torch.as_tensor(np.array(weights, dtype=float)).any()))
    if targets is None:
        own = (
            estimator._own_targets(y, (read_weights(weights, rows) > 0).numpy()) if has_rows and y is not None else None
        )
        found = [one for one in ranks.gathered(own) if one is not None]
        targets = estimator._common_targets(found) if found else None
    given = _read_own(estimator, X, y, weights, noise, targets) if has_rows else None
    if ranks.count(bool(given and is_censoring(given.noise))) and given and given.noise is None:
        given = given._replace(noise=torch.zeros_like(given.y, dtype=torch.long))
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
        "noise_variance": "none" if given.noise is None or is_censoring(given.noise) else "some",
    }


def encoder_for(given: Given | None, example: Given, flat: bool, kernel: Any = None) -> AnyEncoder:
    """Return the encoder that all ranks agree on. `flat` says whether images become rows; `kernel` names groups."""
    if isinstance(example.table, Images):
        return ImageEncoder(example.table.shape[1:], flat)
    if isinstance(example.table, Named):
        return example.table.form
    if not ranks.active():
        return Encoder.fit(example.table, example.weights.numpy(), kernel)
    table: Any = given and given.table
    return common_encoder(table, given.weights.numpy() if given else np.zeros(0), kernel)


def further_rows(
    estimator: Any,
    arguments: tuple[Any, Any, Any, Any],
    targets: Any,
    outputs: int,
    encoder: AnyEncoder,
    device: Any,
    scheme: Scheme,
) -> Dataset:
    """Return rows like those of training, from all ranks. Where every rank passed the same, they count once."""
    given, example = read(estimator, *arguments, targets)
    if example.y.shape[1] != outputs:
        raise ValueError(f"y has {example.y.shape[1]} output(s), but the model has {outputs}. Pass the same targets.")
    check_table(scheme, given and given.table, encoder, type(estimator).__name__)
    own = given and given.encoded(encoder, type(estimator).__name__, device)
    same = not ranks.active() or len(set(ranks.gathered(digest(own or ())))) == 1
    return own if own and same else Dataset(*ranks.joined(own))


def validation_rows(
    estimator: Any, pair: Any, training: Given, encoder: AnyEncoder, device: Any, scheme: Scheme
) -> Dataset | None:
    """Return the rows of `validation_data`, if any rank has some. In a fit to censored rows they may have codes too."""
    if not ranks.count(pair is not None):
        return None
    if pair is not None and (not isinstance(pair, tuple | list) or len(pair) not in (2, 2 + scheme.censored)):
        raise TypeError(
            f"validation_data must be a pair (X, y), not a {type(pair).__name__}. If some training rows are censored, "
            "it may also be (X, y, censored)."
        )
    try:
        X, y, *codes = pair or (None, None)
        arguments = X, y, None, Censoring(*codes) if codes else None
        return further_rows(estimator, arguments, training.targets, training.y.shape[1], encoder, device, scheme)
    except (ValueError, TypeError) as error:
        raise type(error)(f"In validation_data: {error}") from None


def points(given: Any, encoder: AnyEncoder, owner: str, device: torch.device) -> Tensor | None:
    """Return the caller's distinct inducing points, encoded, if there are any."""
    if given is None:
        return None
    try:
        table: Any = read_inputs(given)
        if isinstance(table, Table) and any(cells.missing.any() for cells in table.columns):
            raise ValueError("some cells are missing. Fill them, or drop those rows.")
        encoded = encoder.transform(table, owner)
    except (ValueError, TypeError) as error:
        raise type(error)(f"inducing_points must be rows like those of X: {error}") from None
    if not len(encoded):
        raise ValueError("inducing_points has no rows. Give at least one, or leave it as None.")
    return encoded.unique(dim=0).to(device)


def shared_out(family: Family, data: Dataset | None) -> tuple[Dataset, bool]:
    """Return this rank's rows, and `False`; or those of all ranks, and `True`, if rank 0 is to fit them alone."""
    if data and not ranks.active():
        return data, False
    counts = ranks.gathered(len(data.x) if data else 0)
    needy, donor = [i for i, count in enumerate(counts) if count < _LEAST_ROWS], int(np.argmax(counts))
    if family.needs_all_rows(sum(counts)) or counts[donor] < _LEAST_ROWS * (len(needy) + 1):
        return Dataset(*ranks.joined(data)), True
    if needy:
        kept = counts[donor] - _LEAST_ROWS * len(needy)
        gift = Dataset(*ranks.joined(data.take(slice(kept, None)) if data and ranks.rank() == donor else None))
        if data and ranks.rank() == donor:
            data = data.take(slice(kept))
        elif ranks.rank() in needy:
            more = gift.take(slice(needy.index(ranks.rank()), None, len(needy)))
            pairs = zip(data or more.take(slice(0)), more, strict=True)
            data = Dataset(*(None if own is None else torch.cat([own, lent]) for own, lent in pairs))  # type: ignore[arg-type,list-item]
    assert data is not None
    return data, False


def behind_layers(posterior: Posterior, rows: Dataset, up_to: Posterior | None = None) -> Dataset:
    """Return new rows as the family's own posterior takes them, behind all layers; or as the layer `up_to` does."""
    x, y, weights, noise = rows
    for layer in layers(posterior):
        if layer is up_to:
            break
        y, noise = y.squeeze(1), None if noise is None else noise.squeeze(1)
        x, y, noise, weights = layer._observed(x, y, noise, weights)
        y, noise = y.view_as(rows.y), None if noise is None else noise.reshape(rows.y.shape)
    return Dataset(x, y, weights, noise)
