"""Recording what a prediction does with its rows, as an ONNX graph.

The model's own code runs on real rows, and each of torch's operations on a tensor that depends on them adds nodes.
Everything else is computed once, and becomes a constant.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.nn.functional import one_hot
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dkgp._state import set_for_block
from dkgp.serving.graph import DOUBLE, Graph
from dkgp.serving.operators import OPERATORS
from dkgp.serving.refusals import untranslatable
from dkgp.serving.rewrites import FACTORS, REWRITES
from dkgp.serving.values import Values

# These take only a shape from their argument.
_MAKERS = {"new_zeros", "new_ones", "new_full", "zeros_like", "ones_like", "full_like"}
_EMPTY = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_RANDOM = {"rand", "randn", "randint", "normal", "normal_", "uniform_", "bernoulli", "bernoulli_"}
# Functions that read values only to raise an error, by module and name. Any other reading could steer a branch.
# The first kind take `any` or `all` of a mask of the rows, and the file gives NaN for a row that they would refuse.
_ROW_CHECKS = {
    ("dkgp.posteriors.recorded", "check_exposure"),
    ("dkgp.posteriors.levels", "index"),
    ("dkgp.kernels.geographic", "_cartesian"),
}
_CHECKS = _ROW_CHECKS | {("dkgp.networks.inputs", "require_finite"), ("torch.distributions.distribution", "__init__")}
_BRANCHES = "chooses what to compute from the values of the rows"
# torch notes in global flags that a mode is active, and two threads could leave them set.
_one_at_a_time = threading.Lock()
# The operations that are being rewritten. Some of torch's decompositions lead back to where they began.
_open: ContextVar[tuple[Any, ...]] = ContextVar("open", default=())
_recording: ContextVar[Values | None] = ContextVar("recording", default=None)


def record(graph: Graph, function: Callable[[Tensor], Sequence[Tensor]], rows: Tensor, value: str) -> list[str]:
    """Add a function of rows to a graph, and return its results there.

    Args:
        graph: Where the nodes go.
        function: A torch function whose results have a row for each row. The nodes serve any rows of the same shape.
        rows: An example of its argument.
        value: That argument in the graph.
    """
    values, rows = Values(graph), rows.clone(memory_format=torch.contiguous_format)
    values.write(rows, value)
    with _one_at_a_time, set_for_block(_recording, values), _Escapes(values), _Recorder(values, len(rows)) as recorder:
        results = list(function(rows))
        for refused in recorder.refused:
            results = [one.masked_fill(refused.view(-1, *[1] * (one.ndim - 1)), torch.nan) for one in results]
    return [values.read(one) for one in results]


def repeated(count: int, step: Callable[[Tensor], Tensor], state: Tensor) -> Tensor:
    """Apply a step `count` times to a state that depends on the rows. It is recorded once, as a loop."""
    if (values := _recording.get()) is None:
        return reduce(lambda last, _: step(last), range(count), state)
    body, own = values.graph.loop_body()[0], state.new_zeros(state.shape)
    with values.within(body):
        values.write(own, body.input(DOUBLE, own.shape))
        body.output(values.read(step(own)), DOUBLE, own.shape)
    values.write(own, values.graph("Loop", count, True, values.read(state), body=body))
    return own


def _callers() -> Iterator[Any]:
    frame: Any = sys._getframe(1)
    while frame := frame.f_back:
        yield frame


def _refusal(problem: str) -> Exception:
    frames = (frame for frame in _callers() if frame.f_code.co_varnames[:1] in (("self",), ("kernel",)))
    return untranslatable([frame.f_locals.get(frame.f_code.co_varnames[0]) for frame in frames], problem)


def _is_checking(checks: set[tuple[str, str]] = _CHECKS) -> bool:
    return any((frame.f_globals.get("__name__"), frame.f_code.co_name) in checks for frame in _callers())


class _Escapes(TorchFunctionMode):
    """Refuses code that takes the rows' values out of torch, where they cannot be followed."""

    def __init__(self, values: Values) -> None:
        super().__init__()
        self._values = values

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = function in (Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.data_ptr)
        if leaves and self._values.varies(args[0]) and not _is_checking():
            raise _refusal("computes outside torch")
        if function is one_hot and (count := (kwargs or {}).get("num_classes", (*args, 0)[1])) > 0:
            return (args[0][..., None] == torch.arange(count, device=args[0].device)).long()  # torch's reads values
        return function(*args, **kwargs or {})


class _Recorder(TorchDispatchMode):
    """Runs each operation, and translates it if an argument depends on the rows. A mode belongs to one thread."""

    def __init__(self, values: Values, count: int) -> None:
        super().__init__()
        self._values, self._count = values, count
        # For each check, which of the `count` rows fail it.
        self.refused: list[Tensor] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call would import torch's compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._run(func, args, kwargs or {})

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, values = func.overloadpacket.__name__, self._values
        if name in _EMPTY:  # what the memory held must not reach the file
            return func(*args, **kwargs).zero_()
        varying = [one for one in tree_leaves((args, kwargs)) if values.varies(one)]
        if not varying and name in _RANDOM and kwargs.get("generator") is None:
            raise _refusal("draws random numbers")
        if not varying or name in _MAKERS or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if name in ("any", "all") and _is_checking(_ROW_CHECKS):
            self._note(args[0], failure=name == "any")
        if func.namespace == "prims":
            with self:
                return func.impl_aten(*args, **kwargs)
        with self:  # if torch itself defines it by other operations
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if func._schema.is_mutable and (name.endswith("_") or "out" in kwargs):
            return self._in_place(func, name, args, kwargs)
        result = func(*args, **kwargs)
        outputs = [one for one in tree_leaves(result) if isinstance(one, Tensor)]
        if not outputs:  # GPyTorch asks whether two inputs are equal only to take a shortcut
            if result is not None and name not in ("equal", "is_same_size") and not _is_checking():
                raise _refusal(_BRANCHES)
        elif any(one.layout != torch.strided for one in outputs):
            raise _refusal("makes a sparse matrix from the rows")
        elif not all(_is_view(one, varying) for one in outputs):
            found = self._translated(func, name, outputs[0], args, kwargs)
            for i, one in enumerate(outputs):
                values.write(one, found[i] if i < len(found) else self._missing(name))
        return result

    def _note(self, mask: Tensor, failure: bool) -> None:
        """Keep a check's mask, whose first axis longer than 1 is the rows."""
        if self._count == 1 or mask.squeeze().shape[:1] == (self._count,):
            with self:
                self.refused.append((mask == failure).reshape(self._count, -1).sum(1) > 0)

    def _in_place(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Translate the operation that returns the same values in a new tensor, and write those."""
        target, others = kwargs.get("out", args[0]), {key: one for key, one in kwargs.items() if key != "out"}
        plain = name.replace("__i", "__") if name.startswith("__") else name.removesuffix("_")
        if (pure := getattr(torch.ops.aten, plain, None)) is None or not isinstance(target, Tensor):
            raise _refusal(_lacking(name))
        with self:
            new = pure(*args, **others).to(target.dtype)
        value, result = self._values.read(new), func(*args, **kwargs)
        self._values.write(target, value)
        return result

    def _translated(self, func: Any, name: str, first: Tensor, args: Any, kwargs: dict[str, Any]) -> list[str]:
        """Return the values of an operation's outputs, or of as many of the first ones as can be translated."""
        values = self._values
        if name in FACTORS:
            kwargs = kwargs | {"varies": values.varies(args[FACTORS[name]])}
        with suppress(TypeError, NotImplementedError):  # an overload with other arguments
            if name in OPERATORS and (found := OPERATORS[name](values, first, *args, **kwargs)) is not NotImplemented:
                return [found] if isinstance(found, str) else found
        torchs = None if func in _open.get() else decomposition_table.get(func)
        for rewrite in filter(None, [REWRITES.get(name), torchs]):
            with suppress(TypeError, NotImplementedError):
                with set_for_block(_open, (*_open.get(), func)), self:
                    same = rewrite(*args, **kwargs)
                if same is not NotImplemented:
                    return [values.read(one) for one in tree_leaves(same) if isinstance(one, Tensor)]
        if torch.Tag.dynamic_output_shape in func.tags and not _is_checking():
            raise _refusal(_BRANCHES)
        return []

    def _missing(self, name: str) -> str:
        """Return a value that refuses the export if a result turns out to depend on it."""
        return self._values.graph(_refusal(_lacking(name)))


def _lacking(name: str) -> str:
    return f"uses torch's operation {name!r}, which has no translation to ONNX"


def _is_view(tensor: Tensor, others: list[Tensor]) -> bool:
    return any(tensor.untyped_storage() is one.untyped_storage() and tensor.dtype == one.dtype for one in others)
