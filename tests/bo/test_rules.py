"""Rules, steps, ordered lists and descriptors. Each suggestion is checked by plain Python, apart from the rulebook."""

import itertools
import math

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dkgp
from dkgp import bo
from dkgp.bo import AtMost, Categorical, Forbid, Integer, Linear, OnlyIf, Optimizer, Real, feasibility
from dkgp.bo.descriptors import coordinates
from dkgp.bo.space import Space
from dkgp.exceptions import ExhaustedError

PARTS = dict.fromkeys("abcde", (0, 1))
WHOLE = Linear(dict.fromkeys("abcde", 1), equals=1)
LAB = {"heat": Real(20, 120, step=5), "ligand": ["L1", "L2", "L3"], "a": (0, 1), "b": (0, 1), "c": (0, 1)}
LAB_RULES = [
    Linear({"a": 1, "b": 1, "c": 1}, equals=1),
    Forbid({"ligand": "L2", "heat": (80, 120)}),
    AtMost(2, of=["a", "b", "c"]),
    OnlyIf("b", when={"ligand": "L1"}),
]


def matches(conditions, point):
    def one(wanted, value):
        if isinstance(wanted, tuple):
            return value is not None and wanted[0] <= value <= wanted[1]
        return value in wanted if isinstance(wanted, list) else value == wanted

    return all(one(wanted, point[name]) for name, wanted in conditions.items())


def obeys(rule, point):
    if isinstance(rule, Linear):
        total = sum(weight * (point[name] or 0) for name, weight in rule.coefficients.items())
        return rule.bounds[0] - 1e-9 <= total <= rule.bounds[1] + 1e-9
    if isinstance(rule, AtMost):
        return sum((point[name] or 0) > 0 for name in rule.of) <= rule.count
    if isinstance(rule, OnlyIf):
        return (point[rule.name] is not None) == matches(rule.when, point)
    return not matches(rule.conditions, point)


def loss(point):
    numbers = [value for value in point.values() if isinstance(value, int | float)]
    return sum(math.sin(1 + 2 * i + value / (1 + abs(value))) for i, value in enumerate(numbers))


def campaign(search, f=loss, batches=(10, 3, 1), **options):
    for size in batches:
        points = search.ask(size, **options)
        search.tell(points, list(map(f, points)))
    return [one.point for one in search.history]


CASES = {
    "all kinds": (LAB, LAB_RULES),
    "steps that sum": (dict.fromkeys("abcde", Real(0, 1, step=0.05)), [WHOLE, AtMost(3, of=list("abcde"))]),
    "percent": (
        {"a": (10, 60), "b": Real(0.1, 50, log=True), "c": Integer(0, 80), "d": [0, 5, 12.5], "e": (-5, 5)},
        [Linear(dict.fromkeys("abcde", 1), equals=100), Linear({"a": 1, "b": -2}, low=3, high=9)],
    ),
    "two equalities": (PARTS, [WHOLE, Linear({"a": 1, "b": -2}, equals=0), Linear({"c": 3, "d": 1}, high=0.5)]),
    "a sliver": (PARTS, [Forbid({name: (0, 0.99)}) for name in "abcd"] + [Linear({"a": 1, "e": 1}, equals=1)]),
    "whole numbers": (dict.fromkeys("abc", Integer(0, 400)), [Linear({"a": 17, "b": 31, "c": 53}, equals=3001)]),
    "a chain": (
        {"kind": ["x", "y"], "n": Integer(1, 4), "shape": ["u", "v"], "size": (1, 2)},
        [OnlyIf("size", {"shape": "u"}), OnlyIf("shape", {"n": (2, 3)}), OnlyIf("n", {"kind": "x"})],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_every_suggestion_obeys_every_rule(name):
    space, rules = CASES[name]
    points = campaign(Optimizer(space, rules=rules, random_state=0))
    assert [(rule, point) for rule in rules for point in points if not obeys(rule, point)] == []
    assert len({tuple(point.values()) for point in points}) == len(points)
    assert all(list(point) == list(space) for point in points)
    Optimizer(space, rules=rules).tell(points, [0] * len(points))  # they are all within the space


def test_rules_hold_under_another_surrogate_and_in_minimize():
    search = Optimizer(LAB, dkgp.GPRegressor(hyperparameters="point", max_iter=3), rules=LAB_RULES, random_state=0)
    assert all(obeys(rule, point) for point in campaign(search, batches=(10, 2)) for rule in LAB_RULES)
    found = bo.minimize(
        lambda x: x[0] ** 2 + 3 * x[1] ** 2, [(0, 1)] * 2, 10, 4, 0, rules=[Linear({"x0": 1, "x1": 1}, 1)]
    )
    np.testing.assert_allclose(found.x_iters.sum(1), 1, atol=1e-9)
    np.testing.assert_allclose(found.x, [0.75, 0.25], atol=0.01)


@pytest.mark.slow
def test_a_mixture_reaches_its_constrained_minimum():
    search = Optimizer(PARTS, rules=[WHOLE, Linear({"a": 1, "b": 1}, high=0.5)], random_state=0)
    wanted = np.array([0.4, 0.3, 0.1, 0.1, 0.1])
    campaign(search, lambda p: ((list(p.values()) - wanted) ** 2).sum(), [1] * 25)
    np.testing.assert_allclose(list(search.best.point.values()), [0.3, 0.2, *[0.5 / 3] * 3], atol=0.03)


SMALL = {"kind": ["x", "y", "z"], "n": Integer(-1, 3), "s": Real(0, 1, step=0.25), "v": [0, 2, 5]}
AXES = {"kind": ["x", "y", "z"], "n": [-1, 0, 1, 2, 3], "s": [0, 0.25, 0.5, 0.75, 1], "v": [0, 2, 5]}
CONDITIONS = st.fixed_dictionaries(
    {"kind": st.sampled_from(["x", ["x", "y"], ["x", "y", "z"]])},
    optional={"n": st.sampled_from([(0, 2), (-1, 3), 3]), "s": st.sampled_from([(0.1, 0.75), [0, 1]])},
)
WEIGHTS = st.dictionaries(st.sampled_from(["n", "s", "v"]), st.sampled_from([-2, 1, 4]), min_size=1)
RULES = st.one_of(
    st.builds(Linear, WEIGHTS, equals=st.integers(-3, 12)),
    st.builds(Linear, WEIGHTS, low=st.integers(-3, 12)),
    st.builds(Forbid, CONDITIONS),
    st.builds(AtMost, st.integers(0, 2), st.just(["n", "s", "v"])),
)


@pytest.mark.slow
@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(RULES, min_size=1, max_size=3), st.none() | st.builds(OnlyIf, st.just("v"), CONDITIONS))
def test_the_solver_and_the_search_agree_with_trying_every_point(rules, conditional):
    rules, axes = rules + [conditional] * bool(conditional), AXES | {"v": AXES["v"] + [None] * bool(conditional)}
    every = [dict(zip(axes, row, strict=True)) for row in itertools.product(*axes.values())]
    allowed = [point for point in every if all(obeys(rule, point) for rule in rules)]
    space = Space(SMALL, rules)
    solved = feasibility.nearest_points(space, torch.full((4,), math.nan), space.numbers_of(every[:1]).nan_to_num(0))[
        :, 0
    ]
    assert len(solved) == bool(allowed)
    if not allowed:
        with pytest.raises(ValueError, match="be met"):
            Optimizer(SMALL, rules=rules)
        return
    assert space.points(space.each("codes_of", space.rules.masked(space.each("nearest", solved))))[0] in allowed
    search = Optimizer(SMALL, rules=rules, random_state=0)
    assert all(point in allowed for point in search.ask(min(3, len(allowed))))
    with pytest.raises(ExhaustedError, match=f"of its {len(allowed)} points"):
        search.ask(len(allowed))


def test_a_conflict_is_named_without_its_bystanders():
    clash = [Linear({"a": 1}, low=0.3), Linear({"b": 1}, low=0.3), AtMost(1, of=["a", "b"])]
    with pytest.raises(ValueError, match="cannot all be met") as caught:
        Optimizer(PARTS, rules=[WHOLE, *clash, Forbid({"c": (0, 0.1)})])
    assert all(repr(rule) in str(caught.value) for rule in clash)
    assert "Forbid" not in str(caught.value)
    assert "equals" not in str(caught.value)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Optimizer(LAB, rules=[Forbid({"haet": 20})]), "unknown dimension 'haet'.*Did you mean 'heat'"),
        (lambda: Optimizer(LAB, rules=[Forbid({"ligand": "L4"})]), "'L4' for 'ligand', which must be one of"),
        (lambda: Optimizer(LAB, rules=[Forbid({"heat": (90, 30)})]), "must be a range"),
        (lambda: Optimizer(LAB, rules=[Forbid({"a": [0.2, 0.8]})]), "For a range, give a tuple"),
        (lambda: Optimizer(LAB, rules=[Linear({"ligand": 1}, equals=1)]), "'ligand' is a category"),
        (lambda: Optimizer(LAB, rules=[Linear({"heat": 1}, equals=62)]), "cannot be met"),
        (lambda: Optimizer(LAB, rules=[OnlyIf("a", {"b": (0, 1)}), OnlyIf("b", {"a": 1})]), "depends on itself"),
        (lambda: Optimizer(LAB, rules=[lambda point: True]), "rules must be a list of"),
        (lambda: Optimizer(PARTS, candidates=[[0.5] * 5], rules=[WHOLE]), "among the candidates"),
        (lambda: Optimizer(LAB, rules=LAB_RULES).ask(fixed={"ligand": "L2", "heat": 90}), "Forbid.*with fixed"),
        (lambda: Optimizer(LAB, rules=LAB_RULES).ask(fixed={"ligand": "L2", "b": 0.5}), "OnlyIf.*with fixed"),
        (lambda: Optimizer(LAB).ask(fixed={"heat": 500}), "fixed has 500 for 'heat'"),
        (lambda: Optimizer(LAB).ask(fixed={"het": 50}), "fixed has the unknown name"),
        (lambda: Optimizer(LAB, rules=LAB_RULES).tell([[20, "L1", 1, None, 0]], 1), "no value for 'b'"),
        (lambda: Linear({"a": 1}), "either equals"),
        (lambda: Linear({"a": 1}, low=2, high=1), "Swap"),
        (lambda: AtMost(1, of="ab"), "of must list"),
        (lambda: Real(0, 1, step=2), "step must be"),
        (lambda: Integer(0, 9, step=0.5), "step must be a whole number"),
        (lambda: Categorical(["x", "y"], {"x": [1.0]}), "no row for 'y'"),
        (lambda: Categorical(["x", "y"], pd.DataFrame({"mass": [1, None]}, ["x", "y"])), "'y' in column 'mass'"),
        (lambda: Categorical(["x", "y"], np.eye(3)), "shape"),
    ],
)
def test_bad_rules_and_dimensions_are_refused(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


@pytest.mark.parametrize("fixed", [{"heat": 63.0}, {"ligand": "L3", "a": 0.123}, {"b": 0.25}])
def test_fixed_values_are_kept_exactly(fixed):
    search = Optimizer(LAB, rules=LAB_RULES, random_state=0, n_initial=6)
    points = campaign(search, batches=(2,), fixed=fixed)
    campaign(search, batches=(5,))
    points += search.ask(2, fixed=fixed)
    assert all(point | fixed == point and all(obeys(rule, point) for rule in LAB_RULES) for point in points)


def test_steps_are_round_numbers_and_results_may_lie_between_them():
    search = Optimizer({"x": Real(0.1, 0.95, step=0.1), "n": Integer(2, 7, step=4)}, random_state=0)
    asked = search.ask(18)
    assert sorted(tuple(p.values()) for p in asked) == [(k / 10, n) for k in range(1, 10) for n in (2, 6)]
    search.tell(asked[0] | {"x": asked[0]["x"] + 0.01}, 1.0)
    assert search.pending == asked[1:]


@pytest.mark.parametrize("levels", [[90, 10, 70, 30, 50, 20, 80, 40, 60], [0, *np.logspace(-7, 0, 8)]])
def test_a_list_of_numbers_keeps_its_order(levels):
    ranked = sorted(levels)
    search = Optimizer({"x": levels}, random_state=0)
    search.tell([[x] for x in ranked[::2]], [(i - 3) ** 2 for i in range(0, 9, 2)])
    assert search.ask() == [{"x": ranked[3]}]
    assert search.space == {"x": levels}
    unordered = Optimizer({"x": Categorical(levels)}, random_state=0)
    unordered.tell([[x] for x in ranked[::2]], [(i - 3) ** 2 for i in range(0, 9, 2)])
    assert np.ptp(unordered.predict([[x] for x in ranked[1::2]])[0]) < 1e-9


@pytest.mark.parametrize("columns", [1, 40])
def test_descriptors_predict_levels_that_were_never_tried(columns):
    rng, names = np.random.default_rng(0), [f"L{i}" for i in range(24)]
    size = rng.permutation(24) / 23
    table = pd.DataFrame(1e3 * size[:, None] * rng.normal(size=columns) + rng.normal(size=(24, columns)), names)
    search = Optimizer({"ligand": Categorical(names, table[::-1]), "x": (0, 1)}, random_state=0)
    rows = pd.DataFrame({"ligand": names, "x": rng.uniform(size=24)})
    values = np.sin(3 * size) + 0.3 * rows.x
    search.tell(rows[:16], values[:16])
    assert np.abs(search.predict(rows[16:])[0] - values[16:]).mean() < 0.2 * values.std()


def test_every_form_of_descriptors_is_the_same():
    table = pd.DataFrame({"mass": [3, 1, 2], "polar": [True, False, True]}, ["z", "x", "y"])
    flat = table.reset_index(names="name")
    forms = [table, flat, pl.from_pandas(flat), table.to_dict("index"), {"x": [1, 0], "y": [2, 1]}, [[1, 0], [2, 1]]]
    assert all(Categorical(["x", "y"], form).descriptors == [[1, 0], [2, 1]] for form in forms)
    wide = np.random.default_rng(0).normal(size=(5, 30)) * np.logspace(-5, 5, 30)
    standard = torch.tensor(wide / wide.std(0, ddof=1) / 60**0.5)
    torch.testing.assert_close(torch.pdist(coordinates(wide.tolist(), 4)), torch.pdist(standard))


def test_a_pools_whole_row_is_looked_up(tmp_path):
    pool = pd.DataFrame({"id": [f"=A{i}" for i in range(12)], "a": np.arange(12) / 11, "kind": list("xy") * 6})
    pool["made"], pool["jar"] = pd.Timestamp("2020-02-03"), [range] * 12
    space, rules = {"a": (0, 1), "kind": ["x", "y"]}, [Forbid({"kind": "y", "a": (0, 0.5)})]
    search = Optimizer(space, candidates=pool, rules=rules, random_state=0)
    points = search.ask(9)
    assert all(list(point) == ["a", "kind"] for point in points)
    dkgp.save(search, tmp_path / "search")
    for one in search, dkgp.load(tmp_path / "search"):
        assert {row["id"] for row in one.lookup(points)} == set(pool.id) - {"=A1", "=A3", "=A5"}
        assert one.lookup({"a": 0.18, "kind": "x"}) | {"jar": range} == pool.iloc[2].to_dict()
        with pytest.raises(ValueError, match="not among the candidates"):
            one.lookup({"a": 0.27, "kind": "x"})
