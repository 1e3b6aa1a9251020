"""What a tutorial needs from outside the repository. The site and the tests run it only where that is at hand."""

import importlib.util
import os
from pathlib import Path


def missing(script: Path) -> str | None:
    """Say what the tutorial lacks here, or return `None` if it can run."""
    text = script.read_text(encoding="utf-8")
    if "DKGP_DATA" in text and not os.environ.get("DKGP_DATA"):
        return "It reads others' data, from the folder that DKGP_DATA names."
    if "from_pretrained" in text and os.environ.get("DKGP_DOWNLOAD") != "1":
        return "It downloads a model, which DKGP_DOWNLOAD=1 allows."
    for package in "rdkit", "transformers":
        if f"from {package}" in text and importlib.util.find_spec(package) is None:
            return f"It needs {package}."
    return None
