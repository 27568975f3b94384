"""Keeps an optimiser's state for sharded parameters sharded, and lets one rank save all of it."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakTensorKeyDictionary

from tokenyard.shards.coordinator import Coordinator, key_of
from tokenyard.shards.gathering import Registered
from tokenyard.shards.tensor import ExpertShard

_replicated = WeakTensorKeyDictionary()
_replaced = WeakTensorKeyDictionary()


def _parameters(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def note_replaced(parameter: Tensor) -> None:
    """A shard has taken its place in the model."""
    _replaced[parameter] = True


def require_usable(optimizer: Optimizer, *arguments: Any) -> None:
    if _replaced and any(parameter in _replaced for parameter in _parameters(optimizer)):
        raise RuntimeError(
            "This optimiser was made before the experts were sharded, so it would not train them. Make it afterwards."
        )
    zero = type(optimizer).__name__ == "ZeroRedundancyOptimizer"
    if zero and any(isinstance(parameter, ExpertShard) for parameter in _parameters(optimizer)):
        raise RuntimeError(
            "ZeroRedundancyOptimizer would step each sharded expert weight on one rank. Give those to an optimiser "
            "of their own, whose state is sharded already."
        )


def watch_replicated(parameters: Iterable[Tensor], coordinator: Coordinator) -> None:
    """Makes a step of these plain parameters count as a change to sharded weights. They are the experts' adapters."""
    for parameter in parameters:
        _replicated[parameter] = weakref.ref(coordinator)


def note_replicated(optimizer: Optimizer, *arguments: Any) -> None:
    """Before a step and after it, so that no rank is served in between."""
    if not _replicated:
        return
    parameters = _parameters(optimizer)
    watched = {
        _replicated[parameter](): parameter.device for parameter in parameters if parameter in _replicated
    }
    for coordinator, device in watched.items():
        if coordinator:
            with coordinator.changing(device):
                pass


def _states(optimizer: Optimizer) -> Iterator[tuple[ExpertShard, dict[str, Any]]]:
    return ((key, state) for key, state in optimizer.state.items() if isinstance(key, ExpertShard))


def shard_state(optimizer: Optimizer, *arguments: Any) -> None:
    """Before a step. State that was loaded from a file has every expert."""
    for parameter, state in _states(optimizer):
        for name, value in state.items():
            if type(value) is Tensor and value.shape == parameter.shape:
                state[name] = parameter._wrap(parameter._part_of(value).to(parameter.device, copy=True))


def end_step(optimizer: Optimizer, *arguments: Any) -> None:
    for coordinator in {one._coordinator for one in _parameters(optimizer) if isinstance(one, ExpertShard)}:
        coordinator.end_change()


def register_state(optimizer: Optimizer, *arguments: Any) -> None:
    """After a step, which may have made new state."""
    for parameter, state in _states(optimizer):
        origin = parameter._origin
        for name, value in state.items():
            new = isinstance(value, ExpertShard) and not isinstance(value._origin, Registered)
            if new and isinstance(origin, Registered):
                with origin.changing(value.device):
                    value._register(key_of(origin.key, name))
