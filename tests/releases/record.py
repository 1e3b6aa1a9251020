"""Pins this version: `python -m tests.releases.record` writes its signatures, saved files and schemas."""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

import dkgp
from tests.releases import examples, schemas, signatures


def write(path, entries):
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    path.write_text(f"{{\n{lines}\n}}\n")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--replace", action="store_true", help="overwrite the record of a version that is not released yet")
parser.add_argument("--schemas", action="store_true", help="pin the schemas alone, as after adding a class")
options = parser.parse_args()
target = Path(__file__).with_name(dkgp.__version__)
if target.exists() and not (options.replace or options.schemas):
    sys.exit(f"{target.name} is recorded. Raise dkgp/_version.py, or pass --replace if it has not been released.")

with tempfile.TemporaryDirectory() as temporary:  # so that a failure leaves the old record whole
    folder, expected, documents = Path(temporary), {}, []
    described = [signatures.describe(name) for name in signatures.documented_names()]
    write(folder / "signatures.json", {key: value for one in described for key, value in one.items()})
    for name, model in examples.fitted():
        dkgp.save(model, folder / f"{name}.dkgp")
        documents.append(schemas.document(model))
        numbers, facts = examples.observe(name, model)
        expected[name] = {"numbers": numbers, "facts": facts, "attributes": examples.attributes(model)}
    write(folder / "models.json", expected)
    now = schemas.describe(documents)
    if (changed := schemas.changes(schemas.pinned(), now)) and not options.replace:
        sys.exit(f"{changed}\n{schemas.REMEDY}")
    write(schemas.PATH, now)
    if not options.schemas:
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(folder, target, copy_function=shutil.copyfile)
        shutil.copymode(target.parent, target)
