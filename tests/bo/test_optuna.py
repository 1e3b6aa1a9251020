"""`OptunaSampler` beside Optuna's rules for pruners, threads and failed trials."""

import math
import pickle
import threading

import numpy as np
import optuna
import pytest
from optuna.distributions import FloatDistribution, IntDistribution
from optuna.testing import pytest_samplers
from optuna.trial import TrialState, create_trial

from dkgp.bo import OptunaSampler

LINE = {"x": FloatDistribution(0, 10)}
PLACES = [0.5, 2.0, 4.0, 8.0, 9.5]


def bowl(x):
    return (x - 6.3) ** 2


def started(direction="minimize", **options):
    """A study with five results, whose reports were in other units than their values."""
    study = optuna.create_study(sampler=OptunaSampler(random_state=3, **options), direction=direction)
    for x in PLACES:
        value = bowl(x) * (1 if direction == "minimize" else -1)
        add(study, x, value=value, intermediate_values={0: 100 + value / 50})
    return study


def add(study, x, **trial):
    study.add_trial(create_trial(params={"x": x}, distributions=LINE, **trial))


def suggestion(study):
    return study.ask(LINE).params["x"]


def test_failed_trials_count_as_deleted_unless_they_are_to_be_avoided():
    found = {}
    for avoid in False, True:
        study = started(avoid_failures=avoid)
        for x in 6.0, 6.6:
            add(study, x, state=TrialState.FAIL)
        found[avoid] = suggestion(study)
    blank = started()
    blank.add_trials([create_trial(state=TrialState.FAIL)] * 2)  # a suggestion's seed follows its trial's number
    assert found[False] == suggestion(blank)
    assert 6.0 < found[False] < 6.6
    assert not 5.7 < found[True] < 6.9
    with pytest.raises(ValueError, match="avoid_failures='yes'"):
        OptunaSampler(avoid_failures="yes")


@pytest.mark.parametrize("direction", ["minimize", "maximize"])
def test_a_pruned_trial_counts_with_the_value_that_its_report_suggests(direction):
    sign, pruned, finished = 1 if direction == "minimize" else -1, started(direction), started(direction)
    add(pruned, 6.0, state=TrialState.PRUNED, intermediate_values={0: 100 + sign * 30 / 50})
    add(finished, 6.0, value=sign * 30)
    assert suggestion(pruned) == pytest.approx(suggestion(finished), abs=1e-3)


def test_a_pruned_trial_never_outranks_the_best():
    pruned, finished = started(), started()
    add(pruned, 1.0, state=TrialState.PRUNED, intermediate_values={0: 0})
    add(finished, 1.0, value=bowl(8.0))
    assert suggestion(pruned) == pytest.approx(suggestion(finished), abs=1e-3)


@pytest.mark.parametrize("reports", [{}, {0: math.nan}, {0: math.inf}, {7: 100}])
def test_a_pruned_trial_with_no_telling_report_is_avoided(reports):
    study = started()
    for x in 6.0, 6.6:
        add(study, x, state=TrialState.PRUNED, intermediate_values=reports)
    assert not 5.7 < suggestion(study) < 6.9


@pytest.mark.slow
@pytest.mark.parametrize(
    "pruner", [optuna.pruners.HyperbandPruner(1, 8, 2), optuna.pruners.MedianPruner(2)], ids=["hyperband", "median"]
)
def test_a_study_with_a_pruner_repeats_nothing_and_finds_the_minimum(pruner):
    def objective(trial):
        value = bowl(trial.suggest_float("x", 0, 10)) + (trial.suggest_int("n", 0, 9) - 2) ** 2
        for step in range(5):
            trial.report(value + 3 / (1 + step), step)
            if trial.should_prune():
                raise optuna.TrialPruned
        return value

    study = optuna.create_study(study_name="brackets", sampler=OptunaSampler(random_state=5), pruner=pruner)
    study.optimize(objective, n_trials=20)
    assert study.get_trials(states=[TrialState.PRUNED])
    assert len({tuple(trial.params.values()) for trial in study.trials}) == 20
    assert study.best_value < 0.05


def test_threads_never_share_a_point_even_before_it_is_stored():
    """Each trial has drawn only `a` when the others draw theirs."""
    space, together = {"a": IntDistribution(0, 3), "b": IntDistribution(0, 3)}, threading.Barrier(3, timeout=120)

    def objective(trial):
        a = trial.suggest_int("a", 0, 3)
        together.wait()
        pickle.dumps(study.sampler)
        return (a - 1) ** 2 + trial.suggest_int("b", 0, 3)

    study = optuna.create_study(sampler=OptunaSampler(random_state=0))
    study.add_trial(create_trial(params={"a": 3, "b": 3}, distributions=space, value=7))
    study.optimize(objective, n_trials=15, n_jobs=3)
    assert len({(trial.params["a"], trial.params["b"]) for trial in study.trials}) == 16


def test_copies_of_a_sampler_share_out_the_design_and_see_each_others_trials():
    storage = optuna.storages.InMemoryStorage()
    options = {"study_name": "shared", "storage": storage, "load_if_exists": True}
    studies = [optuna.create_study(sampler=OptunaSampler(random_state=1, n_initial=6), **options) for _ in range(2)]
    add(studies[0], 1.0, value=bowl(1.0))
    for _ in range(4):
        for study, trial in [(study, study.ask(LINE)) for study in studies]:
            study.tell(trial, bowl(trial.params["x"]))
    assert np.diff(sorted(trial.params["x"] for trial in studies[0].trials)).min() > 1e-3


def test_reseeding_parts_two_samplers_with_one_seed():
    studies = [optuna.create_study(sampler=OptunaSampler(random_state=2)) for _ in range(3)]
    studies[2].sampler.reseed_rng()
    first, twin, reseeded = map(suggestion, studies)
    assert first == twin != reseeded


class TestOptunasOwnChecks(pytest_samplers.BasicSamplerTestCase, pytest_samplers.RelativeSamplerTestCase):
    @pytest.fixture
    def sampler(self):
        return lambda: OptunaSampler(random_state=0)
