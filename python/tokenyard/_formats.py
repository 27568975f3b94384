"""The number formats: their codes in the native module, and the tensors that each is stored in."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from tokenyard._bridge import require_choice

# The values of the native Format.
CODES = {None: 0, "fp8": 1, "fp8_block": 2, "mxfp8": 3, "mxfp4": 4, "nvfp4": 5, "logfmt": 6}


class Layout(NamedTuple):
    data: torch.dtype
    scales: torch.dtype
    block: int  # Values along k that share a scale.
    block_rows: int = 1

    @property
    def per_element(self) -> int:
        return 2 if self.data == torch.uint8 else 1

    def scales_shape(self, values: Sequence[int]) -> list[int]:
        shape = [*values[:-1], (values[-1] + self.block - 1) // self.block]
        if self.block_rows > 1:
            shape[-2] = (shape[-2] + self.block_rows - 1) // self.block_rows
        return shape


LAYOUTS: dict[str | None, Layout] = {
    "fp8": Layout(torch.float8_e4m3fn, torch.float32, 128),
    "fp8_block": Layout(torch.float8_e4m3fn, torch.float32, 128, block_rows=128),
    "mxfp8": Layout(torch.float8_e4m3fn, torch.uint8, 32),
    "mxfp4": Layout(torch.uint8, torch.uint8, 32),
    "nvfp4": Layout(torch.uint8, torch.float8_e4m3fn, 16),
}


def checked_format(format: str | None) -> str | None:
    if format is not None:
        require_choice("format", format, CODES)
    return format


def layout_of(format: str) -> Layout:
    require_choice("format", format, LAYOUTS)
    return LAYOUTS[format]
