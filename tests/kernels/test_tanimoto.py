"""The Tanimoto kernel: its values, and its use in every solver."""

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import ScaleKernel
from scipy.spatial.distance import cdist

import dkgp
from dkgp.kernels import Matern, Tanimoto

RANDOM = np.random.default_rng(0)
COUNTS = RANDOM.poisson(0.4, (80, 24)) * (np.arange(80) % 20 > 0)[:, None]  # every twentieth is all zeros
Y = COUNTS[:, :6].sum(1) + RANDOM.normal(0, 0.3, 80)


def similarities(a, b):
    return np.array([[u @ v / (u @ u + v @ v - u @ v) if u.any() or v.any() else 1.0 for v in b] for u in a])


def test_on_bits_it_is_jaccards_similarity():
    bits = COUNTS > 0
    found = Tanimoto(variance=3.0)(torch.tensor(bits).double()).to_dense().detach()
    np.testing.assert_allclose(found, 3 * (1 - cdist(bits, bits, "jaccard")), atol=1e-14)


def test_on_counts_it_is_a_covariance_with_finite_gradients():
    x = torch.tensor(COUNTS, dtype=torch.float64, requires_grad=True)
    found = Tanimoto()(x).to_dense()
    np.testing.assert_allclose(found.detach(), similarities(COUNTS, COUNTS), atol=1e-14)
    assert torch.linalg.eigvalsh(found).min() > -1e-12
    assert torch.autograd.grad(found.sum(), x)[0].isfinite().all()
    torch.testing.assert_close(Tanimoto()(x, x.roll(20, 0), diag=True), found.roll(20, 1).diagonal())
    torch.testing.assert_close(Tanimoto()(x.view(4, 20, -1)).to_dense()[1], found[20:40, 20:40])


@pytest.mark.parametrize("inference", ["exact", "sparse", "variational", "iterative", "vecchia", "dense"])
def test_every_solver_matches_a_dense_solve_on_the_raw_counts(inference):
    extra = RANDOM.uniform(-1, 1, 80)
    X, kernel = pd.DataFrame({"t": extra, "counts": list(COUNTS)}), Tanimoto("counts", variance=2.0)
    kernel = kernel + Tanimoto("counts", variance=0.5) * dkgp.kernels.RBF(1.0, 1.0, "t")
    options = {"n_neighbors": 60} if inference == "vecchia" else {}
    model = dkgp.GPRegressor(kernel, mean="zero", noise_variance=0.1, optimize=False, inference=inference, **options)
    prior = similarities(COUNTS, COUNTS) * (2 + 0.5 * np.exp(-((extra[:, None] - extra) ** 2) / 2))
    weights = np.linalg.solve(prior[:60, :60] + 0.1 * np.eye(60), prior[:60, 60:])
    mean, std = model.fit(X[:60], Y[:60]).predict(X[60:], return_std=True, latent=True)
    np.testing.assert_allclose(mean, Y[:60] @ weights, atol=5e-3)
    np.testing.assert_allclose(std**2, 2.5 - (prior[:60, 60:] * weights).sum(0), atol=5e-3)


def test_an_array_and_a_column_of_vectors_give_one_model(tmp_path):
    frame = pd.DataFrame({"counts": list(COUNTS)})
    plain, vectors = (dkgp.GPRegressor(Tanimoto()).fit(X[:60], Y[:60]) for X in (COUNTS, frame))
    wanted = np.stack(plain.predict(COUNTS[60:], return_std=True))
    for model, X in (plain, COUNTS), (vectors, frame):
        dkgp.save(model, tmp_path / "model.dkgp")
        model = dkgp.load(tmp_path / "model.dkgp")
        np.testing.assert_allclose(model.predict(X[60:], return_std=True), wanted, atol=1e-6)
        for row in 0, 1:  # the first is all zeros
            np.testing.assert_allclose(np.ravel(model.predict(X[60 + row : 61 + row], True)), wanted[:, row], atol=1e-6)
    assert dkgp.GPClassifier(Tanimoto()).fit(frame[:60], Y[:60] > 2.5).score(frame[60:], Y[60:] > 2.5) > 0.7


def test_negative_counts_are_refused_wherever_they_come():
    bad = COUNTS.copy()
    bad[1, 3] = -2
    with pytest.raises(ValueError, match="go down to -2, but a Tanimoto kernel"):
        Tanimoto()(torch.tensor(COUNTS), torch.tensor(bad))
    with pytest.raises(ValueError, match="go down to -2, but a Tanimoto kernel"):
        dkgp.models.ExactGP.for_data(torch.tensor(bad).double(), torch.tensor(Y), kernel=Tanimoto())
    frames = [pd.DataFrame({"t": -Y, "counts": list(one)}) for one in (COUNTS, bad)]
    for kernel, (good, wrong), column in [
        (Tanimoto(), (COUNTS, bad), "3"),
        (ScaleKernel(Tanimoto("counts")) + Matern(columns="t"), frames, "'counts'"),
    ]:
        model = dkgp.GPRegressor(kernel, optimize=False, noise_variance=1.0).fit(good[:12], Y[:12])
        for call in model.fit, model.partial_fit, lambda X, _, model=model: model.predict(X):
            with pytest.raises(ValueError, match=f"Column {column} of X has -2 in row 0, but a Tanimoto kernel"):
                call(wrong[1:2], Y[1:2])
