"""A GPU that is only a label on CPU tensors, so that whole fits can run, with real values, where there is none.

Meta and fake tensors would stop at the first number that a fit reads. Here each tensor's storage is marked as on the
host or on the GPU, `.device` tells that story, and an operation that mixes the two fails as it would with CUDA.
There are two CUDA GPUs, and Apple's MPS, which has no float64.
"""

import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dkgp._state import own_generator

CPU, MPS = torch.device("cpu"), torch.device("mps", 0)
GPUS = torch.device("cuda", 0), torch.device("cuda", 1)
# These take tensors from both sides.
_MIXED = {
    "copy_",
    "_foreach_copy_",
    "view_as",
    "expand_as",
    "reshape_as",
    "_has_compatible_shallow_copy_type",
    "tensor_split",
}
_READS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "nonzero", "unique", "equal"}


def _tensors(value):
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for one in value:
            yield from _tensors(one)


def _place(tensor):
    try:
        return getattr(tensor.untyped_storage(), "place", None)
    except (RuntimeError, NotImplementedError):  # one of torch.func's wrappers
        return None


def _mark(value, place):
    for tensor in _tensors(value):
        try:
            tensor.untyped_storage().place = place
        except (RuntimeError, NotImplementedError):
            continue
    return value


def _on_gpu(place):
    return place not in (None, CPU)


def _require_a_known_precision(result, place):
    if place == MPS and any(one.dtype == torch.float64 for one in _tensors(result)):
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64.")


class GPUGenerator(torch.Generator):
    """It stands for a GPU's. Its draws come from the CPU's stream, so that results can be compared."""


class PretendGPU(TorchFunctionMode):
    """`waits` lists where the host has waited for a GPU: to read from it, or to send it something.

    `current` is the GPU that `"cuda"` means, and `used` holds all that have been given a tensor.
    """

    def __init__(self, home):
        super().__init__()
        self.waits, self.current, self.used = [], GPUS[0], set()
        self._home = self._named(home)

    def _named(self, device):
        if device is None:
            return None
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if device.type != "cuda":
            return MPS if device.type == "mps" else CPU
        if device.index is not None and device not in GPUS:
            raise RuntimeError("CUDA error: invalid device ordinal")
        return self.current if device.index is None else device

    def set_device(self, device):
        self.current = self._named(device)

    def receive(self, storage, device=None):
        """`UntypedStorage.cuda`."""
        storage.place = self._named("cuda" if device is None else device)
        self.used.add(storage.place)
        return storage

    def _wait(self, what):
        frame = sys._getframe()
        while frame.f_back and not frame.f_globals.get("__name__", "").startswith("dkgp"):
            frame = frame.f_back
        self.waits.append(f"{frame.f_globals['__name__']}: {what}")

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__" and func.__self__.__name__ in ("device", "is_cuda", "is_cpu", "is_mps"):
            place, asked = _place(args[0]) or self._home, func.__self__.__name__
            return place if asked == "device" else asked == f"is_{place.type}"
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move(name, *args, **kwargs)
        if name == "_parse_to":
            return func(*args, **kwargs)
        given = list(_tensors([args, list(kwargs.values())]))
        places = {_place(one) for one in given if one.ndim or _on_gpu(_place(one))} - {None}
        gpu = next((_place(one) for one in given if _on_gpu(_place(one))), None)
        if name in ("__getitem__", "__setitem__", "index_put_") and _place(args[0]) != CPU:
            if any(_place(one) == CPU and one.ndim for one in _tensors(args[1])):
                self._wait("an index from the host")
            if any(one.dtype == torch.bool for one in _tensors(args[1])):
                self._wait("a mask")
        elif len(places) > 1 and name not in _MIXED and name != "__set__" and not name.startswith("new_"):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {places}.")
        if gpu and name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {gpu} device type tensor to numpy.")
        if gpu and name in _READS:
            self._wait(name)
        asked = self._named(kwargs.get("device"))
        kwargs |= {"device": CPU} if asked else {}
        place = asked or gpu or (CPU if all(map(_place, given)) else None)
        self.used |= {place} if _on_gpu(place) else set()
        if isinstance(kwargs.get("generator"), GPUGenerator):
            kwargs["generator"] = own_generator()
        elif _on_gpu(place) and kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'.")
        result = func(*args, **kwargs)
        _require_a_known_precision(result, place)
        if asked and name == "as_tensor" and _place(result) not in (None, asked):
            result = result.clone()
        if _on_gpu(place) and name in ("tensor", "new_tensor"):
            self._wait("a copy from the host")
        known = {one.untyped_storage()._cdata for one in given if _place(one)}
        for tensor in _tensors(result) if place else ():
            if not _place(tensor) and (not known or tensor.untyped_storage()._cdata not in known):
                _mark(tensor, place)
        return result

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        other = next(_tensors(args), None)
        device, dtype, _, layout = (
            (name, None, False, None) if name in ("cpu", "cuda") else torch._C._nn._parse_to(*args, **kwargs)
        )
        here, there = _place(tensor), self._named(device) if other is None else _place(other) or self._home
        moves = there is not None and here is not None and here != there
        if moves and tensor.numel() > _on_gpu(there):
            self._wait("a copy")
        result = tensor.to(
            dtype=dtype or tensor.dtype, copy=copy or moves, memory_format=layout or torch.preserve_format
        )
        self.used |= {there} if _on_gpu(there) else set()
        for place in here, there:  # MPS converts before it copies
            _require_a_known_precision(result, place)
        return _mark(result, there or here)


@contextmanager
def pretend_gpu(home="cuda:0"):
    """Within it, `device="cuda"` works. Backward passes are watched too. Tensors from before count as on `home`."""
    mode, backward, from_numpy = PretendGPU(home), torch.autograd._engine_run_backward, torch.from_numpy

    def watched(*args, **kwargs):
        with mode:
            return backward(*args, **kwargs)

    with ExitStack() as stack:
        for target, value in {
            "torch.autograd._engine_run_backward": watched,
            "torch.from_numpy": lambda array: _mark(from_numpy(array), CPU),
            "torch.autocast": lambda *_, **__: ExitStack(),
            "torch.cuda.set_device": mode.set_device,
            "torch.cuda.mem_get_info": lambda _: (2**33, 2**33),
            "torch.cuda.memory_reserved": lambda _: 0,
            "torch.cuda.memory_allocated": lambda _: 0,
            "dkgp._state.streams.new_generator": lambda device: torch.Generator() if device == CPU else GPUGenerator(),
            "dkgp.kernels.products.KeOps.works": lambda _: False,
        }.items():
            stack.enter_context(mock.patch(target, value))
        yield stack.enter_context(mode)


@contextmanager
def sending_from(gpu):
    """Within it, the pretended GPUs can be found, and `torch.save` and `torch.load` know of them, as ranks need."""
    with (
        mock.patch("torch.cuda.is_available", return_value=True),
        mock.patch("torch.serialization.location_tag", lambda storage: str(getattr(storage, "place", CPU))),
        mock.patch("torch.UntypedStorage.cuda", lambda *arguments: gpu.receive(*arguments)),
    ):
        yield
