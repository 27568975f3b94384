"""Lets `load_state_dict` take a checkpoint's own names, such as one for each expert. Trainer resumes with those.

A state dict may be one file of several, so transformers' conversions cannot run forwards on it. Running them
backwards on the indices of a parameter's elements shows where each stored tensor lies.
"""

import re
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from tokenyard.integrations.transformers.stacks import SCALES, SUFFIXES, storage_of
from tokenyard.shards import ExpertShard, local


def accept_checkpoint_names(model: Any, state: dict[str, Any], prefix: str, *hook_arguments: Any) -> None:
    """A hook before `load_state_dict`, which rewrites `state` under the names of the model's parameters."""
    own = model.state_dict()
    unknown = {key.removeprefix(prefix) for key in state if key.startswith(prefix)} - own.keys()
    if not unknown:
        return
    # A stored tensor holds one stack of experts, or parameters of one layer and type.
    groups: dict[object, dict[str, Tensor]] = {}
    for name, tensor in own.items():
        if prefix + name not in state and not _has_storage(model, name):
            layer = re.sub(r"\D*$", "", name.rpartition(".")[0]), tensor.dtype, name.endswith(SCALES)
            groups.setdefault(name if _is_expert_weight(model, name) else layer, {})[name] = tensor

    missing_keys = hook_arguments[2]
    for group, current in groups.items():
        placeholders = {name: torch.empty(tensor.shape, device="meta") for name, tensor in current.items()}
        stored = _revert_conversions(model, placeholders)
        for name, placeholder in placeholders.items():
            for key in [key for key, value in stored.items() if value is placeholder]:
                del stored[key], current[name]
                if key in unknown:
                    state[prefix + name] = state.pop(prefix + key)
        if given := {key: state.pop(prefix + key) for key in stored if key in unknown}:
            missing_keys += [prefix + key for key in stored if key not in given]
            dtype = _checked_type(current, stored, given)
            assemble = _with_experts if group in current else _with_parts
            state.update({prefix + name: new for name, new in assemble(model, current, given, dtype).items()})


def _revert_conversions(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Scales go through the conversions of their weights."""
    suffix = SCALES if all(name.endswith(SCALES) for name in tensors) else ""
    parts = revert_weight_conversion(model, {name.removesuffix(suffix): one for name, one in tensors.items()})
    return {key + suffix: part for key, part in parts.items()}


def _checked_type(
    current: dict[str, Tensor], stored: dict[str, Tensor], given: dict[str, Tensor]
) -> torch.dtype:
    """The type in which to put the parts together."""
    for key, part in given.items():
        # As it splits a stack, transformers 5.17 drops every dimension of size 1.
        if part.squeeze().shape != stored[key].squeeze().shape:
            raise ValueError(f"{key} has shape {list(part.shape)}, not {list(stored[key].shape)}.")
    name, tensor = next(iter(current.items()))
    types = {part.dtype for part in given.values()}
    if not name.endswith(SCALES) and all(dtype.itemsize > 1 for dtype in (tensor.dtype, *types)):
        return tensor.dtype
    # Elements and scales can be neither cast nor mixed with older ones. quantized.py checks their types.
    if len(given) < len(stored) or len(types) > 1:
        raise ValueError(f"{name} is quantised, so it takes all of its parts at once, in one type.")
    return types.pop()


def _on_host(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy of this rank's part. If it has another type, all of it will be overwritten."""
    values = torch.empty(local(tensor).shape, dtype=dtype, device="cpu")
    return values.copy_(local(tensor)) if dtype == tensor.dtype else values


def _has_storage(model: Any, name: str) -> bool:
    """Whether it is a part of a quantised weight, whose stored names quantized.py takes."""
    path, _, own = name.rpartition(".")
    return any(
        storage_of(model.get_submodule(path), own.removesuffix(suffix)) for suffix in SUFFIXES.values()
    )


def _is_expert_weight(model: Any, name: str) -> bool:
    return "tokenyard_layer" in vars(model.get_submodule(name.rpartition(".")[0]))


def _with_parts(
    model: Any, current: dict[str, Tensor], given: dict[str, Tensor], dtype: torch.dtype
) -> dict[str, Tensor]:
    """The parameters in `current`, with the elements that the `given` stored tensors hold overwritten."""
    values = torch.cat([_on_host(tensor, dtype).flatten() for tensor in current.values()])

    def split(flat: Tensor) -> dict[str, Tensor]:
        parts = flat.split([tensor.numel() for tensor in current.values()])
        return {name: part.view(current[name].shape) for name, part in zip(current, parts, strict=True)}

    for key, index in _revert_conversions(model, split(torch.arange(len(values), device="cpu"))).items():
        if key in given:
            values[index] = given[key].to(values).reshape(index.shape)
    return split(values)


def _with_experts(
    model: Any, current: dict[str, Tensor], given: dict[str, Tensor], dtype: torch.dtype
) -> dict[str, Tensor]:
    """As `_with_parts`, for an expert weight. A stored tensor has all the experts, or one, whose indices suit all."""
    [(name, stack)] = current.items()
    values = _on_host(stack, dtype)
    first = stack.local_experts.start if isinstance(stack, ExpertShard) else 0
    indices = torch.arange(stack.shape[1:].numel(), device="cpu").view(1, *stack.shape[1:])
    for key, index in _revert_conversions(model, {name: indices}).items():
        before, _, after = key.rpartition(".0.")
        for expert, value in enumerate(values, first):
            if not before.endswith("experts"):
                part = given[key][expert] if key in given else None
            else:
                part = given.get(f"{before}.{expert}.{after}")
            if part is not None:
                value.view(-1)[index] = part.to(value).reshape(index.shape)
    return {name: stack._wrap(values) if isinstance(stack, ExpertShard) else values}
