"""Columns whose cells are vectors: reading them, their one scale, and what the rest of the package makes of them."""

import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pytest
import torch
from matplotlib.figure import Figure

import dkgp
from dkgp import plot
from dkgp.exceptions import DataWarning
from dkgp.families.vectors import equivalent_lengthscales
from dkgp.kernels import Group, Linear, Matern, Sum, Tanimoto
from dkgp.tables.row import encode_row

TRAIN, TEST = slice(100), slice(100, None)


def problem(rows=160, length=30, waves=3):
    random = np.random.default_rng(0)
    vectors = random.normal(size=(rows, 3)) @ random.normal(size=(3, length)) + random.normal(0, 0.3, (rows, length))
    t, site = random.uniform(-1, 1, rows), random.choice(["a", "b"], rows)
    y = np.sin(waves * t) + vectors[:, 0] / vectors[:, 0].std() + random.normal(0, 0.1, rows)
    return pd.DataFrame({"t": t, "text": list(vectors), "site": site}), vectors, y


X, VECTORS, Y = problem()
GAPS = X.assign(text=[None if row % 25 == 3 else one for row, one in enumerate(VECTORS)], t=X.t.mask(X.index == 7))


@pytest.fixture(scope="module")
def model():
    return dkgp.GPRegressor(hyperparameters="point").fit(GAPS[TRAIN], Y[TRAIN])


def test_entries_keep_their_place_and_a_missing_vector_is_flagged(model):
    names, x = model.encoded_columns_, model.encode(GAPS).numpy()
    assert names[:3] + names[-4:] == ["t", "text[0]", "text[1]", "site=a", "site=b", "t=(missing)", "text=(missing)"]
    absent = GAPS.text.isna().to_numpy()
    np.testing.assert_array_equal(x[~absent, 1:31], VECTORS[~absent])
    np.testing.assert_allclose(x[3, 1:31], VECTORS[TRAIN][~absent[TRAIN]].mean(0))
    np.testing.assert_array_equal(x[:, -1], absent)
    std = model.predict(GAPS, return_std=True)[1]
    assert std[absent].min() > 2 * np.median(std)
    assert model.n_features_in_ == 3


def test_every_library_gives_the_same_rows(model):
    lists = [None if one is None else one.tolist() for one in GAPS.text]
    polars = pl.DataFrame({"site": GAPS.site.tolist(), "text": lists, "t": GAPS.t.to_numpy()})
    tables = [
        GAPS.assign(text=lists),
        GAPS.assign(text=[np.nan if one is None else tuple(one) for one in lists]),
        GAPS.assign(text=pd.Series([None if one is None else torch.tensor(one[None]) for one in GAPS.text])),
        polars,
        polars.cast({"text": pl.Array(pl.Float64, 30)}),
        polars.to_arrow(),
        polars.to_pandas(use_pyarrow_extension_array=True),
    ]
    for table in tables:
        torch.testing.assert_close(model.encode(table), model.encode(GAPS), rtol=0, atol=0)
        for row in 2, 3:
            torch.testing.assert_close(model.encode(table[row : row + 1]), model.encode(GAPS)[row : row + 1])
    with pytest.warns(DataWarning, match="feature names"):
        assert model.encode(GAPS.to_numpy().tolist()).equal(model.encode(GAPS))
    assert encode_row(model._encoder, GAPS[2:3]) is not None
    np.testing.assert_allclose(np.ravel(model.predict(GAPS[2:3], True)), np.array(model.predict(GAPS, True))[:, 2])


@pytest.mark.parametrize(
    "kernel",
    [pytest.param(None, marks=pytest.mark.slow), Matern(), Matern(columns="t") + Linear(columns=["text", "site"])],
)
def test_only_the_distances_between_vectors_matter(kernel):
    """Turned, stretched, moved and spread over three times the entries, they give the same model."""
    turn = np.linalg.qr(np.random.default_rng(1).normal(size=(90, 30)))[0].T
    each = [
        dkgp.GPRegressor(kernel, hyperparameters="point")
        .fit(table[TRAIN], Y[TRAIN])
        .predict(table[TEST], return_std=True)
        for table in (X, X.assign(text=list(1000 * VECTORS @ turn + 5)))
    ]
    np.testing.assert_allclose(*each, atol=0.01)
    assert np.sqrt(np.mean((each[0][0] - Y[TEST]) ** 2)) < 0.25


def test_a_vector_has_one_lengthscale(model):
    assert model.kernel_.names == ["text", "other columns", "interactions"]
    assert np.ptp(model.lengthscales_[1:31]) == 0
    assert model.lengthscales_[0] < 2
    assert "vectors of 30, with gaps" in model.summary()
    assert "× 30" in repr(model.kernel_)
    given = dkgp.GPRegressor(Matern(lengthscale=[1.0, 20.0, 5.0]), max_iter=3).fit(X, Y).lengthscales_
    assert np.ptp(given[1:31]) < 1e-12 < abs(given[1] - 20)
    assert dkgp.GPRegressor().fit(X[["text"]], VECTORS[:, 0] + Y).kernel_.lengthscale.numel() == 1


@pytest.mark.slow
def test_the_default_keeps_up_with_a_sum_where_one_kernel_cannot():
    random = np.random.default_rng(0)
    numbers, vectors = random.uniform(-1, 1, (400, 2)), random.normal(size=(400, 6))
    y = np.sin(8 * numbers).sum(1) + np.cos(vectors[:, :2].sum(1)) + random.normal(0, 0.1, 400)
    table = pd.DataFrame(numbers, columns=["a", "b"]).assign(text=list(vectors))
    kernels = None, Matern(columns=["a", "b"]) + Matern(columns="text"), Matern()
    default, by_hand, one = (dkgp.GPRegressor(k).fit(table[:200], y[:200]).score(table[200:], y[200:]) for k in kernels)
    assert default > by_hand - 0.02 > one


@pytest.mark.parametrize("term", [Linear(0.3, columns="text"), Matern(2.5, 4.0, 2.0, columns="text")])
def test_a_sums_lengthscales_give_its_slopes(term):
    faint = Matern(lengthscale=0.3, variance=1e-6)
    model = dkgp.GPRegressor(Sum(text=term, t=Matern(2.5, 0.5, 1.0, columns="t"), all=faint), optimize=False).fit(X, Y)
    x = model.encode(X)
    with torch.no_grad():
        matrix = model.kernel_(x).to_dense()
        near = model.kernel_(x[0] + 1e-3 * torch.cat([torch.zeros(1, 33), torch.eye(33)])).to_dense()
    slopes = (near.diagonal() + near[0, 0] - 2 * near[0])[1:] / 1e-6
    expected = (5 / 3 * (matrix.diagonal().mean() - matrix.mean()) / slopes).sqrt()
    torch.testing.assert_close(equivalent_lengthscales(model.kernel_, x), expected, rtol=1e-2, atol=0)


@pytest.mark.slow
def test_a_linear_effect_gets_the_simpler_sum_until_rows_show_an_interaction(tmp_path):
    table, vectors, y = problem(rows=130)
    model = dkgp.GPRegressor(warm_start=True).fit(table, y)
    by_hand = dkgp.GPRegressor(Linear(columns="text") + Matern(columns=["t", "site"])).fit(table, y)
    assert model.kernel_.names == ["text", "other columns"]
    assert model.summary().split("Columns")[1].split("Diagnostics")[0].split("\n")[-3].split()[0] == "site"
    dkgp.save(model, tmp_path / "model.dkgp")
    np.testing.assert_allclose(dkgp.load(tmp_path / "model.dkgp").predict(X, True), by_hand.predict(X, True), atol=1e-3)
    assert "interactions" in model.fit(table, y + table.t * vectors[:, 1]).kernel_.names


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::dkgp.exceptions.AccuracyWarning")
@pytest.mark.parametrize("family", ["AutoGP", "DeepKernel", "DeepKernelProcess", "DeepKernelMachine", "Laplace"])
def test_every_family_sees_past_the_entries(family, tmp_path):
    table, _, y = problem(length=80)
    fitted = getattr(dkgp, f"{family}Regressor")(max_iter={"Laplace": 300, "AutoGP": 5}.get(family, 20)).fit(
        table[TRAIN], y[TRAIN]
    )
    dkgp.save(fitted, tmp_path / "model.dkgp")
    assert dkgp.load(tmp_path / "model.dkgp").score(table[TEST], y[TEST]) > 0.8


def test_a_stream_refits_when_a_vector_is_first_missing(tmp_path):
    stream = dkgp.GPRegressor(max_iter=3, hyperparameters="point").partial_fit(GAPS[4:28], Y[4:28])
    dkgp.save(stream, tmp_path / "model.dkgp")
    stream = dkgp.load(tmp_path / "model.dkgp").partial_fit(GAPS[28:29], Y[28:29])
    whole = dkgp.GPRegressor(max_iter=3, hyperparameters="point").fit(GAPS[4:29], Y[4:29])
    np.testing.assert_allclose(stream.predict(GAPS), whole.predict(GAPS))


@pytest.mark.slow
def test_a_file_takes_a_matrix_for_the_column(model, tmp_path):
    counts = dkgp.GPRegressor(Tanimoto("text") + Matern(columns=["t", "site"]), optimize=False)
    positive = GAPS.assign(text=[None if one is None else abs(one) for one in GAPS.text])
    for fitted, table in (model, GAPS), (counts.fit(positive[TRAIN], Y[TRAIN]), positive):
        dkgp.export(fitted, tmp_path / "model.onnx")
        matrix = np.array([np.full(30, np.nan) if one is None else one for one in table.text])
        matrix[0, 4] = np.nan if fitted is model else -1
        feed = {"t": table.t.to_numpy(), "text": matrix, "site": table.site.to_numpy(dtype=object)}
        found = np.array(onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["mean", "std"], feed))
        np.testing.assert_allclose(found[:, 1:], fitted.predict(table[1:], return_std=True), atol=1e-5)
        assert np.isnan(found[:, 0]).all()


@pytest.mark.slow
def test_a_vector_is_one_input_to_plots_and_indices(model):
    assert [panel.get_xlabel() for panel in plot.slices(model, X, ax=Figure().subplots(2))] == ["t", "site"]
    assert {panel.get_xlabel() for panel in plot.components(model, X, ax=Figure().subplots(2))} <= {"t", "site"}
    bars = plot.relevance(model, X, ax=Figure().subplots())
    assert [label.get_text() for label in bars.get_yticklabels()] == ["site", "t", "text"]
    share = 1 / (1 + np.sin(3 * X.t).var())
    np.testing.assert_allclose(
        dkgp.sensitivity(model, X, n_samples=256, n_draws=4).total, [1 - share, share, 0], atol=0.06
    )
    slopes = model.predict_gradient(X[:20])
    assert np.corrcoef(slopes[:, 0], np.cos(3 * X.t[:20]))[0, 1] > 0.9
    assert np.isnan(slopes[:, 1:]).all()
    with pytest.raises(ValueError, match="'text' holds vectors, which have no axis"):
        plot.slices(model, X, "text", ax=[Figure().subplots()])
    with pytest.raises(ValueError, match="is a column of vectors"):
        dkgp.sensitivity(model, {"t": (0, 1), "text": (0, 1), "site": "a"})


@pytest.mark.parametrize(
    ("cell", "error", "message"),
    [
        (np.zeros(29), ValueError, "unequal lengths: 30 entries in row 0, and 29 in row 2"),
        ([], ValueError, r"shape \(0,\) in row 2"),
        (np.zeros((5, 6)), ValueError, r"shape \(5, 6\) in row 2"),
        (1.5, TypeError, "row 2 has the single value 1.5"),
        (["a"] * 30, TypeError, "in row 2 that is no vector of numbers"),
        ([[1.0], [1.0, 2.0]], TypeError, "in row 2 that is no vector of numbers"),
        ([None] + [0.0] * 29, ValueError, "NaN or infinity among its entries, first in row 2"),
        (np.full(30, np.inf), ValueError, "NaN or infinity among its entries, first in row 2"),
    ],
)
def test_a_bad_cell_is_named(model, cell, error, message):
    table = X[:4].assign(text=pd.Series([*VECTORS[:2], cell, VECTORS[3]], dtype=object))
    for call in model.predict, lambda rows: dkgp.GPRegressor().fit(rows, Y[:4]):
        with pytest.raises(error, match=f"Column 'text' of X .*{message}"):
            call(table)


def test_vectors_are_refused_where_they_do_not_belong(model):
    with pytest.raises(ValueError, match="unequal lengths"):
        dkgp.GPRegressor().fit(pl.DataFrame({"text": [[1.0, 2.0], [1.0]]}), [0, 1])
    with pytest.raises(ValueError, match="vectors of 5 entries, but of 30 in training"):
        model.predict(X.assign(text=list(VECTORS[:, :5]))[:1])
    with pytest.raises(TypeError, match="must hold vectors of 30 numbers"):
        model.predict(X.assign(text=1.0))
    with pytest.raises(TypeError, match="must hold numbers, not vectors"):
        model.predict(X.assign(t=X.text))
    with pytest.raises(TypeError, match="must hold labels"):
        model.predict(X.assign(site=X.text))
    with pytest.raises(TypeError, match="holds vectors, where single values are needed"):
        dkgp.GPRegressor(Group("text")).fit(X, Y)
    with pytest.raises(ValueError, match="which is a column of vectors"):
        dkgp.GPRegressor(monotonic={"text": 1}).fit(X, Y)


def test_a_search_refuses_vectors_and_takes_them_as_descriptors():
    prints = np.random.default_rng(0).integers(2, size=(12, 30))
    with pytest.raises(TypeError, match=r"Column 'print' of candidates holds vectors.*descriptors"):
        dkgp.bo.Optimizer(None, candidates=pd.DataFrame({"print": list(prints)}))
    names = [f"molecule {i}" for i in range(12)]
    space = {"name": dkgp.bo.Categorical(names, descriptors=pd.DataFrame(prints, names))}
    search = dkgp.bo.Optimizer(space, random_state=0)
    search.tell([{"name": name} for name in names[:6]], prints[:6, :10].sum(1))
    assert search.ask()[0]["name"] in names[6:]
