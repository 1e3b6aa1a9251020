"""Self-attention in the form that has a closed limit (Hron, Bahri, Sohl-Dickstein & Novak 2020)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dkgp.infinite.base import Covariance, Draw, Finite, Signal, Walk, keep_number
from dkgp.infinite.layers import Dense, Weighted
from dkgp.infinite.windows import require_image

# The positions for which the products of matrices cost as much, in each entry, as a ReLU does.
_POSITIONS_PER_STEP = 32


@dataclass(frozen=True)
class Attention(Weighted):
    """Global self-attention over the positions of a sequence, or the pixels of an image.

    It is `Dense(weight_std, bias_std)` of `softmax(score_scale · K Kᵀ / d) V`, where the keys K and the values V are
    `Dense()` maps of the input to d channels. The queries are the keys, and the scores are divided by d and not by √d.
    They then tend to the input's own covariances, so all heads are alike. It has no positional encoding and no mask.

    Args:
        weight_std: The scale of the output's weights.
        bias_std: The scale of the output's biases. With 0 the layer has none.
        score_scale: Multiplies the scores. With 0 all positions count equally, and with more the attention is sharper.
    """

    weight_std: float = 1.0
    bias_std: float = 0.0
    score_scale: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        keep_number(self, "score_scale", "not negative")

    def output(self, signal: Signal, place: str) -> Signal:
        return Signal(require_image(self, signal, place), True, True, True, True)

    def needs_crossed(self, later: bool) -> bool:
        return True

    def propagate(self, state: Covariance, walk: Walk, later: bool) -> Covariance:
        height, _, width = state.nngp.shape[:3]
        walk.work += (2 + height * width / _POSITIONS_PER_STEP) * (height * width) ** 2
        sides = walk.recorded(lambda: (self.score_scale * _by_position(state.nngp)).softmax(1)[None, None, None])
        left, right = sides[0][0, 0, 0, ..., 0], sides[1][0, 0, 0, ..., 0, :]

        def attended(values: Tensor) -> Tensor:
            half = torch.einsum("ipbr,pqbrc->iqbrc", left, _by_position(values))
            if not later:
                return (half * right[..., None, :]).sum(1).unflatten(0, (height, 1, width, 1)).contiguous()
            whole = torch.einsum("jqbc,iqbrc->ijbrc", right, half)
            return whole.unflatten(1, (height, width)).unflatten(0, (height, width)).transpose(1, 2).contiguous()

        # The values' weights add their share to the NTK. That of the keys' weights vanishes with the width.
        ntk = None if not walk.tangent else state.nngp if state.ntk is None else state.nngp + state.ntk
        return self._mix(Covariance(state.nngp, ntk, later).map(attended), walk, 1)

    def build(self, x: Tensor, width: int, draw: Draw) -> nn.Module:
        return self._build_last(x, width, width, draw)

    def _build_last(self, x: Tensor, width: int, outputs: int, draw: Draw) -> nn.Module:
        keys, values = (Dense().build(x, width, draw) for _ in range(2))
        return FiniteAttention(
            self, keys, values, Dense(self.weight_std, self.bias_std).build(values(x), outputs, draw)
        )


def _by_position(values: Tensor) -> Tensor:
    """Covariances `(h, h′, w, w′, ...)` as `(h w, h′ w′, ...)`."""
    return values.transpose(1, 2).flatten(2, 3).flatten(0, 1)


class FiniteAttention(Finite):
    """`Attention` at finite width, with one head."""

    layer: Attention

    def __init__(self, layer: Attention, keys: nn.Module, values: nn.Module, output: nn.Module) -> None:
        super().__init__(layer)
        self.keys, self.values, self.output = keys, values, output

    def forward(self, x: Tensor) -> Tensor:
        keys, values = self.keys(x).flatten(2), self.values(x)
        weights = (keys.mT @ keys * (self.layer.score_scale / keys.shape[1])).softmax(-1)
        return self.output((values.flatten(2) @ weights.mT).reshape(values.shape))
