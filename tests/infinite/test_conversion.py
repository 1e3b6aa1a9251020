"""`from_module`, on networks as people write them."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import dkgp
from dkgp.infinite import (
    Attention,
    AvgPool,
    Concat,
    Conv,
    Conv1d,
    Dense,
    Dropout,
    Flatten,
    GlobalAvgPool,
    ReLU,
    Residual,
    Sequential,
    Tanh,
    from_module,
)
from tests.infinite.test_more_layers import NETWORKS
from tests.infinite.test_networks import ARCHITECTURES, IMAGES


class Written(nn.Module):
    def __init__(self, forward, **layers):
        super().__init__()
        self.steps, self.parts = forward, nn.ModuleDict(layers)

    def forward(self, x):
        return self.steps(x, **self.parts)


def resnet(x, stem, first, second, down, head):
    x = stem(x)
    out = second(functional.relu(first(x.relu()), inplace=True))
    out += down(x)
    x = functional.avg_pool2d(torch.tanh(out), 2)
    return head(x.view(x.size(0), -1))


def test_a_hand_written_forward():
    layers = {"stem": nn.Conv2d(1, 4, 3, padding=1), "first": nn.Conv2d(4, 4, 3, 2, 1), "second": nn.Conv2d(4, 4, 1)}
    module = Written(resnet, **layers, down=nn.Conv2d(4, 4, 1, 2, bias=False), head=nn.Linear(16, 2))
    scales = 1.5, 0.2
    main = [ReLU(), Conv(3, 2, 1, *scales), ReLU(), Conv(1, 1, "valid", *scales)]
    block = Residual(main, Conv(1, 2, "valid", 1.5))
    expected = Sequential(Conv(3, 1, "same", *scales), block, Tanh(), AvgPool(2), Flatten(), Dense(*scales))
    assert from_module(module, *scales) == expected


def test_pooling_dropout_and_the_default_networks():
    module = nn.Sequential(nn.Conv2d(2, 3, 2, padding="same"), nn.ReLU(), nn.Dropout(), nn.AdaptiveAvgPool2d(1))
    assert from_module(module.eval(), 1, 0) == Sequential(Conv(2), ReLU(), GlobalAvgPool())
    assert len(from_module(dkgp.models.residual_mlp(3, depth=2)).weighted) == 6
    smooth = from_module(nn.Sequential(nn.Linear(2, 2), nn.Sigmoid(), nn.Linear(2, 1)), 2, 0)
    halved = Sequential(Dense(1), Tanh(), Dense(1)).kernels(IMAGES.flatten(1))[0]  # 2 sigmoid(2x) = 1 + tanh(x)
    torch.testing.assert_close(smooth.kernels(IMAGES.flatten(1))[0], 1 + halved)


def test_a_very_deep_network():
    module = nn.Sequential(*(layer for _ in range(600) for layer in (nn.Linear(1, 1), nn.ReLU())))
    assert len(from_module(module).weighted) == 600


def test_a_convolutional_head_and_a_squeeze():
    body = nn.Sequential(nn.Conv2d(1, 2, 3), nn.AdaptiveAvgPool2d(1), nn.Conv2d(2, 1, 1))
    expected = Sequential(Conv(3, 1, "valid"), GlobalAvgPool(), Dense())
    assert from_module(Written(lambda x, body: body(x).squeeze(), body=body), 1, 0) == expected


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_finite_network_converts_back(name):
    net = ARCHITECTURES[name]
    assert from_module(net.finite((2, 5, 7), 3)) == net


@pytest.mark.parametrize("name", NETWORKS)
def test_a_finite_network_with_sequences_dropout_or_branches_converts_back(name):
    net, x = NETWORKS[name]
    assert from_module(net.finite(x.shape[1:], 3)) == net


def test_scales_and_evaluation_mode_reach_into_the_finite_forms():
    finite = Sequential(Concat([Conv1d(), Dropout()], Attention(2.0, 1.0, 3.0)), Flatten(), Dense()).finite((2, 4), 3)
    expected = Sequential(Concat(Conv1d(weight_std=1.5), Attention(1.5, 0.2, 3.0)), Flatten(), Dense(1.5))
    assert from_module(finite.eval(), 1.5, 0.2) == expected


def text_network(x, short, long, mix, head):
    x = torch.cat([short(x), long(x)], dim=1).relu()
    x = functional.dropout(mix(functional.avg_pool1d(x, 3, 2, 1)), 0.25)
    return head(x.relu().mean(-1))


def test_a_network_on_sequences():
    layers = {"short": nn.Conv1d(2, 4, 3, padding=1), "long": nn.Conv1d(2, 12, 4, padding="same")}
    module = Written(text_network, **layers, mix=nn.Conv1d(16, 4, 3, 2, 1), head=nn.Linear(4, 1))
    branches = Concat([Conv1d(3), ReLU()], [Conv1d(4), ReLU()], widths=(4, 12))
    expected = Sequential(branches, AvgPool(3, 2, 1), Conv1d(3, 2, 1), ReLU(), Dropout(0.25), GlobalAvgPool(), Dense())
    assert from_module(module, 1, 0) == expected
    pooled = nn.Sequential(nn.Conv1d(1, 2, 1), nn.AvgPool1d(2), nn.AdaptiveAvgPool1d(1), nn.Conv1d(2, 1, 1))
    assert from_module(pooled, 1, 0) == Sequential(Conv1d(1, 1, "valid"), AvgPool(2), GlobalAvgPool(), Dense())


def test_a_densely_connected_network_keeps_its_shares():
    def forward(x, stem, first, second, head):
        x = stem(x)
        for layer in first, second:
            x = torch.cat((x, layer(x).relu()), -1)
        return head(x)

    layers = {"stem": nn.Linear(2, 4), "first": nn.Linear(4, 4), "second": nn.Linear(8, 4), "head": nn.Linear(12, 1)}
    new = [Dense(), ReLU()]
    expected = Sequential(Dense(), Concat(None, new), Concat(None, new, widths=(8, 4)), Dense())
    assert from_module(Written(forward, **layers), 1, 0) == expected


LINEAR, CONV1D = nn.Linear(2, 2), nn.Conv1d(2, 2, 3)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Sequential(nn.Conv2d(1, 2, 3), nn.MaxPool2d(2)), "Layer 1 of module, MaxPool2d.*no counterpart"),
        (dkgp.models.residual_cnn((1, 8, 8)), "Layer 1 of module, BatchNorm2d"),
        (nn.Conv2d(2, 2, 3, groups=2), "Conv2d.*groups=2"),
        (nn.AvgPool2d(3, padding=1, count_include_pad=False), "AvgPool2d"),
        (nn.Sequential(nn.Conv2d(1, 2, 3), nn.Dropout2d()), r"Dropout2d.*eval\(\)"),
        (nn.Sequential(nn.Dropout(), LINEAR), "Dropout.*raw input"),
        (nn.Conv1d(2, 2, 3, dilation=2), "Conv1d.*dilation"),
        (nn.Sequential(CONV1D, nn.MaxPool1d(2)), "MaxPool1d"),
        (nn.Sequential(CONV1D, LINEAR), "Linear.*a sequence"),
        (nn.Sequential(LINEAR, CONV1D), "Linear.*a sequence"),
        (nn.Sequential(CONV1D, nn.AvgPool2d(2)), "AvgPool2d.*mix the channels"),
        (nn.Sequential(nn.AvgPool1d(2), nn.Flatten(), LINEAR), "AvgPool1d.*with a Conv1d"),
        (Written(lambda x, a: a(x).mean(-1), a=nn.Conv2d(1, 2, 3)), "call of mean"),
        (
            Written(lambda x, a: a(*[x.transpose(1, 2)] * 3)[0], a=nn.MultiheadAttention(2, 1)),
            "MultiheadAttention, divides its scores by √d.*infinite.Attention",
        ),
        (
            nn.Sequential(LINEAR, nn.TransformerEncoderLayer(2, 1)),
            "Layer 1 of module, TransformerEncoderLayer, divides",
        ),
        (Written(lambda x: functional.scaled_dot_product_attention(x, x, x)), "scaled_dot_product_attention.*√d"),
        (Written(lambda x, a: torch.cat([x, a(x)], 1), a=LINEAR), "call of cat.*raw input"),
        (Written(lambda x, a: torch.cat([(h := a(x)), h.relu()], 2), a=CONV1D), "call of cat.*axis 2"),
        (Written(lambda x, a: torch.cat([(h := a(x)), h.relu()]), a=LINEAR), "call of cat.*axis 0"),
        (Written(lambda x, a: torch.cat([(h := a(x)).mean(2), h.flatten(1)], 1), a=CONV1D), "call of cat.*flattened"),
        (nn.Sequential(LINEAR, nn.ReLU(), LINEAR), "Linear.*used twice"),
        (nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), LINEAR), "Linear.*Flatten the image"),
        (nn.Sequential(LINEAR, nn.ReLU(), nn.Conv2d(1, 2, 3), nn.Flatten()), "Layer 0.*Linear.*an image's rows"),
        (nn.Sequential(LINEAR, nn.ReLU(), nn.AvgPool2d(2), nn.Flatten()), "Layer 0.*Linear.*an image's rows"),
        (nn.Sequential(LINEAR, nn.ReLU(), nn.Tanh()), "Tanh.*no Gaussian limit"),
        (Written(lambda x, a: 2 * a(x), a=LINEAR), "call of mul"),
        (Written(lambda x, a: a(x) + 1, a=LINEAR), "call of add"),
        (Written(lambda x, a: a(x) + a.bias, a=LINEAR), "call of add"),
        (Written(lambda x, a: a(x.relu_()) + x, a=LINEAR), "overwrites"),
        (Written(lambda x, a: (x.clamp_(min=0), a(x))[1], a=LINEAR), "call of clamp_.*never used"),
        (Written(lambda x, a: (a(x), x), a=LINEAR), "one tensor"),
        (Written(lambda x, a: a(x) if x.sum() > 0 else x, a=LINEAR), "cannot be traced"),
    ],
)
def test_what_has_no_counterpart_is_named(module, message):
    with pytest.raises(ValueError, match=message):
        from_module(module)
