"""Hooks around every optimiser's step. They keep the state of sharded parameters sharded, and let one rank save it."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakTensorKeyDictionary

from tokenyard.shards.coordinator import Coordinator
from tokenyard.shards.gathering import Registered
from tokenyard.shards.requests import key_of
from tokenyard.shards.tensor import ExpertShard

_adapters = WeakTensorKeyDictionary()  # The coordinator of each parameter of the experts' adapters.
_replaced = WeakTensorKeyDictionary()


def note_replaced(parameter: Tensor) -> None:
    """A shard has taken its place in the model, so an optimiser that still has it would train nothing."""
    _replaced[parameter] = True


def watch_adapters(parameters: Iterable[Tensor], coordinator: Coordinator) -> None:
    """Makes a step of these plain parameters count as a change to the sharded weights that they are added to."""
    for parameter in parameters:
        _adapters[parameter] = weakref.ref(coordinator)


def before_step(optimizer: Optimizer, *_: Any) -> None:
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
    # State that was loaded from a file has every expert.
    for parameter, state in _states(optimizer):
        for name, value in state.items():
            if type(value) is Tensor and value.shape == parameter.shape:
                state[name] = parameter._wrap(parameter._part_of(value).to(parameter.device, copy=True))
    _note_adapter_change(optimizer)


def after_step(optimizer: Optimizer, *_: Any) -> None:
    # The step may have made new state.
    for parameter, state in _states(optimizer):
        origin = parameter._origin
        for name, value in state.items():
            new = isinstance(value, ExpertShard) and not isinstance(value._origin, Registered)
            if new and isinstance(origin, Registered):
                with origin.changing(value.device):
                    value._register(key_of(origin.key, name))
    _note_adapter_change(optimizer)
    for coordinator in {one._coordinator for one in _parameters(optimizer) if isinstance(one, ExpertShard)}:
        coordinator.end_change()


def _note_adapter_change(optimizer: Optimizer) -> None:
    """Both before a step and after it, so that no rank is served in between."""
    if not _adapters:
        return
    watched = {_adapters[one](): one.device for one in _parameters(optimizer) if one in _adapters}
    for coordinator, device in watched.items():
        if coordinator:
            with coordinator.changing(device):
                pass


def _parameters(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _states(optimizer: Optimizer) -> Iterator[tuple[ExpertShard, dict[str, Any]]]:
    return ((key, state) for key, state in optimizer.state.items() if isinstance(key, ExpertShard))
