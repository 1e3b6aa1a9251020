"""Files that leave out a network's frozen weights."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import dkgp
from dkgp._state import seeded
from dkgp.exceptions import ModelFileError
from tests.problems import points

X, Y = points(30, 2), points(30, 1, 1)[:, 0]
BASE_BYTES = 4 * 200**2

pytestmark = pytest.mark.filterwarnings("ignore::dkgp.exceptions.AccuracyWarning")


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up = base, nn.Linear(200, 1, bias=False), nn.Linear(1, 200, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def adapted(seed, base_seed=0, dtype=torch.float32, wrap=Adapted):
    """A frozen base, with adapters and a head that are drawn apart from it."""
    with seeded(base_seed):
        first, second = (nn.Linear(width, 200).requires_grad_(False) for width in (2, 200))
    with seeded(seed):
        return nn.Sequential(first, nn.Tanh(), wrap(second), nn.Tanh(), nn.Linear(200, 1)).to(dtype)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "adapters.dkgp"


@pytest.mark.parametrize(("weights", "dtype"), [("all", torch.float32), ("last_layer", torch.bfloat16)])
def test_adapters_come_from_the_file_and_the_base_from_the_caller(weights, dtype, path):
    post = dkgp.linearize(adapted(1, dtype=dtype), (X, Y), weights=weights, structure="diag")
    dkgp.save(post, path, include_frozen=False)
    assert path.stat().st_size < BASE_BYTES / 5
    fresh = adapted(2, dtype=dtype)
    before, loaded = copy.deepcopy(fresh), dkgp.load(path, network=fresh)
    for now, then in zip(fresh.parameters(), before.parameters(), strict=True):
        assert (now.equal(then), now.dtype, now.requires_grad) == (True, dtype, then.requires_grad)
    fresh[0].weight.zero_()
    assert torch.equal(loaded(X).mean, post(X).mean)
    assert torch.equal(loaded(X).std, post(X).std)


def test_a_whole_file_is_the_default_and_remembers_what_was_frozen(path):
    post = dkgp.linearize(adapted(1, wrap=lambda layer: layer), (X, Y), structure="diag")
    dkgp.save(post, path)
    assert path.stat().st_size > BASE_BYTES
    dkgp.save(dkgp.load(path), path, include_frozen=False)
    assert path.stat().st_size < BASE_BYTES / 5
    loaded = dkgp.load(path, network=adapted(2, wrap=lambda layer: layer))
    assert torch.equal(loaded(X).std, post(X).std)
    assert not loaded(X).std.requires_grad


def test_a_missing_or_different_base_is_refused(path):
    dkgp.save(dkgp.linearize(adapted(1), (X, Y), structure="diag"), path, include_frozen=False)
    nudged = adapted(1)
    nudged[2].base.weight[3, 4] += 1e-7
    for supplied, message in [
        ({}, r"saved without the frozen weights.*network=\.\.\."),
        ({"network": adapted(1, base_seed=5)}, "another base.*4 of its 4 frozen tensors differ"),
        ({"network": nudged}, r"1 of its 4 frozen tensors differ \('2.base.weight'\)"),
        ({"network": adapted(1, wrap=lambda layer: layer)}, "lacks 2 of the 4 frozen tensors"),
        ({"network": adapted(1).to("meta")}, "lacks 4 of the 4"),
    ]:
        with pytest.raises(ModelFileError, match=message):
            dkgp.load(path, **supplied)


def test_a_model_with_nothing_frozen_is_refused(path):
    whole = dkgp.linearize(adapted(1).requires_grad_(), (X, Y), weights="last_layer")
    for model in whole, dkgp.GPRegressor():
        with pytest.raises(ValueError, match="include_frozen=False needs a network of yours that had frozen weights"):
            dkgp.save(model, path, include_frozen=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda network: dkgp.LaplaceRegressor(network, structure="diag", max_iter=3),
        lambda network: dkgp.DeepKernelRegressor(network, max_iter=3),
        lambda network: dkgp.DeepKernelRegressor(network.requires_grad_(False), max_iter=3),
        lambda network: dkgp.GPRegressor(dkgp.kernels.DeepKernel(network, dkgp.kernels.RBF()), max_iter=3),
    ],
)
def test_estimators_leave_out_their_backbones(make, path):
    model = make(network := adapted(1)).fit(X.numpy(), Y.numpy())
    dkgp.save(model, path, include_frozen=False)
    assert path.stat().st_size < BASE_BYTES / 2
    loaded = dkgp.load(path, network=adapted(2 if network[-1].weight.requires_grad else 1))
    assert_close(loaded.predict(X.numpy(), return_std=True), model.predict(X.numpy(), return_std=True))
    with pytest.raises(ModelFileError, match="another base"):
        dkgp.load(path, network=adapted(1, base_seed=5))


@pytest.mark.slow
def test_peft_adapters_and_a_head_that_starts_at_random(path):
    with warnings.catch_warnings(action="ignore"):
        transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}

    pretrained = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=9000, **sizes))

    def model(seed):
        with seeded(seed):
            (base := copy.deepcopy(pretrained)).classifier.reset_parameters()
            return peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False))

    batch = {"input_ids": torch.arange(24).view(6, 4), "labels": torch.arange(6) % 2}
    post = dkgp.linearize(model(1), batch, "categorical", prior_precision=1.0)
    dkgp.save(post, path, include_frozen=False)
    assert path.stat().st_size < 4 * 8 * 9000 / 5
    assert_close(dkgp.load(path, network=model(2))(batch).probs, post(batch).probs, rtol=0, atol=1e-6)
