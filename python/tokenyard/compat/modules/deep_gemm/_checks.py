"""Checks that name arguments as DeepGEMM's callers know them."""

from collections.abc import Sequence

import torch
from torch import Tensor


def require(name: str, tensor: Tensor, dtypes: Sequence[torch.dtype], **dims: int | None) -> None:
    """A dimension given as None may have any size. With no `dims`, so may the shape."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}, but must be a tensor.")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} is {tensor.dtype}, but must be {' or '.join(map(str, dtypes))}.")
    if dims:
        require_shape(name, tensor.shape, **dims)


def require_shape(name: str, shape: Sequence[int], **dims: int | None) -> None:
    if len(shape) != len(dims) or any(
        size not in (None, found) for found, size in zip(shape, dims.values(), strict=True)
    ):
        wanted = ", ".join(dim if size is None else f"{dim}={size}" for dim, size in dims.items())
        raise ValueError(f"{name} has shape {list(shape)}, but must be [{wanted}].")


def require_layout(name: str, layout: Tensor, d: Tensor, **dims: int | None) -> None:
    require(name, layout, [torch.int32], **dims)
    if layout.device != d.device:
        raise ValueError(f"{name} is on {layout.device}, but must be on {d.device}.")


def require_scales(name: str, scales: Tensor, values: Sequence[int], block_mn: int, block_k: int) -> None:
    if block_mn < 1 or block_k < 1:
        raise ValueError(f"the recipe has blocks of {block_mn} × {block_k}, but both must be positive.")
    span = block_k * (4 if scales.dtype == torch.int32 else 1)
    expected = [*values[:-2], -(-values[-2] // block_mn), -(-values[-1] // span)]
    if list(scales.shape) != expected:
        raise ValueError(
            f"{name} have shape {list(scales.shape)}, but {list(values)} values in the recipe's blocks of "
            f"{block_mn} × {block_k} need {expected} in {scales.dtype}."
        )


def split_pair(name: str, pair: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"{name} is a {type(pair).__name__}, but must be a pair of tensors, (data, scales).")
    # int8 holds two E2M1 values, and int32 four E8M0 scales.
    require(f"{name}'s data", pair[0], [torch.float8_e4m3fn, torch.int8])
    require(f"{name}'s scales", pair[1], [torch.float32, torch.int32])
    return pair[0], pair[1]


def start_from(c: Tensor | None, d: Tensor) -> bool:
    """Puts `c` in `d`, and says whether there is anything to add to."""
    if c is None:
        return False
    require("c", c, [d.dtype])
    if c.shape != d.shape:
        raise ValueError(f"c has shape {list(c.shape)}, but must have that of d, {list(d.shape)}.")
    if c.data_ptr() != d.data_ptr() or c.stride() != d.stride():
        d.copy_(c)
    return True
