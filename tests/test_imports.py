"""What `import dkgp` loads, and that all else is there at first use. Each script runs in a fresh process."""

import ast
import importlib
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import dkgp

ROOT = Path(__file__).parents[1]
SAVED = ROOT / "tests" / "releases" / dkgp.__version__
START = """
import sys

def loaded(*names):
    return [one for one in sys.modules if sys.modules[one] and any(f"{one}.".startswith(f"{n}.") for n in names)]
"""


def run(script, *arguments, given=None, **variables):
    """Run a script, which must succeed and print nothing."""
    command, environment = [sys.executable, "-c", START + script, *map(str, arguments)], os.environ | variables
    done = subprocess.run(command, input=given, capture_output=True, cwd=ROOT, env=environment, timeout=300)
    assert (done.returncode, done.stdout.decode(), done.stderr.decode()) == (0, "", "")


@pytest.mark.slow
@pytest.mark.parametrize("package", ["dkgp", "dkgp._state", "dkgp.estimators", "dkgp.families", "dkgp.models"])
def test_type_checkers_see_the_names_that_load_at_first_use(package):
    module = importlib.import_module(package)
    statements = ast.walk(ast.parse(Path(module.__file__).read_text("utf-8")))
    homes = {one.name: node.module for node in statements if isinstance(node, ast.ImportFrom) for one in node.names}
    assert set(module.__all__) <= set(dir(module))
    for name in module.__all__:
        assert getattr(module, name) is getattr(importlib.import_module(homes[name]), name)


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="module 'dkgp' has no attribute 'GPRegresor'"):
        _ = dkgp.GPRegresor
    assert not any(hasattr(dkgp.kernels, name) for name in ["__pycache__", "a.b", "", "nothing"])
    with pytest.raises(ImportError, match="cannot import name 'nothing'"):
        from dkgp import nothing  # noqa: F401


def test_a_bare_import_loads_no_library_and_changes_no_filter():
    run("""
import os, warnings
before = list(warnings.filters), dict(os.environ)
import dkgp
assert set(dkgp.__all__) <= set(dir(dkgp)) and dkgp.__version__ and not hasattr(dkgp, "nothing")
assert not loaded("torch", "gpytorch", "pykeops", "sklearn", "scipy", "numpy", "pandas", "matplotlib")
assert (warnings.filters, os.environ) == before
""")


@pytest.mark.slow
def test_a_plain_gp_loads_no_other_family_and_then_everything_is_there(tmp_path):
    script = """
import warnings, dkgp, numpy as np, torch
warnings.simplefilter("error")
state, path = torch.get_rng_state(), sys.argv[1]
x = np.linspace(0, 1, 12)[:, None]
model = dkgp.GPRegressor(checkpoint=path + ".checkpoint").fit(x, np.sin(3 * x[:, 0]))
dkgp.save(model, path)
assert np.allclose(dkgp.load(path).predict(x[:1], return_std=True), model.predict(x[:1], return_std=True))
others = [f"dkgp.models.{name}" for name in ("deep.model", "laplace", "machines", "processes", "tabular")]
assert not loaded("dkgp.bo", "dkgp.plot", "botorch", "matplotlib", *others), loaded("dkgp")

with torch.inference_mode(), torch.device("meta"):
    constant = dkgp.bo.model.warp.BENDS
assert constant.is_cpu and not constant.is_inference()
assert dkgp.models.laplace.heads.LINKS and dkgp.tables.files.read_csv is dkgp.read_csv and dkgp.kernels.Matern
for name in "bo.Real", "SkipLayer":
    try:
        dkgp.register(name)(type("Own", (), {}))
    except ValueError:
        continue
    raise AssertionError(name)
assert torch.equal(state, torch.get_rng_state())
"""
    run(script, tmp_path / "model.dkgp")


@pytest.mark.slow
def test_files_of_every_family_open_with_nothing_else_imported():
    script = """
from pathlib import Path
from dkgp.storage import load
assert len([load(path) for path in sorted(Path(sys.argv[1]).glob("*.dkgp"))]) > 10
"""
    run(script, SAVED)


@pytest.mark.slow
def test_unpickled_models_are_saved_with_nothing_else_imported(tmp_path):
    models = [dkgp.DeepKernelMachineRegressor(), dkgp.bo.Optimizer({"x": (0, 1)}), dkgp.load(SAVED / "exact.dkgp")]
    script = """
import pickle
from dkgp.storage import save
for i, model in enumerate(pickle.load(sys.stdin.buffer)):
    save(model, f"{sys.argv[1]}/{i}.dkgp")
"""
    run(script, tmp_path, given=pickle.dumps(models))
    assert [type(dkgp.load(tmp_path / f"{i}.dkgp")) for i in range(3)] == list(map(type, models))


@pytest.mark.slow
def test_threads_may_all_be_the_first():
    script = """
from concurrent.futures import ThreadPoolExecutor
import dkgp
sys.setswitchinterval(1e-4)
uses = ["dkgp.load(sys.argv[1])", "from dkgp import *", "dkgp.kernels.RBF", "dkgp.posteriors.averaged.MOST_ROWS"]
uses += [f"dkgp.{name}" for name in ("GPRegressor", "LaplaceClassifier", "bo.Optimizer", "plot.fit", "models.GPLayer")]
with ThreadPoolExecutor(len(uses)) as pool:
    list(pool.map(lambda use: exec(use, {"dkgp": dkgp, "sys": sys}), uses))
"""
    run(script, SAVED / "exact.dkgp")


@pytest.mark.slow
@pytest.mark.keops
@pytest.mark.parametrize("switch", ["0", "1"])
def test_keops_is_settled_before_the_caller_imports_gpytorch(switch, tmp_path):
    """KeOps would crash GPyTorch's import, since its cache cannot be a folder within a file."""
    (tmp_path / "file").touch()
    script = """
import dkgp, gpytorch
assert sys.modules["pykeops"] is None
assert type(gpytorch.__loader__) is type(gpytorch.__spec__.loader) is type(gpytorch.kernels.__loader__)
"""
    run(script, DKGP_NATIVE=switch, KEOPS_CACHE_FOLDER=str(tmp_path / "file" / "cache"))
