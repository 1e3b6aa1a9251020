"""A campaign that people edit: `sync`, `set_space`, and saving all of it."""

import copy
import io
import math
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

import dkgp
from dkgp import bo

SPACE = {
    "heat": bo.Real(20, 120, step=5),
    "ligand": bo.Categorical(["=L1", "L2", "Ж3"], [[1.0], [2.0], [4.0]]),
    "dose": [0.1, 0.2, 0.3],
    "time": bo.Real(1, 9),
}
RULES = [bo.OnlyIf("time", when={"ligand": ["=L1", "L2"]}), bo.Forbid({"ligand": "L2", "heat": (100, 120)})]


def campaign(named=True):
    """It has a failure, a missing measurement, a known noise, a rounded point and two pending ones."""
    goals = {"yield": "maximize", "pH": bo.Target(7)}
    search = bo.Optimizer(SPACE, None, goals if named else list(goals.values()), 1, random_state=0, rules=RULES)
    points = [point | {"time": point["time"] and round(point["time"], 1)} for point in search.ask(11)]
    values = [None, [math.inf, 7], [3, None]] + [[p["heat"] / 3, 5 + 9 * p["dose"]] for p in points[3:9]]
    search.tell(points[:8], values[:8], [p["dose"] - 0.25 for p in points[:8]])
    search.tell(points[8], values[8], -1, 0.01)
    return search


def state(search):
    return repr(search.history), search.pending, copy.copy(search).ask()


def through_csv(frame, **options):
    return dkgp.read_csv(io.BytesIO(frame.to_csv(index=False, **options).encode("utf-8-sig")))


FORMS = {
    "as it is": lambda frame: frame,
    "polars": pl.from_pandas,
    "records": lambda frame: frame.to_dict("records"),
    "pandas' reader": lambda frame: pd.read_csv(io.StringIO(frame.to_csv())),
    "a European file": lambda frame: through_csv(frame, sep=";", decimal=","),
    "text": lambda frame: pd.read_csv(io.StringIO(frame.to_csv()), dtype=str, keep_default_na=False),
    "guarded labels": lambda frame: frame.replace("=L1", "'=L1").rename(columns={"heat": " heat "}),
}


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_syncing_its_own_frame_changes_nothing(form, named):
    search = campaign(named)
    before = state(search)
    assert len(before[1]) == 2
    for pending in None, True, False:
        search.sync(FORMS[form](search.to_frame(pending)))
        assert (repr(search.history), search.pending) == before[:2]
    assert state(search) == before


def test_unfinished_corrected_and_deleted_rows(tmp_path):
    search = campaign()
    sheet, (first, _) = search.to_frame(), search.pending
    assert sheet.failed.tolist() == [True, True] + [False] * 9
    sheet.loc[9, ["yield", "pH", "constraint_0"]] = 500, 7, -1
    sheet.loc[3, "failed"], sheet.loc[4, ["yield", "pH"]], sheet.loc[5, "heat"] = True, np.nan, 300
    sheet.drop(index=[0, 10]).assign(note="=1+1").to_csv(tmp_path / "sheet.csv", index=False)
    search.sync(tmp_path / "sheet.csv")
    assert [one.failed for one in search.history] == [True, False, True] + [False] * 5
    assert [point["heat"] for point in search.pending] == [sheet.heat[4]]
    assert search.history[3].point["heat"] == 300
    assert [one.point for one in search.best] == [pytest.approx(first)]
    assert all(20 <= point["heat"] <= 120 for point in search.ask(2))


def test_a_correction_reaches_the_surrogate():
    x = np.linspace(0, 1, 9)
    for surrogate in None, dkgp.GPRegressor(hyperparameters="point"):
        search = bo.Optimizer({"x": (0, 1)}, surrogate, random_state=0)
        for center in 0.2, 0.8:
            search.sync(pd.DataFrame({"x": x, "value": (x - center) ** 2}))
            assert search.ask()[0]["x"] == pytest.approx(center, abs=0.03)


def test_a_deleted_row_may_be_suggested_again():
    search = bo.Optimizer({"x": (0, 1)}, candidates=[[0.111], [0.555], [0.999]], random_state=0)
    sheet = pd.DataFrame(search.ask(3)).round(2).assign(value=1.0)
    search.sync(sheet)
    with pytest.raises(dkgp.exceptions.ExhaustedError):
        search.ask()
    search.sync(sheet[sheet.x != 0.11])
    assert search.ask() == [{"x": 0.111}]


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("heat", "hot", "has 'hot', but must be a number"),
        ("heat", None, "is empty"),
        ("yield", "<5", "has '<5', but must be a number"),
        ("ligand", "L22", "has 'L22'.*set_space.*Did you mean 'L2'"),
        ("failed", "perhaps", "has 'perhaps'"),
        ("noise_variance_pH", -1, "has -1"),
    ],
)
@pytest.mark.parametrize("form", ["as it is", "a European file"])
def test_a_bad_cell_is_named_and_changes_nothing(column, cell, message, form):
    search = campaign()
    before, sheet = (repr(search.history), search.pending), search.to_frame().astype(object)
    sheet.loc[3, "yield"], sheet.loc[6, column] = 1.5, cell
    sheet = (
        sheet.map(lambda one: str(one).replace(".", ",") if isinstance(one, float) and one == one else one)
        if form != "as it is"
        else sheet
    )
    with pytest.raises(ValueError, match=rf"Row 6 .*line 8.*column '{column}', {message}"):
        search.sync(sheet if form == "as it is" else through_csv(sheet, sep=";"))
    assert (repr(search.history), search.pending) == before


def test_a_missing_column_is_named():
    search = campaign()
    with pytest.raises(ValueError, match=r"no column 'yield'.*Did you mean 'Yield'"):
        search.sync(search.to_frame().rename(columns={"yield": "Yield"}))


def test_a_first_sheet_has_no_results(tmp_path):
    search = bo.Optimizer(SPACE, directions={"yield": "maximize"}, rules=RULES, random_state=0)
    asked = search.ask(4, fixed={"ligand": "Ж3"})
    search.to_frame().to_csv(tmp_path / "sheet.csv", index=False)
    search.sync(tmp_path / "sheet.csv")
    assert (search.history, search.pending) == ([], asked)


@pytest.mark.parametrize("surrogate", [None, dkgp.GPRegressor(hyperparameters="point")])
def test_results_outside_a_new_space_still_inform_it(surrogate, tmp_path):
    search, x = bo.Optimizer({"x": (0, 10), "kind": ["u", "v"]}, surrogate, random_state=0), [0, 1, 2, 3, 7, 8, 9, 10]
    search.tell([[one, "uv"[i % 2]] for i, one in enumerate(x)], [(one - 4.5) ** 2 for one in x])
    (waiting,) = search.ask(fixed={"x": 9.5, "kind": "v"})
    search.set_space({"x": (3.5, 6.5), "kind": ["w", "u"]})
    dkgp.save(search, tmp_path / "search")
    search = dkgp.load(tmp_path / "search")
    search.sync(search.to_frame(True))
    assert [one.point["x"] for one in search.history] == x
    assert search.recommend() is None
    mean, std = search.predict({"x": 4.5, "kind": "u"})
    assert abs(mean) < min(2 * std, 0.2 * 30.25)  # the truth is 0, and the results reach 30.25
    search.tell(waiting, 25.0)
    assert search.pending == []
    assert search.ask(fixed={"kind": "u"})[0]["x"] == pytest.approx(4.5, abs=0.5)


def test_dimensions_come_and_go():
    search = campaign()
    before = repr(search.history)
    search.set_space({"stir": (0, 5), "heat": (0, 50), "dose": [0.2, 0.4]}, rules=[])
    assert all(list(one.point) == ["stir", "heat", "dose"] and one.point["stir"] is None for one in search.history)
    search.sync(search.to_frame())
    assert search.ask()[0]["dose"] in (0.2, 0.4)
    search.set_space(SPACE, RULES)
    assert repr(search.history) == before


def test_a_pool_follows_the_space():
    search = bo.Optimizer({"x": (0, 9)}, candidates=pd.DataFrame({"x": range(10), "lot": [1, 2] * 5}), random_state=0)
    search.set_space({"x": (0, 3), "lot": [2]})
    assert sorted(point["x"] for point in search.ask(2)) == [1, 3]
    search.set_space({"x": (0, 9)})
    assert len(search.ask(8)) == 8


@pytest.mark.parametrize(
    ("space", "rules", "message"),
    [
        ({"heat": (0, 1)}, None, "unknown dimension"),
        (SPACE | {"ligand": (0, 1)}, [], "An earlier point has '.*' for 'ligand'"),
        (SPACE, [bo.Forbid({"heat": (0, 200)})], "cannot be met"),
    ],
)
def test_a_bad_space_changes_nothing(space, rules, message):
    search = campaign()
    before = state(search)
    with pytest.raises(ValueError, match=message):
        search.set_space(space, rules)
    assert (state(search), search.space, search.rules) == (before, SPACE, RULES)


def test_everything_is_saved(tmp_path):
    search = campaign()
    space = SPACE | {"lot": bo.Task(["old", "new"], "new"), "mesh": bo.Fidelity({1: 1, 2: 9}), "a": bo.Real(0, 1)}
    search.set_space(space, rules := [*RULES, bo.AtMost(1, ["a", "dose"]), bo.Linear({"a": 1, "time": 1}, high=5)])
    dkgp.save(search, tmp_path / "search")
    loaded = dkgp.load(tmp_path / "search")
    assert (loaded.space, loaded.rules, loaded.directions) == (space, rules, search.directions)
    assert state(loaded) == state(search)


def test_an_older_files_list_of_numbers_gets_its_order_and_its_pool():
    search = dkgp.load(Path(__file__).parents[1] / "saved/optimizers/v1-list-and-pool.dkgp")
    assert search.space == {"heat": list(range(20, 125, 5)), "salt": ["Na", "K"]}
    assert (len(search.history), len(search.pending)) == (8, 1)
    search.cancel()
    assert search.lookup(search.ask()[0])["heat"] in (70, 75)


@pytest.mark.parametrize("changed", [[2.0], ["low", "high"], (6, 7)])
def test_a_space_that_holds_no_earlier_point(changed):
    search = bo.Optimizer({"x": (0, 1), "c": (0, 5)}, random_state=0)
    search.tell(search.ask(7)[:6], range(6))
    search.set_space({"x": (0, 1), "c": changed})
    bo.Optimizer({"x": (0, 1), "c": changed}).tell(search.ask(2), [0, 0])


def test_old_rows_stay_editable_beside_a_new_dimension():
    search = bo.Optimizer({"x": (0, 1)}, directions={"y": "maximize"}, random_state=0)
    asked = search.ask(3)
    search.tell(asked[:2], [1, 2])
    search.set_space({"x": (0, 1), "stir": (0, 900)})
    search.tell(asked[2], 3)
    search.sync(search.to_frame().assign(x=[0.1, 0.2, 0.3], Failed=["x", "", ""]).drop(columns="failed"))
    assert [(one.point["x"], one.failed) for one in search.history] == [(0.1, True), (0.2, False), (0.3, False)]


def test_doubtful_cells_are_not_passed_in_silence():
    search = bo.Optimizer({"c": (0, 5), "salt": ["None", "NA", "KCl"]})
    with pytest.warns(dkgp.exceptions.DataWarning, match="1125.0 for 'c'"):
        search.sync([{"c": 1125, "salt": "NA", "value": 1}])
    with pytest.raises(ValueError, match="'salt', is empty"):
        search.sync([{"c": 1, "salt": math.nan, "value": 1}])
    with pytest.raises(ValueError, match="decimal mark is in doubt"):
        search.sync([{"c": "1,125", "salt": "NA", "value": 1}])
    with pytest.warns(dkgp.exceptions.DataWarning, match="1 of the 3 candidates"):
        bo.Optimizer(
            dict.fromkeys("ab", (0, 100)),
            candidates=[[50, 50], [33.3, 66.6], [1, 1]],
            rules=[bo.Linear({"a": 1, "b": 1}, 100)],
        )
