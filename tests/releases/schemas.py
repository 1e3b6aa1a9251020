"""What a file holds of each class, as plain data. `formats/` pins it for each format version."""

import json
from pathlib import Path

import torch

from dkgp.bo.regressors import SearchKernel
from dkgp.storage.migrations import FORMAT_VERSION, nodes
from dkgp.storage.registry import BY_NAME
from dkgp.storage.writer import Writer

PATH = Path(__file__).with_name("formats") / f"{FORMAT_VERSION}.json"
REMEDY = """What is saved has changed, so existing files would not open. Undo the change, or:
1. In dkgp/storage/migrations.py, raise FORMAT_VERSION and add a step that rewrites the older document.
2. Raise the version in dkgp/_version.py, and describe the format in docs/saving.md and CHANGELOG.md.
3. Run python -m tests.releases.record
If no release has written this format yet, add the step to the last migration and run step 3 with --replace."""


def document(model):
    with torch.no_grad():
        return Writer().encode(model, [])


def describe(documents):
    """Every class's fields, and the names of the tensors and children that dkgp's modules have in the documents."""
    documents = [*documents, document(SearchKernel())]  # which no example holds
    found = {}
    for name, entry in sorted(BY_NAME.items()):
        if not entry.is_custom:
            found[name] = {"fields": sorted(entry.fields)}
        if entry.cls.__module__.startswith("dkgp.") and issubclass(entry.cls, torch.nn.Module):
            found[name] |= {"tensors": [], "children": []}
    for node in nodes(documents, *(name for name in found if "tensors" in found[name])):
        for part in "tensors", "children":
            found[node["class"]][part] = sorted({*found[node["class"]][part], *node[part]})
    return found


def pinned():
    return json.loads(PATH.read_text()) if PATH.exists() else {}


def changes(before, now):
    """A line for each class that is saved otherwise than before. A new class is no change."""
    return "\n".join(
        f"{name} was {was}, and is {now.get(name)}" for name, was in before.items() if now.get(name) != was
    )
