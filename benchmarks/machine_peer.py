"""The CNN that has a convolutional deep kernel machine's shape: a channel for each inducing point."""

from collections.abc import Sequence

from torch import nn

from dkgp.networks import Residual


def same_shape(channels: int, sizes: Sequence[int], blocks: int, classes: int) -> nn.Sequential:
    """Batch norm stands where the machine has a Gram layer, and a ReLU where it has a kernel."""

    def unit(before: int, after: int, stride: int) -> list[nn.Module]:
        return [nn.ReLU(), nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after)]

    layers, before = [nn.Conv2d(channels, sizes[0], 3, padding=1, bias=False), nn.BatchNorm2d(sizes[0])], sizes[0]
    for stage, size in enumerate(sizes):
        for block in range(blocks):
            stride = 2 if stage and not block else 1
            shortcut = nn.Conv2d(before, size, 1, stride, bias=False) if stride > 1 else None
            layers.append(Residual(nn.Sequential(*unit(before, size, stride), *unit(size, size, 1)), shortcut))
            before = size
    head = nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(before), nn.Linear(before, classes)
    return nn.Sequential(*layers, *head)
