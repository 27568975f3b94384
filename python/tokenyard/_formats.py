"""The number formats: their codes in the native module, and the tensors that each is stored in."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from tokenyard._bridge import require_choice

# The values of the native Format.
CODES = {
    None: 0,
    "fp8": 1,
    "fp8_block": 2,
    "mxfp8": 3,
    "mxfp4": 4,
    "nvfp4": 5,
    "logfmt": 6,
    "fp8_row": 7,
    "int4_g32": 8,
    "int4_g64": 9,
    "int4_g128": 10,
}

# The format in which rows meet such weights, unless the caller asks for another.
ROW_FORMATS: dict[str | None, str] = {"fp8_block": "fp8", "fp8_row": "fp8_row"}


class Layout(NamedTuple):
    data: torch.dtype
    scales: torch.dtype
    block: int | None  # Values along k that share a scale, or None for all of them.
    block_rows: int = 1
    is_int4: bool = False  # Then the scales may also be float16, and there may be zero points.

    @property
    def per_element(self) -> int:
        return 2 if self.data == torch.uint8 else 1

    def scales_shape(self, values: Sequence[int]) -> list[int]:
        shape = [*values[:-1], 1 if self.block is None else (values[-1] + self.block - 1) // self.block]
        if self.block_rows > 1:
            shape[-2] = (shape[-2] + self.block_rows - 1) // self.block_rows
        return shape

    def scales_type(self, values: torch.dtype) -> torch.dtype:
        """As `quantize` makes them, from values of this type."""
        return values if self.is_int4 and values == torch.float16 else self.scales


LAYOUTS: dict[str | None, Layout] = {
    "fp8": Layout(torch.float8_e4m3fn, torch.float32, 128),
    "fp8_row": Layout(torch.float8_e4m3fn, torch.float32, None),
    "fp8_block": Layout(torch.float8_e4m3fn, torch.float32, 128, block_rows=128),
    "mxfp8": Layout(torch.float8_e4m3fn, torch.uint8, 32),
    "mxfp4": Layout(torch.uint8, torch.uint8, 32),
    "nvfp4": Layout(torch.uint8, torch.float8_e4m3fn, 16),
    "int4_g32": Layout(torch.uint8, torch.bfloat16, 32, is_int4=True),
    "int4_g64": Layout(torch.uint8, torch.bfloat16, 64, is_int4=True),
    "int4_g128": Layout(torch.uint8, torch.bfloat16, 128, is_int4=True),
}


class RepackedLayout(NamedTuple):
    """What the name of a layout of repacked weights says. The native module writes and checks such names."""

    format: str
    row_format: str | None
    width: int

    @staticmethod
    def named(name: str) -> "RepackedLayout":
        _, format, *_, rows, width = name.split("/")
        return RepackedLayout(format, rows if rows in LAYOUTS else None, int(width))

    def values_shape(self, panels: Sequence[int]) -> tuple[int, ...]:
        return *panels[:-2], panels[-2] * 64, self.width


def checked_format(format: str | None) -> str | None:
    if format is not None:
        require_choice("format", format, CODES)
    return format


def layout_of(format: str) -> Layout:
    require_choice("format", format, LAYOUTS)
    return LAYOUTS[format]
