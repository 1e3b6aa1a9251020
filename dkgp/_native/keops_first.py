"""Making `keops` run before GPyTorch, whoever imports that, at no cost until then."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from typing import Any

from dkgp._native.builder import may_compile


def arrange() -> None:
    """Mark KeOps as absent if `DKGP_NATIVE` is 0, or else watch for the import of GPyTorch if KeOps is installed."""
    if not may_compile():
        sys.modules.setdefault("pykeops", None)  # type: ignore[arg-type]
    elif "pykeops" not in sys.modules and importlib.util.find_spec("pykeops") and _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    """Finds GPyTorch as the other finders do. It then stays, since removing it could disturb any import under way."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "gpytorch":
            return None
        for finder in sys.meta_path:
            if finder is not cls and hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                spec.loader = spec.loader and _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    """Imports KeOps, and gives way to GPyTorch's own loader. A finder must not import, as it holds a global lock."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def create_module(self, spec: ModuleSpec) -> Any:
        spec.loader = self._loader
        importlib.import_module("dkgp._native.keops")
        return self._loader.create_module(spec)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
