"""Every example in the README, the docs, the docstrings and the tutorials runs."""

import doctest
import importlib
import pkgutil
import re
import runpy
import shutil
import textwrap
import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import dkgp
from docs.needs import missing

ROOT = Path(__file__).parent.parent
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
FENCED = re.compile(r"^ *```.*?\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
SESSION = re.compile(r'^ *>>> .*\n(?: *[^\s"].*\n)*', re.MULTILINE)
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if EXAMPLE.search(page.read_text("utf-8"))
]

pytestmark = [
    pytest.mark.filterwarnings("ignore:FigureCanvasAgg is non-interactive"),
    # How many inducing points an example's time budget buys depends on the machine.
    pytest.mark.filterwarnings("ignore:The .* inducing points leave"),
]
# These show a fit whose own check of its intervals fails.
WARNED = {"evaluation", "calibration", "messy_tables"}


def expect_warnings(path):
    if path.stem in WARNED:
        warnings.filterwarnings("ignore", ".*each left out")


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch, figures):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "page", [pytest.param(page, id=page.name, marks=() if page.parent == ROOT else pytest.mark.slow) for page in PAGES]
)
def test_a_pages_examples_run_in_order(page):
    expect_warnings(page)
    Path("tutorials").mkdir()
    shutil.copy(ROOT / "tutorials/reactions.csv", "tutorials")
    namespace = {"__name__": "__main__"}
    for source in EXAMPLE.findall(page.read_text("utf-8")):
        exec(compile(source, page, "exec"), namespace)
    assert "dkgp" in namespace


@pytest.mark.slow
def test_docstring_examples():
    modules = [importlib.import_module(found.name) for found in pkgutil.walk_packages(dkgp.__path__, "dkgp.")]
    results = [doctest.testmod(module) for module in modules]
    assert sum(result.failed for result in results) == 0 < sum(result.attempted for result in results)


def test_examples_fit_the_sites_page():
    """ruff holds the tutorials to the same width."""
    blocks = []
    for page in ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md"):
        blocks += [(page, block) for block in FENCED.findall(page.read_text("utf-8"))]
    for module in ROOT.glob("dkgp/**/*.py"):
        blocks += [(module, block) for block in SESSION.findall(module.read_text("utf-8"))]
    assert {path.suffix for path, _ in blocks} == {".md", ".py"}
    lines = ((path, line) for path, block in blocks for line in textwrap.dedent(block).splitlines())
    assert [f"{path.relative_to(ROOT)}: {line}" for path, line in lines if len(line) > 88] == []


def test_the_benchmark_page_shows_the_result_files():
    assert runpy.run_path(str(ROOT / "benchmarks/page.py"))["filled"]() == (ROOT / "docs/benchmarks.md").read_text(
        "utf-8"
    )


def test_the_api_page_has_every_public_name():
    listed = set(re.findall(r"^::: (\S+)", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE))
    for name in set(dkgp.__all__) - {"__version__"}:
        members = getattr(getattr(dkgp, name), "__all__", None)
        assert ({f"dkgp.{name}"} if members is None else {f"dkgp.{name}.{member}" for member in members}) <= listed


@pytest.mark.slow
@pytest.mark.parametrize(
    "script", sorted(set(ROOT.glob("tutorials/*.py")) - {ROOT / "tutorials/demo.py"}), ids=lambda script: script.stem
)
def test_a_tutorial_runs_and_draws(script):
    """It runs in an empty folder, as its notebook must."""
    if reason := missing(script):
        pytest.skip(reason)
    expect_warnings(script)
    runpy.run_path(str(script), run_name="__main__")
    assert plt.get_fignums()


@pytest.mark.slow
def test_the_demo_forecasts_well_and_honestly(capsys):
    runpy.run_path(str(ROOT / "tutorials/demo.py"), run_name="__main__")
    gaps, future = re.findall(r"\(\d+\)\s+(\S+)\s+\S+\s+(\d+)%", capsys.readouterr().out)
    assert 90 <= int(gaps[1]) <= 98
    assert float(future[0]) < 2
    assert int(future[1]) >= 80  # the months of one forecast err together, so their coverage swings widely
    assert Path("demo.png").stat().st_size > 10_000
