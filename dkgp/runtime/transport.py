"""The transport between ranks: the default group of `torch.distributed`."""

import atexit
import io
import os
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dkgp.exceptions import DistributedError

_LAUNCH = "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"
_TIMEOUT_SECONDS = 600


def is_launched() -> bool:
    """Return whether this process is in a group, or has been told how to join one."""
    return dist.is_available() and (dist.is_initialized() or all(name in os.environ for name in _LAUNCH))


def join() -> None:
    """Start the default group, unless the caller has."""
    if not is_launched():
        raise ValueError(
            "distributed=True needs a process group, and this process is in none. Start the script with "
            "`torchrun --nproc-per-node=2 script.py`, or set distributed=False."
        )
    if dist.is_initialized():
        return
    timeout = timedelta(seconds=float(os.environ.get("DKGP_TIMEOUT", _TIMEOUT_SECONDS)))
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
    with _contact():
        store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
        # torchrun keeps its store when it restarts the workers, and the addresses of the dead ones are still in it.
        store = dist.PrefixStore(f"dkgp/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    atexit.register(_leave)


def work_on(device: torch.device) -> None:
    """Make a GPU this rank's current one. That is where NCCL sends from, and where tensors from other ranks land."""
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def _contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise DistributedError(
            f"Rank {os.environ.get('RANK', '?')} lost contact with another rank, which has died, hung or not started. "
            "Restart all ranks; with checkpoint=path they go on from there. If a rank is only slow, raise DKGP_TIMEOUT "
            f"or your own group's timeout. The transport said: {str(error).splitlines()[0]}"
        ) from error


def add_up(tensors: Sequence[Tensor]) -> None:
    """Replace each tensor by its sum over the ranks."""
    served = dist.get_backend_config()
    other = "cpu" if "cpu" in served else "cuda"
    sent = [(one if one.device.type in served else one.to(other)).contiguous() for one in map(Tensor.detach, tensors)]
    with _contact():
        for work in [dist.all_reduce(one, async_op=True) for one in sent]:
            work.wait()
    for one, result in zip(tensors, sent, strict=True):
        if one.data_ptr() != result.data_ptr():
            one.detach().copy_(result)


def broadcast(value: Any) -> Any:
    """Return rank 0's value on every rank."""
    sender = dist.get_rank() == 0
    box = [_packed(value) if sender else None]
    with _contact():
        dist.broadcast_object_list(box)
    return value if sender else _unpacked(box[0], [])


def gather(value: Any) -> list[Any]:
    """Return every rank's value. GPU tensors arrive on the GPU that holds this rank's, or else on the current one."""
    boxes, own = [None] * dist.get_world_size(), _packed(value)
    with _contact():
        dist.all_gather_object(boxes, own)
    gpus: list[str] = []
    mine = _unpacked(own, gpus, own=True)
    return [mine if rank == dist.get_rank() else _unpacked(box, gpus) for rank, box in enumerate(boxes)]


def _packed(value: Any) -> bytes:
    try:
        torch.save(value, buffer := io.BytesIO())
    except (pickle.PicklingError, AttributeError):  # a network with a lambda, or whose class is local to a function
        import cloudpickle

        torch.save(value, buffer := io.BytesIO(), pickle_module=cloudpickle)
    return buffer.getvalue()


def _unpacked(content: Any, gpus: list[str], own: bool = False) -> Any:
    """Unpickle a value onto the last of `gpus`, not the sender's. With `own`, add the value's GPUs to that list."""

    def here(storage: Any, place: str) -> Any:
        if not place.startswith("cuda"):
            return storage
        gpus.extend([place] if own else [])
        return storage.cuda(torch.device(gpus[-1]) if gpus else None)

    return torch.load(io.BytesIO(content), here, weights_only=False)
