"""Deep kernels on a dict of padded inputs, under a small network of our own and under Hugging Face's."""

import pickle

import numpy as np
import pytest
import torch
from sklearn.base import clone
from torch import nn

import dkgp

RANDOM = np.random.default_rng(0)
TEXTS = [RANDOM.integers(3, 12, RANDOM.integers(2, 9)).tolist() for _ in range(90)]
Y = np.array([np.mean(np.array(text) > 7) for text in TEXTS]) + RANDOM.normal(0, 0.02, len(TEXTS))
TRAIN, TEST = slice(70), slice(70, None)

pytestmark = pytest.mark.filterwarnings("ignore:The file holds only")


def padded(texts, length=None, left=False, pad=1):
    length = length or max(map(len, texts))
    ids, mask = torch.full((len(texts), length), pad), torch.zeros(len(texts), length, dtype=torch.long)
    for row, text in enumerate(texts):
        own = slice(length - len(text), None) if left else slice(len(text))
        ids[row, own], mask[row, own] = torch.tensor(text), 1
    return {"input_ids": ids, "attention_mask": mask}


class Words(nn.Module):
    """A state for each token, which depends on its position and knows nothing of the mask."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(12, 12), nn.Embedding(40, 12)

    def forward(self, input_ids, attention_mask):
        return {"last_hidden_state": self.words(input_ids) + 0.1 * self.places.weight[: input_ids.shape[1]]}


def assert_blind_to_padding(model):
    wanted = model.predict_dist(padded(TEXTS[TEST])).mean
    for other in padded(TEXTS[TEST], 30), padded(TEXTS[TEST], 13, left=True), padded(TEXTS[TEST], pad=5):
        np.testing.assert_allclose(model.predict_dist(other).mean, wanted, atol=1e-4)
    alone = np.concatenate([model.predict_dist(padded([text])).mean for text in TEXTS[TEST][:4]])
    np.testing.assert_allclose(alone, wanted[:4], atol=1e-4)


@pytest.fixture(scope="module")
def frozen():
    torch.manual_seed(0)
    return dkgp.DeepKernelRegressor(Words().requires_grad_(False)).fit(padded(TEXTS[TRAIN]), Y[TRAIN])


def test_features_are_the_mean_over_each_rows_own_tokens(frozen):
    longer = [*TEXTS[TEST], [3] * 25]  # than any in training
    wanted = [frozen.network(**padded([text]))["last_hidden_state"][0].mean(0) for text in longer]
    found = frozen.kernel_.embed(frozen.encode(padded(longer, 33, left=True)).flatten(1).double())
    np.testing.assert_allclose(found, torch.stack(wanted), atol=1e-6)
    assert frozen.score(padded(TEXTS[TEST]), Y[TEST]) > 0.9
    assert isinstance(frozen.network_, Words)
    assert "'input_ids' (n, length)" in frozen.summary()
    assert_blind_to_padding(frozen)


def test_lists_and_arrays_serve_as_tensors_do(frozen):
    X = padded(TEXTS[TEST])
    for convert in torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.int:
        other = {key: convert(X[key]) for key in reversed(X)}
        np.testing.assert_array_equal(frozen.predict(other), frozen.predict(X))


def test_a_fit_does_not_depend_on_the_padding():
    model = dkgp.DeepKernelRegressor(Words(), max_iter=10, learning_rate=0.05)
    each = [clone(model).fit(X, Y[TRAIN]) for X in (padded(TEXTS[TRAIN]), padded(TEXTS[TRAIN], 20, True, 4))]
    np.testing.assert_allclose(*(one.predict(padded(TEXTS[TEST])) for one in each), atol=1e-6)
    assert not each[0].network_.words.weight.equal(model.network.words.weight)


def test_a_calibrated_classifier_takes_any_length():
    model = dkgp.DeepKernelClassifier(Words(), max_iter=5).fit(padded(TEXTS[TRAIN]), Y[TRAIN] > 0.5)
    assert_blind_to_padding(dkgp.calibrate(model, padded(TEXTS[TEST], 11), Y[TEST] > 0.5))


def test_later_rows_may_have_other_lengths(tmp_path):
    network, X = Words().requires_grad_(False), padded(TEXTS[TEST])
    model = dkgp.DeepKernelRegressor(network).partial_fit(padded(TEXTS[:20]), Y[:20])
    model.partial_fit(padded(TEXTS[20:22], 15), Y[20:22])
    dkgp.save(model, tmp_path / "model.dkgp")
    model = pickle.loads(pickle.dumps(dkgp.load(tmp_path / "model.dkgp", network=Words())))
    model.partial_fit(padded(TEXTS[22:70], 12), Y[22:70])
    np.testing.assert_allclose(model.predict(X), clone(model).fit(padded(TEXTS[:70]), Y[:70]).predict(X), atol=1e-6)


def test_a_warm_start_goes_on_at_another_length():
    model = dkgp.DeepKernelRegressor(Words(), max_iter=10, learning_rate=0.05, warm_start=True)
    first = model.fit(padded(TEXTS[:50]), Y[:50], validation_data=(padded(TEXTS[TEST], 14), Y[TEST])).network_
    second = model.set_params(max_iter=1, learning_rate=1e-9).fit(padded(TEXTS[:70], 12), Y[:70]).network_
    assert not first.words.weight.equal(model.network.words.weight)
    torch.testing.assert_close(second.words.weight, first.words.weight)


def test_bad_inputs_are_named(frozen, tmp_path):
    X, new = padded(TEXTS), dkgp.DeepKernelRegressor(Words())
    with pytest.raises(ValueError, match=r"X\['input_ids'\] has rows of unequal lengths.*padding=True"):
        new.fit({"input_ids": TEXTS}, Y)
    with pytest.raises(ValueError, match="such as labels"):
        new.fit(X | {"labels": Y}, Y)
    with pytest.raises(ValueError, match=r"network gives no features.*truncation=True"):
        new.fit(X | {"input_ids": X["input_ids"] + 100}, Y)
    for other in dkgp.GPRegressor(), dkgp.DeepKernelRegressor():
        with pytest.raises(TypeError, match="only DeepKernelRegressor and DeepKernelClassifier take, with network="):
            other.fit(X, Y)
    for other in X["input_ids"], {"input_ids": X["input_ids"]}:
        with pytest.raises(ValueError, match="was fitted with a dict of 'attention_mask'"):
            frozen.predict(other)
    with pytest.raises(ValueError, match="predict_gradient needs a table"):
        frozen.predict_gradient(X)
    with pytest.raises(ValueError, match="takes a dict of inputs"):
        dkgp.export(frozen, tmp_path / "model.onnx")
    with pytest.raises(TypeError, match="compare cannot split"):
        dkgp.compare({"deep": frozen}, X, Y)


def hugging_face(kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    sizes |= {"vocab_size": 12, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
    if kind == "t5":
        return transformers.T5Model(transformers.T5Config(vocab_size=12, d_model=16, d_kv=8, d_ff=16, num_layers=1))
    if kind == "gpt2":
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    if kind == "roberta":
        return transformers.RobertaForSequenceClassification(transformers.RobertaConfig(**sizes))
    model = transformers.BertModel(transformers.BertConfig(**sizes))
    if kind == "lora":
        peft = pytest.importorskip("peft")
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["query", "value"]))
    return model


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["frozen", "bert", "roberta", "gpt2", "t5", "lora"])
def test_hugging_face_models_need_no_wrapper(kind, tmp_path):
    network = hugging_face(kind).requires_grad_(False) if kind == "frozen" else hugging_face(kind)
    X = pytest.importorskip("transformers").BatchEncoding(padded(TEXTS[TRAIN]))
    model = dkgp.DeepKernelRegressor(network, max_iter=30).fit(X, Y[TRAIN])
    assert model.score(padded(TEXTS[TEST]), Y[TEST]) > 0.6
    assert type(model.network_) is type(network)
    assert_blind_to_padding(model)
    dkgp.save(model, tmp_path / "model.dkgp")
    loaded = dkgp.load(tmp_path / "model.dkgp", network=hugging_face(kind))
    np.testing.assert_allclose(loaded.predict(padded(TEXTS[TEST], 11)), model.predict(padded(TEXTS[TEST])), atol=1e-5)


@pytest.mark.slow
def test_a_matrix_of_tokens_is_masked_by_the_models_padding_token():
    model, X = dkgp.DeepKernelRegressor(hugging_face("bert").requires_grad_(False)), padded(TEXTS)
    wanted = clone(model).fit(X, Y).predict(X)
    np.testing.assert_allclose(model.fit(X["input_ids"], Y).predict(X["input_ids"]), wanted, atol=1e-5)
    with pytest.raises(ValueError, match="network takes tokens"):
        model.fit(X["input_ids"] / 2, Y)


@pytest.mark.slow
def test_a_text_beyond_the_models_positions_is_named():
    model = dkgp.DeepKernelRegressor(hugging_face("bert").requires_grad_(False)).fit(padded(TEXTS, 600), Y)
    with pytest.raises(ValueError, match="a row of 600 tokens, but network takes 512"):
        model.predict(padded([[3] * 600]))


@pytest.mark.slow
def test_a_vision_model_takes_its_processors_dict():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    network = transformers.ViTModel(transformers.ViTConfig(image_size=8, patch_size=4, **sizes)).requires_grad_(False)
    pixels = torch.rand(30, 3, 8, 8)
    for X in {"pixel_values": pixels}, pixels:
        model = dkgp.DeepKernelRegressor(network).fit(X, pixels.mean((1, 2, 3)))
        found = model.kernel_.embed(model.encode(X).flatten(1))
        np.testing.assert_allclose(found, network.eval()(pixels).last_hidden_state.mean(1), atol=1e-5)
