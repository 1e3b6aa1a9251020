import torch
from torch import nn

import dkgp
from tests.problems import base


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 3)
        self.register_buffer("mask", torch.tensor([0, 0, -torch.inf]))

    def forward(self, x):
        return (self.layer(x) + self.mask).softmax(-1)


def test_early_stopping_works_on_a_network_with_an_infinite_mask():
    x, y, x_test, y_test = base()
    model = dkgp.DeepKernelRegressor(Masked(), max_iter=40).fit(x, y, validation_data=(x_test, y_test))
    scores = [record["validation_loss"] for record in model.history_ if "validation_loss" in record]
    assert scores
    assert torch.tensor(scores).isfinite().all()
    assert model.network_.mask.tolist() == [0, 0, -torch.inf]
