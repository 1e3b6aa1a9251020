"""Calls from several threads lose nothing, and dkgp's random numbers and everyone else's stay apart."""

import copy
import pickle
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import gpytorch
import numpy as np
import pytest
import torch
from sklearn.base import clone
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, TensorDataset

import dkgp
from dkgp import bo, kernels
from dkgp._state import seeded, shared
from dkgp._warnings import silenced
from tests.problems import base, blots, points

X, Y, X_TEST, Y_TEST = base(rows=40)
IMAGES, INK = blots()


@pytest.fixture(autouse=True)
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    yield
    sys.setswitchinterval(interval)


def together(function, items, workers=4):
    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(function, items))


@contextmanager
def another_thread_drawing():
    """Afterwards, that thread must have had exactly the numbers of its own seed."""
    done, draws = threading.Event(), []

    def draw():
        while not done.wait(0.0005):
            draws.append(torch.rand((), dtype=torch.float64).item())

    with torch.random.fork_rng():
        torch.manual_seed(123)
        (thread := threading.Thread(target=draw)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()
        draws.append(torch.rand((), dtype=torch.float64).item())
    own = torch.Generator().manual_seed(123)
    assert draws == [torch.rand((), dtype=torch.float64, generator=own).item() for _ in draws]


class Noisy(nn.Module):
    def forward(self, x):
        return x + 0.1 * torch.randn_like(x) if self.training else x


def network(*middle, outputs=3):
    with seeded(0):
        return nn.Sequential(nn.Linear(2, 8), *middle, nn.Tanh(), nn.Linear(8, outputs))


FEW = {"max_iter": 4, "n_inducing": 6}
FITS = {
    "exact": (dkgp.GPRegressor(max_iter=4), X, Y),
    "random features": (dkgp.GPRegressor(gpytorch.kernels.RFFKernel(8), max_iter=4), X, Y),
    "sparse": (dkgp.GPRegressor(**FEW), X, Y),
    "vecchia": (dkgp.GPRegressor(n_neighbors=5, max_iter=4), X, Y),
    "iterative": (dkgp.GPRegressor(inference="iterative", max_iter=2), X, Y),
    "classes": (dkgp.GPClassifier(**FEW), X, np.digitize(Y, [0, 1])),
    "deep": (dkgp.DeepKernelRegressor(max_iter=4), X, Y),
    "dropout": (dkgp.DeepKernelRegressor(network(nn.Dropout(0.3)), max_iter=4), X, Y),
    "own layer": (dkgp.DeepKernelClassifier(network(Noisy()), **FEW), X, Y > 0),
    "lazy": (dkgp.DeepKernelRegressor(nn.Sequential(nn.LazyLinear(3)), max_iter=4), X, Y),
    "wishart": (dkgp.DeepKernelProcessRegressor(n_draws=2, **FEW), X, Y),
    "inverse wishart": (dkgp.DeepKernelProcessClassifier(prior="inverse_wishart", n_draws=2, **FEW), X, Y > 0),
    "machine": (dkgp.DeepKernelMachineRegressor(regularization=1, stochastic=True, **FEW), X, Y),
    "resnet": (dkgp.DeepKernelMachineRegressor(architecture="resnet", depth=2, n_inducing=3, max_iter=2), IMAGES, INK),
    "laplace": (dkgp.LaplaceRegressor(max_iter=4), X, Y),
    "laplace dropout": (dkgp.LaplaceRegressor(network(nn.Dropout(0.3), outputs=1), max_iter=4), X, Y),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning", "ignore:The file holds only")
@pytest.mark.filterwarnings("ignore:Training left the machine")  # four steps may do so
@pytest.mark.parametrize("name", FITS)
def test_a_fit_repeats_and_disturbs_nobody(name, tmp_path):
    model, x, y = FITS[name]

    def fit(_=None):
        fitted = clone(model).set_params(random_state=5).fit(x, y)
        dist = fitted.partial_fit(x[:2], y[:2]).predict_dist(x[:5])
        dkgp.save(fitted, tmp_path / "model.dkgp")
        return dist.mean, dist.std, fitted.sample_y(x[:5])

    alone, numpy_state = fit(), pickle.dumps(np.random.get_state())
    with another_thread_drawing():
        for found in together(fit, range(2)):
            np.testing.assert_equal(found, alone)
        dkgp.load(tmp_path / "model.dkgp", **({"network": model.network} if name in ("own layer", "lazy") else {}))
    assert pickle.dumps(np.random.get_state()) == numpy_state


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"directions": ["minimize"] * 2}, {"candidates": X_TEST[:30]}])
def test_a_search_repeats_and_disturbs_nobody(options):
    def search(_=None):
        optimizer = bo.Optimizer({"a": (0, 1), "b": (0, 1)}, random_state=1, n_initial=6, **options)
        first = optimizer.ask(6)
        values = [[p["a"] ** 2 + p["b"], (p["a"] - 1) ** 2][: len(optimizer.directions)] for p in first]
        optimizer.tell(first, values)
        return optimizer.ask(2)

    alone, show = search(), warnings.showwarning
    with another_thread_drawing():
        assert together(search, range(2)) == [alone] * 2
    assert warnings.showwarning is show


@pytest.mark.slow
def test_a_search_with_nothing_feasible_leaves_the_global_generator_alone():
    surrogate, before = dkgp.DeepKernelProcessRegressor(n_draws=2, **FEW), torch.get_rng_state()
    optimizer = bo.Optimizer({"a": (0, 1)}, surrogate, n_constraints=1, random_state=0)
    optimizer.tell([{"a": a} for a in X[:8, 0]], Y[:8], 5 + Y[8:16])
    assert len(optimizer.ask(2)) == 2
    assert torch.get_rng_state().equal(before)


DRAWS = {
    "constructors": lambda x: torch.cat(
        [w.flatten() for m in (nn.Conv1d(2, 2, 2), nn.GRU(2, 2)) for w in m.parameters()]
    ),
    "embedding": lambda x: nn.Embedding(3, 2).weight,
    "initialisers": lambda x: nn.init.orthogonal_(x[0, 0, 0].clone()) + nn.init.trunc_normal_(x[0, 0, 0].clone()),
    "like": lambda x: torch.rand_like(x) + torch.randn_like(x, dtype=torch.float32),
    "distributions": lambda x: (
        torch.distributions.Beta(x.exp(), 1).rsample() + torch.distributions.Normal(x, 1).sample()
    ),
    "choices": lambda x: torch.randperm(9) + torch.randint(5, (9,)) + x.flatten().exp().multinomial(9),
    "dropout": lambda x: nn.Dropout(0.4)(x.mT) + functional.dropout(x.mT.clone(), 0.2, inplace=True),
    "channels": lambda x: nn.Dropout3d()(x) + nn.Dropout3d()(x[0]) + nn.Dropout2d()(x[0]),
    "one dimension": lambda x: nn.Dropout1d()(x[0, 0]) + nn.Dropout1d()(x[0, 0, 0]),
    "no dropout": lambda x: nn.TransformerEncoderLayer(4, 2, 4, 0.0)(x[0, 0].float()) + nn.Dropout().eval()(x[0, 0]),
    "attention": lambda x: nn.TransformerEncoderLayer(4, 2, 4, 0.5)(x[0, 0].float()),
    "fused attention": lambda x: functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
    "recurrent": lambda x: nn.LSTM(4, 2, 2, dropout=0.5)(x[0, 0].float())[0],
    "others": lambda x: nn.AlphaDropout()(x) + nn.RReLU()(x) + functional.gumbel_softmax(x),
    "pooling": lambda x: nn.FractionalMaxPool2d(1, 2)(x[0]),
}
_TAKE_NO_GENERATOR = {"attention", "fused attention", "recurrent", "others", "pooling"}


@pytest.mark.parametrize("name", DRAWS)
def test_seeded_draws_are_those_of_the_global_seed(name, monkeypatch):
    x = points(2 * 3 * 2 * 5, 4).view(2, 3, 2, 5, 4)
    with torch.random.fork_rng():
        torch.manual_seed(7)
        expected = DRAWS[name](x), torch.rand(2)
    before = torch.get_rng_state()
    if name not in _TAKE_NO_GENERATOR:
        monkeypatch.delattr(torch, "set_rng_state")
    with seeded(7):
        found = DRAWS[name](x), torch.rand(2)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert torch.get_rng_state().equal(before)


class Model(nn.Module):
    def __init__(self, run=lambda net, x: net(x), convert=lambda net: net):
        super().__init__()
        self.net, self.run = convert(network(nn.Dropout(0.5), outputs=1).double()), run

    def loss(self, x, y):
        return (self.run(self.net, x)[:, 0] - y).square().mean()


@pytest.mark.parametrize(
    "options",
    [
        {"run": lambda net, x: checkpoint(net, x, use_reentrant=False)},
        {"run": lambda net, x: checkpoint(net, x.requires_grad_(), use_reentrant=True)},
        {"convert": torch.jit.script},
    ],
    ids=["recomputed", "reentrant", "script"],
)
def test_hidden_draws_train_as_plain_ones_do(options):
    """Dropout that is recomputed with another mask would give wrong gradients."""
    data, models, before = (torch.tensor(X), torch.tensor(Y)), [Model(), Model(**options)], torch.get_rng_state()
    plain, hidden = (dkgp.train(model, data, batch_size=8, max_iter=6, random_state=3).loss for model in models)
    np.testing.assert_allclose(hidden, plain, rtol=1e-9)
    assert torch.get_rng_state().equal(before)


def test_a_shuffling_loader_repeats_and_disturbs_nobody():
    def train(_=None):
        loader = DataLoader(TensorDataset(torch.tensor(X), torch.tensor(Y)), batch_size=16, shuffle=True)
        history = dkgp.train(model := Model(), loader, max_iter=8)
        return history.loss, dkgp.linearize(model.net, loader, "gaussian")(X_TEST[:3]).std.tolist()

    alone = train()
    with another_thread_drawing():
        assert together(train, range(2)) == [alone] * 2


class Augmented(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.rand(2, dtype=torch.float64), 0.0


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_a_loaders_workers_draw_different_numbers():
    seen = []
    model = Model(lambda net, x: seen.append(x[0, 0].item()) or net(x))
    dkgp.train(model, DataLoader(Augmented(), num_workers=2, multiprocessing_context="fork"), max_iter=4)
    assert len(set(seen)) == 4


@pytest.mark.parametrize("fitted", [True, False])
def test_rows_from_several_threads_are_all_held_and_every_save_is_whole(fitted, tmp_path):
    model = dkgp.GPRegressor(kernels.RBF(0.3, fixed="lengthscale"), noise_variance=0.01, max_iter=3)
    model = model.fit(X, Y) if fitted else model

    def add(i):
        dkgp.save(model.partial_fit(X_TEST[10 * i : 10 * i + 10], Y_TEST[10 * i : 10 * i + 10]), tmp_path / "m")
        loaded = dkgp.load(tmp_path / "m")
        assert loaded._record.n_rows == loaded.posterior_.n_rows

    together(add, range(12))
    expected = np.sort(np.concatenate([Y if fitted else [], Y_TEST[:120]]))
    for one in model, dkgp.load(tmp_path / "m"), copy.deepcopy(model):
        np.testing.assert_array_equal(np.sort(one.posterior_._processes[0].y), expected)


def test_labels_from_several_threads_are_all_held():
    model = dkgp.GPClassifier(**FEW).fit(X, Y > 0)
    together(lambda i: model.partial_fit(X_TEST[i : i + 1], Y_TEST[i : i + 1] > 0), range(12))
    assert len(model.posterior_._processes[0].points) == 12


def test_workers_share_a_search(tmp_path):
    optimizer = bo.Optimizer(
        {"a": (0, 1), "b": bo.Integer(0, 9)}, dkgp.GPRegressor(hyperparameters="point", max_iter=3), random_state=0
    )

    def work(i):
        (point,) = optimizer.ask()
        if i % 4 == 1:
            optimizer.cancel([point])
        elif i % 4:
            optimizer.tell(point, point["a"] + point["b"])
        dkgp.save(optimizer, tmp_path / "search.dkgp")
        return point

    asked = together(work, range(12))
    for one in optimizer, dkgp.load(tmp_path / "search.dkgp"):
        assert sorted(map(str, one.pending)) == sorted(map(str, asked[::4]))
        assert sorted(str(told.point) for told in one.history) == sorted(map(str, asked[2::4] + asked[3::4]))


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.power = nn.Parameter(torch.ones(8))

    def forward(self, x):
        return (x * self.power.square()).sin()


def test_one_laplace_posterior_serves_several_threads():
    """Its Jacobians swap weights in a module, and switch off fused attention for the whole process."""
    posterior = dkgp.linearize(network(Gain(), outputs=1), (torch.tensor(X), torch.tensor(Y)), "gaussian")
    expected = posterior(X_TEST[:4]).std
    assert all(found.equal(expected) for found in together(lambda _: posterior(X_TEST[:4]).std, range(24)))
    assert torch.backends.cuda.flash_sdp_enabled()


def test_a_shared_setting_is_undone_by_the_last_to_leave():
    events = []

    @shared
    @contextmanager
    def setting():
        events.append("set")
        yield
        events.append("undone")

    first, second = setting(), setting()
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert events == ["set"]
    second.__exit__(None, None, None)
    assert events == ["set", "undone"]


def test_only_the_silenced_thread_loses_its_warnings():
    with warnings.catch_warnings(record=True, action="always") as caught:
        filters = list(warnings.filters)
        with silenced():
            warnings.warn("dropped", stacklevel=1)
            with warnings.catch_warnings(action="always"):
                warnings.warn("forced", stacklevel=1)
            together(lambda text: warnings.warn(text, stacklevel=1), ["kept"])
        assert warnings.filters == filters
    assert [str(one.message) for one in caught] == ["kept"]
