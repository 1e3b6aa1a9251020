"""The two promises: programs keep working, and saved files keep opening."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import dkgp
from dkgp.storage.migrations import FORMAT_VERSION, MIGRATIONS
from tests.releases import examples, schemas, signatures
from tests.storage.editing import parts

HERE = Path(__file__).parent
RELEASES = sorted(path.parent.name for path in HERE.glob("*/signatures.json"))
FILES = sorted(HERE.glob("*/*.dkgp"))


def slow_between(path):
    """The quick tests open the files of the first release and of the last."""
    return () if path.parent.name in (RELEASES[0], RELEASES[-1]) else pytest.mark.slow


@cache
def recorded(release, what):
    return json.loads((HERE / release / f"{what}.json").read_text())


@pytest.mark.parametrize("release", RELEASES)
def test_released_calls_still_fit(release):
    now = {key: value for name in signatures.documented_names() for key, value in signatures.describe(name).items()}
    released = recorded(release, "signatures")
    assert sorted(released.keys() - now.keys()) == []
    problems = {name: signatures.breaks(before, now[name] or []) for name, before in released.items() if before}
    assert {name: found for name, found in problems.items() if found} == {}


@pytest.mark.parametrize(
    ("changed", "problems"),
    [
        (lambda x, y=1, w=0, *, z=2, v=3: 0, []),
        (lambda x=0, y=1, z=2: 0, []),
        (lambda x, *, z=2: 0, ["y is gone"]),
        (lambda x, w=0, y=1, *, z=2: 0, ["y has moved"]),
        (lambda x, *, y=1, z=2: 0, ["y has moved"]),
        (lambda x, y=1, *, z=3: 0, ["z has another default"]),
        (lambda x, y=1, *, z=2, w: 0, ["w is new and required"]),
    ],
)
def test_what_counts_as_a_break(changed, problems):
    assert signatures.breaks(signatures.arguments(lambda x, y=1, *, z=2: 0), signatures.arguments(changed)) == problems


@pytest.mark.parametrize(
    "path", [pytest.param(path, id=f"{path.parent.name}-{path.stem}", marks=slow_between(path)) for path in FILES]
)
def test_released_files_open_whole(path, tmp_path):
    expected = recorded(path.parent.name, "models")[path.stem]
    dkgp.save(dkgp.load(path), tmp_path / "again.dkgp")
    for model in dkgp.load(path), dkgp.load(tmp_path / "again.dkgp"):
        numbers, facts = examples.observe(path.stem, model)
        for found, wanted in zip(numbers, expected["numbers"], strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-4 if path.stem.startswith("images") else 1e-6)
        assert facts == expected["facts"]
        assert set(expected["attributes"]) <= set(examples.attributes(model))


@pytest.fixture(scope="module")
def new_fits():
    """The fitted attributes and the saved document of every example."""
    return {name: (examples.attributes(model), schemas.document(model)) for name, model in examples.fitted()}


@pytest.mark.slow
def test_new_fits_have_every_released_attribute(new_fits):
    for name, (attributes, _) in new_fits.items():
        for release in RELEASES:
            released = recorded(release, "models").get(name, {"attributes": []})
            assert set(released["attributes"]) <= set(attributes), name


@pytest.mark.slow
def test_saved_fields_are_those_of_the_format(new_fits):
    now, pinned = schemas.describe([document for _, document in new_fits.values()]), schemas.pinned()
    assert not (changed := schemas.changes(pinned, now)), f"{changed}\n{schemas.REMEDY}"
    assert not (new := now.keys() - pinned.keys()), f"Pin {sorted(new)}: python -m tests.releases.record --schemas"


def test_every_older_format_has_its_steps():
    assert sorted(MIGRATIONS) == list(range(1, FORMAT_VERSION))


def test_this_version_and_its_format_are_recorded():
    header = parts(HERE / dkgp.__version__ / "exact.dkgp")[0]
    assert header["__metadata__"]["format_version"] == str(FORMAT_VERSION)
    assert f"## {dkgp.__version__}\n" in (HERE.parents[1] / "CHANGELOG.md").read_text("utf-8")
