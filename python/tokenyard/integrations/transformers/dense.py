"""The weights of a checkpoint that every rank holds in full. Those that are quantised are dequantised as they load.

Their scales are kept, which are small. With those, saving finds the elements again of each weight that is unchanged.
"""

import importlib
import math
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenyard.integrations.layouts import LAYOUTS, Parts
from tokenyard.integrations.transformers import matrices
from tokenyard.integrations.transformers.files import Files, Header
from tokenyard.integrations.transformers.places import Place
from tokenyard.integrations.transformers.schemes import Rule
from tokenyard.integrations.transformers.storage import Read, Storage, fit


class Lazy:
    """A tensor that is read when transformers indexes it. Its threads take turns, to bound the memory in use."""

    _lock = threading.Lock()

    def __init__(self, read: Callable[[], Tensor]) -> None:
        self._read = read

    def __getitem__(self, index: Any) -> Tensor:
        with self._lock:
            return self._read()[index]


class Dense(NamedTuple):
    """A weight that was dequantised."""

    storage: Storage
    shape: tuple[int, ...]
    dtype: torch.dtype  # What it was dequantised to.
    kept: list[Parts]  # Each of its matrices' parts but the elements.

    def read(self, read: Read, where: Callable[[str], object] = str) -> tuple[Tensor, list[Parts]]:
        """Its values, and what to keep."""
        storage = self.storage
        found = list(storage.read(storage.places[0], range(storage.matrices), read, where))
        values = [matrices.dequantize(storage.layout, parts, self.dtype) for parts in found]
        kept = [{part: one.clone() for part, one in parts.items() if part != "data"} for parts in found]
        return (torch.cat(values) if values[1:] else values[0]).view(self.shape), kept

    def write(self, values: Tensor) -> dict[str, Tensor] | None:
        """The tensors that were stored for it, if they still give these values."""
        storage, found = self.storage, []
        if values.shape != self.shape:
            return None
        for matrix, kept in zip(values.cpu().reshape(-1, 1, storage.n, storage.k), self.kept, strict=True):
            parts = kept | {"data": matrices.nearest_elements(storage.layout, matrix, kept)}
            if not torch.equal(
                matrices.dequantize(storage.layout, parts, self.dtype).to(matrix.dtype), matrix
            ):
                return None
            found.append(parts)
        return dict(storage.write(storage.places[0], found.__getitem__))


def _shape(layout_name: str, found: Mapping[str, Header]) -> tuple[int, ...]:
    """Of the values that these elements hold. A conversion may split the weight, so the model cannot say."""
    layout = LAYOUTS[layout_name]
    data = found.get(layout.names["data"])
    if data is None or len(data.shape) < 2:
        return 8, 32
    *others, rows, columns = data.shape
    if layout.names["data"] == "qweight":
        return (*others, columns * 8, rows) if layout_name.endswith("awq") else (*others, columns, rows * 8)
    return *others, rows, columns * (2 * data.dtype.itemsize if layout.has_4_bits else 1)


def describe(name: str, found: Mapping[str, Header], rule: Rule, dtype: torch.dtype) -> Dense:
    shapes = {layout: _shape(layout, found) for layout in rule.layouts}
    candidates = [
        Storage(layout, math.prod(shape[:-2]), shape[-2], shape[-1], (Place(name),), {})
        for layout, shape in shapes.items()
    ]
    storage = fit(candidates, name, found)
    return Dense(storage, shapes[storage.layout_name], dtype, [])


def read_with_compressed_tensors(
    found: Mapping[str, Header], rule: Rule, files: Files, dtype: torch.dtype
) -> Lazy:
    """A weight in a scheme that tokenyard has no layout for, which its writer's library dequantises."""
    beside = next(iter(found.values()))
    try:
        compressors = importlib.import_module("compressed_tensors.compressors")
        quantization = importlib.import_module("compressed_tensors.quantization")
    except ImportError:
        raise ValueError(
            f"tokenyard has no layout for {beside}: {rule.problem}. Run `pip install compressed-tensors`, which "
            "dequantises it."
        ) from None
    scheme = quantization.QuantizationScheme.model_validate(rule.group)
    compressor = compressors.BaseCompressor.get_value_from_registry(scheme.format)
    needed = compressor.compression_param_names(scheme)
    if absent := [name for name in needed if name not in found]:
        raise ValueError(f"The checkpoint has {beside}, but no {absent[0]} beside it.")
    if unused := [one for name, one in found.items() if name not in needed and not name.startswith("input_")]:
        raise ValueError(f"{unused[0]} would not be used, since its scheme has no such tensor.")

    def read() -> Tensor:
        try:
            values: Tensor = compressor.decompress(
                {own: files.read(found[own].key) for own in needed}, scheme
            )["weight"]
        except (AssertionError, RuntimeError, ValueError) as error:
            raise ValueError(f"compressed-tensors cannot dequantise {beside}: {error}") from None
        return values.to(dtype)

    return Lazy(read)
