"""Optuna's `GPSampler` and BayBE on the problems of `campaigns.py`, which reads their results from a file.

python benchmarks/campaign_peers.py {GPSampler,BayBE} [--seeds N]

Results on file are kept, so a run that was cut off goes on. It needs no dkgp.
"""

import argparse
import json
import warnings
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

import campaign_problems as problems
import numpy as np
import pandas as pd
import torch
from common import RESULTS


def _study(seed: int, n_initial: int, direction: str = "minimize") -> Any:
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.GPSampler(seed=seed, n_startup_trials=n_initial)
    return optuna.create_study(sampler=sampler, direction=direction)


def optuna_box(function: Callable[[np.ndarray], float], width: int, n_initial: int, n_calls: int, seed: int) -> float:
    """The least value that `GPSampler` finds in the unit cube."""
    study = _study(seed, n_initial)
    study.optimize(
        lambda trial: function(np.array([trial.suggest_float(f"x{i}", 0, 1) for i in range(width)])), n_calls
    )
    return study.best_value


def optuna_arylation(seed: int) -> list[float]:
    """It takes no descriptors. A condition is searched by its place in the order."""
    frame, study, yields = problems.arylation()[0], _study(seed, 10, "maximize"), []
    while len(yields) < problems.CHECKPOINTS[-1]:
        batch = []
        for _ in range(problems.BATCH):
            trial = study.ask()
            point = {name: trial.suggest_categorical(name, sorted(set(frame[name]))) for name in problems.REAGENTS}
            point |= {name: sorted(set(frame[name]))[trial.suggest_int(name, 0, 2)] for name in problems.CONDITIONS}
            batch.append((trial, problems.yield_of(point)))
        for trial, value in batch:
            study.tell(trial, value)
            yields.append(value)
    return problems.best_so_far(yields)


def optuna_pool(name: str, seed: int) -> int:
    """It takes no pool, so each suggestion is replaced by the nearest untried row, and that row is told."""
    import optuna

    settings, values, is_top = problems.pool(name)
    rows, study = (
        ((settings - settings.min()) / (settings.max() - settings.min())).to_numpy(),
        _study(seed, 2, "maximize"),
    )
    box, tried = {f"x{i}": optuna.distributions.FloatDistribution(0, 1) for i in range(rows.shape[1])}, []
    while not (tried and is_top[tried[-1]]):
        trial = study.ask(box)
        gaps = np.linalg.norm(rows - [trial.params[key] for key in box], axis=1)
        gaps[tried] = np.inf
        tried.append(row := int(gaps.argmin()))
        study.tell(trial, state=optuna.trial.TrialState.FAIL)
        params = dict(zip(box, rows[row].tolist(), strict=True))
        study.add_trial(optuna.trial.create_trial(params=params, distributions=box, value=values[row]))
    return len(tried)


def optuna_mixture(seed: int) -> float:
    """The parts are divided by their sum, and the limits are outcome constraints."""

    def objective(trial: Any) -> float:
        x = np.array([trial.suggest_float(name, 1e-9, 1) for name in problems.PARTS])
        for i, (weights, bound) in enumerate(problems.MIXTURE_LIMITS):
            trial.set_constraint(str(i), x @ weights / x.sum() - bound)
        return problems.blend(x / x.sum())

    (study := _study(seed, 10)).optimize(objective, problems.MIXTURE_CALLS)
    return study.best_value - problems.least_blend()


def _campaign(space: Any, seed: int, minimize: bool = False) -> Any:
    import baybe
    from baybe.targets import NumericalTarget

    baybe.active_settings.random_seed = seed
    return baybe.Campaign(space, NumericalTarget("value", minimize=minimize).to_objective())


def baybe_arylation(seed: int) -> list[float]:
    """With the same descriptors, and its own defaults."""
    from baybe.parameters import CustomDiscreteParameter, NumericalDiscreteParameter
    from baybe.searchspace import SearchSpace

    (frame, descriptors, _), yields = problems.arylation(), []
    parameters = [
        CustomDiscreteParameter(name, table.loc[:, table.nunique() > 1]) for name, table in descriptors.items()
    ]
    parameters += [NumericalDiscreteParameter(name, sorted(set(frame[name])), 0) for name in problems.CONDITIONS]
    campaign = _campaign(SearchSpace.from_product(parameters), seed)
    while len(yields) < problems.CHECKPOINTS[-1]:
        batch = campaign.recommend(problems.BATCH)
        batch["value"] = [problems.yield_of(point) for point in batch.to_dict("records")]
        campaign.add_measurements(batch)
        yields += batch["value"].tolist()
    return problems.best_so_far(yields)


def baybe_pool(name: str, seed: int) -> int:
    """From two random rows."""
    from baybe.searchspace import SubspaceDiscrete

    settings, values, is_top = problems.pool(name)
    campaign = _campaign(SubspaceDiscrete.from_dataframe(settings).to_searchspace(), seed)
    campaign.allow_recommending_already_measured = False
    places, tried = {tuple(row): i for i, row in enumerate(settings.to_numpy())}, []
    while not is_top[tried].any():
        batch = campaign.recommend(1 if tried else 2)
        tried += (rows := [places[tuple(row)] for row in batch[settings.columns].to_numpy()])
        campaign.add_measurements(batch.assign(value=values[rows]))
    return int(is_top[tried].argmax()) + 1


def baybe_mixture(seed: int) -> float:
    """From ten random points."""
    from baybe.constraints import ContinuousLinearConstraint
    from baybe.parameters import NumericalContinuousParameter
    from baybe.searchspace import SearchSpace

    rules = [ContinuousLinearConstraint(problems.PARTS, "=", [1] * 5, 1)]
    rules += [ContinuousLinearConstraint(problems.PARTS, "<=", *limit) for limit in problems.MIXTURE_LIMITS]
    space = SearchSpace.from_product([NumericalContinuousParameter(name, (0, 1)) for name in problems.PARTS], rules)
    campaign, values = _campaign(space, seed, minimize=True), []
    while len(values) < problems.MIXTURE_CALLS:
        batch: pd.DataFrame = campaign.recommend(1 if values else 10)
        values += (new := [problems.blend(x) for x in batch[problems.PARTS].to_numpy()])
        campaign.add_measurements(batch.assign(value=new), numerical_measurements_must_be_within_tolerance=False)
    return min(values) - problems.least_blend()


def _sparse(seed: int) -> float:
    sizes = problems.SPARSE_WIDTH, problems.SPARSE_INITIAL, problems.SPARSE_CALLS
    return optuna_box(partial(problems.sparse, seed=seed), *sizes, seed)


PEERS: dict[str, dict[str, Callable[[int], Any]]] = {
    "GPSampler": {
        "arylation": optuna_arylation,
        **{name: partial(optuna_pool, name) for name in problems.POOLS},
        "mixture": optuna_mixture,
        "sparse": _sparse,
        **{
            f"{name}, {calls} calls": partial(optuna_box, function, width, max(5, 2 * width), calls)
            for name, (function, width, _) in problems.SMOOTH.items()
            for calls in (problems.TRANSFER_CALLS, problems.COSTLY_CALLS)
        },
    },
    "BayBE": {
        "arylation": baybe_arylation,
        **{name: partial(baybe_pool, name) for name in problems.POOLS},
        "mixture": baybe_mixture,
    },
}


def on_file(peer: str) -> dict[str, Any]:
    """A peer's version, and for each problem a list of its results by seed."""
    path = RESULTS / f"peer_{peer.lower()}.json"
    return json.loads(path.read_text()) if path.exists() else {}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--only", nargs="+", help="the problems to run")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    found = on_file(arguments.peer) | {"version": version("baybe" if arguments.peer == "BayBE" else "optuna")}
    for problem, run in PEERS[arguments.peer].items():
        results = found.setdefault(problem, [])
        while len(results) < arguments.seeds and problem in (arguments.only or [problem]):
            results.append(run(len(results)))
            print(problem, len(results), results[-1], flush=True)
            (RESULTS / f"peer_{arguments.peer.lower()}.json").write_text(json.dumps(found) + "\n")
