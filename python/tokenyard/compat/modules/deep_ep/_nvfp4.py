"""A low-latency dispatch in NVFP4, whose results are laid out for FlashInfer's masked GEMM.

That GEMM reads scales in tiles of 128 rows by 4 blocks. Row `32 × i + j` of a tile has its 4 scales at `[j, i]`.
"""

import math

import torch
from torch import Tensor

import tokenyard as ty
from deep_ep._arguments import FLOAT32, require
from deep_ep._streams import keep_for_current_stream

_TILE_ROWS, _TILE_WIDTH = 128, 64


def require_options(x: Tensor, use_nvfp4: bool, global_scale: Tensor | None, **of_fp8: bool) -> None:
    if not use_nvfp4:
        if global_scale is not None:
            raise ValueError("x_global_scale is given, but use_nvfp4 is not set.")
        return
    for name in filter(of_fp8.get, of_fp8):
        raise ValueError(f"use_nvfp4 and {name} are both set, but NVFP4 has E4M3 scales. Pass {name}=False.")
    if x.shape[1] % _TILE_WIDTH:
        raise ValueError(
            f"use_nvfp4 needs a hidden size that is a multiple of {_TILE_WIDTH}, but it is {x.shape[1]}."
        )
    scales = require("x_global_scale", global_scale, getattr(global_scale, "shape", ()), FLOAT32, x.device)
    if not scales.numel() or (scales.is_cpu and scales.min() != scales.max()):
        raise ValueError(f"x_global_scale is {scales.tolist()}, but must be one number, or copies of one.")


def quantized(x: Tensor, global_scale: Tensor) -> ty.Quantized:
    """vLLM gives a copy of the scale for each expert. If those differ, a GPU gives NaN."""
    scales = global_scale.flatten()
    if len(scales) > 1:
        x = x.masked_fill((scales != scales[0]).any(), math.nan)
    return ty.quantize(x, "nvfp4", outer_scale=scales[0].reciprocal())


class Nvfp4Rows:
    """A dispatch's `rows` and `scales`, which may not have arrived yet, for `experts` groups of equal size."""

    def __init__(self, rows: Tensor, scales: Tensor, experts: int) -> None:
        self._words = scales.view(torch.int32).unflatten(0, (experts, -1))
        _, stride, columns = self._words.shape
        self._tiles = self._words.new_empty(experts, -(-stride // _TILE_ROWS), columns, 32, 4, 1)
        self.rows = rows.unflatten(0, (experts, stride)).permute(1, 2, 0)
        self.scales = self._tiles.view(torch.float8_e4m3fn).permute(3, 4, 1, 5, 2, 0)

    def tile_scales(self) -> None:
        """Fills `scales`, once the dispatch has finished on the current stream."""
        words = self._words
        if missing := -words.shape[1] % _TILE_ROWS:
            words = torch.nn.functional.pad(words, (0, 0, 0, missing))
        self._tiles[..., 0].copy_(words.unflatten(1, (-1, 4, 32)).transpose(2, 4))
        keep_for_current_stream([self._tiles])
