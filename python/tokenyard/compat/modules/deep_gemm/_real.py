"""Finds the DeepGEMM that this package hides, and passes on to it what is not provided here."""

import importlib
import importlib.abc
import importlib.util
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

_PACKAGE = "deep_gemm"
_ALIAS = "_deep_gemm_behind_tokenyard"
# vLLM turns to the copy that it ships only if there is no `deep_gemm`, so this package hides that one too.
_VENDORED = "vllm.third_party.deep_gemm"

_lock = threading.RLock()
_loaded: ModuleType | None = None
# The last value that each setter was given.
_settings: dict[str, Any] = {}


def _installed() -> ModuleSpec | None:
    for folder in sys.path:
        found = PathFinder.find_spec(_PACKAGE, [folder])
        # Not a bare folder, nor any copy of this package.
        if found and found.origin and not Path(found.origin).with_name("_real.py").exists():
            return importlib.util.spec_from_file_location(_ALIAS, found.origin)
    return None


def _import() -> ModuleType | None:
    if (spec := _installed()) and spec.loader:
        module = sys.modules[_ALIAS] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            for name in [name for name in sys.modules if name.partition(".")[0] == _ALIAS]:
                del sys.modules[name]
            raise
        return module
    if "vllm" in sys.modules and importlib.util.find_spec(_VENDORED):
        return importlib.import_module(_VENDORED)
    return None


def real_deep_gemm() -> ModuleType | None:
    """The real DeepGEMM, which is imported on first use, or None. Only the stand-in has this function."""
    global _loaded
    with _lock:
        if _loaded is None and _ALIAS in sys.modules:
            # It is being imported, and asks for its own parts by their full names.
            return sys.modules[_ALIAS]
        if _loaded is None and (module := _import()):
            _loaded = module
            for setter, value in _settings.items():
                _apply(module, setter, value)
        return _loaded


def _apply(module: ModuleType, setter: str, value: Any) -> None:
    if hasattr(module, setter):
        getattr(module, setter)(value)


def forward_setting(setter: str, value: Any) -> None:
    """The real library's kernels obey the same settings, whenever it is imported."""
    with _lock:
        if _loaded is not None:
            _apply(_loaded, setter, value)
        _settings[setter] = value


def _real_for(name: str, error: type[Exception]) -> ModuleType:
    missing = f"{name} is not part of tokenyard's stand-in for DeepGEMM"
    try:
        real = real_deep_gemm()
    except Exception as cause:
        raise error(f"{missing}, and the real DeepGEMM failed to import: {cause!r}") from cause
    if real is None:
        raise error(f"{missing}, and the real DeepGEMM is not installed further along sys.path.")
    return real


def fallback(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for one of this package's modules."""

    def look_up(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        real = _real_for(f"{module}.{name}", AttributeError)
        try:
            return getattr(importlib.import_module(real.__name__ + module.removeprefix(_PACKAGE)), name)
        except (AttributeError, ImportError):
            raise AttributeError(
                f"{module}.{name} is neither in tokenyard's stand-in nor in the DeepGEMM at {real.__file__}."
            ) from None

    return look_up


class _Submodules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """The last finder, so it is asked only for modules that this package lacks, such as `deep_gemm.mega`."""

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not fullname.startswith(f"{_PACKAGE}."):
            return None
        theirs = _real_for(fullname, ModuleNotFoundError).__name__ + fullname.removeprefix(_PACKAGE)
        return ModuleSpec(fullname, self, loader_state=theirs) if importlib.util.find_spec(theirs) else None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)


def forward_submodules() -> None:
    sys.meta_path.append(_Submodules())
