"""The random stream of a seeded block: generators that belong to one thread, in place of torch's global ones."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch
from torch import Tensor

from dkgp._state.threads import lock_of, set_for_block

CPU = torch.device("cpu")


@dataclass
class _Stream:
    seed: int
    generators: dict[torch.device, torch.Generator] = field(default_factory=dict)
    # The devices whose global generator has the stream's state for now.
    lent: set[torch.device] = field(default_factory=set)
    # A loader's workers inherit the stream when they are forked, but torch gives each a seed of its own.
    process: int = field(default_factory=os.getpid)


_stream: ContextVar[_Stream | None] = ContextVar("stream", default=None)


def streaming(seed: int) -> AbstractContextManager[None]:
    """Give this thread a new seeded stream until the block ends."""
    return set_for_block(_stream, _Stream(seed))


def new_generator(device: torch.device) -> torch.Generator:
    """An unseeded generator on a device."""
    return torch.Generator(device)


def own_generator(device: torch.device = CPU) -> torch.Generator | None:
    """The stream's generator for a device. Outside a seeded block it is `None`, which torch takes as its global one."""
    stream = _stream.get()
    if stream is None or stream.process != os.getpid() or device in stream.lent or device.type == "meta":
        return None
    if device not in stream.generators:
        stream.generators[device] = new_generator(device).manual_seed(stream.seed)
    return stream.generators[device]


@contextmanager
def lent(device: torch.device) -> Iterator[None]:
    """Put the stream's state in torch's global generator, for code that takes no other, and swap back afterwards.

    This is the only place where dkgp changes that generator. Another thread that draws meanwhile takes its numbers
    from the stream.
    """
    stream, own = _stream.get(), own_generator(device)
    if stream is None or own is None:
        yield
        return
    with lock_of(torch.default_generator):
        kept = _get_global(device)
        _set_global(device, own.get_state())
        stream.lent.add(device)
        try:
            yield
        finally:
            stream.lent.remove(device)
            own.set_state(_get_global(device))
            _set_global(device, kept)


def random_state() -> list[Tensor]:
    """The stream's state on the CPU, and on the current GPU if one is in use."""
    return [_get_global(one) if (own := own_generator(one)) is None else own.get_state() for one in _devices()]


def restore_random_state(states: list[Tensor]) -> None:
    """Restore the generator states that `random_state` returned."""
    for device, state in zip(_devices(), states, strict=False):
        if (own := own_generator(device)) is None:
            _set_global(device, state)
        else:
            own.set_state(state)


def _devices() -> list[torch.device]:
    return [CPU, torch.device("cuda", torch.cuda.current_device())] if torch.cuda.is_initialized() else [CPU]


def _get_global(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device == CPU else torch.get_device_module(device).get_rng_state(device)


def _set_global(device: torch.device, state: Tensor) -> None:
    if device == CPU:
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)
