"""The container: one safetensors file whose metadata holds a version, a checksum and a JSON document."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from dkgp._version import __version__
from dkgp.exceptions import ModelFileError, TooLargeError
from dkgp.linalg import require_memory
from dkgp.storage import limits
from dkgp.storage.migrations import FORMAT_VERSION, migrate
from dkgp.storage.replacing import replace_file, writable

_BLANK = "0" * 64
_LONGEST_HEADER = 100_000_000  # safetensors' own limit


def _field(checksum: str) -> bytes:
    return f'"sha256":"{checksum}"'.encode(errors="replace")


def write(path: str | os.PathLike[str], document: Any, tensors: dict[str, Tensor]) -> None:
    """Write the file under a temporary name and rename it, so that a failure leaves any old file whole."""
    try:
        limits.check_document(document, tensors)
    except ValueError as error:
        raise ValueError(f"Cannot save to {path}: {error}. Use pickle for this model.") from None
    metadata = {
        "format": "dkgp",
        "format_version": str(FORMAT_VERSION),
        "written_by": __version__,
        "sha256": _BLANK,
        "document": json.dumps(document, allow_nan=False, separators=(",", ":")),
    }
    # The checksum covers every byte of the file, with zeros in its own place.
    try:
        content = safetensors.torch.save(tensors, metadata)
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"Cannot save to {path}: {error}. All but the tensors must fit in {_LONGEST_HEADER // 10**6} MB. "
            "Use fewer candidates or evaluations, or use pickle."
        ) from None
    content = content.replace(_field(_BLANK), _field(hashlib.sha256(content).hexdigest()), 1)
    replace_file(writable(path, "save"), content)


def read(path: str | os.PathLike[str]) -> tuple[Any, dict[str, Tensor]]:
    """Check a file, and return its document, migrated to the current format, and its tensors."""
    with open(Path(path).expanduser(), "rb") as file:
        start = file.read(9)
        length = int.from_bytes(start[:8], "little")
        if start[8:] != b"{" or length > _LONGEST_HEADER:
            raise _foreign(path) if len(start) == 9 else _damaged(path, "it is empty or truncated")
        header = start[8:] + file.read(max(0, length - 1))
        if len(header) < length:
            raise _damaged(path, "it is truncated")
        version, checksum, text = _metadata(path, header)
        try:
            require_memory(3 * os.fstat(file.fileno()).st_size, torch.device("cpu"), "Reading it", "Free some first.")
        except TooLargeError as error:
            raise ModelFileError(f"{path} cannot be opened here. {error}") from error
        content = start[:8] + header + file.read()
    if hashlib.sha256(content.replace(_field(checksum), _field(_BLANK), 1)).hexdigest() != checksum:
        raise _damaged(path, "its checksum does not match, so it was truncated or altered")
    try:
        document, tensors = json.loads(text), safetensors.torch.load(content)
        limits.check_document(document, tensors)
        migrate(document, version)
    except Exception as error:  # with a checksum made to fit, the contents can be anything
        raise _damaged(path, f"it is not as dkgp wrote it ({limits.brief(error)})") from error
    return document, tensors


def _metadata(path: object, header: bytes) -> tuple[int, str, str]:
    """Return the format version, the checksum and the document's text."""
    try:
        metadata = json.loads(header).get("__metadata__", {})
        if metadata.get("format") != "dkgp":
            raise _foreign(path)
        version = int(metadata["format_version"])
        if version > FORMAT_VERSION:
            raise ModelFileError(
                f"{path} has format version {version}, from a newer dkgp ({metadata.get('written_by')}). "
                f"This one ({__version__}) reads up to version {FORMAT_VERSION}. Upgrade dkgp."
            )
        return version, str(metadata["sha256"]), metadata["document"]
    except ModelFileError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        raise _damaged(path, "its header cannot be read") from None


def _foreign(path: object) -> ModelFileError:
    return ModelFileError(f"{path} is not a dkgp model file. dkgp.load reads only what dkgp.save wrote.")


def _damaged(path: object, why: str) -> ModelFileError:
    return ModelFileError(f"{path} is damaged: {why}. Restore it from a copy, or save the model again.")
