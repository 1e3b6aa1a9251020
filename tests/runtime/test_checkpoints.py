import time
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from gpytorch.kernels import MaternKernel
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import dkgp
from dkgp.exceptions import ModelFileError
from dkgp.gp.vecchia import VecchiaObjective
from dkgp.runtime.checkpoint import Stage, checkpointing
from dkgp.solvers import sgpr
from dkgp.training import FitContext, Run
from dkgp.training.adamw import AdamW
from tests.problems import base, small_network

X, Y, X_TEST, _ = base(rows=120)
DATA = torch.from_numpy(X), torch.from_numpy(Y)
FEW = {"max_iter": 30, "n_inducing": 12, "batch_size": 32}
FAMILIES = {
    "variational": partial(dkgp.GPRegressor, inference="variational", **FEW),
    "deep": partial(dkgp.DeepKernelRegressor, kernel=dkgp.kernels.RBF(), **FEW),
    "process": partial(dkgp.DeepKernelProcessRegressor, n_draws=2, n_samples=1, **FEW),
    "machine": partial(dkgp.DeepKernelMachineRegressor, stochastic=True, **FEW),
    "laplace": partial(dkgp.LaplaceRegressor, max_iter=30, batch_size=32),
}


class Killed(BaseException):
    pass


@contextmanager
def counting(owner, name, fatal=None):
    """Count the calls of a function, and die in one of them. Nothing gets a chance to tidy up."""
    calls, original = [], getattr(owner, name)

    def counted(*arguments):
        calls.append(1)
        if len(calls) == fatal:
            raise Killed
        return original(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, counted)
        yield calls


def broken_and_unbroken(run, path, owner=AdamW, name="step", share=0.95):
    with counting(owner, name) as whole:
        unbroken = run(None)
    with counting(owner, name, fatal=int(share * len(whole))), pytest.raises(Killed):
        run(path)
    with counting(owner, name) as rest:
        resumed = run(path)
    assert 0 < len(rest) < len(whole) * 0.8
    return resumed, unbroken


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_restarted_fit_ends_like_an_unbroken_one(family, tmp_path):
    def run(path):
        model = FAMILIES[family](checkpoint=path).fit(X, Y)
        return [*model.predict(X_TEST, return_std=True), model.history_.loss]

    resumed, unbroken = broken_and_unbroken(run, tmp_path / "fit")
    np.testing.assert_equal(resumed, unbroken)
    with counting(Run, "record") as steps:
        np.testing.assert_equal(run(tmp_path / "fit"), unbroken)
    assert not steps
    assert [path.name for path in tmp_path.iterdir()] == ["fit"]


@pytest.mark.filterwarnings("ignore:The residuals of neighbouring rows")  # twenty points are too few
def test_a_sparse_pass_goes_on_where_it_was(tmp_path):
    x, y, *_ = base(rows=60_000)

    def run(path):
        return dkgp.GPRegressor(n_inducing=20, max_iter=0, checkpoint=path).fit(x, y).predict(X_TEST, return_std=True)

    np.testing.assert_equal(*broken_and_unbroken(run, tmp_path / "fit", sgpr, "add_outer"))


@pytest.mark.slow
@pytest.mark.parametrize("likelihood", ["gaussian", "poisson"])
@pytest.mark.filterwarnings("ignore:.*each left out")  # Gaussian noise does not suit counts
def test_a_neighbour_fit_goes_on_from_its_last_stage(likelihood, tmp_path):
    t = np.arange(1500.0)[:, None]
    y = np.random.default_rng(0).poisson(np.exp(2 + np.sin(t[:, 0] / 5)))

    def run(path):
        model = dkgp.GPRegressor(inference="vecchia", likelihood=likelihood, checkpoint=path).fit(t, y)
        return [*model.predict(t[:50] + 0.5, return_std=True), model.history_.loss]

    np.testing.assert_equal(*broken_and_unbroken(run, tmp_path / "fit", VecchiaObjective, "loss"))


class Noisy(nn.Module):
    clip = 2.0

    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(
            small_network(2, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), small_network(8, 1)
        ).double()

    def parameter_groups(self):
        return [{"params": list(self.parameters()), "rotate": True}]

    def loss(self, x, y):
        return (self.network(x)[:, 0] - y).square().mean()


@pytest.mark.parametrize("source", ["tensors", "loader", "seeded loader"])
def test_train_keeps_the_optimiser_the_schedule_and_the_random_state(source, tmp_path):
    def run(path):
        generator = torch.Generator().manual_seed(3) if source == "seeded loader" else None
        loader, model = DataLoader(TensorDataset(*DATA), 18, shuffle=True, generator=generator), Noisy()
        data = {"data": DATA, "batch_size": 17} if source == "tensors" else {"data": loader}
        history = dkgp.train(model, **data, max_iter=70, validation_data=(DATA[0][:9], DATA[1][:9]), checkpoint=path)
        return [history.loss, *(value.numpy() for value in model.state_dict().values())]

    np.testing.assert_equal(*broken_and_unbroken(run, tmp_path / "run"))


@pytest.mark.slow
def test_a_budget_counts_the_time_of_earlier_runs(tmp_path):
    class Slow(Noisy):
        def loss(self, x, y):
            time.sleep(0.05)
            return super().loss(x, y)

    run = partial(dkgp.train, data=DATA, batch_size=17, max_time=3, checkpoint=tmp_path / "run")
    with counting(AdamW, "step", fatal=12), pytest.raises(Killed):
        run(Slow())
    history = run(Slow())
    assert history.stopped == "max_time"
    assert history[10]["seconds"] > history[9]["seconds"] > 0.5


def test_a_foreign_or_damaged_checkpoint_is_refused_and_kept(tmp_path):
    path = tmp_path / "fit"
    model = dkgp.GPRegressor(checkpoint=path).fit(X, Y)
    content = path.read_bytes()
    for options, y, message in ({}, Y + 1, "differs in 'data'"), ({"mean": "zero"}, Y, "differs in 'mean'"):
        with pytest.raises(ModelFileError, match=message):
            dkgp.GPRegressor(checkpoint=path, **options).fit(X, y)
    with pytest.raises(ModelFileError, match="differs in 'model'"):
        dkgp.train(Noisy(), DATA, checkpoint=path)
    with pytest.raises(ModelFileError, match="is a checkpoint, not a model"):
        dkgp.load(path)
    assert path.read_bytes() == content
    dkgp.save(model, tmp_path / "model")
    for other, message in (
        (content[:-9], "damaged"),
        (b"", "damaged"),
        ((tmp_path / "model").read_bytes(), "saved model"),
    ):
        path.write_bytes(other)
        with pytest.raises(ModelFileError, match=f"{message}.*left as it is"):
            model.fit(X, Y)
        assert path.read_bytes() == other
    with pytest.raises(FileNotFoundError, match="does not exist"):
        dkgp.GPRegressor(checkpoint=tmp_path / "absent/fit").fit(X, Y)


def test_a_checkpoint_knows_unprinted_settings_and_subsets(tmp_path):
    dkgp.GPRegressor(MaternKernel(2.5), checkpoint=tmp_path / "fit", max_iter=1).fit(X, Y)
    with pytest.raises(ModelFileError, match="differs in 'kernel'"):
        dkgp.GPRegressor(MaternKernel(0.5), checkpoint=tmp_path / "fit", max_iter=1).fit(X, Y)
    first, second = (DataLoader(Subset(TensorDataset(*DATA), rows), 8) for rows in (range(8), range(8, 16)))
    dkgp.train(Noisy(), first, max_iter=1, checkpoint=tmp_path / "run")
    with pytest.raises(ModelFileError, match="differs in 'data'"):
        dkgp.train(Noisy(), second, max_iter=1, checkpoint=tmp_path / "run")
    with pytest.raises(ValueError, match="is a folder"):
        dkgp.train(Noisy(), first, checkpoint=tmp_path)


def test_stages_are_found_by_name_until_one_must_start_afresh(tmp_path):
    def run(names, value):
        context, found = FitContext(), []
        with checkpointing(tmp_path / "fit", dict):
            for name in names:
                with context.stage(name[0]):
                    found.append(context.decide(name[1], lambda name=name: f"{name}{value}"))
            Stage("end").keep({})
        return found

    run(["ax", "bx", "by", "by"], 1)
    assert run(["by", "ax", "by", "bx"], 2) == ["by1", "ax1", "by1", "bx1"]
    assert run(["ax", "cx", "bx"], 3) == ["ax1", "cx3", "bx3"]
