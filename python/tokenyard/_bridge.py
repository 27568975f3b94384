"""Turns PyTorch's tensors, streams and allocator into what the native module takes, and results back."""

# So that making a closure evaluates no annotation.
from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from tokenyard._transforms import refuse_tangents

# In the order of the native DType.
DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.int32, torch.int64, torch.uint8)
_PLAIN = (Tensor, torch.nn.Parameter)


class WrapperError(TypeError):
    """A tensor only wraps others, as a DTensor does. PyTorch's dispatcher may be able to unwrap it."""


class LazyError(ValueError):
    """A tensor's values are not in its memory: it is a negated view, or zeros that have none. See `resolve`."""


def resolve(tensor: Tensor) -> Tensor:
    """A copy, if `tensor` would raise LazyError."""
    return tensor.clone() if tensor.is_neg() or tensor._is_zerotensor() else tensor


def require_tensor(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}, but must be a torch.Tensor.")


def require_native_type(name: str, tensor: Any) -> None:
    require_tensor(name, tensor)
    if tensor.dtype not in DTYPES:
        raise TypeError(
            f"{name} is {tensor.dtype}, but values must be bfloat16, float16 or float32, and ids int32 or int64."
        )


def require_memory(name: str, tensor: Tensor) -> None:
    if not (tensor.is_cuda or tensor.is_cpu) or tensor.layout != torch.strided:
        raise ValueError(
            f"{name} is {tensor.layout} on {tensor.device}, but must be dense, on the CPU or a CUDA GPU."
        )
    if type(tensor) is not Tensor and type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise WrapperError(
            f"{name} is a {type(tensor).__name__}, which has no memory of its own, or gives it another meaning. "
            "Pass the tensor that it wraps, as to_local() or wait() gives it."
        )
    if tensor.is_neg():
        raise LazyError(f"{name} is a negated view, which this call cannot take. Pass its resolve_neg().")
    if forward_ad._current_level >= 0:
        refuse_tangents(tensor)
    # Its storage's address is null.
    if tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize and tensor.numel():
        if tensor._is_zerotensor():
            raise LazyError(
                f"{name} is zeros that have no memory, which this call cannot take. Pass its clone()."
            )
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but its memory has been freed.")


def view(name: str, tensor: Any) -> Any:
    """A DLPack capsule of `tensor`, which must stay alive for the call."""
    # What nearly every tensor passes, with no calls of our own.
    if (
        type(tensor) in _PLAIN
        and (tensor.is_cuda or tensor.is_cpu)
        and tensor.layout is torch.strided
        and tensor.dtype in DTYPES
        and forward_ad._current_level < 0
        and not tensor.is_neg()
        and tensor.data_ptr() != tensor.storage_offset() * tensor.itemsize
    ):
        return to_dlpack(tensor)
    require_native_type(name, tensor)
    require_memory(name, tensor)
    return to_dlpack(tensor)


def optional_view(name: str, tensor: Tensor | None) -> Any:
    return None if tensor is None else view(name, tensor)


def require_choice(name: str, value: object, allowed: Collection[str | None]) -> None:
    if not (value is None or isinstance(value, str)) or value not in allowed:
        raise ValueError(f"{name} is {value!r}, but must be one of {', '.join(map(repr, allowed))}.")


def integer(name: str, value: int, bits: int = 64) -> int:
    """`value` as an int that fits the native argument. The native code checks its range."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}, but must be an integer.") from None
    if number.bit_length() >= bits:
        raise ValueError(f"{name} is {number}, which is far past its limit.")
    return number


def optional_integer(name: str, value: int | None, bits: int = 64) -> int | None:
    return None if value is None else integer(name, value, bits)


def integers(name: str, values: Iterable[int]) -> list[int]:
    try:
        listed = list(values)
    except TypeError:
        raise TypeError(f"{name} is {values!r}, but must be a list of integers.") from None
    return [integer(f"an entry of {name}", value, 32) for value in listed]


@functools.cache
def is_cuda(device: torch.device) -> bool:
    """Reading a device's type takes several times as long."""
    return device.type == "cuda"


def context(
    device: torch.device, sms: int | None, allocated: list[Tensor] | None = None, zero_integers: bool = False
) -> tuple[int, int | None, Callable[[list[int], int], tuple[Tensor, int]]]:
    """The current stream, `sms`, and PyTorch's allocator for `device`. What it allocates is added to `allocated`."""

    def allocate(shape: list[int], dtype: int) -> tuple[Tensor, int]:
        make = torch.zeros if zero_integers and DTYPES[dtype] == torch.int32 else torch.empty
        tensor = make(shape, dtype=DTYPES[dtype], device=device)
        if allocated is not None:
            allocated.append(tensor)
        return tensor, tensor.data_ptr()

    if is_cuda(device):
        stream = torch._C._cuda_getCurrentRawStream(device.index)
    else:
        # PyTorch tells OpenMP its thread count the first time that each thread asks for it.
        torch.get_num_threads()
        stream = 0
    return stream, None if sms is None else integer("sms", sms, 32), allocate


def keep_for_current_stream(*tensors: Tensor | None) -> None:
    """Stops PyTorch's allocator from reusing memory that another stream made while this one still needs it."""
    for tensor in tensors:
        if tensor is not None and tensor.is_cuda:
            tensor.record_stream(torch.cuda.current_stream(tensor.device))
