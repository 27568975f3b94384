"""Converts a state dict for a model with quantised weights, before `load_state_dict` copies any of it.

It would otherwise round plain weights to elements under the old scales.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

import tokenyard as ty
from tokenyard.integrations.layouts import Parts
from tokenyard.integrations.transformers import matrices, stacks
from tokenyard.integrations.transformers.filling import as_matrices, read_stack
from tokenyard.integrations.transformers.modules import UNQUANTIZED_TYPES, is_quantized
from tokenyard.integrations.transformers.stacks import SCALES, SUFFIXES, parts_in, storage_of
from tokenyard.integrations.transformers.storage import Storage
from tokenyard.shards import ExpertShard, local

State = dict[str, Any]


def quantized_names(module: nn.Module) -> list[str]:
    return [name for name in module._parameters if is_quantized(module, name)]


def quantized_weights(model: nn.Module) -> Iterator[tuple[str, Any, str]]:
    """The key, the module and the name in it of every quantised weight."""
    for path, module in model.named_modules():
        for name in quantized_names(module):
            yield f"{path}.{name}" if path else name, module, name


def _on_own_experts(convert: Callable[[Parts], Parts], parts: Parts, live: Tensor | None) -> Parts:
    """`convert(parts)`. If the `live` weight is sharded, it is given only this rank's experts."""
    shard = next((one for one in (*parts.values(), live) if isinstance(one, ExpertShard)), None)
    parts = {part: one.detach() for part, one in parts.items()}
    if shard is None:
        return convert(parts)
    own = {
        part: local(one) if isinstance(one, ExpertShard) else shard._part_of(one)
        for part, one in parts.items()
    }
    return {part: shard._wrap(one) for part, one in convert(own).items()}


def _require_shape(key: str, tensor: Tensor, shape: list[int]) -> None:
    if list(tensor.shape) != shape:
        raise ValueError(f"{key} has shape {list(tensor.shape)} in the state dict, but must have {shape}.")


def _quantize_for_transformers(key: str, values: Tensor, live: Parts, round_scale: bool) -> Parts:
    """For one of its own FP8 modules."""
    elements, scales = live["data"], live["scales"]
    format = stacks.format_name(elements, scales)
    blocks = format == "fp8_block"
    stored = ty.quantize(
        values.contiguous(), format, round_scale=blocks and (round_scale or scales.itemsize == 1)
    )
    if stored.scales.shape[-2:] != scales.shape[-2:]:
        raise ValueError(
            f"tokenyard cannot quantise {key} in this model's blocks. Give its elements and scales."
        )
    new_scales = stored.scales.to(scales.dtype) if blocks else stored.scales.view(scales.dtype)
    return {"data": stored.data.view(elements.dtype), "scales": new_scales}


def _quantize(storage: Storage, values: Tensor, dtype: torch.dtype, round_scale: bool) -> Parts:
    """`dtype` is that of INT4's scales in the model."""
    stack = stacks.allocate(storage, len(values), dtype, values.device)
    scale_type = storage.tensors[storage.layout.names["scales"]].dtype
    scale_type = dtype if matrices.is_int4(storage.layout) else scale_type
    for place in storage.places:
        for expert, matrix in enumerate(place.within(values).split(1) if len(values) else ()):
            stacks.put(
                stack, place, expert, matrices.quantize(storage.layout_name, matrix, scale_type, round_scale)
            )
    return {part: one for part, one in stack.items() if part not in storage.activation_scales}


def _is_repacked(data: Tensor | None, elements: Tensor) -> bool:
    """A repacked weight has one row for 64."""
    return data is not None and data.dtype == torch.uint8 and data.shape[1:2] == (elements.shape[1] / 64,)


def _as_model_has_them(
    key: str, module: Any, name: str, given: Parts, round_scale: bool, whole: bool
) -> Parts:
    live, storage = parts_in(module._parameters, name), storage_of(module, name)
    target, wanted = None if whole else live["data"], live
    if storage:
        dtype = stacks.scale_type(storage, live)
        wanted = stacks.allocate(storage, storage.matrices, dtype, "meta")
        given = {part: live[part].detach() for part in storage.activation_scales if not whole} | given
    scales_of_rows = (
        {part: given.pop(part) for part in storage.activation_scales if part in given} if storage else {}
    )

    if given.keys() == {"data"} and given["data"].dtype in UNQUANTIZED_TYPES:
        *others, n, k = wanted["data"].shape
        k *= 1 if wanted["data"].is_floating_point() else 2
        transposed = getattr(module, "is_transposed", False)
        _require_shape(key, given["data"], [*others, k, n] if transposed else [*others, n, k])

        def quantize(parts: Parts) -> Parts:
            values = parts["data"].mT if transposed else parts["data"]
            if storage:
                return _quantize(storage, values, dtype, round_scale)
            return _quantize_for_transformers(key, values, live, round_scale)

        given = _on_own_experts(quantize, given, target)
    elif storage and "scales" not in given and _is_repacked(given.get("data"), wanted["data"]):
        other = storage._replace(repacked=stacks.repacked_layout(storage, dtype))
        given = _on_own_experts(lambda parts: stacks.unpacked(other, parts), given, target)

    types = {
        part: one.dtype for part, one in wanted.items() if not (storage and part in storage.activation_scales)
    }
    if (found := {part: one.dtype for part, one in given.items()}) != types:
        takes, has = ({key + SUFFIXES[part]: dtype for part, dtype in one.items()} for one in (types, found))
        raise ValueError(
            f"{key} is quantised, and takes either {takes} or unquantised weights alone, but not {has}."
        )
    for part, tensor in given.items():
        _require_shape(key + SUFFIXES[part], tensor, list(wanted[part].shape))
    if storage and storage.repacked and not whole:
        given = _on_own_experts(lambda parts: stacks.repacked(storage, parts)[1], given, target)
    return given | scales_of_rows


def _dequantize_state(module: nn.Module, state: State, prefix: str) -> None:
    """For layers that are in FP8 in the state dict and not in the model."""
    for name, parameter in module.named_parameters():
        key = prefix + name
        is_unquantized = parameter.dtype in UNQUANTIZED_TYPES and not name.endswith(SCALES)
        if is_unquantized and key in state and state[key].itemsize == 1:
            if key + SCALES not in state:
                raise ValueError(f"{key} is quantised in the state dict, which has no {key + SCALES}.")
            weight = ty.Quantized(state[key], state.pop(key + SCALES).float(), "fp8_block")
            state[key] = weight.dequantize(parameter.dtype)


def convert_state(
    round_scale: bool, module: nn.Module, state: State, prefix: str, *_: Any, whole: bool = False
) -> None:
    """A hook for `load_state_dict`. With `whole`, it is for saving: it converts all experts, and repacks none."""
    _dequantize_state(module, state, prefix)
    for own_key, owner, name in quantized_weights(module):
        key = prefix + own_key
        if given := parts_in(state, key):
            parts = _as_model_has_them(key, owner, name, dict(given), round_scale, whole)
            for part in given:
                del state[key + SUFFIXES[part]]
            state.update({key + SUFFIXES[part]: tensor for part, tensor in parts.items()})


def _is_as_the_model_has_it(storage: Storage, key: str, own: State, state: State, prefix: str) -> bool:
    """Some of a checkpoint's names are also the model's, and then only the types and shapes can differ."""
    stored = storage.by_key(range(storage.matrices))

    def kinds(tensors: Mapping[str, Any], prefix: str = "") -> dict[str, object]:
        found = {name: tensors[prefix + name] for name in stored if prefix + name in tensors}
        return {name: (one.dtype, tuple(one.shape)) for name, one in found.items()}

    given = kinds(state, prefix)
    has_own_names = given.keys() <= {key + suffix for suffix in SUFFIXES.values()}
    return has_own_names and (given != kinds(stored) or given == kinds(own))


def _take_stored(storage: Storage, experts: range, state: State, prefix: str) -> State | None:
    """Removes a weight's tensors from `state`, which has them as the checkpoint did. Returns them, by key."""
    stored = storage.by_key(range(storage.matrices))
    present = {key: state[prefix + key] for key in stored if prefix + key in state}
    needed = storage.by_key(experts)
    if absent := [key for key in needed if key not in present]:
        if not storage.layout.format:
            return None
        raise ValueError(f"{next(iter(present))} is quantised, so the state dict also needs {absent[0]}.")
    for key in needed:
        _require_shape(key, present[key], list(stored[key].shape))
        if storage.layout.format and present[key].dtype != stored[key].dtype:
            raise ValueError(
                f"{key} is quantised as {stored[key].dtype}, but is given as {present[key].dtype}."
            )
    for key in present:
        del state[prefix + key]
    return present


def accept_stored_state(model: Any, state: State, prefix: str, *_: Any) -> None:
    """A hook for `load_state_dict`, which reads the tensors of a checkpoint like the one that the model came from."""
    checkpoint, own = model.tokenyard_checkpoint, model.state_dict()

    def read(key: str, rows: slice | None) -> Tensor:
        assert found is not None
        tensor: Tensor = found[key][... if rows is None else rows].cpu()
        return tensor

    for key in checkpoint.unused:
        state.pop(prefix + key, None)
    for name, weight in checkpoint.dense.items():
        data = weight.storage.tensors[weight.storage.layout.names["data"]]
        if getattr(state.get(prefix + data.key(name)), "dtype", None) == data.dtype:
            found = _take_stored(weight.storage, range(1), state, prefix)
            state[prefix + name] = weight.read(read)[0]
    for key, storage in checkpoint.storages(model).items():
        module, live = model.get_submodule(key.rpartition(".")[0]), own[key]
        experts = live.local_experts if isinstance(live, ExpertShard) else range(len(live))
        if _is_as_the_model_has_it(storage, key, own, state, prefix):
            continue
        if (found := _take_stored(storage, experts, state, prefix)) is None:
            continue
        if storage.layout.format:
            dtype = stacks.scale_type(storage, parts_in(own, key))
            parts = stack = stacks.allocate(storage, len(experts), dtype, "cpu")
        else:
            parts = {"data": torch.empty_like(local(live), device="cpu")}
            stack = {"data": as_matrices(module, parts["data"])}
        read_stack(storage, stack, experts, read)
        for part, tensor in parts.items():
            state[prefix + key + SUFFIXES[part]] = (
                live._wrap(tensor) if isinstance(live, ExpertShard) else tensor
            )
