"""Both back ends against the dense matrix."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
from torch.testing import assert_close

from dkgp import kernels
from dkgp._native import keops
from tests.problems import points, small_network

KERNELS = {
    "rbf": lambda: kernels.RBF([0.7, 1.9], 2.0),
    "matern12": lambda: kernels.Matern(0.5, [0.7, 1.9], 2.0),
    "matern32": lambda: kernels.Matern(1.5, 0.7, 2.0, columns=1),
    "matern52": lambda: kernels.Matern(2.5, [0.7, 1.9], 2.0),
    "short": lambda: kernels.Matern(2.5, [0.002, 1.9], 2.0),
    "deep": lambda: kernels.DeepKernel(small_network(outputs=2), kernels.Matern()),
    "composite": lambda: kernels.Periodic(2.0) * kernels.RBF() + kernels.Linear(),
}
# KeOps compiles each formula and each of its gradients, so it gets the cases that share the most.
CASES = [(name, "tiles") for name in KERNELS]
CASES += [pytest.param(name, "keops", marks=[pytest.mark.keops, pytest.mark.slow]) for name in ("matern52", "deep")]


@pytest.mark.parametrize(("name", "backend"), CASES)
@pytest.mark.parametrize("symmetric", [True, False])
def test_products_and_their_gradients(name, backend, symmetric):
    offset = 0 if name == "deep" else 100
    kernel, x1 = KERNELS[name](), (offset + points(500, 2)).requires_grad_()
    x2 = None if symmetric else (offset + points(400, 2, seed=1)).requires_grad_()
    vectors, weights = points(500 if symmetric else 400, 2, seed=2).requires_grad_(), points(500, 2, seed=3)
    got, expected = kernels.matrix_free(kernel, x1, x2, backend) @ vectors, kernel(x1, x2).to_dense() @ vectors
    assert_close(got, expected, atol=1e-9, rtol=1e-9)
    inputs = [x1, vectors, *kernel.parameters(), *([] if symmetric else [x2])]
    assert_close(*(torch.autograd.grad(product, inputs, weights) for product in (got, expected)), atol=1e-6, rtol=1e-7)


@pytest.mark.slow
@pytest.mark.keops
@pytest.mark.parametrize("name", ["rbf", "matern12", "matern32"])
def test_the_other_keops_formulas(name):
    kernel, x = KERNELS[name](), points(50, 2)
    assert_close(kernels.matrix_free(kernel, x, backend="keops") @ x, kernel(x).to_dense() @ x)


@pytest.mark.slow
@pytest.mark.keops
def test_keops_compiles_few_widths_whatever_the_vectors_have(monkeypatch):
    kernel, x = KERNELS["matern52"](), points(40, 2)
    monkeypatch.setattr(keops, "_compiled", compiled := set())
    operator, matrix = kernels.matrix_free(kernel, x, backend="keops"), kernel(x).to_dense()
    for width in *range(1, 20), 64, 65, 150:
        vectors = points(40, width, seed=width)
        assert_close(operator @ vectors, matrix @ vectors)
    assert {key[-1][0] for key in compiled if isinstance(key, tuple)} == {1, 16, 64}
    monkeypatch.setattr("dkgp.kernels.products._KEOPS_WIDTHS", (1, 16))  # whose gradients other tests compile too
    weights, inputs = points(40, 150, seed=1), list(kernel.parameters())
    assert_close(*(torch.autograd.grad(one @ vectors, inputs, weights) for one in (operator, matrix)))


@pytest.mark.slow
@pytest.mark.keops
def test_a_new_keops_formula_waits_for_whoever_is_compiling_and_a_known_one_does_not(monkeypatch):
    kernel, x = KERNELS["rbf"](), points(50, 2)
    operator = kernels.matrix_free(kernel, x, backend="keops")
    expected = operator @ x
    with ThreadPoolExecutor(1) as pool:
        with keops.cache_lock():
            assert_close(pool.submit(operator.matmul, x).result(timeout=60), expected)
            monkeypatch.setattr(keops, "_compiled", set())
            product = pool.submit(operator.matmul, x)
            assert not wait([product], timeout=0.5).done
        assert_close(product.result(), expected)


@pytest.mark.parametrize("name", KERNELS)
def test_float32_centres_before_it_casts(name):
    kernel, x, vector = KERNELS[name](), points(600, 2) + (1e9 if "matern" in name else 0), points(1, 600)[0]
    operator = kernels.matrix_free(kernel, x)
    assert_close(operator @ vector.float(), (kernel(x).to_dense() @ vector).float(), atol=2e-3, rtol=1e-3)
    assert_close(operator.diagonal(), kernel(x, diag=True))


def test_keops_refuses_a_kernel_without_a_formula():
    with pytest.raises(ValueError, match="Use 'tiles'"):
        kernels.matrix_free(kernels.Linear(), points(3, 2), backend="keops")


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["none", "no compiler", "unusable cache", "not installed"])
def test_row_23_a_bare_environment(trouble, tmp_path):
    (tmp_path / "file").touch()
    changes = {
        "no compiler": {"PATH": "", "CXX": "no-such-compiler", "KEOPS_CACHE_FOLDER": str(tmp_path / "cache")},
        "unusable cache": {"KEOPS_CACHE_FOLDER": str(tmp_path / "file" / "cache")},
    }
    script = f"""
import sys
if {trouble == "not installed"}:
    sys.modules["pykeops"] = None
import dkgp, torch
assert abs(dkgp.GPRegressor(inference="iterative").fit([[0.0], [1.0], [2.0]], [3, 3, 3]).predict([[0.5]])[0] - 3) < 1e-9
if {trouble != "none"}:
    try:
        dkgp.kernels.matrix_free(dkgp.kernels.RBF(), torch.ones(2, 1), backend="keops")
    except ValueError as error:
        sys.exit("use 'tiles'" not in str(error))
    sys.exit("KeOps was not refused")
"""
    environment = os.environ | changes.get(trouble, {})
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
