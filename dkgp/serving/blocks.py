"""The whole graph: encoding, and then loops that predict a fixed number of rows at a time.

Fixed shapes let the model's own code be recorded as it is, and they bound the memory whatever the batch.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from dkgp.serving.columns import ROWS, Inputs
from dkgp.serving.graph import DOUBLE, Graph
from dkgp.serving.recorder import record

Predict = Callable[[Tensor], Sequence[Tensor]]

_MOST_ROWS, _LEAST_ROWS, _NUMBERS_AT_ONCE = 64, 8, 2**14
# Rows that are left over go one by one if they fill at most this part of a block, and otherwise in a padded block.
_SINGLY = 8


def block_size(example: Tensor) -> int:
    """Return how many rows like those of `example` are predicted together."""
    return max(_LEAST_ROWS, min(_MOST_ROWS, _NUMBERS_AT_ONCE // example.shape[1:].numel()))


def build(inputs: Inputs, predict: Predict, example: Tensor, names: Sequence[str]) -> Graph:
    """Return the graph from raw inputs to predictions.

    Args:
        inputs: The file's inputs.
        predict: Maps encoded rows to the outputs.
        example: Some encoded rows.
        names: The outputs' names.
    """
    g, size = Graph(), block_size(example)
    rows, refused = inputs.encode(g)
    count = g("Shape", rows, end=1)
    shapes = [one.shape[1:] for one in predict(example[:2])]
    blocks = g("Div", g("Add", count, size - 1 - size // _SINGLY), size)
    covered = g("Min", g("Mul", blocks, size), count)

    def loop(height: int, trips: str, start: str | int, length: str) -> list[str]:
        """Predict `length` rows from `start`, `height` at a time. The last row pads the last block."""
        body, step = g.loop_body()
        places = body("Add", body("Add", body("Mul", step, height), start), list(range(height)))
        block = body("Gather", rows, body("Min", places, body("Sub", count, 1)))
        sample = example[torch.arange(height) % len(example)]
        results = record(body, predict, sample, body.reshape(block, sample.shape))
        for result, shape in zip(results, shapes, strict=True):
            body.output(result, DOUBLE, [height, *shape])
        stacks = g.several(len(names), "Loop", g.reshape(trips, []), True, body=body)
        return [g("Slice", g("Reshape", one, [-1, *s]), [0], length) for one, s in zip(stacks, shapes, strict=True)]

    rest = g("Sub", count, covered)
    together, singly = loop(size, blocks, 0, covered), loop(1, rest, covered, rest)
    for name, shape, *parts in zip(names, shapes, together, singly, strict=True):
        mask = g("Reshape", refused, [-1, *[1] * len(shape)])
        g.output(g("Where", mask, torch.nan, g("Concat", *parts, axis=0)), DOUBLE, [ROWS, *shape], name)
    return g
