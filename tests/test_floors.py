"""Every floor in pyproject.toml is a version that constraints-lowest.txt runs."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[1]


def versions(lines, operator):
    return {r.name: Version(s.version) for r in map(Requirement, lines) for s in r.specifier if s.operator == operator}


def test_the_lowest_constraints_are_the_declared_floors():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for name, own in project["optional-dependencies"].items() if name != "pretrained" for line in own]
    floors = versions(project["dependencies"] + extras, ">=")
    lines = (ROOT / "constraints-lowest.txt").read_text().splitlines()
    pins = versions([line for line in lines if line and not line.startswith("#")], "==")
    assert {name: pins.get(name) for name in floors} == floors
