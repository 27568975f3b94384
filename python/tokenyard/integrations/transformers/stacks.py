"""The parameters in which an expert module holds a quantised weight, and the weight that they make.

Each has the experts as its first dimension, and the weight's name with a suffix. The module's `tokenyard_storage`
says how the checkpoint stored each weight. transformers' own FP8 modules have none, and name their scales alike.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

import tokenyard as ty
from tokenyard.integrations.layouts import LAYOUTS, REPACK_MULTIPLE, Parts
from tokenyard.integrations.transformers import matrices
from tokenyard.integrations.transformers.places import Place
from tokenyard.integrations.transformers.storage import ACTIVATION_SCALES, Storage
from tokenyard.layer import GateUp
from tokenyard.shards import local

SCALES = "_scale_inv"
# By part. Hopper's kernels take INT4's scales only in the rows' type. If they were stored in another, they are
# also kept in that one, for saving.
SUFFIXES = {
    "data": "",
    "scales": SCALES,
    **{part: "_" + part for part in ("zero_points", "outer_scale", "stored_scales", *ACTIVATION_SCALES)},
}
# `ty.repack` puts these into the elements' tensor.
_MERGED = ("scales", "zero_points")


def storage_of(module: Any, name: str) -> Storage | None:
    """Of a weight that is still quantised."""
    storage: Storage | None = vars(module).get("tokenyard_storage", {}).get(name)
    return storage if storage and storage.layout.format else None


def parts_in(tensors: Mapping[str, Any], name: str) -> Parts:
    """The weight `name`'s parts among a module's parameters or in a state dict."""
    return {part: tensors[name + suffix] for part, suffix in SUFFIXES.items() if name + suffix in tensors}


def allocate(storage: Storage, experts: int, dtype: torch.dtype, device: Any) -> Parts:
    """Room for some experts' parts, in a model of type `dtype`."""
    layout = storage.layout
    parts = matrices.meta_parts(layout, storage.n, storage.k)
    if matrices.is_int4(layout):
        stored = storage.tensors[layout.names["scales"]].dtype
        narrow = next(one for one in (dtype, stored, torch.bfloat16) if one.itemsize == 2)
        if narrow != stored:
            parts["stored_scales"] = parts["scales"].to(stored)
        parts["scales"] = parts["scales"].to(narrow)
    for name in storage.activation_scales:
        parts[name] = torch.empty(1, 1, dtype=storage.tensors[name].dtype, device="meta")
    return {
        part: one.new_empty(experts, one.shape[1] * len(storage.places), *one.shape[2:], device=device)
        for part, one in parts.items()
    }


def put(stack: Parts, place: Place, expert: int, matrix: Parts) -> None:
    """Copies one matrix's parts into those of a stack."""
    for part, tensor in stack.items():
        if (source := "scales" if part == "stored_scales" else part) in matrix:
            place.within(tensor)[expert : expert + 1].copy_(matrix[source])


def take(stack: Parts, place: Place, expert: int) -> Parts:
    """The reverse. A scale that has changed since it was loaded wins over its stored copy."""
    matrix = {part: place.within(tensor)[expert : expert + 1] for part, tensor in stack.items()}
    if (stored := matrix.pop("stored_scales", None)) is not None:
        scales = matrix["scales"]
        matrix["scales"] = stored.where(stored.to(scales.dtype) == scales, scales.to(stored.dtype))
    return matrix


def wrap(storage: Storage, parts: Parts) -> GateUp:
    """The weight, without a copy. Parts with no scales are repacked."""
    if "scales" not in parts:
        assert storage.repacked is not None
        return ty.Repacked(parts["data"], storage.repacked, parts.get("outer_scale"))
    if storage.layout.format == "fp8_block" and len(storage.places) > 1 and storage.n % 128:
        halves = [{part: place.within(one) for part, one in parts.items()} for place in storage.places]
        return [storage.layout.wrap(half) for half in halves]
    return storage.layout.wrap(parts)


def repacked(storage: Storage, parts: Parts) -> tuple[str | None, Parts]:
    """The layout that `ty.repack` gives the weight, if any, and the parts that it then has."""
    weight = wrap(storage, parts)
    if not isinstance(weight, ty.Quantized) or not isinstance(weight := ty.repack(weight), ty.Repacked):
        return None, parts
    return weight.layout, {part: one for part, one in parts.items() if part not in _MERGED} | {
        "data": weight.data
    }


@functools.cache
def _repacked_layout(layout_name: str, k: int, dtype: torch.dtype) -> str | None:
    parts = matrices.meta_parts(LAYOUTS[layout_name], REPACK_MULTIPLE, k)
    if matrices.is_int4(LAYOUTS[layout_name]):
        parts["scales"] = parts["scales"].to(dtype)
    empty = {part: torch.empty_like(one[:0], device="cpu") for part, one in parts.items()}
    return getattr(ty.repack(LAYOUTS[layout_name].wrap(empty)), "layout", None)


def repacked_layout(storage: Storage, dtype: torch.dtype) -> str | None:
    """The layout that the weight would get, if INT4's scales are of `dtype`."""
    return _repacked_layout(storage.layout_name, storage.k, dtype) if can_repack([storage]) else None


def scale_type(storage: Storage, parts: Parts) -> torch.dtype:
    """The `dtype` with which `allocate` made these parts."""
    if "scales" in parts:
        return parts["scales"].dtype
    return torch.float16 if "/float16/" in (storage.repacked or "") else torch.bfloat16


def unpacked(storage: Storage, parts: Parts) -> Parts:
    """The reverse of `repacked`. Parts that are not repacked stay as they are."""
    if "scales" in parts or not isinstance(weight := wrap(storage, parts), ty.Repacked):
        return parts
    stored = weight.unpack()
    return parts | {
        part: getattr(stored, part) for part in ("data", *_MERGED) if part in storage.layout.names
    }


def can_repack(storages: Iterable[Storage | None]) -> bool:
    """Whether Hopper's kernels would read a module's weights repacked, without unpacking them in each call."""
    return all(
        one and one.layout.has_4_bits and one.n % REPACK_MULTIPLE == one.k % REPACK_MULTIPLE == 0
        for one in storages
    )


def is_worth_repacking(device: torch.device) -> bool:
    """The CPU would unpack the weights again in every call."""
    return device.type == "cuda"


def repack(module: Any, names: list[str]) -> None:
    """Repacks the module's weights `names`, one at a time, if that makes them faster."""
    if not (
        is_worth_repacking(module.down_proj.device) and can_repack(storage_of(module, name) for name in names)
    ):
        return
    for name in names:
        storage = module.tokenyard_storage[name]
        layout, parts = repacked(
            storage, {part: one.data for part, one in parts_in(module._parameters, name).items()}
        )
        module.tokenyard_storage[name] = storage._replace(repacked=layout)
        hold(module, name, parts)


def hold(module: nn.Module, name: str, parts: Parts) -> None:
    """Makes `parts` the module's frozen parameters for the weight `name`."""
    for part, suffix in SUFFIXES.items():
        if part in parts:
            setattr(module, name + suffix, nn.Parameter(parts[part], requires_grad=False))
        else:
            module._parameters.pop(name + suffix, None)


def format_name(elements: Tensor, scales: Tensor) -> str:
    """Of a weight in one of transformers' FP8 modules."""
    if elements.dtype in (torch.int8, torch.uint8):
        return "mxfp4"
    return "mxfp8" if scales.itemsize == 1 and scales.shape[:-1] == elements.shape[:-1] else "fp8_block"


def quantized_weight(module: Any, name: str) -> GateUp:
    """This rank's experts of a quantised weight."""
    parts = {part: local(one) for part, one in parts_in(module._parameters, name).items()}
    if storage := storage_of(module, name):
        return wrap(storage, parts)
    data, scales = parts["data"], parts["scales"]
    format = format_name(data, scales)
    data = data.view(torch.uint8) if format == "mxfp4" else data
    return ty.Quantized(data, scales.float() if format == "fp8_block" else scales, format)
