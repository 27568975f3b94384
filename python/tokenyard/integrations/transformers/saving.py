"""A sharded model's `save_pretrained`."""

import inspect
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor

from tokenyard.shards import ExpertShard
from tokenyard.shards.torch_function import is_dtensor, replicated

# Ranks that are threads all write, and may share a folder.
_WRITING = threading.Lock()


def save_pretrained(model: Any, save_whole: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Only the rank that transformers has write gathers the experts, into its host memory."""
    call = inspect.signature(type(model).save_pretrained).bind(model, *args, **options)
    if getattr(model, "_hf_peft_config_loaded", False):  # Then only the adapter is saved.
        return save_whole(*args, **options)
    coordinator = model.tokenyard_sharding.exchanges.coordinator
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
        coordinator.wait_for_save()
        return None
    with coordinator.announcing_save():
        for key, value in state.items():
            if isinstance(value, ExpertShard):
                state[key] = value.full_tensor("cpu")
        call.arguments["state_dict"] = state
        with _WRITING:
            return save_whole(*call.args[1:], **call.kwargs)
