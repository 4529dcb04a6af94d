"""Lets `torch.load` open formats and quantized tensors with its defaults, without importing anything."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

_LOADER = "torch.serialization"


def _restore(text: str) -> Any:
    return import_module("qdsl.api.formats").restore(text)


class _Quantized:
    """Answers to the name of `Quantized`, and imports that class when a pickle asks for an instance."""

    def __new__(cls, *arguments: Any) -> Any:
        real = import_module("qdsl.api.quantized").Quantized
        # The loader sets the state only of classes that it was given, under whatever name.
        sys.modules[_LOADER].add_safe_globals([(real, "qdsl.Quantized")])
        return real(*arguments) if arguments else object.__new__(real)


def _allow(loader: ModuleType) -> None:
    loader.add_safe_globals(
        [(_restore, "qdsl.api.formats.restore"), (_Quantized, "qdsl.api.quantized.Quantized")]
    )


class _Watcher:
    """An import hook that waits for torch, and then removes itself."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != _LOADER:
            return None
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        spec: Any = find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_allow(module: ModuleType) -> None:
            del spec.loader.exec_module
            execute(module)
            _allow(module)

        spec.loader.exec_module = execute_and_allow
        return spec  # type: ignore[no-any-return]


def allow_in_torch_load() -> None:
    if _LOADER in sys.modules:
        _allow(sys.modules[_LOADER])
    else:
        sys.meta_path.insert(0, _Watcher())
