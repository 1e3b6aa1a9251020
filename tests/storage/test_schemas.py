"""A class's fields change only through its schema, and older files are brought up to it."""

import dataclasses
from pathlib import Path

import pytest

import dkgp
from dkgp.exceptions import ModelFileError
from dkgp.posteriors.exact import ExactPosterior
from dkgp.storage import file, migrations, registry
from dkgp.training import History
from tests.problems import base
from tests.releases import schemas
from tests.storage.editing import assemble, nodes, parts

TESTS = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def model():
    return dkgp.GPRegressor(dkgp.kernels.Matern(), hyperparameters="point", max_iter=2).fit(*base(rows=20)[:2])


@pytest.mark.parametrize(
    ("cls", "method", "message"),
    [(History, "_to_state", "'extra'"), (ExactPosterior, "_arguments", "'arguments.extra'")],
)
def test_an_undeclared_field_is_not_written(model, cls, method, message, tmp_path, monkeypatch):
    original = getattr(cls, method)
    monkeypatch.setattr(cls, method, lambda self: original(self) | {"extra": 1})
    with pytest.raises(TypeError, match=f"{cls.__name__} departs from its schema.*has the unknown {message}"):
        dkgp.save(model, tmp_path / "model")
    assert list(tmp_path.iterdir()) == []


def test_a_dataclass_must_have_its_schemas_fields(tmp_path, monkeypatch):
    entry = dataclasses.replace(registry.BY_NAME["bo.Real"], fields=frozenset({"low", "high", "step", "unit"}))
    monkeypatch.setitem(registry.BY_CLASS, dkgp.bo.Real, entry)
    with pytest.raises(TypeError, match="lacks 'unit' and has the unknown 'log'"):
        dkgp.save(dkgp.bo.Optimizer({"x": (0, 1)}), tmp_path / "search")


@pytest.mark.parametrize("missing", [True, False])
@pytest.mark.parametrize(
    ("name", "within", "field"),
    [("History", None, "recoveries"), ("ExactPosterior", "arguments", "alpha"), ("Matern", None, "nu")],
)
def test_a_missing_or_unknown_field_is_refused(model, name, within, field, missing, tmp_path):
    dkgp.save(model, path := tmp_path / "model")
    header, document, data = parts(path)
    state = next(migrations.states(document, name, within=within))
    if missing:
        del state[field]
    else:
        state["extra"] = 1
    problem = f"lacks '.*{field}'" if missing else "has the unknown '.*extra'"
    with pytest.raises(ModelFileError, match=f"its {name} {problem}"):
        dkgp.load(assemble(path, header, document, data))


@pytest.mark.parametrize(
    ("path", "name", "field", "value"),
    [
        ("optimizers/v1-search", "bo.Optimizer", "replaced", []),
        ("v1-exact-every-kernel", "History", "recoveries", 0),
        ("v1-exact-every-kernel", "DeepKernel", "input_shape", None),
        ("images/v1-deep", "ImageEncoder", "flat", False),
    ],
)
def test_migration_fills_what_early_files_lack(path, name, field, value):
    path = TESTS / "saved" / f"{path}.dkgp"
    assert all(field not in state for state in migrations.states(parts(path)[1], name))
    assert [state[field] for state in migrations.states(file.read(path)[0], name)][:1] == [value]


@pytest.mark.parametrize(("release", "expected"), [("0.1.0", [1, 2, 3]), ("0.2.0", [2, 3]), (dkgp.__version__, [])])
def test_a_file_takes_every_later_step_in_order(release, expected, monkeypatch):
    taken = []
    for version, marks in {1: [1], 2: [2, 3]}.items():
        steps = [lambda _, mark=mark: taken.append(mark) for mark in marks]
        monkeypatch.setitem(migrations.MIGRATIONS, version, migrations.MIGRATIONS[version] + steps)
    assert isinstance(dkgp.load(TESTS / "releases" / release / "exact.dkgp"), dkgp.GPRegressor)
    assert taken == expected


def test_a_renamed_tensor_counts_as_a_change(model):
    before = schemas.describe([document := schemas.document(model)])
    tensors = nodes(document, "Matern")[0]["tensors"]
    tensors["renamed"] = tensors.popitem()[1]
    assert schemas.changes(before, schemas.describe([document])).startswith("Matern was")
