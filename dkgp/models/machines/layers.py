"""The layers of a deep kernel machine that treat each data point by itself (Yang et al. 2023; Milsom et al. 2024).

Each maps the blocks of one matrix to those of the next. Inducing blocks are always float64.
"""

import itertools
import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import gpytorch
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from dkgp import linalg
from dkgp._checks import check_choice, check_count
from dkgp.gram import Blocks
from dkgp.gram.wishart import normal
from dkgp.kernels.gram_form import layer_kernel, leaves, on_blocks
from dkgp.models.limits import require_layer
from dkgp.models.processes.layers import identity, jittered, log_diagonal

DIVERGENCES = ["exact", "taylor"]
# Stochastic kernel regularisation: the inducing points for each random feature, and what is added to the diagonal.
_POINTS_PER_FEATURE, _SKR_DIAGONAL = 4, 0.1
_MOMENTUM = 0.2
# Decorrelation measures this many rows, and leaves the features this many times the data's prior variance.
_MEASURED_ROWS, _GAIN = 1200, 20.0


class MachineLayer(nn.Module):
    """The base of a machine's layers, for writing your own. It maps the blocks of one Gram matrix to those of the next.

    Blocks are a named tuple: `ii` between the inducing points `(M, M)`, in float64; `ti` between the data and those
    `(..., M)`; and `t` of each data point with itself `(...)`. `blocks._replace(...)` makes new ones.
    """

    def forward(self, blocks: Blocks) -> tuple[Blocks, Tensor | float]:
        """Map `blocks` to the next layer's, and return those with what this layer adds to the loss."""
        raise NotImplementedError


def run(layers: Sequence[MachineLayer] | nn.ModuleList, blocks: Blocks) -> tuple[Blocks, Tensor | float]:
    """Return the blocks after all the layers, and the sum of their penalties."""
    total: Tensor | float = 0.0
    for layer in layers:
        blocks, penalty = layer(blocks)
        total = total + penalty
    return blocks, total


def check_layers(name: str, layers: Any) -> nn.ModuleList:
    """Require a list of a machine's layers."""
    if not isinstance(layers, Sequence) or not all(isinstance(layer, MachineLayer) for layer in layers):
        raise TypeError(
            f"{name} must be a list of a machine's layers, such as KernelLayer and GramLayer, not {layers!r}."
        )
    return nn.ModuleList(layers)


def check_points(layer: nn.Module, expected: int, blocks: Blocks) -> None:
    """Require that the layer below has that many inducing points."""
    if len(blocks.ii) != expected:
        raise ValueError(
            f"{type(layer).__name__} expects {expected} inducing points, but the layer below has {len(blocks.ii)}. "
            "Only a ConvLayer changes their number."
        )


def check_regularization(value: Any) -> float:
    """Require a number from 0 to infinity."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"regularization must be a number, or one for each hidden layer, not {value!r}.")
    if not float(value) >= 0:
        raise ValueError(f"regularization must be 0 or more, not {value}. For the NNGP limit, pass float('inf').")
    return float(value)


class KernelLayer(MachineLayer):
    """A kernel at each entry: a machine's nonlinearity.

    Args:
        kernel: Any kernel with a Gram form; RBF by default. It is copied.
    """

    def __init__(self, kernel: gpytorch.kernels.Kernel | None = None) -> None:
        super().__init__()
        self.kernel = layer_kernel(kernel)
        if len(parts := leaves(self.kernel)) == 1:  # it would only trade off against the next lengthscale
            parts[0].raw_variance.requires_grad_(False)

    def forward(self, blocks: Blocks) -> tuple[Blocks, float]:
        return on_blocks(self.kernel, blocks), 0.0


class NormLayer(MachineLayer):
    """Gives the inducing points and the data each a mean squared length of 1, times a learned factor.

    Training measures the batch. Evaluation uses a running mean of that, so a prediction does not depend on its batch.
    """

    running: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.raw_gains = nn.Parameter(torch.zeros(2, dtype=torch.float64))
        self.register_buffer("running", torch.zeros((), dtype=torch.float64))

    def factors(self, inducing: Tensor, data: Tensor) -> Tensor:
        """Return the two factors `(2,)` on the features, given the `inducing` and `data` rows' squared lengths."""
        size = self.running
        if self.training:
            size = data.mean().double()
            self.running = torch.where(self.running > 0, self.running.lerp(size.detach(), _MOMENTUM), size.detach())
        return self.raw_gains.exp() * torch.stack([inducing.mean(), torch.where(size > 0, size, 1.0)]).rsqrt()

    def forward(self, blocks: Blocks) -> tuple[Blocks, float]:
        a, b = self.factors(blocks.ii.diagonal(), blocks.t)
        return Blocks(blocks.ii * (a * a), blocks.ti * (a * b), blocks.t * (b * b)), 0.0


class Update(NamedTuple):
    """What a Gram layer does, as matrices `(M, M)`. With k a point's row of K_ti, its new features are `k @ mix`.

    Attributes:
        whiten: L⁻ᵀ, where L Lᵀ = K_ii.
        mix: K_ii⁻¹ R.
        root: R, where R Rᵀ = G_ii.
    """

    whiten: Tensor
    mix: Tensor
    root: Tensor


class GramLayer(MachineLayer):
    """Replaces the inducing block K_ii by a learned G_ii, and gives the data the blocks that follow from that.

    It adds `regularization` · KL(N(0, G_ii) ‖ N(0, K_ii)) to the loss, and starts at G = K. It learns the triangular
    Y in G_ii = L Y Yᵀ Lᵀ, so that G follows K as the layers below change.

    Args:
        n_inducing: The number of inducing points, M.
        regularization: The weight λ. At infinity the layer changes nothing.
        divergence: `"exact"`, or `"taylor"` for the second-order term ‖R⁻¹ K R⁻ᵀ − I‖² / 4, where G = R Rᵀ.
        stochastic: Stochastic kernel regularisation. Training passes on a Wishart draw of mean G and M / 4 degrees
            of freedom; in training and after, 0.1 is added to the diagonal.
        decorrelate: Learn Y relative to a factor that decorrelates the data's features, much as batch norm would,
            and so start there. It is measured on each batch in training, and is a running mean after. A deep stack
            otherwise starts with nearly constant features, and learns very slowly.
        normalize: End with a `NormLayer`, which is cheaper here than as a layer of its own.
    """

    norm: NormLayer | None
    moment: Tensor

    def __init__(
        self,
        n_inducing: int,
        regularization: float = 1.0,
        *,
        divergence: str = "exact",
        stochastic: bool = False,
        decorrelate: bool = False,
        normalize: bool = False,
    ) -> None:
        super().__init__()
        check_choice("divergence", divergence, DIVERGENCES)
        self.n_inducing = check_count("n_inducing", n_inducing)
        self.regularization = check_regularization(regularization)
        require_layer("GramLayer", 12 * self.n_inducing**2, n_inducing=n_inducing)
        self.divergence, self.stochastic = divergence, stochastic
        self.register_module("norm", NormLayer() if normalize else None)
        self.raw_factor = nn.Parameter(torch.zeros(n_inducing, n_inducing).double(), math.isfinite(regularization))

        self.decorrelate = decorrelate and math.isfinite(regularization)
        self.register_buffer("moment", torch.zeros_like(self.raw_factor) if self.decorrelate else None)

    def penalty(self, factor: Tensor) -> Tensor | float:
        """Return λ times the KL divergence, given the triangular `factor` Y `(M, M)`."""
        if self.regularization in (0, math.inf):
            return 0.0
        if self.divergence == "taylor":
            inverse = torch.linalg.solve_triangular(factor, identity(factor), upper=False)
            return self.regularization / 4 * (inverse @ inverse.T - identity(factor)).square().sum()
        return self.regularization * ((factor.square().sum() - len(factor)) / 2 - log_diagonal(factor))

    def _decorrelation(self, blocks: Blocks, inverse: Tensor) -> Tensor:
        """Return a lower triangular P that evens out the second moments of w P, except along their weak directions."""
        moment, size = self.moment, self.n_inducing
        if self.training:
            rows = blocks.ti.reshape(-1, size)
            locations, least = blocks.t[0].numel(), 1 + len(rows) // _MEASURED_ROWS
            stride = next(step for step in itertools.count(least) if math.gcd(step, locations) == 1)
            w = linalg.times(rows[::stride], inverse.T.to(rows))
            moment = (w.T @ w).double() / len(w)
            typical = (1.0001 * moment.trace() - w.mean(0).double().square().sum()) / size
            prior = blocks.t.mean() + 1e-6 * blocks.ii.diagonal().mean()
            moment = (moment + (typical + 1e-8 * prior) * identity(moment)) * (size / _GAIN / prior)
            self.moment = self.moment.lerp(moment.detach(), torch.where(self.moment[0, 0] > 0, _MOMENTUM, 1.0).double())
        else:
            moment = torch.where(moment[0, 0] > 0, moment, identity(moment))
        return linalg.cholesky_and_inverse(moment.flip(0, 1))[1].T.flip(0, 1)

    def update(self, blocks: Blocks) -> tuple[Update, Tensor | float]:
        """Return the matrices that take a kernel's `blocks` to this layer's, and the penalty."""
        check_points(self, self.n_inducing, blocks)
        lower, inverse, _ = linalg.cholesky_and_inverse(jittered(blocks))
        factor = self.raw_factor.tril().diagonal_scatter(self.raw_factor.diagonal().exp())
        factor = self._decorrelation(blocks, inverse) @ factor if self.decorrelate else factor
        penalty = self.penalty(factor)
        root = lower @ factor
        if self.stochastic:
            if self.training:
                count = math.ceil(len(root) / _POINTS_PER_FEATURE)
                root = root @ normal(len(root), count, like=root) / math.sqrt(count)
            root = linalg.cholesky(root @ root.T + _SKR_DIAGONAL * identity(root))[0]
            factor = inverse @ root
        return Update(inverse.T, inverse.T @ factor, root), penalty

    def forward(self, blocks: Blocks) -> tuple[Blocks, Tensor | float]:
        (whiten, mix, root), penalty = self.update(blocks)
        ii, t = root @ root.T, _Lengths.apply(blocks.t, blocks.ti, whiten, mix)
        if self.norm is not None:
            a, b = self.norm.factors(ii.diagonal(), t)
            ii, root, t = ii * (a * a), root * (a * b), t * (b * b)
        return Blocks(ii, linalg.times(blocks.ti, (mix @ root.T).to(blocks.ti)), t), penalty


class _Lengths(torch.autograd.Function):
    """t − ‖k A‖² + ‖k B‖² for each row k. The first difference is never negative, except by rounding."""

    @staticmethod
    def forward(ctx: Any, t: Tensor, rows: Tensor, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(rows, a, b)
        old, new = (torch.linalg.vector_norm(linalg.times(rows, one.to(rows)), dim=-1).square_() for one in (a, b))
        return (t - old).clamp_min_(0).add_(new)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        rows, a, b = ctx.saved_tensors
        flat = rows.reshape(-1, len(a))
        scaled = flat * (2 * grad).reshape(-1, 1)
        moment = (flat.T @ scaled).to(a)
        return grad, linalg.times(scaled, (b @ b.T - a @ a.T).to(rows)).view(rows.shape), -moment @ a, moment @ b


class SkipLayer(MachineLayer):
    """The mean of two branches' blocks, which is what adding their independent features gives.

    Args:
        main: The main branch's layers.
        shortcut: The other branch's layers, if any. Where `main` has a stride or changes the inducing points, use a
            1×1 `ConvLayer`.
    """

    def __init__(self, main: Sequence[MachineLayer], shortcut: Sequence[MachineLayer] = ()) -> None:
        super().__init__()
        self.main, self.shortcut = check_layers("main", main), check_layers("shortcut", shortcut)

    def forward(self, blocks: Blocks) -> tuple[Blocks, Tensor | float]:
        (main, one), (shortcut, other) = run(self.main, blocks), run(self.shortcut, blocks)
        if main.ti.shape != shortcut.ti.shape:
            raise ValueError(
                f"SkipLayer's branches give shapes {tuple(main.ti.shape[1:])} and {tuple(shortcut.ti.shape[1:])}. "
                "Give the shortcut a 1×1 ConvLayer with the main branch's stride and inducing points."
            )
        return Blocks(*((a + b).mul_(0.5) for a, b in zip(main, shortcut, strict=True))), one + other
