"""Tells us when the program imports a module.

Importing each HTTP library ourselves would take most of a second, for some that are never used.
It also fails on an event loop that forbids blocking calls, as LangGraph's server does.
"""

import sys
from collections.abc import Callable, Collection, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportHook:
    """A finder for `sys.meta_path`. It leaves both finding and loading to those after it."""

    def __init__(self, names: Collection[str], on_import: Callable[[str], None]) -> None:
        self._names = names
        self._on_import = on_import

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._names:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec:
                if spec.loader:
                    spec.loader = _Loader(spec, self._on_import)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    """Stands in for a module's own loader until the module is run."""

    def __init__(self, spec: ModuleSpec, on_import: Callable[[str], None]) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._on_import = on_import

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._on_import(self._spec.name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def is_being_imported(module: ModuleType) -> bool:
    return getattr(module.__spec__, "_initializing", False)
