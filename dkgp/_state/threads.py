"""Locks for objects that change, and settings that belong to one thread or are shared by all."""

import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, cast
from weakref import WeakValueDictionary

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])

# Locks are kept apart from their objects, which can then be copied and pickled. Each lasts while a thread wants it.
_locks: WeakValueDictionary[int, Any] = WeakValueDictionary()
_guard = threading.Lock()


def _forget_locks() -> None:
    """Drop all locks in a forked child, which has none of the threads that may hold them."""
    global _locks, _guard
    _locks, _guard = WeakValueDictionary(), threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_locks)


def lock_of(owner: object) -> AbstractContextManager[Any]:
    """The reentrant lock of any object."""
    with _guard:
        return _locks.setdefault(id(owner), threading.RLock())


def locked(method: Method) -> Method:
    """Make a method wait until no other thread is in a locked method of the same object."""

    @functools.wraps(method)
    def wrapper(self: object, *args: Any, **kwargs: Any) -> Any:
        with lock_of(self):
            return method(self, *args, **kwargs)

    return cast(Method, wrapper)


@contextmanager
def set_for_block(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Give a context variable a value until the block ends. Other threads do not see it."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def shared(setting: Callable[[], AbstractContextManager[Any]]) -> Callable[[], Any]:
    """A context for a process-wide setting, which the first thread to enter makes and the last to leave undoes.

    If each thread saved and restored the setting itself, one could restore what another had set, and so for good.
    """
    stack, users = ExitStack(), 0

    @contextmanager
    def context() -> Iterator[None]:
        nonlocal users
        with lock_of(stack):
            if not users:
                stack.enter_context(setting())
            users += 1
        try:
            yield
        finally:
            with lock_of(stack):
                users -= 1
                if not users:
                    stack.close()

    return context
