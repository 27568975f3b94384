"""Checks of DeepEP's arguments, and its rows as the exchange takes them.

Everything is checked before a call's first round, so that a refused call leaves the ranks in step.
"""

from collections.abc import Callable, Sequence
from typing import NoReturn, TypeAlias

import torch
from torch import Tensor

import tokenyard as ty
from tokenyard import engine

Rows: TypeAlias = Tensor | tuple[Tensor, Tensor]
Bias: TypeAlias = Tensor | tuple[Tensor | None, Tensor | None] | None

IDS = (torch.int64, torch.int32)
INT32 = (torch.int32,)
FLOAT32 = (torch.float32,)
VALUES = (torch.bfloat16, torch.float16)
FP8_BLOCK = 128


def _matches(found: Sequence[int], shape: Sequence[int | None]) -> bool:
    return len(found) == len(shape) and all(n in (None, m) for n, m in zip(shape, found, strict=True))


def require(
    name: str,
    tensor: object,
    shape: Sequence[int | None],
    dtypes: Sequence[torch.dtype],
    device: torch.device | None = None,
) -> Tensor:
    """`None` in `shape` is any size."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is {'None' if tensor is None else type(tensor)}, but must be a tensor.")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} is {tensor.dtype}, but must be {' or '.join(map(str, dtypes))}.")
    if tensor.shape != shape and not _matches(tensor.shape, shape):
        wanted = ", ".join("any" if n is None else str(n) for n in shape)
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must be [{wanted}].")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but must be on {device}.")
    return tensor


def require_positive(name: str, value: int | None) -> int:
    if value is None or value < 1:
        raise ValueError(f"{name} is {value}, but must be at least 1.")
    return value


def require_room(tokens: int, most: int) -> None:
    if tokens > require_positive("the most tokens per rank", most):
        raise ValueError(
            f"x has {tokens} tokens, but the most per rank is {most}. Raise that or split the batch."
        )


def experts_per_rank(num_experts: int | None, ranks: int) -> int:
    if num_experts is None or num_experts < 1 or num_experts % ranks:
        raise ValueError(
            f"num_experts is {num_experts}, but must be a positive multiple of the {ranks} ranks."
        )
    return num_experts // ranks


def biases(bias: Bias, tokens: int, y: Tensor) -> list[Tensor]:
    given = bias if isinstance(bias, tuple) else (bias,)
    return [require("bias", b, (tokens, y.shape[1]), (y.dtype,), y.device) for b in given if b is not None]


def absent(name: str, reason: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **named: object) -> NoReturn:
        raise NotImplementedError(f"tokenyard's deep_ep has no {name}: {reason}.")

    return refuse


class Payload:
    """16-bit rows, or FP8 rows with 32-bit words of scales. The words travel as bits, whatever they mean."""

    def __init__(self, x: Rows) -> None:
        self._scales: Tensor | None = None
        self.values: Tensor | ty.Quantized
        if isinstance(x, tuple):
            data = require("x[0]", x[0], (None, None), (torch.float8_e4m3fn,))
            self.values = ty.Quantized(data, self._words(data, x[1]), "fp8")
        else:
            self.values = require("x", x, (None, None), VALUES)
        self.tokens, self.hidden = self.values.shape
        self.device = self.values.device

    def _words(self, data: Tensor, scales: Tensor) -> Tensor:
        shape = (len(data),) if isinstance(scales, Tensor) and scales.ndim == 1 else (len(data), None)
        self._scales = require("x[1]", scales, shape, FLOAT32 + INT32, data.device)
        words = scales if scales.ndim == 2 else scales[:, None]
        room = -(-data.shape[1] // FP8_BLOCK)
        if words.shape[1] > room:
            raise ValueError(
                f"x[1] has {words.shape[1]} scales for a token, but at most {room} fit: one for {FP8_BLOCK} values."
            )
        if words.shape[1] < room:
            words = torch.nn.functional.pad(words, (0, room - words.shape[1]))
        return words.view(torch.float32)

    def received(self, got: engine.DispatchResult, column_scales: bool = False) -> Rows:
        """A dispatch's rows, in the form that `x` had."""
        if got.scales is None:
            return got.rows
        assert self._scales is not None
        words = got.scales.view(self._scales.dtype)
        words = words[:, : self._scales.shape[1]] if self._scales.ndim == 2 else words[:, 0]
        return got.rows, words if column_scales else words.contiguous()


def device_of(x: Rows) -> torch.device:
    data = x[0] if isinstance(x, tuple) and len(x) == 2 else x
    if not isinstance(data, Tensor):
        raise TypeError(
            f"x is a {type(x).__name__}, but must be a tensor, or a pair of FP8 rows and their scales."
        )
    return data.device


def require_slots(x: Payload, topk_idx: Tensor | None, topk_weights: Tensor | None) -> Tensor:
    ids = require("topk_idx", topk_idx, (x.tokens, None), IDS, x.device)
    require_positive("the width of topk_idx", ids.shape[1])
    if topk_weights is not None:
        require("topk_weights", topk_weights, ids.shape, FLOAT32, x.device)
    return ids


def require_handle(handle: object, kind: type, made_by: str) -> None:
    if not isinstance(handle, kind):
        raise TypeError(f"handle is a {type(handle).__name__}, but must be one that {made_by} returned.")
