import numpy as np
import pandas as pd
import pytest
import torch

import dkgp
from dkgp import bo
from dkgp.bo import pretrained
from dkgp.bo.space import Space
from tests.transfer.problems import LIGANDS, prior, product, reactions, waves

SPACE = {"dose": bo.Real(0.002, 0.04, log=True), "heat": bo.Real(20, 120, step=5), "ligand": sorted(LIGANDS)}
POOL = reactions(50, 150)[0]


def run(point, size=22):
    return product(pd.DataFrame([point]), size)[0]


def test_it_sees_real_labels_and_raw_units_and_knows_them_before_any_result():
    search = bo.Optimizer(SPACE, prior(reactions), "maximize", random_state=0)
    points = POOL[:20].assign(heat=5 * (POOL.heat[:20] // 5))
    assert search.n_initial == 0
    assert np.corrcoef(search.predict(points)[0], product(points, 20))[0, 1] > 0.95
    assert search.recommend() is None
    search.tell(points[:4], values := product(points[:4], 12))
    model = prior(reactions).set_params(random_state=search._seed % 2**32).fit(points[:4], values)
    np.testing.assert_allclose(search.predict(points), model.predict(points, return_std=True, latent=True), rtol=1e-5)


def test_the_encoding_has_the_slopes_of_the_raw_numbers():
    space = Space(SPACE)
    encode = pretrained.encoding(prior(reactions).fit(POOL[:1], [1.0]), space)
    codes = space.codes([{"dose": 0.01, "heat": 60, "ligand": "small"}]).requires_grad_()
    np.testing.assert_allclose(encode(codes).detach(), [[0, 0, 1, 60, 0.01]])
    np.testing.assert_allclose(torch.autograd.grad(encode(codes).sum(), codes)[0], [[0.01 * np.log(20), 105, 0]])


@pytest.mark.parametrize("space", [pytest.param(SPACE, marks=pytest.mark.slow), None])
def test_the_very_first_suggestion_is_a_good_one(space):
    search = bo.Optimizer(space, prior(reactions), "maximize", candidates=None if space else POOL, random_state=0)
    assert run(*search.ask()) > 0.85 * 66


@pytest.mark.slow
def test_arrays_take_the_dimensions_in_order_and_a_misleading_prior_is_overcome():
    search = bo.Optimizer({"a": (0, 1), "b": (0, 1)}, prior(waves), random_state=0)
    np.testing.assert_allclose(list(search.ask()[0].values()), 0.3 * np.pi, atol=0.12)
    search.cancel()
    for _ in range(12):
        (point,) = search.ask()
        search.tell(point, 9 * (point["a"] - 0.3) ** 2 + 9 * (point["b"] - 0.4) ** 2)
    assert search.best.value < 0.1


@pytest.mark.slow
def test_batches_failures_constraints_and_saving(tmp_path):
    search = bo.Optimizer(None, prior(reactions), "maximize", 1, POOL, random_state=0)
    search.tell(search.ask(), None, [None])
    for count in 3, 1:
        points = search.ask(count)
        search.tell(points, list(map(run, points)), [point["heat"] - 75 for point in points])
    dkgp.save(search, tmp_path / "search")
    assert dkgp.load(tmp_path / "search").ask(2) == search.ask(2)
    assert len({repr(one.point) for one in search.history}) == 5


def test_several_objectives_and_a_given_n_initial_keep_the_design():
    assert bo.Optimizer(SPACE, prior(reactions), ["maximize", "minimize"]).n_initial == 6
    own, usual = (bo.Optimizer(SPACE, one, random_state=0, n_initial=2).ask(2) for one in (prior(reactions), None))
    assert own == usual


@pytest.mark.parametrize(
    ("task", "space", "message"),
    [
        (reactions, {"dose": (0, 1), "ligand": ["small"]}, "space lacks 'heat'"),
        (reactions, SPACE | {"time": (0, 1)}, "space has 'time'"),
        (reactions, SPACE | {"ligand": (0, 1)}, r"space\['ligand'\] is a range"),
        (reactions, SPACE | {"heat": ["warm", "hot"]}, r"space\['heat'\] must hold numbers"),
        (waves, {"a": (0, 1)}, "pretrained on 2 column"),
    ],
)
def test_a_space_unlike_the_tasks_is_refused(task, space, message):
    with pytest.raises(ValueError, match=message):
        bo.Optimizer(space, prior(task))


def test_a_first_result_that_breaks_a_constraint_does_not_stop_the_search():
    search = bo.Optimizer({"a": (0, 1), "b": (0, 1)}, prior(waves), "maximize", n_constraints=1, random_state=0)
    (first,) = search.ask()
    search.tell(first, 1.0, constraints=[1.0])
    assert search.ask() != [first]
    assert search.recommend() is None
