"""Waits for PyTorch's slow modules, so that a program that never imports them does not pay for them."""

import importlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

_waiting: dict[str, list[Callable[[ModuleType], None]]] = {}


def torch_has_module(name: str) -> bool:
    """Unlike importlib.util.find_spec, this does not import the module's parents."""
    folders = [str(Path(root, *name.split(".")[1:-1])) for root in torch.__path__]
    return name in sys.modules or importlib.machinery.PathFinder.find_spec(name, folders) is not None


def when_imported(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Calls back with the module now if it has been imported, and otherwise at the end of its import."""
    if name in sys.modules:
        callback(importlib.import_module(name))  # This waits if another thread is still importing it.
        return
    _waiting.setdefault(name, []).append(callback)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


class _Loader(importlib.abc.Loader):
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for callback in _waiting.pop(module.__name__, []):
            callback(module)


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in _waiting:
            return None
        # Only the finders behind this one, since one ahead of it may be asking the others in the same way.
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                spec.loader = _Loader(spec.loader)
                return spec
        return None


_FINDER = _Finder()
