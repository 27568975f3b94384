"""A sharded model's `save_pretrained`.

The rank that transformers chooses to write gathers the experts into its host memory, and the others serve it. It then
announces in the group's store that it has finished, so that they return when the files exist, or raise with it.
"""

import contextlib
import inspect
import secrets
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor

from tokenyard.shards import ExpertShard
from tokenyard.shards.coordinator import Coordinator
from tokenyard.shards.dtensor import gather_dtensor, is_dtensor

# Ranks that are threads all write, and may share a folder.
_WRITING = threading.Lock()


def _announcement_key(coordinator: Coordinator) -> str:
    return f"{coordinator.name}/saved/{coordinator.epoch}"


@contextlib.contextmanager
def _announcing_save(coordinator: Coordinator) -> Iterator[None]:
    """An announcement is a random word, which tells it from the last one, and then any error."""
    failure = ""
    try:
        yield
    except BaseException as error:
        failure = f"rank {coordinator.rank} failed to save the model: {error!r}"
        raise
    finally:
        coordinator.saving = False
        announcement = f"{secrets.token_hex(8)} {failure}"
        coordinator.group.store_set(_announcement_key(coordinator), announcement.encode())


def _wait_for_save(coordinator: Coordinator) -> None:
    """Serves until global rank 0 has written these weights, if it is in the group."""
    if coordinator.process_group is None or 0 not in dist.get_process_group_ranks(coordinator.process_group):
        return
    key, seen = _announcement_key(coordinator), coordinator.last_save

    def saved(messages: object) -> bool:
        coordinator.last_save = coordinator.group.store_get(key) or seen
        return coordinator.last_save != seen

    if not saved(None):
        coordinator.serve_until(saved)
    latest = coordinator.last_save
    if latest and latest != seen and (failure := latest.partition(b" ")[2]):
        raise RuntimeError(failure.decode())


def save_pretrained(model: Any, save_whole: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """`save_whole` is the method that this replaces."""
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
            whole = gather_dtensor(value)
            memory = value.to_local().data_ptr() or key
            state[key] = copies.setdefault(memory, whole.cpu()) if writes else None
    if not writes:
        _wait_for_save(coordinator)
        return None
    with _announcing_save(coordinator):
        for key, value in state.items():
            if isinstance(value, ExpertShard):
                memory = value._local.data_ptr() or key
                state[key] = copies[memory] = copies[memory] if memory in copies else value.full_tensor("cpu")
        call.arguments["state_dict"] = state
        with _WRITING:
            return save_whole(*call.args[1:], **call.kwargs)
