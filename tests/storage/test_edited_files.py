"""Whatever is done to a file, loading gives a model or `ModelFileError`, and a small file takes little memory."""

import copy
import json
import random

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import dkgp
from dkgp.estimators.base import Estimator
from dkgp.exceptions import ModelFileError
from dkgp.storage import file, limits
from tests.problems import base
from tests.releases import examples
from tests.storage.editing import assemble, nodes, parts, places

NAMES = "exact-every-kernel", "sparse", "four-classes", "deep", "wishart", "machine", "laplace", "warped"
ODD = [
    None,
    True,
    0,
    -1,
    3,
    40_000,
    2**40,
    10**30,
    1e308,
    -0.5,
    "",
    "x",
    "<U99999999",
    "9" * 5000,
    [],
    {},
    [[]],
    [10**9],
]
ODD += [{"type": kind} for kind in ("tensor", "object", "module", "same module", "array", "frame")]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, tables = tmp_path_factory.mktemp("files"), examples.tables()
    models = {name: tables[name][0].fit(examples.FRAME[:24], tables[name][1][:24]) for name in NAMES}
    models["images"] = examples.images()["images-deep"].fit(examples.IMAGES[:24], examples.INK[:24])
    for name, model in (models | {"optimizer": examples.optimizer()}).items():
        dkgp.save(model, folder / name)
    return folder


def mutate(rng, header, document, data):
    tree = header if rng.random() < 0.15 else document
    every = [(node, key) for node, key in places(tree) if key not in ("__metadata__", "document", "sha256")]
    (node, key), (other, other_key), action = rng.choice(every), rng.choice(every), rng.random()
    if action < 0.5:
        node[key] = copy.deepcopy(rng.choice(ODD))
    elif action < 0.7:
        node[key] = copy.deepcopy(other[other_key])
    elif action < 0.85:
        del node[key]
    elif data:
        at = rng.randrange(len(data))
        return data[:at] + rng.randbytes(64)[: len(data) - at] + data[at + 64 :]
    return data


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [*NAMES, "images", "optimizer"])
def test_fuzzing_gives_a_model_or_a_refusal(files, name, tmp_path):
    rng, refused = random.Random(name), 0
    for _ in range(40):
        header, document, data = parts(files / name)
        for _ in range(rng.randint(1, 2)):
            data = mutate(rng, header, document, data)
        try:
            assert isinstance(
                dkgp.load(assemble(tmp_path / "m", header, document, data)), Estimator | dkgp.bo.Optimizer
            )
        except ModelFileError:
            refused += 1
    assert refused >= 10
    dkgp.load(assemble(tmp_path / "m", *parts(files / name)))  # so the refusals were not for the checksum


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "class_name", "arguments"),
    [
        ("deep", "torch.Linear", {"in_features": 18_000, "out_features": 18_000}),
        ("images", "torch.Conv2d", {"out_channels": 10**8}),
        ("images", "torch.Conv2d", {"padding": 5000}),
        ("wishart", "WishartLayer", {"n_inducing": 20_000}),
        ("wishart", "OutputLayer", {"n_outputs": 10**8}),
        ("exact-every-kernel", "SpectralMixture", {"n_components": 10**8}),
    ],
)
def test_a_module_that_is_larger_than_its_file(files, name, class_name, arguments, tmp_path):
    header, document, data = parts(files / name)
    for node in nodes(document, class_name):
        node["arguments"] |= arguments
    path = assemble(tmp_path / "m", header, document, data)
    watching = profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True)
    with watching as seen, pytest.raises(ModelFileError, match=r"declares far more|has the padding"):
        dkgp.load(path)
    assert max((event.cpu_memory_usage for event in seen.events()), default=0) < 10**7


@pytest.mark.slow
def test_rows_that_have_no_targets_are_not_factorised(files, tmp_path):
    document, tensors = file.read(files / "warped")
    nodes(document, "ExactPosterior")[0]["state"]["items"]["arguments"]["items"]["x"]["key"] = "many"
    file.write(tmp_path / "m", document, tensors | {"many": torch.zeros(15_000, 9, dtype=torch.float64)})
    with pytest.raises(ModelFileError, match="not those of 15,000 rows"):
        dkgp.load(tmp_path / "m")


@pytest.mark.parametrize(("free", "what"), [(5000, "Reading it"), (500_000, "An exact GP on 400 rows")])
def test_a_sound_file_that_does_not_fit_says_so(free, what, tmp_path, monkeypatch):
    dkgp.save(dkgp.GPRegressor(optimize=False).fit(*base(rows=400)[:2]), tmp_path / "m")
    monkeypatch.setattr("dkgp.linalg.memory._ALWAYS_FITS", 0)
    monkeypatch.setattr("dkgp.linalg.memory.free_memory", lambda _: free)
    with pytest.raises(ModelFileError, match=f"cannot be opened here. {what} needs"):
        dkgp.load(tmp_path / "m")


def doubling(levels):
    """Modules that each call the one before twice."""
    empty = {"type": "module", "class": "torch.Sequential", "arguments": {}, "training": False, "priors": {}}
    twice = ({key: {"type": "same module", "number": i - 1} for key in "01"} if i else {} for i in range(levels))
    return [empty | {"number": i, "children": children} for i, children in enumerate(twice)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("document", "message"),
    [
        ("1.5", "damaged"),
        ('{"type": "float", "value": "2"}', "holds a float"),
        ('{"type": "dict", "items": {}}', "holds a dict"),
        ("{", "damaged"),
        ("[" * 400 + "]" * 400, "nests more than"),
        ("[" * 200_000 + "]" * 200_000, "damaged"),
        (json.dumps(doubling(60)), "modules"),
        (json.dumps({"type": "array", "dtype": "<U50000000", "items": [""] * 50}), "far more values"),
        (json.dumps({"type": "object", "class": "torch.Linear", "state": {"type": "dict", "items": {}}}), "rebuilt"),
    ],
    ids=lambda value: value[:20],
)
def test_an_absurd_document(files, document, message, tmp_path):
    header, _, data = parts(files / "sparse")
    with pytest.raises(ModelFileError, match=message):
        dkgp.load(assemble(tmp_path / "m", header, document, data))


def test_a_tensor_that_is_repeated_without_end(tmp_path):
    file.write(tmp_path / "m", [], {"0": torch.zeros(10**5)})
    header, _, data = parts(tmp_path / "m")
    with pytest.raises(ModelFileError, match="repeats its tensors"):
        dkgp.load(assemble(tmp_path / "m", header, [{"type": "tensor", "key": "0", "trainable": False}] * 10**4, data))


@pytest.mark.parametrize(
    "change", [{"shape": [2**40, 2**40]}, {"shape": [-1]}, {"data_offsets": [0, 2**62]}, {"dtype": "F4"}, {"shape": 1}]
)
def test_bad_shapes_and_offsets(files, change, tmp_path):
    header, document, data = parts(files / "sparse")
    header["1"] |= change
    with pytest.raises(ModelFileError, match="damaged"):
        dkgp.load(assemble(tmp_path / "m", header, document, data))


def test_other_targets_are_noticed(files, tmp_path):
    document, tensors = file.read(files / "exact-every-kernel")
    tensors[nodes(document, "ExactPosterior")[0]["state"]["items"]["arguments"]["items"]["y"]["key"]].mul_(-3)
    file.write(tmp_path / "m", document, tensors)
    with pytest.raises(ModelFileError, match="not as dkgp wrote it"):
        dkgp.load(tmp_path / "m")


@pytest.mark.parametrize(("depth", "opens"), [(limits.DEEPEST - 20, True), (limits.DEEPEST + 1, False)])
def test_what_is_too_deep_to_open_is_not_saved(depth, opens, tmp_path):
    network = nn.Identity()
    for _ in range(depth):
        network = nn.Sequential(network)
    (path := tmp_path / "m").write_text("old")
    if opens:
        dkgp.save(dkgp.DeepKernelRegressor(network), path)
        assert len(list(dkgp.load(path).network.modules())) == depth + 1
    else:
        with pytest.raises(ValueError, match="nests more than"):
            dkgp.save(dkgp.DeepKernelRegressor(network), path)
        assert path.read_text() == "old"
