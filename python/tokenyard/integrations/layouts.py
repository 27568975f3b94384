"""How checkpoints store a stack of experts' matrices: one entry for each layout, which all integrations share.

A *part* is one of the tensors that hold a weight, under the name that `Quantized` has for it. Each has the experts as
its first dimension. In `gate_up`, the gate's rows are followed by the up projection's.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

import tokenyard as ty

Parts: TypeAlias = dict[str, Tensor]
Weight: TypeAlias = Tensor | ty.Quantized

REPACK_MULTIPLE = 64  # `repack` needs both of a weight's widths to be multiples of this.

# Where AWQ puts each of eight columns in an int32.
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
# The first version of GPTQ's format subtracts this from each int32 of zero points.
_ONES = 0x11111111


class Unsupported(Exception):
    """tokenyard cannot run a layer. The message is a clause that can follow "because"."""


def require_none(*problems: tuple[object, str]) -> None:
    """Raises `Unsupported` for the first of these conditions that holds, with its reason."""
    for is_so, why in problems:
        if is_so:
            raise Unsupported(why)


def _nibbles(packed: Tensor) -> Tensor:
    """The 4-bit fields along the last dimension, lowest first."""
    pairs = packed.contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def _awq_nibbles(packed: Tensor) -> Tensor:
    """From `[width, n / 8]` int32 to `[n, width]`."""
    words: Tensor = _nibbles(packed).unflatten(-1, (-1, 8))
    return words[..., _AWQ_ORDER].flatten(-2).mT


def _for_each_row(scales: Tensor, data: Tensor) -> Tensor:
    """`[experts, n]`, from a scale for each expert, or one each for its gate and its up projection."""
    scales = scales if scales.ndim == 2 else scales[:, None]
    return scales.repeat_interleave(data.shape[1] // scales.shape[1], 1)


def _as_stored(parts: Parts) -> Parts:
    return {}


def _tensor_scales(parts: Parts) -> Parts:
    return {"scales": _for_each_row(parts["scales"], parts["data"])[..., None]}


def _outer_scales(parts: Parts) -> Parts:
    return {"outer_scale": _for_each_row(parts["outer_scale"], parts["data"])}


def _global_scales(parts: Parts) -> Parts:
    return {"outer_scale": _for_each_row(1 / parts["outer_scale"], parts["data"])}


def _packed_zero_points(parts: Parts) -> Parts:
    return {"zero_points": _nibbles(parts["zero_points"].mT).mT}


def _gptq(parts: Parts) -> Parts:
    return {"data": parts["data"].mT.contiguous().view(torch.uint8), "scales": parts["scales"].mT}


def _awq(parts: Parts) -> Parts:
    data = parts["data"]
    pairs = data.new_empty(len(data), data.shape[2] * 8, data.shape[1] // 2, dtype=torch.uint8)
    # One expert at a time, since its nibbles take several times its memory.
    for expert, packed in zip(pairs, data, strict=True):
        nibbles = _awq_nibbles(packed)
        expert.copy_(nibbles[:, 0::2] | nibbles[:, 1::2] << 4)
    return {"data": pairs, "scales": parts["scales"].mT, "zero_points": _awq_nibbles(parts["zero_points"])}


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


def _to_tensor_scales(parts: Parts) -> Parts:
    return {"scales": parts["scales"][:, 0, 0]}


def _to_outer_scales(parts: Parts) -> Parts:
    return {"outer_scale": parts["outer_scale"][:, 0]}


def _to_global_scales(parts: Parts) -> Parts:
    return {"outer_scale": 1 / parts["outer_scale"][:, 0]}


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


_SCALED = {"data": "weight", "scales": "weight_scale"}
_PACKED = {"data": "weight_packed", "scales": "weight_scale"}
_GPTQ = {"data": "qweight", "scales": "scales"}
_INT4_GROUPS = (32, 64, 128)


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


def _int4_layouts(group: int) -> dict[str, Layout]:
    """By writer."""
    format, asymmetric = f"int4_g{group}", _PACKED | {"zero_points": "weight_zero_point"}
    return {
        "compressed": Layout(format, _PACKED, _as_stored, _to_compressed, _shape),
        "compressed_asymmetric": Layout(format, asymmetric, _packed_zero_points, _to_compressed, _shape),
        "gptq": _gptq_layout(group, _ONES, symmetric=True),
        "gptq_asymmetric": _gptq_layout(group, _ONES, symmetric=False),
        "gptq_v2": _gptq_layout(group, 0, symmetric=True),
        "gptq_v2_asymmetric": _gptq_layout(group, 0, symmetric=False),
        "awq": Layout(format, _GPTQ | {"zero_points": "qzeros"}, _awq, _to_awq),
    }


# "compressed" stands for compressed-tensors.
LAYOUTS = {
    "plain": Layout(None, {"data": "weight"}),
    "fp8_block": Layout("fp8_block", {"data": "weight", "scales": "weight_scale_inv"}),
    "fp8_block_compressed": Layout("fp8_block", _SCALED),
    "fp8_channel": Layout("fp8_row", _SCALED),
    "fp8_tensor": Layout("fp8_row", _SCALED, _tensor_scales, _to_tensor_scales),
    "mxfp8": Layout("mxfp8", _SCALED),
    "mxfp4": Layout("mxfp4", _SCALED),
    "mxfp4_blocks": Layout(
        "mxfp4",
        {"data": "blocks", "scales": "scales"},
        lambda parts: {"data": parts["data"].flatten(-2)},
        lambda parts: {"data": parts["data"].unflatten(-1, (-1, 16))},
    ),
    "mxfp4_compressed": Layout("mxfp4", _PACKED),
    "nvfp4_modelopt": Layout(
        "nvfp4", _SCALED | {"outer_scale": "weight_scale_2"}, _outer_scales, _to_outer_scales
    ),
    "nvfp4_compressed": Layout(
        "nvfp4", _PACKED | {"outer_scale": "weight_global_scale"}, _global_scales, _to_global_scales
    ),
    **{
        f"int4_g{group}_{writer}": layout
        for group in _INT4_GROUPS
        for writer, layout in _int4_layouts(group).items()
    },
}


def int4_layout(writer: str, bits: int, group: int) -> str:
    """The key in `LAYOUTS` of integer weights. It raises `Unsupported` if they have none."""
    if bits != 4 or group not in _INT4_GROUPS:
        raise Unsupported(
            f"its weights are {bits}-bit integers with a group size of {group}, and tokenyard takes 4 bits in groups "
            "of 32, 64 or 128"
        )
    return f"int4_g{group}_{writer}"


def fp8_block_layout(layout: str, block: Sequence[int], inner: int) -> str:
    """Likewise `layout`, for an engine's FP8 weights with an intermediate size of `inner` on each rank."""
    if list(block) != [128, 128] or inner % 128:
        raise Unsupported(
            f"its FP8 weights have blocks of {list(block)} and an intermediate size of {inner} on each rank, and "
            "tokenyard takes whole blocks of [128, 128]"
        )
    return layout


def modelopt_nvfp4_layout(group: int) -> str:
    if group != 16:
        raise Unsupported(f"its NVFP4 weights have a group size of {group}, and tokenyard takes 16")
    return "nvfp4_modelopt"
