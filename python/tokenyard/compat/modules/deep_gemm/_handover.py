"""Leaves every call to the real DeepGEMM, if it is installed, on the GPUs that are newer than Hopper.

tokenyard has only its portable kernel for those. The real library has no kernel for the GPUs before Hopper.
Each call decides, rather than the import, which must not start CUDA in a process that will fork.
"""

import functools
import logging
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from deep_gemm import _real

_HOPPER = 9

# By a GPU's index. It is settled by the first call, so that a GEMM and the layout of its scales stay together.
_libraries: dict[int, ModuleType | None] = {-1: None}


def _gpu_of(values: Iterable[object]) -> int:
    """That of the first tensor, or -1 for the CPU. With no tensor, the current GPU if CUDA has started."""
    for value in values:
        first = value[0] if isinstance(value, tuple | list) and value else value
        if isinstance(first, Tensor):
            return first.get_device() if first.is_cuda else -1
    return torch.cuda.current_device() if torch.cuda.is_initialized() else -1


def _generation(gpu: int) -> int:
    """Unlike `get_device_capability`, this is a constant to `torch.compile`."""
    return int(torch.cuda.get_device_properties(gpu).major)


def _library_for(gpu: int) -> ModuleType | None:
    if _generation(gpu) <= _HOPPER:
        return None
    try:
        return _real.real_deep_gemm()
    except Exception as error:
        logging.getLogger("tokenyard").warning(
            "The real DeepGEMM failed to import, so cuda:%d gets the slower portable kernel: %r", gpu, error
        )
        return None


def _either(name: str, own: Callable[..., Any]) -> Callable[..., Any]:
    # Some versions lack an old alias, but have the name that it stands for.
    usual_name = own.__name__

    @functools.wraps(own)
    def call(*args: Any, **kwargs: Any) -> Any:
        gpu = _gpu_of((*args, *kwargs.values()))
        if gpu not in _libraries:
            _libraries[gpu] = _library_for(gpu)
        if (real := _libraries[gpu]) is None:
            return own(*args, **kwargs)
        return (getattr(real, name, None) or getattr(real, usual_name, own))(*args, **kwargs)

    return call


def hand_over(namespace: dict[str, Any], names: Iterable[str]) -> None:
    """Makes these functions of a module do so. One that the real library lacks stays tokenyard's."""
    namespace.update({name: _either(name, namespace[name]) for name in names})
