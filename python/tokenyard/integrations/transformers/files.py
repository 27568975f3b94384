"""A checkpoint's files. Their headers are read first, and then each tensor when it is needed."""

import contextlib
import functools
import json
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import modeling_utils

_TYPES = modeling_utils.str_to_torch_dtype | {"F8_E8M0": torch.float8_e8m0fnu}


class Header(NamedTuple):
    key: str
    file: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.key} in {self.file}"


def _where_cut(file: str) -> str:
    """Names the first tensor that a safetensors file ends before, if its header is whole."""
    size = os.path.getsize(file)
    with open(file, "rb") as stream, contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
        start = 8 + int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(min(start, size) - 8))
        ends = [(start + one["data_offsets"][1], key) for key, one in header.items() if key != "__metadata__"]
        cut = min(end for end in ends if end[0] > size)
        return f" It is cut off in {cut[1]}, at {size} of {max(ends)[0]} bytes. Download it again."
    return ""


class Files:
    """`weights_only` and `disable_mmap` are transformers' options. Any thread may read."""

    def __init__(self, paths: Iterable[str], weights_only: bool, disable_mmap: bool | None) -> None:
        self.headers: dict[str, Header] = {}
        self._maps = not disable_mmap
        # What has been read from a mapped file stays resident until the file is closed.
        self._open = functools.lru_cache(16)(lambda file: safe_open(file, "pt", backend="pread"))
        load = functools.partial(modeling_utils.load_state_dict, weights_only=weights_only)
        self._unpickle = functools.lru_cache(1)(load)
        for file in map(str, paths):
            for header in self._headers_of(file):
                if (other := self.headers.setdefault(header.key, header)) is not header:
                    raise ValueError(f"The checkpoint has both {other} and {header}.")

    def _headers_of(self, file: str) -> list[Header]:
        if not file.endswith(".safetensors"):
            try:
                return [
                    Header(key, file, one.dtype, tuple(one.shape))
                    for key, one in self._unpickle(file).items()
                ]
            except (EOFError, OSError, RuntimeError) as error:
                raise ValueError(f"{file} is damaged: {error}") from None
        try:
            opened = self._open(file)
        except SafetensorError as error:
            raise ValueError(f"{file} is damaged: {error}.{_where_cut(file)}") from None
        slices: dict[str, Any] = {key: opened.get_slice(key) for key in opened.offset_keys()}
        for key, one in slices.items():
            if one.get_dtype() not in _TYPES:
                raise ValueError(
                    f"{key} in {file} has the type {one.get_dtype()}, which tokenyard does not read."
                )
        return [
            Header(key, file, _TYPES[one.get_dtype()], tuple(one.get_shape())) for key, one in slices.items()
        ]

    def read(self, key: str, rows: slice | None = None) -> Tensor:
        """A tensor in its own memory, or only these `rows` of its first dimension."""
        header = self.headers[key]
        tensor: Tensor
        if rows is not None and rows.start == rows.stop:
            return torch.empty(0, *header.shape[1:], dtype=header.dtype, device="cpu")
        if not header.file.endswith(".safetensors"):
            tensor = self._unpickle(header.file)[key][... if rows is None else rows].clone()
        elif rows is None or rows == slice(0, header.shape[0]):
            tensor = self._open(header.file).get_tensor(key)
        else:
            # Without a mapping, safetensors reads the whole tensor to give a slice.
            with safe_open(header.file, "pt", backend="mmap" if self._maps else "pread") as opened:
                tensor = opened.get_slice(key)[rows].clone()
        return tensor
