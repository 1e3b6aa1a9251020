from functools import partial, update_wrapper

import pytest
import torch

from dkgp._state import streams
from tests.scaling.pretend_gpu import PretendGPU


class OnGPU(torch.Generator):
    pass


@pytest.fixture(autouse=True)
def generators_of_the_pretended_gpu(monkeypatch):
    """They draw from the CPU's stream, so that results can be compared."""
    watch = PretendGPU.__torch_function__

    def with_generator(self, func, types, args=(), kwargs=None):
        if isinstance((kwargs or {}).get("generator"), OnGPU):
            func = update_wrapper(partial(func, generator=streams.own_generator()), func)
            kwargs = {key: value for key, value in kwargs.items() if key != "generator"}
        return watch(self, func, types, args, kwargs)

    if not torch.cuda.is_available():
        monkeypatch.setattr(streams, "new_generator", lambda on: torch.Generator() if on.type == "cpu" else OnGPU())
        monkeypatch.setattr(PretendGPU, "__torch_function__", with_generator)
