"""The layouts that the engines' back ends read, with what a loader of whole checkpoints needs besides."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

import tokenyard as ty
from tokenyard.integrations.serving import layouts as shared
from tokenyard.integrations.serving.layouts import (
    _AWQ_ORDER,
    _GPTQ,
    _INT4_GROUPS,
    _as_stored,
    _gptq,
    _nibbles,
)
from tokenyard.integrations.serving.layouts import Parts as Parts
from tokenyard.integrations.serving.layouts import Weight as Weight
from tokenyard.integrations.serving.layouts import int4_layout as int4_layout

# The first version of GPTQ's format subtracts this from each int32 of zero points.
_ONES = 0x11111111


def _words(nibbles: Tensor) -> Tensor:
    """The reverse of `_nibbles`, as int32. Zeros fill the last one."""
    nibbles = torch.nn.functional.pad(nibbles, (0, -nibbles.shape[-1] % 8))
    pairs = nibbles[..., 0::2] | nibbles[..., 1::2] << 4
    return pairs.flatten().view(torch.int32).view(*pairs.shape[:-1], -1)


def _awq_words(nibbles: Tensor) -> Tensor:
    columns: Tensor = nibbles.mT.unflatten(-1, (-1, 8))
    return _words(columns[..., [_AWQ_ORDER.index(field) for field in range(8)]].flatten(-2))


def _to_compressed(parts: Parts) -> Parts:
    zero_points = {"zero_points": _words(parts["zero_points"].mT).mT} if "zero_points" in parts else {}
    return {"data": parts["data"].view(torch.int32), **zero_points}


def _to_gptq(parts: Parts) -> Parts:
    return {"data": parts["data"].view(torch.int32).mT, "scales": parts["scales"].mT}


def _to_awq(parts: Parts) -> Parts:
    data, zero_points = _awq_words(_nibbles(parts["data"])), _awq_words(parts["zero_points"])
    return {"data": data, "scales": parts["scales"].mT, "zero_points": zero_points}


def _nothing(n: int, k: int) -> Parts:
    return {}


def _shape(n: int, k: int) -> Parts:
    return {"weight_shape": torch.tensor([n, k], device="cpu")}


class Layout(NamedTuple):
    format: str | None  # As `Quantized` has it, or None for plain weights.
    names: Mapping[str, str]  # Each part's name in a checkpoint, after that of its projection.
    # Gives the parts that `Quantized` cannot take as they are.
    rewrite: Callable[[Parts], Parts] = _as_stored
    restore: Callable[[Parts], Parts] = _as_stored  # The reverse, for one projection.
    # Gives the other tensors that a checkpoint has for an `[n, k]` matrix, which hold no information.
    implied: Callable[[int, int], Parts] = _nothing

    @property
    def has_4_bits(self) -> bool:
        return self.format is not None and "4" in self.format

    def wrap(self, parts: Parts) -> Weight:
        """The weight whose parts these are, once they are rewritten. It copies nothing."""
        if self.format is None:
            return parts["data"]
        data = parts["data"].view(torch.uint8) if self.has_4_bits else parts["data"]
        outer_scale, zero_points = parts.get("outer_scale"), parts.get("zero_points")
        return ty.Quantized(data, parts["scales"], self.format, outer_scale, zero_points=zero_points)


def _gptq_layout(group: int, offset: int, symmetric: bool) -> Layout:
    """The columns are in order, which `g_idx` confirms. Each int32 of zero points is `offset` too low."""

    def implied(n: int, k: int) -> Parts:
        g_idx = torch.arange(k, dtype=torch.int32, device="cpu") // group
        eights = _words(torch.full((-(-k // group), n), 8, dtype=torch.uint8, device="cpu"))
        return {"g_idx": g_idx, "qzeros": eights - offset} if symmetric else {"g_idx": g_idx}

    def rewrite(parts: Parts) -> Parts:
        return _gptq(parts) | {"zero_points": _nibbles(parts["zero_points"] + offset).mT}

    def restore(parts: Parts) -> Parts:
        return _to_gptq(parts) | {"zero_points": _words(parts["zero_points"].mT) - offset}

    if symmetric:
        return Layout(f"int4_g{group}", _GPTQ, _gptq, _to_gptq, implied)
    return Layout(f"int4_g{group}", _GPTQ | {"zero_points": "qzeros"}, rewrite, restore, implied)


LAYOUTS = {name: Layout(*layout[:3]) for name, layout in shared.LAYOUTS.items()}
for _name, _restore in {
    "fp8_tensor": lambda parts: {"scales": parts["scales"][:, 0, 0]},
    "nvfp4_modelopt": lambda parts: {"outer_scale": parts["outer_scale"][:, 0]},
    "nvfp4_compressed": lambda parts: {"outer_scale": 1 / parts["outer_scale"][:, 0]},
}.items():
    LAYOUTS[_name] = LAYOUTS[_name]._replace(restore=_restore)
LAYOUTS["mxfp8"] = Layout("mxfp8", shared._SCALED)
LAYOUTS["mxfp4_blocks"] = Layout(
    "mxfp4",
    {"data": "blocks", "scales": "scales"},
    lambda parts: {"data": parts["data"].flatten(-2)},
    lambda parts: {"data": parts["data"].unflatten(-1, (-1, 16))},
)
for _group in _INT4_GROUPS:
    for _name in (f"int4_g{_group}_compressed", f"int4_g{_group}_compressed_asymmetric"):
        LAYOUTS[_name] = LAYOUTS[_name]._replace(restore=_to_compressed, implied=_shape)
    LAYOUTS[f"int4_g{_group}_awq"] = LAYOUTS[f"int4_g{_group}_awq"]._replace(restore=_to_awq)
    for _name, _offset in {"gptq": _ONES, "gptq_v2": 0}.items():
        LAYOUTS[f"int4_g{_group}_{_name}"] = _gptq_layout(_group, _offset, True)
        LAYOUTS[f"int4_g{_group}_{_name}_asymmetric"] = _gptq_layout(_group, _offset, False)
