"""Random Fourier and Nyström feature maps φ, with φ(x)·φ(x′) ≈ k(x, x′), for drawing sample paths from the prior."""

import math
from collections.abc import Callable
from typing import NamedTuple

import gpytorch
import torch
from gpytorch.kernels import ProductKernel
from torch import Tensor

from dkgp._state import standard_normal
from dkgp.kernels.coregional import Coregional
from dkgp.kernels.deep import DeepKernel
from dkgp.kernels.dot_product import Linear
from dkgp.kernels.embedded import Embedded
from dkgp.kernels.evaluation import cross
from dkgp.kernels.geographic import Geographic, on_earth
from dkgp.kernels.group import RandomSigns, factors_of
from dkgp.kernels.landmarks import choose_landmarks
from dkgp.kernels.nodes import MayReadNodes
from dkgp.kernels.spectra import COUNT, Spectrum, product, spectrum
from dkgp.kernels.standardized import Standardized
from dkgp.kernels.sums import is_plain_sum
from dkgp.kernels.tabular import Additive
from dkgp.linalg import Factor

_LANDMARKS = 1024
_CANDIDATES = 2048


class Features(NamedTuple):
    """A map from inputs `(..., m, d)` to features `(..., m, f)`.

    Attributes:
        map: The function.
        local: Whether it holds only around the data, as a Nyström basis does.
    """

    map: Callable[[Tensor], Tensor]
    local: bool = False


def nearby(x: Tensor, count: int, reach: float, generator: torch.Generator) -> Tensor:
    """Random points in the box around the rows of x, widened by `reach` times its size on each side.

    A column that holds only a few whole numbers, as codes and indicators do, takes only those values.
    """
    low, high = x.amin(0), x.amax(0)
    uniform = torch.special.ndtr(standard_normal(2, count, x.shape[1], like=x, generator=generator))
    points = low + (high - low) * ((1 + 2 * reach) * uniform[0] - reach)
    distinct = 1 + (x.sort(0).values.diff(dim=0) > 0).sum(0)
    whole, counted = (x == x.round()).all(0), (distinct < len(x)) & (low >= 0) & (high < 2 * distinct)
    coded = whole & (counted | (2 * distinct <= len(x)))
    points = points if reach else points.where(~whole, points.round())
    return torch.where(coded, x.gather(0, (uniform[1] * len(x)).long().clamp_max(len(x) - 1)), points)


def features(kernel: gpytorch.kernels.Kernel, x: Tensor, generator: torch.Generator) -> Features:
    """Features for any kernel, given the training inputs x `(n, d)`.

    They are exact for a linear kernel, and random Fourier features where the spectral density is known.
    Any other term of the kernel gets a Nyström basis on the data and the space around it.
    """
    return _features(kernel, x, generator, COUNT, nystrom)


def global_features(
    kernel: gpytorch.kernels.Kernel, origin: Tensor, generator: torch.Generator, frequencies: int
) -> Features | None:
    """Data-independent features, given one row `(1, d)` as origin; or `None` if a term would need a Nyström basis."""
    found = _features(kernel, origin, generator, frequencies, lambda *_: Features(torch.zeros_like, local=True))
    return None if found.local else found


def _features(
    kernel: gpytorch.kernels.Kernel, x: Tensor, generator: torch.Generator, count: int, other: Callable[..., Features]
) -> Features:
    if is_plain_sum(kernel):
        terms = [_features(term, x, generator, count, other) for term in kernel.kernels]
        return Features(lambda q: torch.cat([t.map(q) for t in terms], -1), any(t.local for t in terms))
    if isinstance(kernel, DeepKernel | Embedded | Geographic):
        base = _features(kernel.base, kernel.embed(x), generator, count, other)
        return Features(lambda q: base.map(kernel.embed(q)), base.local)
    if isinstance(kernel, Standardized):
        base = _features(kernel.base_kernel, kernel.embed(x), generator, count, other)
        return Features(lambda q: base.map(kernel.embed(q)) * kernel.variance.sqrt(), base.local)
    if isinstance(kernel, Coregional):
        return _per_output(kernel, x, generator)
    if (own := getattr(kernel, "random_features", None)) is not None:
        return own(x, generator)
    if isinstance(kernel, MayReadNodes) and kernel.graph is not None:
        return _of_nodes(kernel, x, generator, count)
    if type(kernel) is Additive:
        return Features(lambda q: kernel.features(kernel.select(q)))
    if type(kernel) is Linear:
        return Features(lambda q: kernel.select(q) * kernel.variance.sqrt())
    if factors_of(kernel)[0]:
        return _of_groups(kernel, x, generator, count, other)
    if (on_map := _of_product_on_map(kernel, x, generator, count)) is not None:
        return on_map
    drawn = spectrum(kernel, x, generator, count)
    return other(kernel, x, generator) if drawn is None else _fourier(drawn, x.mean(0))


def _of_groups(
    kernel: gpytorch.kernels.Kernel, x: Tensor, generator: torch.Generator, count: int, other: Callable[..., Features]
) -> Features:
    """Features of a product with `Group` factors: the other factors' features, times signs that the labels choose.

    They serve any label, new ones too. Between two labels they leave a correlation of about 1/√count.
    """
    groups, rest = factors_of(kernel)
    base = Features(lambda query: torch.ones_like(query[..., :1]))
    if rest:
        base = _features(rest[0] if len(rest) == 1 else ProductKernel(*rest), x, generator, count, other)
    width = base.map(x[:1]).shape[-1]
    repeats = math.ceil(count / width)
    signs, size = RandomSigns(repeats * width, x, generator), math.prod(one.variance for one in groups) / repeats

    def signed(query: Tensor) -> Tensor:
        labels = torch.cat([one.select(query) for one in groups], -1)
        return (base.map(query) * size**0.5).tile(repeats) * signs(labels)

    return Features(signed, base.local)


def _of_nodes(kernel: MayReadNodes, x: Tensor, generator: torch.Generator, count: int) -> Features:
    """Features of a kernel between a graph's nodes: its factor, and each node's own signs for what that misses."""
    matrix, signs = kernel.node_matrix().low_rank(), RandomSigns(count, x, generator)

    def looked_up(query: Tensor) -> Tensor:
        nodes = kernel.nodes(numbers := kernel.select(query))
        private = (matrix.missed[nodes, None] / count).sqrt() * signs(numbers)
        return torch.cat([matrix.factor[nodes], private], -1) * kernel.variance.sqrt()

    return Features(looked_up)


def _of_product_on_map(
    kernel: gpytorch.kernels.Kernel, x: Tensor, generator: torch.Generator, count: int
) -> Features | None:
    """Fourier features of a product with a `Geographic` factor, which is stationary once x has its places in km."""
    factors = list(kernel.kernels) if type(kernel) is ProductKernel and kernel.active_dims is None else []
    maps = [factor for factor in factors if isinstance(factor, Geographic)]
    if len(maps) != 1:
        return None
    on_map = spectrum(maps[0].base, maps[0].embed(x), generator, count)
    rest = [spectrum(factor, x, generator, count) for factor in factors if factor is not maps[0]]

    def padded(one: Spectrum | None, before: int, after: int) -> Spectrum | None:
        return one and Spectrum(torch.nn.functional.pad(one.frequencies, (before, after)), one.weights)

    def lifted(query: Tensor) -> Tensor:
        return torch.cat([query, maps[0].embed(query)], -1)

    drawn = product([padded(on_map, x.shape[-1], 0), *(padded(one, 0, 3) for one in rest)])
    if drawn is None:
        return None
    waves = _fourier(drawn, lifted(x).mean(0))
    return Features(lambda query: waves.map(lifted(query)))


def _fourier(drawn: Spectrum, origin: Tensor) -> Features:
    amplitudes = drawn.weights.sqrt().repeat(2)

    def waves(x: Tensor) -> Tensor:
        phases = (x - origin) @ drawn.frequencies.T
        return torch.cat([phases.cos(), phases.sin()], -1) * amplitudes

    return Features(waves)


def nystrom(kernel: gpytorch.kernels.Kernel, x: Tensor, generator: torch.Generator) -> Features:
    """Nyström features, on landmarks chosen among the rows of x and random points around them."""
    around = [on_earth(kernel, nearby(x, _CANDIDATES, reach, generator)) for reach in (0.05, 0.5)]
    candidates = torch.cat([x[:: 1 + len(x) // (2 * _CANDIDATES)], *around])
    chosen = choose_landmarks(kernel, candidates, _LANDMARKS, generator)
    points, factor = candidates[chosen.index], Factor(chosen.lower)
    return Features(lambda query: factor.solve(cross(kernel, points, query)).mT, local=True)


def _per_output(kernel: Coregional, x: Tensor, generator: torch.Generator) -> Features:
    base, mixing = features(kernel.base, x[:, : -kernel.n_outputs], generator), kernel.mixing

    def mixed(query: Tensor) -> Tensor:
        inputs, which = query.tensor_split([-kernel.n_outputs], -1)
        return torch.cat([(base.map(inputs)[..., None] * (which @ mixing)[..., None, :]).flatten(-2), which], -1)

    return Features(mixed, base.local)
