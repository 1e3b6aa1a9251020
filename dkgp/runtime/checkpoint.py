"""Checkpoints. The file is a journal with an entry for each named stage of a fit that has begun.

A restarted fit runs the same code again. Each long stage finds its entry by name, and skips what is done. Rank 0
alone reads and writes the file.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from dkgp import storage
from dkgp._checks import listing
from dkgp._state import set_for_block
from dkgp.exceptions import ModelFileError
from dkgp.runtime import clock, ranks
from dkgp.storage.file import FORMAT_VERSION

T = TypeVar("T")

# A write is due once the steps have grown by this factor and number, or after this many seconds. But unless a write
# is quick, writing may take no more than this share of the time.
_GROWTH, _STEPS, _SECONDS = 1.25, 10, 30.0
_QUICK, _WRITING_SHARE = 0.5, 0.05


class _Journal:
    def __init__(self, path: Any, identity: dict[str, str]) -> None:
        self.path, self.identity = path, identity
        # The stages of this run, and those of an earlier run that this one has yet to reach.
        self.entries: dict[str, dict[str, Any]] = {}
        self.ahead: dict[str, dict[str, Any]] = {}
        self.began = self.written = clock.now()
        self.earlier = self.cost = 0.0

    def read(self) -> float:
        """Take up an earlier run, or else start the file. It gives the seconds that earlier runs have used."""
        if not Path(self.path).expanduser().exists():
            self.write()
            return 0.0
        remedy = "It is left as it is. Delete it, or pass another path, to start afresh."
        try:
            saved = storage.read_checkpoint(self.path)
        except ModelFileError as error:
            raise ModelFileError(
                f"checkpoint cannot be used: {str(error).split('. ')[0].rstrip('.')}. {remedy}"
            ) from None
        names = dict.fromkeys([*self.identity, *saved["identity"]])
        if changed := [name for name in names if self.identity.get(name) != saved["identity"].get(name)]:
            raise ModelFileError(f"checkpoint {self.path} is from a run that differs in {listing(changed)}. {remedy}")
        self.ahead, self.earlier = saved["entries"], saved["seconds"]
        return self.earlier

    def begin(self, name: str, outline: str) -> dict[str, Any]:
        """Return a stage's entry. If the stage must start afresh, so must all that follow, since they depend on it."""
        key = next(key for i in count() if (key := name + f" #{i + 1}" * (i > 0)) not in self.entries)
        if key not in self.ahead or self.ahead[key]["outline"] != outline:
            self.ahead = {key: {"outline": outline, "state": None}}
        return self.entries.setdefault(key, self.ahead.pop(key))

    def write(self) -> None:
        began = clock.now()
        seconds = self.earlier + began - self.began
        storage.write_checkpoint(
            self.path, {"identity": self.identity, "entries": self.entries | self.ahead, "seconds": seconds}
        )
        self.written = clock.now()
        self.cost = self.written - began


_journal: ContextVar[_Journal | None] = ContextVar("journal", default=None)
_path: ContextVar[tuple[str, ...]] = ContextVar("stages", default=())


@contextmanager
def checkpointing(path: Any, identity: Callable[[], dict[str, str]]) -> Iterator[float]:
    """Keep the block's stages in a file, if there is a path. It gives the seconds that earlier runs have used.

    Args:
        identity: Gives digests of this rank's data and settings, by name. A file with others is refused.
    """
    if path is None:
        yield 0.0
        return
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"checkpoint must be a file name or None, not {path!r}.")
    if os.fspath(path).endswith(("/", os.sep)) or Path(path).expanduser().is_dir():
        raise ValueError(f"checkpoint={os.fspath(path)!r} is a folder. Give the name of a file.")
    each = ranks.gathered(identity())
    whole = {
        name: " ".join(one[name] for one in each) if name == "data" else digest for name, digest in each[0].items()
    }
    journal = _Journal(path, whole | {"number of ranks": str(len(each)), "file format": str(FORMAT_VERSION)})
    seconds = ranks.first(journal.read)
    with set_for_block(_journal, journal):
        yield seconds


def scope(name: str) -> AbstractContextManager[None]:
    """Return a block whose stages have this name in front of their own."""
    return set_for_block(_path, (*_path.get(), name))


class Stage:
    """One entry of the journal. With no checkpoint it holds nothing, and is never due.

    Args:
        name: The stage's name in the present `scope`. One that is used again there gets a number.
        outline: Describes the state's shapes. An entry with another outline is not used.

    Attributes:
        saved: The state that an earlier run kept, if any.
    """

    def __init__(self, name: str, outline: str = "") -> None:
        self._journal, self._step = (journal := _journal.get()), 0
        self._entry = journal.begin("/".join((*_path.get(), name)), outline) if journal and not ranks.rank() else {}
        self.saved: Any = journal and ranks.agreed(self._entry.get("state"))

    def __bool__(self) -> bool:
        return self._journal is not None

    def is_due(self, step: int) -> bool:
        """Whether to write now. All ranks must ask together."""
        if (journal := self._journal) is None:
            return False
        waited = clock.now() - journal.written
        cheap = journal.cost < max(_QUICK, _WRITING_SHARE * waited)
        due = ranks.decided(cheap and (step >= _GROWTH * self._step + _STEPS or waited >= _SECONDS))
        self._step = step if due else self._step
        return bool(due)

    def keep(self, state: dict[str, Any], write: bool = True) -> None:
        """Replace the saved state, and unless `write` is false write the file."""
        if self._journal is not None and self._entry:
            self._entry["state"] = state
            if write:
                self._journal.write()


def remembered(name: str, choose: Callable[[], T]) -> T:
    """Return a choice that could differ between runs or ranks, such as one by the clock. Rank 0 makes it, once."""
    stage = Stage(name)
    if stage.saved is not None:
        return stage.saved["value"]
    with set_for_block(_journal, None):  # a restart skips the choosing, so nothing inside it is a stage
        stage.keep({"value": (value := ranks.first(choose))}, write=False)
    return value
