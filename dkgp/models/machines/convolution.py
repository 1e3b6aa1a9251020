"""The layers of a convolutional deep kernel machine (Milsom, Anson & Aitchison 2023).

Each location of an image is a data point: the blocks are `(n, height, width, M)` and `(n, height, width)`. Inducing
points have no location, and covariances between locations are never held.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d

from dkgp import linalg
from dkgp._checks import as_float64, check_count, check_finite
from dkgp._state import own_generator
from dkgp.gram import Blocks
from dkgp.models.limits import require_layer
from dkgp.models.machines.layers import MachineLayer, check_points
from dkgp.models.processes.layers import jittered

# In standard deviations. Anything further would overflow in float32.
_FARTHEST = 1e6


def _check_window(size: int) -> int:
    if check_count("size", size) % 2 == 0:
        raise ValueError(f"size must be odd, so that a window has a middle, not {size}.")
    return size


def _window_mean(values: Tensor, size: int, stride: int) -> Tensor:
    """Return the mean over each window of `(n, height, width)`, with zeros beyond the edges."""
    down, across = (_windows(side, size, stride, values.dtype, values.device) for side in values.shape[1:])
    return down @ (values @ across.T)


def _windows(side: int, size: int, stride: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The matrix that averages along one side. On a single channel it is much faster than torch's pooling."""
    places = torch.arange(side, device=device)
    return ((places[::stride, None] - places).abs() <= size // 2).to(dtype) / size


class PatchLayer(nn.Module):
    """The input layer for images: the mean products between their patches and learned inducing patches.

    Args:
        patches: Where those start, `(M, channels, size, size)`, in the caller's units. The size is odd.
        center: What to subtract from each channel, or from all.
        scale: What to divide by after that.
    """

    center: Tensor
    scale: Tensor

    def __init__(self, patches: Tensor, center: Any = 0.0, scale: Any = 1.0) -> None:
        super().__init__()
        patches = as_float64("patches", patches).detach()
        if patches.ndim != 4 or patches.shape[2] != patches.shape[3] or not patches.numel():
            raise ValueError(f"patches must be (M, channels, size, size), not {tuple(patches.shape)}.")
        check_finite("patches", patches)
        self.size = _check_window(patches.shape[2])
        for name, given in ("center", center), ("scale", scale):
            values = as_float64(name, given, patches.device).detach().reshape(-1, 1, 1)
            self.register_buffer(name, values.expand(patches.shape[1], 1, 1).clone())
        self.raw_patches = nn.Parameter((patches - self.center) / self.scale)

    @property
    def patches(self) -> Tensor:
        """The inducing patches in the caller's units."""
        return self.center + self.scale * self.raw_patches

    def forward(self, x: Tensor, dtype: torch.dtype = torch.float32) -> Blocks:
        """Return the first Gram blocks.

        Args:
            x: Images `(n, channels, height, width)`, or with one channel `(n, height, width)`.
            dtype: The precision of the data blocks.
        """
        x, flat = x[:, None] if x.ndim == 3 else x, self.raw_patches.flatten(1)
        if x.ndim != 4 or x.shape[1] != len(self.center):
            raise ValueError(f"x must be images (n, {len(self.center)}, height, width), not {tuple(x.shape)}.")
        x = ((x - self.center) / self.scale).clamp(-_FARTHEST, _FARTHEST).to(dtype)
        weight = (self.raw_patches / flat.shape[1]).to(dtype, memory_format=torch.channels_last)
        ti = conv2d(x, weight, padding=self.size // 2)
        t = _window_mean(x.square().mean(1), self.size, 1)
        return Blocks(flat @ flat.T / flat.shape[1], ti.permute(0, 2, 3, 1).contiguous(), t)


class ConvLayer(MachineLayer):
    """Averages over a window, with zero padding.

    Each new inducing point is a patch whose every pixel is a learned mix of the old inducing points.

    Args:
        n_in: The number of inducing points in the layer below.
        n_out: The number of inducing points in this layer.
        size: The window's side, which is odd.
        stride: The step between windows.
    """

    def __init__(self, n_in: int, n_out: int, size: int = 3, stride: int = 1) -> None:
        super().__init__()
        self.n_in, self.n_out = check_count("n_in", n_in), check_count("n_out", n_out)
        self.size, self.stride = _check_window(size), check_count("stride", stride)
        require_layer("ConvLayer", 16 * self.n_in * self.n_out * self.size**2, n_in=n_in, n_out=n_out, size=size)
        self.mixing = nn.Parameter(torch.randn(n_out, size * size * n_in, dtype=torch.float64) / math.sqrt(n_in))

    def forward(self, blocks: Blocks) -> tuple[Blocks, float]:
        _require_locations(self, blocks)
        check_points(self, self.n_in, blocks)
        size, mixing = self.size, self.mixing / self.size**2
        ii = (mixing.view(-1, self.n_in) @ blocks.ii).view_as(mixing) @ self.mixing.T
        weight = mixing.to(blocks.ti).view(self.n_out, size, size, self.n_in).permute(0, 3, 1, 2)
        ti, stride = blocks.ti, self.stride
        if size == 1:  # with a stride and few channels, oneDNN's gradient writes out of bounds (its issue 6035)
            ti, stride = ti[:, ::stride, ::stride].contiguous(), 1
        ti = conv2d(ti.permute(0, 3, 1, 2), weight, stride=stride, padding=size // 2)
        return Blocks(ii, ti.permute(0, 2, 3, 1), _window_mean(blocks.t, size, self.stride)), 0.0


class PoolLayer(MachineLayer):
    """The mean over an image's locations.

    Args:
        independent: Treat what the inducing points miss at different locations as independent. Otherwise the
            image's variance is the mean of its locations', which is cheaper and an upper bound.
    """

    def __init__(self, independent: bool = True) -> None:
        super().__init__()
        self.independent = independent

    def forward(self, blocks: Blocks) -> tuple[Blocks, float]:
        _require_locations(self, blocks)
        ti, t = blocks.ti.flatten(1, 2), blocks.t.flatten(1)
        if not self.independent:
            return Blocks(blocks.ii, ti.mean(1), t.mean(1)), 0.0
        w = linalg.times(ti, linalg.cholesky_and_inverse(jittered(blocks))[1].T.to(ti))
        missed = (t - (w * w).sum(-1)).clamp_min(0)
        return Blocks(blocks.ii, ti.mean(1), w.mean(1).square().sum(-1) + missed.mean(1) / t.shape[1]), 0.0


def _require_locations(layer: nn.Module, blocks: Blocks) -> None:
    if blocks.ti.ndim != 4:
        raise ValueError(f"{type(layer).__name__} needs images. Put it after a PatchLayer, and before the PoolLayer.")


def augmented(images: Tensor, crop: bool, flip: bool) -> Tensor:
    """Shift each image `(n, ..., height, width)` at random by up to an eighth of a side, and mirror it at random.

    Edges repeat into the gap that a shift leaves.
    """
    count, device, generator = len(images), images.device, own_generator(images.device)
    for axis in (-2, -1) if crop or flip else ():
        side = images.shape[axis]
        index = torch.arange(side, device=device).expand(count, side)
        if flip and axis == -1:
            index = torch.where(torch.rand(count, 1, device=device, generator=generator) < 0.5, side - 1 - index, index)
        if crop:
            reach = max(1, side // 8)
            shifts = torch.randint(-reach, reach + 1, (count, 1), device=device, generator=generator)
            index = (index + shifts).clamp(0, side - 1)
        shape = [count, *[1] * (images.ndim - 1)]
        shape[axis] = side
        images = images.gather(axis, index.view(shape).expand_as(images))
    return images
