"""A GPU that is only a label on CPU tensors, so that whole fits can run, with real values, where there is none.

Meta and fake tensors would stop at the first number that a fit reads. Here each tensor's storage is marked as on the
host or on the GPU, `.device` tells that story, and an operation that mixes the two fails as it would with CUDA.
"""

import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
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


def _named(device):
    return None if device is None else CUDA if torch.device(device).type == "cuda" else CPU


class PretendGPU(TorchFunctionMode):
    """`waits` lists where the host has waited for the GPU: to read from it, or to send it something."""

    def __init__(self):
        super().__init__()
        self.waits = []

    def _wait(self, what):
        frame = sys._getframe()
        while frame.f_back and not frame.f_globals.get("__name__", "").startswith("dkgp"):
            frame = frame.f_back
        self.waits.append(f"{frame.f_globals['__name__']}: {what}")

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__" and func.__self__.__name__ in ("device", "is_cuda", "is_cpu"):
            place = _place(args[0]) or CUDA
            return {"device": place, "is_cuda": place == CUDA, "is_cpu": place == CPU}[func.__self__.__name__]
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move(name, *args, **kwargs)
        if name == "_parse_to":
            return func(*args, **kwargs)
        given = list(_tensors([args, list(kwargs.values())]))
        places = {_place(one) for one in given if one.ndim or _place(one) == CUDA} - {None}
        if name in ("__getitem__", "__setitem__", "index_put_") and _place(args[0]) != CPU:
            if any(_place(one) == CPU and one.ndim for one in _tensors(args[1])):
                self._wait("an index from the host")
            if any(one.dtype == torch.bool for one in _tensors(args[1])):
                self._wait("a mask")
        elif len(places) > 1 and name not in _MIXED and name != "__set__" and not name.startswith("new_"):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got cuda:0 and cpu.")
        if CUDA in places and name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy.")
        if CUDA in places and name in _READS:
            self._wait(name)
        asked = _named(kwargs.get("device"))
        kwargs |= {"device": CPU} if asked else {}
        place = asked or (CUDA if CUDA in places else CPU if all(map(_place, given)) else None)
        if place == CUDA and kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'.")
        result = func(*args, **kwargs)
        if asked and name == "as_tensor" and _place(result) not in (None, asked):
            result = result.clone()
        if place == CUDA and name in ("tensor", "new_tensor"):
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
        here, there = _place(tensor), _named(device) if other is None else _place(other) or CUDA
        moves = there is not None and here is not None and here != there
        if moves and tensor.numel() > (there == CUDA):
            self._wait("a copy")
        result = tensor.to(
            dtype=dtype or tensor.dtype, copy=copy or moves, memory_format=layout or torch.preserve_format
        )
        return _mark(result, there or here)


@contextmanager
def pretend_gpu():
    """Within it, `device="cuda"` works. Backward passes are watched too."""
    mode, backward, from_numpy = PretendGPU(), torch.autograd._engine_run_backward, torch.from_numpy

    def watched(*args, **kwargs):
        with mode:
            return backward(*args, **kwargs)

    with ExitStack() as stack:
        for target, value in {
            "torch.autograd._engine_run_backward": watched,
            "torch.from_numpy": lambda array: _mark(from_numpy(array), CPU),
            "torch.autocast": lambda *_, **__: ExitStack(),
            "torch.cuda.mem_get_info": lambda _: (2**33, 2**33),
            "torch.cuda.memory_reserved": lambda _: 0,
            "torch.cuda.memory_allocated": lambda _: 0,
            "dkgp.kernels.products.KeOps.works": lambda _: False,
        }.items():
            stack.enter_context(mock.patch(target, value))
        yield stack.enter_context(mode)
