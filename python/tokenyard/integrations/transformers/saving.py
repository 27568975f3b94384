"""A sharded model's checkpoints: `save_pretrained`, and loading what it wrote into a live model."""

import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from tokenyard.integrations.transformers.modules import SCALES
from tokenyard.shards import ExpertShard, local
from tokenyard.shards.functions import is_dtensor, replicated

# Ranks that are threads all write, and may share a folder.
_WRITING = threading.Lock()


def save_pretrained(model: Any, save_whole: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Only the rank that transformers has write gathers the experts, into its host memory."""
    call = inspect.signature(type(model).save_pretrained).bind(model, *args, **options)
    if getattr(model, "_hf_peft_config_loaded", False):  # Then only the adapter is saved.
        return save_whole(*args, **options)
    rounds = model.tokenyard_sharding.exchanges.rounds
    writes = model.should_save_on_this_rank(call.arguments.get("is_main_process", True))
    given = call.arguments.get("state_dict")
    state = dict(model.state_dict() if given is None else given)
    copies: dict[object, Tensor] = {}
    # FSDP's parameters are gathered by all ranks together. Tied ones stay tied.
    for key, value in state.items():
        if is_dtensor(value):
            whole = replicated(value)
            memory = value.to_local().data_ptr() or key
            state[key] = copies.setdefault(memory, whole.cpu()) if writes else None
    if not writes:
        rounds.wait_for_save()
        return None
    with rounds.announcing_save():
        for key, value in state.items():
            if isinstance(value, ExpertShard):
                state[key] = value.full_tensor("cpu")
        call.arguments["state_dict"] = state
        with _WRITING:
            return save_whole(*call.args[1:], **call.kwargs)


def _stored_parts(model: Any, name: str, tensor: Tensor) -> dict[str, Tensor]:
    """The parameter `name` as a checkpoint has it. Scales go through the conversions of their weights."""
    suffix = SCALES if name.endswith(SCALES) else ""
    parts = revert_weight_conversion(model, {name.removesuffix(suffix): tensor})
    return {key + suffix: part for key, part in parts.items()}


def accept_checkpoint_names(model: Any, state: dict[str, Any], prefix: str, *hook_arguments: Any) -> None:
    """Before `load_state_dict`. Trainer resumes with a checkpoint's own names, such as one for each expert."""
    own = model.state_dict()
    if all(key[len(prefix) :] in own for key in state if key.startswith(prefix)):
        return
    missing_keys = hook_arguments[2]
    for name, tensor in own.items():
        if prefix + name in state:
            continue
        probe = torch.empty(tensor.shape, device="meta")
        stored = _stored_parts(model, name, probe)
        if not any(prefix + key in state for key in stored):
            continue
        if len(stored) == 1 and next(iter(stored.values())) is probe:
            state[prefix + name] = state.pop(prefix + next(iter(stored)))
            continue
        for key, part in stored.items():
            if prefix + key not in state:
                missing_keys.append(prefix + key)
            # As it splits a stack, transformers 5.17 drops every dimension of size 1.
            elif state[prefix + key].squeeze().shape != part.squeeze().shape:
                raise ValueError(
                    f"{key} has shape {list(state[prefix + key].shape)}, not {list(part.shape)}."
                )
        given = {key: state.pop(prefix + key) for key in stored if prefix + key in state}
        types = {part.dtype for part in given.values()}
        if name.endswith(SCALES) or any(dtype.itemsize == 1 for dtype in (tensor.dtype, *types)):
            # Elements and scales can be neither cast nor mixed with older ones. quantized.py checks their types.
            if len(given) < len(stored) or len(types) > 1:
                raise ValueError(f"{name} is quantised, so it takes all of its parts at once, in one type.")
            blank = torch.empty_like(local(tensor), dtype=types.pop(), device="cpu")
            tensor = tensor.like(blank) if isinstance(tensor, ExpertShard) else blank
        state[prefix + name] = _assemble(model, name, tensor, given, by_expert=len(stored) >= len(tensor))


def _assemble(model: Any, name: str, current: Tensor, given: dict[str, Tensor], by_expert: bool) -> Tensor:
    """`current`, with the parts that are `given`. Converting its elements' indices shows where each part lies."""
    held = current._local if isinstance(current, ExpertShard) else current
    first = current.local_experts.start if isinstance(current, ExpertShard) else 0
    values = torch.empty(held.shape, dtype=held.dtype, device="cpu").copy_(held)

    def indices(experts: int) -> Iterator[tuple[str, Tensor]]:
        probe = torch.arange(experts * current.shape[1:].numel(), device="cpu").view(
            experts, *current.shape[1:]
        )
        yield from _stored_parts(model, name, probe).items()

    for key, index in indices(1):
        before, _, after = key.rpartition(".0.")
        for row, value in enumerate(values):
            if by_expert and (part := given.get(f"{before}.{first + row}.{after}")) is not None:
                value.view(-1)[index] = part.to(value).reshape(index.shape)
            elif not by_expert and key in given:
                value.view(-1)[index[0]] = given[key][first + row].to(value)
    return current.like(values) if isinstance(current, ExpertShard) else values
