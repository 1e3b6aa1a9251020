import torch
from torch import nn

import dkgp


class Masked(nn.Module):
    """Chooses between two values, since the mask hides the third."""

    def __init__(self):
        super().__init__()
        self.scores = nn.Parameter(torch.zeros(3))
        self.register_buffer("mask", torch.tensor([0, 0, -torch.inf]))

    def loss(self, y):
        return ((self.scores + self.mask).softmax(0)[0] - y).square().mean()


def test_early_stopping_keeps_what_a_model_with_an_infinite_mask_has_learned():
    model, rows = Masked(), (torch.full((8,), 0.9),)
    history = dkgp.train(model, rows, validation_data=rows, max_iter=100, learning_rate=0.1)
    scores = torch.tensor([record["validation_loss"] for record in history if "validation_loss" in record])
    assert len(scores) > 1
    assert scores.isfinite().all()
    assert model.loss(*rows) < 1e-3
