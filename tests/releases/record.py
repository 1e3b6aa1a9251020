"""Pins a release: `python -m tests.releases.record VERSION` writes its signatures and saved files to a new folder."""

import json
import sys
from pathlib import Path

import dkgp
from tests.releases import examples, signatures


def write(path, entries):
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    path.write_text(f"{{\n{lines}\n}}\n")


folder = Path(__file__).with_name(sys.argv[1])
folder.mkdir()  # a release's record is never replaced
described = [signatures.describe(name) for name in signatures.documented_names()]
write(folder / "signatures.json", {key: value for one in described for key, value in one.items()})
expected = {}
for name, model in examples.fitted():
    dkgp.save(model, folder / f"{name}.dkgp")
    numbers, facts = examples.observe(name, model)
    expected[name] = {"numbers": numbers, "facts": facts, "attributes": examples.attributes(model)}
write(folder / "models.json", expected)
