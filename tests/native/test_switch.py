"""`DKGP_NATIVE`, in fresh processes whose compilers are scripts that log their arguments and fail."""

import os
import subprocess
import sys

import pytest
import torch

from dkgp._native.builder import build
from dkgp.infinite import Dense, ReLU, Sequential

SCRIPT = """
import sys, torch, dkgp
from dkgp.infinite import Dense, ReLU, Sequential

x = torch.randn(2000, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
nngp = Sequential(*[Dense(), ReLU()] * 5, Dense()).kernels(x)[0]
squares = x.float().square().sum(1)
mapped = dkgp.gram.normalized_gaussian(squares[:, None], (x @ x[:20].T).float(), squares[:20])
torch.save([x, nngp[:20, :20].clone(), mapped], sys.argv[1])
"""
SEARCH = """
search = dkgp.bo.Optimizer({"x": (0.0, 1.0)}, directions=["minimize"] * 2, n_initial=3, random_state=0)
search.tell([{"x": 0.1}, {"x": 0.5}, {"x": 0.9}], [[0.1, 0.8], [0.5, 0.3], [0.9, 0.1]])
search.ask()
"""


def compiler_calls(switch, folder):
    """Run the script, and return the log of all that it asked of a compiler."""
    (log := folder / "log").touch()
    for name in "cc", "gcc", "c++", "g++":
        (folder / name).write_text(f'#!/bin/sh\necho "$@" >> "{log}"\nexit 1\n')
        (folder / name).chmod(0o755)
    path, cache = f"{folder}{os.pathsep}{os.environ['PATH']}", str(folder / "cache")
    changes = {"DKGP_NATIVE": switch, "PATH": path, "CC": "cc", "CXX": "c++", "KEOPS_CACHE_FOLDER": cache}
    changes["TORCH_EXTENSIONS_DIR"] = cache
    command = [sys.executable, "-c", SCRIPT + SEARCH, str(folder / "values")]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | changes)
    assert done.returncode == 0, done.stderr
    return log.read_text()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in compilers are shell scripts")
@pytest.mark.parametrize("switch", ["0", "1"])
def test_no_compiler_starts_when_switched_off_and_torch_gives_the_values(switch, tmp_path):
    calls = compiler_calls(switch, tmp_path)
    if switch == "0":
        assert calls == ""
    else:
        assert "infinite_width.c" in calls
        assert "gaussian_map.c" in calls
        assert not list(tmp_path.glob("cache/**/logei*"))  # a search does not begin to build BoTorch's extension
    x, nngp, mapped = torch.load(tmp_path / "values")
    lengths = x.norm(dim=1)[:, None] * x[:20].norm(dim=1)
    torch.testing.assert_close(mapped, (lengths * (x @ x[:20].T / lengths - 1).exp()).float())
    torch.testing.assert_close(nngp, Sequential(*[Dense(), ReLU()] * 5, Dense()).kernels(x[:20])[0])


def test_another_value_is_refused(monkeypatch):
    monkeypatch.setenv("DKGP_NATIVE", "off")
    with pytest.raises(ValueError, match=r"DKGP_NATIVE is 'off'\. Set it to 0"):
        build("gaussian_map")
