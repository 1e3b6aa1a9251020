"""The empirical neural tangent kernel (NTK) of a finite network."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any, Self

import torch
from torch import Tensor, nn

from dkgp import linalg, networks
from dkgp._checks import check_choice, listing, suggestion
from dkgp.kernels.base import VARIANCE_WIDTH, Columns, Typical, Values
from dkgp.kernels.network import EXPENSIVE, NetworkKernel
from dkgp.kernels.summary import DataSummary
from dkgp.linalg.assembly import assemble
from dkgp.networks.pieces import Piece, merged

# The most numbers that the Jacobian factors of a block of rows may hold, and a tile's temporaries.
_BLOCK_NUMBERS, _TILE_NUMBERS = 2**25, 2**23


class EmpiricalNTK(NetworkKernel):
    """The empirical NTK `J(x) J(x′)ᵀ`, where J is the Jacobian of a network's outputs with respect to its weights.

    Linear, convolutional and normalisation layers give their part from their inputs and output gradients, so no whole
    Jacobian is held. Other weights go through `torch.func`, a block of rows at a time. The network runs in evaluation
    mode on raw inputs, and fitting changes only `variance`. Used alone it runs in its own precision, and in a model in
    float64.

    Args:
        network: A torch module from n inputs to outputs `(n, c)`. It is copied, so later training is not seen.
        outputs: `"mean"` averages the outputs' own kernels. `"full"` gives `(n·c, m·c)`, indexed point · c + output.
        input_shape: The shape that each flat row takes on its way in. An estimator that is given images fills it in.
        weights: The names of the parameters to differentiate by. `None` is those that are not frozen, or all if all
            are.
        variance: The output scale. `None` is 1 alone or with `standardize=False`, and otherwise suits the target.
        columns: The columns to read, by name or by position. `None` is all of them.
        **options: `fixed`, to hold parameters; `<parameter>_prior` and `<parameter>_constraint`. See `Kernel`.
    """

    _tokens: bool | None = None

    def __init__(
        self,
        network: nn.Module,
        outputs: str = "mean",
        *,
        input_shape: Sequence[int] | None = None,
        weights: Sequence[str] | None = None,
        variance: Values = None,
        columns: Columns = None,
        **options: Any,
    ) -> None:
        super().__init__(input_shape, columns, variance=variance, **options)
        if not isinstance(network, nn.Module):
            raise TypeError(f"EmpiricalNTK's network must be a torch.nn.Module, not {network!r}. See also kernels.NTK.")
        check_choice("outputs", outputs, ["mean", "full"])
        known = dict(network.named_parameters())
        if weights is None:
            weights = [name for name, weight in known.items() if weight.requires_grad] or list(known)
        self.outputs, self.weights = outputs, [weights] if isinstance(weights, str) else list(dict.fromkeys(weights))
        if unknown := [name for name in self.weights if name not in known]:
            hint = suggestion(unknown[0], known)
            raise ValueError(f"weights names {unknown[0]!r}, but network has {listing(list(known))}.{hint}")
        if not self.weights:
            raise ValueError("EmpiricalNTK's network has no weights, so its kernel is zero. Pass one that has some.")
        with torch.inference_mode(False):
            self.network = copy.deepcopy(network).eval()
        networks.use_dense_gradients(self.network)
        for weight in self.network.parameters():
            weight.requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        """Set the kernel's training `mode`. The network stays in evaluation mode."""
        super().train(mode).network.eval()
        return self

    def num_outputs_per_input(self, x1: Tensor, x2: Tensor) -> int:
        """Tell GPyTorch how many matrix rows each row of `x1` or `x2` has: c with `outputs="full"`, and otherwise 1."""
        return self._jacobians(self.select(x1)).n_outputs if self.outputs == "full" else 1

    def place(self, data: DataSummary) -> None:
        if self.outputs == "full":
            raise ValueError("A model needs EmpiricalNTK(outputs='mean'); several targets each get their own copy.")
        if self.input_shape is None and not networks.takes_rows(self.network, data.x.shape[1]):
            self.input_shape = data.image

    def typical(self, data: DataSummary, variance: Tensor) -> dict[str, Typical]:
        size = self.entries(data.x[:: 1 + len(data.x) // 64, None], None).mean()
        typical = variance / size if data.standardize and size > 0 else torch.ones_like(variance)
        return {"variance": Typical(typical, VARIANCE_WIDTH)}

    def cost(self, shape: tuple[int, ...]) -> float:
        # Roughly: a matrix costs its two sides, and any other weight its size, for each of some ten outputs.
        weights = [self.network.get_parameter(name) for name in self.weights]
        return max(EXPENSIVE, sum(sum(w.shape) if w.ndim == 2 else w.numel() for w in weights) / 20)

    def identity(self) -> Iterator[str | Tensor]:
        yield from (*super().identity(), repr(self.network), self.outputs, *self.weights)

    def entries(self, x1: Tensor, x2: Tensor | None) -> Tensor:
        jacobians, full = self._jacobians(x1), self.outputs == "full"
        unit, size = jacobians.n_outputs if full else 1, (*x1.shape[:2], (x1 if x2 is None else x2).shape[1])
        if not math.prod(size):
            return x1.new_zeros(size[0], unit * size[1], unit * size[2])
        linalg.require_memory(
            16 * math.prod(size) * unit**2,
            x1.device,
            f"The tangent kernel of {unit * size[1]:,} by {unit * size[2]:,} entries",
            "Use fewer rows, or outputs='mean'.",
        )
        one_row = _cheapest(jacobians(self._inputs(x1[0, :1].detach())))
        held, positions = sum(piece.held for piece in one_row), max(piece.positions for piece in one_row)
        rows, side = max(1, _BLOCK_NUMBERS // held), max(1, math.isqrt(_TILE_NUMBERS) // (positions * unit))

        def pieces_of(x: Tensor) -> Callable[[slice, slice], list[Piece]]:
            def pieces(batch: slice, part: slice) -> list[Piece]:
                own = x[batch, part]
                return [piece.batched(own.shape[:2]) for piece in _cheapest(jacobians(self._inputs(own)))]

            return pieces

        def tile(left: list[Piece], right: list[Piece]) -> list[Tensor]:
            total = reduce(Tensor.add_, (a.gram(b, full) for a, b in zip(left, right, strict=True)))
            return [total.flatten(3).flatten(1, 2) if full else total.div_(jacobians.n_outputs)]

        most = min(rows // max(size[1:]), side**2 // (size[1] * size[2])), min(rows, side), min(rows, side)
        left, right = pieces_of(x1), pieces_of(x1 if x2 is None else x2)
        with torch.autocast(x1.device.type, enabled=False):
            return assemble(left, right, tile, size, most, symmetric=x2 is None, unit=unit)[0].to(x1.dtype)

    def _inputs(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, *self.shape_of(x.shape[-1]))
        if self._tokens is None:
            self._tokens = networks.needs_tokens(self.network, rows.shape[1:])
        return rows.to(torch.long if self._tokens else networks.precision(self.network))

    def _jacobians(self, x: Tensor) -> networks.Jacobians:
        example = self._inputs(x.detach().new_zeros(1, x.shape[-1]))
        try:
            return networks.Jacobians(self.network, self.weights, example)
        except (RuntimeError, IndexError) as error:
            raise ValueError(
                f"EmpiricalNTK's network fails on rows of shape {tuple(example.shape[1:])} and type {example.dtype}: "
                f"{error}. For images, pass flat rows and input_shape=(channels, height, width). In a model the "
                "network runs in float64, so its forward must not cast to another precision."
            ) from error


def _cheapest(pieces: dict[str, Piece]) -> list[Piece]:
    return [piece.cheapest() for piece in merged(pieces.values())]
