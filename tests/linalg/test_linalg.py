import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from dkgp import linalg
from tests.problems import points


def covariance(size, seed=0):
    a = points(size, size + 2, seed)
    return a @ a.T + torch.eye(size)


@pytest.mark.parametrize("size", [1, 96, 97, 300, 1600])
def test_factor_and_inverse_in_place(size):
    matrix, out = covariance(size), torch.full((size, size), torch.nan, dtype=torch.float64)
    lower = torch.ones(size, size).tril().bool()
    jitter = linalg.factorize_in_place(lambda target: target.copy_(matrix.where(lower, torch.nan)), out)
    assert not jitter.any()
    assert_close(out, torch.linalg.cholesky(matrix))
    linalg.invert_in_place(out)
    assert_close(out, torch.linalg.inv(matrix))


@given(exponent=st.integers(-100, 100))
def test_jitter_is_relative_and_only_for_the_matrix_that_needs_it(exponent):
    matrices = 10.0**exponent * torch.stack([covariance(4), torch.ones(4, 4)])
    lower, jitter = linalg.cholesky(matrices)
    assert not jitter[0].any()
    assert_close(jitter[1] / 10.0**exponent, torch.full((4,), 1e-11, dtype=torch.float64), atol=0, rtol=1e-9)
    assert_close((lower @ lower.mT - matrices) / 10.0**exponent, torch.zeros_like(matrices), atol=1e-10, rtol=0)


@pytest.mark.parametrize(("matrix", "message"), [([[1, 2], [2, 1]], "not positive definite"), ([[torch.nan]], "NaN")])
def test_what_is_no_covariance_is_refused(matrix, message):
    matrix = torch.tensor(matrix, dtype=torch.float64)
    with pytest.raises(ValueError, match=message):
        linalg.cholesky(matrix)
    with pytest.raises(ValueError, match=message):
        linalg.factorize_in_place(lambda out: out.copy_(matrix), torch.empty_like(matrix))


@given(length=st.integers(0, 500), most=st.integers(1, 100))
def test_blocks_cover_a_range(length, most):
    parts = [list(range(length))[part] for part in linalg.blocks(length, most)]
    assert [i for part in parts for i in part] == list(range(length))
    assert max(map(len, parts)) <= most
