"""How long the FP8 copies of a module's experts last: until any optimiser steps, or its parameters change."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tokenyard._ops.kept import Fp8Copies
from tokenyard._transforms import traced
from tokenyard.shards.tensor import ExpertShard

_CALLS_BETWEEN_CHECKS = 256  # In case no optimiser steps any more.


def _capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _own_part(parameter: Tensor) -> Tensor:
    if isinstance(parameter, ExpertShard):
        return parameter._local
    return getattr(parameter, "_local_tensor", parameter)


def _state_of(parameter: Tensor) -> object:
    """It differs after any change that PyTorch counts, and in new memory, even at the old address."""
    part = _own_part(parameter)
    return parameter._version, part._version, StorageWeakRef(part.untyped_storage()), part.storage_offset()


class CopyKeeper:
    """One module's. It keeps nothing until an optimiser has stepped, since the loop may have none."""

    steps_are_captured = False  # A replay runs no hook.

    def __init__(self, format: str | None) -> None:
        self._format = format
        self._owner: Any = None
        self._parameters: list[Tensor] = []  # As of the last step, when FSDP had them sharded.
        self._copies: Fp8Copies | None = None
        self._source: object = None
        self._calls = 0

    def __reduce__(self) -> Any:
        return CopyKeeper, (self._format,)

    def handle(self, owner: nn.Module, weights: Sequence[Tensor], parameters: Sequence[Tensor] = ()) -> int:
        """Of the copies for a call with these `weights`, or 0 if it has to quantise them itself.

        `parameters` are those that they come from, if those have the same memory in each call.
        """
        # Evaluation often swaps other weights in through `data`, which nothing here would see.
        if self._format != "fp8" or traced() or not torch.is_grad_enabled() or _capturing():
            return 0
        if self._owner is None:
            self._owner = weakref.ref(owner)
            _keepers().add(self)
        device = weights[0].device
        # Copies of weights that FSDP gathers for each call would undo its sharding.
        held = sum(part.numel() for part in map(_own_part, self._parameters) if part.device == device)
        if CopyKeeper.steps_are_captured or not 0 < sum(w.numel() for w in weights) <= held:
            return 0
        source = (
            [_state_of(parameter) for parameter in (*parameters, *self._parameters)],
            [(w.shape, w.dtype) for w in weights],
            torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None,
        )
        self._calls += 1
        if source != self._source or self._calls % _CALLS_BETWEEN_CHECKS == 0:
            _refuse_stale([self])
        if source != self._source or self._copies is None:
            self._copies, self._source = Fp8Copies(), source
        return self._copies.handle

    def drop_if_stale(self) -> bool:
        stale = self._copies is not None and self._copies.were_stale()
        if stale:
            self._copies = None
        return stale

    def begin_next_step(self) -> None:
        owner = self._owner()
        self._copies, self._parameters = None, [] if owner is None else list(owner.parameters())


def _refuse_stale(keepers: Sequence[CopyKeeper]) -> None:
    if sum(keeper.drop_if_stale() for keeper in keepers):
        raise RuntimeError(
            "The experts' weights changed between two steps of the optimiser in a way that PyTorch does not count, "
            "as through `.data`, and calls since then have used their old FP8 copies. Discard this step's "
            "gradients, and change the parameters themselves under torch.no_grad()."
        )


def _before_step(*_: object) -> None:
    if _capturing():
        CopyKeeper.steps_are_captured = True
    else:
        _refuse_stale(list(_keepers()))


def _after_step(*_: object) -> None:
    try:
        _before_step()  # The step may have run a closure.
    finally:
        for keeper in list(_keepers()):
            keeper.begin_next_step()


@functools.cache
def _keepers() -> "weakref.WeakSet[CopyKeeper]":
    """Those that have had a call. The first one installs the hooks."""
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_step))
    register_optimizer_step_post_hook(torch.compiler.disable(_after_step))
    return weakref.WeakSet()
