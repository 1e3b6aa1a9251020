"""1-D convolution, attention, dropout and concatenation: against finite networks and closed forms, and in models."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from torch.testing import assert_close

import dkgp
from dkgp import kernels
from dkgp.exceptions import TooLargeError
from dkgp.infinite import (
    Attention,
    AvgPool,
    Concat,
    Conv1d,
    Dense,
    Dropout,
    Erf,
    Flatten,
    GlobalAvgPool,
    LayerNorm,
    ReLU,
    Residual,
    Sequential,
    evaluation,
    predict_trained,
)
from dkgp.infinite.base import Covariance, Walk
from tests.infinite.test_networks import DENSE, check_against_finite, conv, normal


def conv1d(*window):
    return Conv1d(*window, weight_std=1.3, bias_std=0.3)


VECTORS, SEQUENCES, IMAGES = normal(3, 4), normal(3, 2, 6), normal(3, 2, 2, 3)
ATTENTION, DROPOUT = Attention(1.3, 0.3, 1.5), Dropout(0.4)
TRANSFORMER = Residual([LayerNorm(), ATTENTION, DROPOUT]), Residual([LayerNorm(), DENSE, ReLU(), DENSE])
NETWORKS = {
    name: (Sequential(*layers), x)
    for name, (x, *layers) in {
        "conv1d": (SEQUENCES, conv1d(4), ReLU(), AvgPool(2, 1, 1), conv1d(2, 2, "valid"), Erf(), Flatten(), DENSE),
        "attention": (SEQUENCES, ATTENTION, ReLU(), ATTENTION, GlobalAvgPool()),
        "attention on images": (IMAGES, conv(2), ReLU(), ATTENTION, ReLU(), Flatten(), DENSE),
        "dropout": (VECTORS, DENSE, ReLU(), DROPOUT, DENSE, Erf(), DROPOUT, DENSE),
        "dropout on images": (IMAGES, conv(2), ReLU(), DROPOUT, conv(2), ReLU(), GlobalAvgPool(), DENSE),
        "concat": (VECTORS, Concat(None, [DENSE, ReLU()]), DENSE, Concat(None, ReLU(), widths=(1, 3)), DENSE),
        "concat of readouts": (SEQUENCES, conv1d(3), Concat([ReLU(), Flatten()], [Erf(), GlobalAvgPool()]), DENSE),
        "concat in a residual": (VECTORS, DENSE, Residual(Concat([DENSE, ReLU()], DENSE, widths=(3, 1))), DENSE),
        "transformer": (SEQUENCES, Concat(conv1d(2), conv1d(3)), *TRANSFORMER, GlobalAvgPool(), DENSE),
    }.items()
}
each_network = pytest.mark.parametrize(("net", "x"), NETWORKS.values(), ids=NETWORKS)


@pytest.mark.slow
@each_network
def test_wide_finite_networks_have_these_kernels(net, x):
    check_against_finite(net, x)


@pytest.mark.slow
@each_network
def test_derivatives(net, x):
    parts = [part.clone().requires_grad_() for part in x.split(2)]
    assert torch.autograd.gradcheck(net.kernels, parts, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(net.kernels, parts, fast_mode=True)


@each_network
def test_tiles_batches_and_recomputation_change_nothing(net, x, monkeypatch):
    kernel = kernels.NTK(net, x.shape[1:])
    rows = normal(2, 4, x[0].numel())[:, [0, 1, 2, 3, 1]].requires_grad_()

    def results(other):
        matrix = kernel.forward(rows, other)
        return matrix, torch.autograd.grad(matrix, kernel.raw_weight_std, normal(*matrix.shape))

    whole, needs = (results(rows), results(rows[:, 1:3])), kernel._limit(x.shape[1:]).needs
    monkeypatch.setattr(evaluation, "_TILE_BYTES", {"cpu": 8 * 6 * needs.entries})
    monkeypatch.setattr(evaluation, "_RECORD_NUMBERS", 3 * needs.recorded)
    monkeypatch.setattr(evaluation, "_GRAPH_WORK", 9 * needs.work)
    assert_close((results(rows), results(rows[:, 1:3])), whole, atol=1e-6, rtol=1e-6)


@given(
    window=st.tuples(st.integers(1, 4), st.integers(1, 3), st.sampled_from(["same", "valid", 2])),
    readout=st.sampled_from([Flatten(), GlobalAvgPool()]),
)
def test_a_sequence_is_an_image_of_one_row(window, readout):
    (size, stride, padding), tail = window, [ReLU(), readout, DENSE]
    flat = (1, size), (1, stride), padding if isinstance(padding, str) else (0, padding)
    expected = Sequential(AvgPool(*flat), conv(*flat), *tail).kernels(normal(3, 2, 1, 14))
    assert_close(Sequential(AvgPool(*window), conv1d(*window), *tail).kernels(normal(3, 2, 14)), expected)


def test_three_dimensions_are_still_images_for_a_network_with_conv():
    net = Sequential(Concat(None, conv(2)), ATTENTION, AvgPool(2), Flatten(), DENSE)
    assert_close(net.kernels(SEQUENCES), net.kernels(SEQUENCES[:, None]))
    finite = net.finite((2, 6), 4)
    assert_close(finite(SEQUENCES.numpy()), finite(SEQUENCES[:, None]))


def test_attention_on_the_raw_input_is_a_weighted_mean_of_positions():
    features = (SEQUENCES @ (1.5 * SEQUENCES.mT @ SEQUENCES / 2).softmax(-1).mT).flatten(1)
    gram = features @ features.T / 12
    assert_close(Sequential(Attention(score_scale=1.5), Flatten()).kernels(SEQUENCES), (gram, 2 * gram))


@pytest.mark.parametrize("name", ["dropout", "dropout on images", "transformer"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_dropouts_kernel_depends_only_on_the_two_rows(name, dtype):
    net, x = NETWORKS[name]
    x, rows, columns = x.to(dtype), [2, 0, 0], [0, 1, 2, 2]
    expected = tuple(whole[rows][:, columns] for whole in net.kernels(x))
    assert_close(net.kernels(x[rows], x[columns]), expected, atol=0, rtol=1e-3 if dtype == torch.float32 else 1e-7)
    assert_close(
        torch.vmap(kernels.NNGP(net, x.shape[1:]).entries)(*[x.flatten(1)[None, None]] * 2)[0, 0].to(dtype),
        net.kernels(x)[0],
    )


def test_dropout_raises_the_variance_only_of_equal_rows():
    x = torch.tensor([[1.0, 0.0], [1.0, -0.0], [0.0, 1.0], [-1.0, 0.0], [1 + 1e-15, 0.0]], dtype=torch.float64)
    equal = (x[:, None] == x).all(-1)
    assert_close(Sequential(Dense(), Dropout(0.75)).kernels(x)[0], x @ x.T / 2 * (1 + 3 * equal))
    assert_close(Sequential(DENSE, Dropout(0), ReLU()).kernels(x), Sequential(DENSE, ReLU()).kernels(x))


def test_a_walk_that_has_no_inputs_takes_its_rows_to_differ():
    alone, ones = Walk([], False, False, None), torch.ones(1, 1, 1, 1, 1, 3, 3)
    Dropout().propagate(Covariance(ones[..., :1], None, False), alone, False)
    pairs = Walk([], False, False, [(record, record.mT) for record in alone.records])
    assert_close(Dropout().propagate(Covariance(ones, None, False), pairs, False).nngp.squeeze(), 1 + torch.eye(3))


def test_concat_weights_the_branches_kernels():
    branches = [DENSE, ReLU()], [DENSE, Erf(), DENSE]
    first, second = (torch.stack(Sequential(*branch).kernels(VECTORS)) for branch in branches)
    assert_close(torch.stack(Sequential(Concat(*branches, widths=[1, 3])).kernels(VECTORS)), (first + 3 * second) / 4)


def test_a_gp_with_dropout_is_the_dense_solve_whatever_rows_come_together():
    net, x = NETWORKS["dropout"][0], normal(14, 4)
    train, y, query = x[[*range(10), 0]], normal(11, seed=1), x[[12, 0, 13, 5]]
    model = dkgp.GPRegressor(kernels.NNGP(net), mean="zero", noise_variance=0.1, optimize=False, standardize=False)
    mean, covariance = predict_trained(net, train, y, query, "nngp", diag_reg=0.1, diag_reg_absolute=True)
    together = model.fit(train, y).predict(query, return_std=True, latent=True)
    assert np.allclose(together, torch.stack([mean, covariance.diagonal().sqrt()]))
    assert np.allclose(np.hstack([model.predict(row[None], return_std=True, latent=True) for row in query]), together)


@pytest.mark.slow
def test_a_model_of_sequences_fits_its_scales_and_is_saved(tmp_path):
    x, net = normal(90, 2, 6).numpy(), NETWORKS["transformer"][0]
    y = x[:, 0].mean(1) - x[:, 1].mean(1) + 0.05 * normal(90, seed=1).numpy()
    model = dkgp.GPRegressor(kernels.NTK(net), max_iter=10).fit(x[:40], y[:40])
    predicted = model.predict(x[40:])
    assert model.score(x[40:], y[40:]) > 0.85
    assert all(new != old for new, old in zip(model.kernel_.net.weighted, net.weighted, strict=True))
    units = x * [[1e3], [1e-2]] + [[5], [-7]]  # each channel is standardised by itself
    assert np.allclose(clone(model).fit(units[:40], y[:40]).predict(units[40:]), predicted, atol=1e-4)
    dkgp.save(model, tmp_path / "model.dkgp")
    for copy in dkgp.load(tmp_path / "model.dkgp"), pickle.loads(pickle.dumps(model)):
        assert np.allclose(copy.predict(x[40:]), predicted)


@pytest.mark.slow
def test_a_finite_network_is_saved(tmp_path):
    x, finite = normal(8, 2, 6), NETWORKS["transformer"][0].finite((2, 6), 3)
    model = dkgp.GPRegressor(kernels.EmpiricalNTK(finite), optimize=False, noise_variance=0.1).fit(x, x[:, 0, 0])
    dkgp.save(model, tmp_path / "model.dkgp")
    assert np.allclose(dkgp.load(tmp_path / "model.dkgp").predict(SEQUENCES), model.predict(SEQUENCES))


@pytest.mark.parametrize(
    ("layers", "x", "message"),
    [
        ([conv1d(3), Flatten()], VECTORS, r"Layer 0, Conv1d.*gets vectors.*x\[:, None\]"),
        ([conv1d(3), Flatten()], IMAGES, "Layer 0, Conv1d.*cannot take 2 × 3 pixels"),
        ([conv1d(3), conv(3), Flatten()], SEQUENCES, r"Layer 1, Conv\(.*cannot take a sequence"),
        ([conv1d(7, 1, "valid"), Flatten()], SEQUENCES, "window larger.*length 6"),
        ([conv1d(3), AvgPool((1, 2)), Flatten()], SEQUENCES, "Layer 1, AvgPool.*one number"),
        ([conv1d(3)], SEQUENCES, "Add a Flatten"),
        ([DENSE, ATTENTION], VECTORS, "Layer 1, Attention.*gets vectors"),
        ([DROPOUT, DENSE], VECTORS, "Layer 0, Dropout.*raw input"),
        ([Concat(None, DENSE), DROPOUT], VECTORS, "Layer 1, Dropout.*raw input"),
        ([DENSE, DROPOUT, Erf()], VECTORS, "Layer 2, Erf.*no Gaussian limit"),
        ([DENSE, Residual(DROPOUT)], VECTORS, "Layer 1, Residual.*correlated"),
        ([DENSE, Residual(Concat(None, DENSE))], VECTORS, "Layer 1, Residual.*correlated"),
        ([Concat(DENSE, DENSE), ReLU()], VECTORS, "Layer 1, ReLU.*each of its branches"),
        ([Concat(DENSE, ReLU())], VECTORS, r"Layer 0\.branches\.1\.0, ReLU"),
        ([Concat(conv1d(3), conv1d(3, 2)), Flatten()], SEQUENCES, "Layer 0, Concat.*length 6 and .* length 3"),
    ],
)
def test_a_network_without_a_limit_is_refused_by_layer(layers, x, message):
    with pytest.raises(ValueError, match=message):
        Sequential(*layers).kernels(x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Conv1d((3, 3)), "Conv1d's kernel_size must be a whole number, not"),
        (lambda: Dropout(1), "share of units that is dropped"),
        (lambda: Dropout(-0.1), "Dropout's rate"),
        (lambda: Attention(64), "looks like a width"),
        (lambda: Attention(score_scale="sharp"), "Attention's score_scale"),
        (lambda: Concat([DENSE, DENSE]), "two branches or more"),
        (lambda: Concat(DENSE, DENSE, widths=[1]), "one for each branch"),
        (lambda: Concat(DENSE, DENSE, widths=[1, 0]), "Concat's widths"),
        (lambda: Sequential(Concat(DENSE, DENSE)).finite(2, 4), "Add a Dense"),
        (lambda: Sequential(DENSE, Residual(Concat(DENSE, DENSE)), DENSE).finite(2, 1), "unlike numbers of units"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_attention_on_a_very_long_sequence_is_refused_at_once():
    with pytest.raises(TooLargeError, match="Attention"):
        Sequential(ATTENTION, DROPOUT, GlobalAvgPool()).kernels(torch.zeros(1, 1, 1_000_000))
