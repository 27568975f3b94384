"""Under `torch.autocast`, the GEMMs run in its type, as `torch.matmul` does."""

from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def _is_cast(value: object) -> bool:
    return (
        isinstance(value, Tensor) and value.dtype in FLOATS and torch.is_autocast_enabled(value.device.type)
    )


def autocast(operands: list[Any], factors: list[Any], out: Tensor | None) -> list[Any]:
    """Both lists as one. `factors` are biases and top-k weights, which may stay in float32.

    Operands that already share a 16-bit type keep it, and `out` fixes the type, as it does in PyTorch.
    """
    if not torch._C._is_any_autocast_enabled() or out is not None:
        return operands + factors
    cast = [value for value in operands if _is_cast(value)]
    if all(value.dtype == cast[0].dtype != torch.float32 for value in cast):
        return operands + factors
    dtype = torch.get_autocast_dtype(cast[0].device.type)
    return [value.to(dtype) if _is_cast(value) else value for value in operands] + [
        value.float() if _is_cast(value) and value.dtype != dtype else value for value in factors
    ]


def for_exchange(values: Any, weights: Any, out: Tensor | None = None) -> list[Any]:
    """A GPU exchanges only 16-bit values, so it casts float32 ones. The CPU takes them as they are."""
    on_gpu = isinstance(values, Tensor) and values.is_cuda
    return autocast([values], [weights], out) if on_gpu else [values, weights]
