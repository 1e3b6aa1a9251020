"""Writing a file whole or not at all, for saved models and exported ones."""

import os
import secrets
import shutil
from pathlib import Path


def writable(path: str | os.PathLike[str], verb: str) -> Path:
    """Return the file that a path names, or refuse a folder or a missing one. `verb` says what cannot be done."""
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot {verb} to {path}: the folder {target.parent} does not exist. Create it first.")
    if target.is_dir():
        raise IsADirectoryError(f"Cannot {verb} to {path}: it is a folder. Give the name of a file.")
    return target


def replace_file(target: Path, content: bytes) -> None:
    """Write under a temporary name and rename, so that a failure leaves any old file whole."""
    temporary = target.with_name(f".dkgp-{secrets.token_hex(8)}.tmp")
    try:
        with open(temporary, "xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)
