"""Tracks which gradients of replicated experts have been summed, so that none is applied in part or counted twice.

A backward pass gives each replica only its own tokens' part of the gradient. A hook marks the weight as unsummed, and
an optimiser's step raises until `sum_replicas` has cleared the mark.
"""

import functools
import gc
import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import unserializable_hook

_optimizers: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()
_replicated: "weakref.WeakSet[Replicas]" = weakref.WeakSet()


class Replica(NamedTuple):
    rank: int
    group: int


def replicas_of(placement: list[list[int]]) -> dict[int, list[Replica]]:
    holders = defaultdict(list)
    for rank, own in enumerate(placement):
        for group, expert in enumerate(own):
            holders[expert].append(Replica(rank, group))
    return holders


def root_of(expert: int, holders: list[Replica]) -> Replica:
    """The replica that sums the gradients, as the root of a reduce. It varies by expert, to spread the work."""
    return holders[expert % len(holders)]


def _not_summed(weight: Tensor, when: str) -> ValueError:
    return ValueError(
        f"A weight of shape {list(weight.shape)} has replicated experts, and each replica has only its own part of "
        f"the gradient. Call sum_replicas() on every rank {when}."
    )


def _before_step(optimizer: Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling():
        return
    _optimizers.add(optimizer)
    for replicas in list(_replicated):
        for group in optimizer.param_groups if replicas.unsummed else ():
            replicas.require_summed(group["params"], "before the optimiser's step")


@functools.cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


def all_optimizers() -> list[Optimizer]:
    """The garbage collector lists those that have yet to step, and the hook those that gc.freeze() has hidden."""
    return list({*_optimizers, *(one for one in gc.get_objects() if issubclass(type(one), Optimizer))})


class _Watched:
    def __init__(self, weight: "weakref.ref[Tensor]") -> None:
        self.weight = weight
        self.version: int | None = None  # The weight's version counter when it last got a gradient.
        self.whole: weakref.ref[Tensor] | None = None  # Its gradient, while every replica has the whole sum.
        self.copied = False  # Whether that is because a rebalance copied it.


class Replicas:
    """The state of the gradients of one rank's weights, with one exchange."""

    def __init__(self, rank: int) -> None:
        self.unsummed: dict[int, _Watched] = {}
        self._rank = rank
        self.exist = False
        self._non_root_groups: list[int] = []
        self._watched: dict[int, _Watched] = {}

    def renew(self, placement: list[list[int]]) -> None:
        holders = replicas_of(placement)
        self.exist = any(len(some) > 1 for some in holders.values())
        roots = [root_of(expert, holders[expert]).rank for expert in placement[self._rank]]
        self._non_root_groups = [group for group, root in enumerate(roots) if root != self._rank]
        # After a failure, the program may load a checkpoint.
        for watched in list(self.unsummed.values()):
            watched.version = None
        if self.exist:
            _replicated.add(self)
        else:
            self.unsummed.clear()

    def watch(self, weight: Tensor) -> None:
        key, watched, unsummed = id(weight), self._watched, self.unsummed
        if not (self.exist and weight.requires_grad and weight.is_leaf) or key in watched:
            return
        watch_optimizers()
        watched[key] = _Watched(weakref.ref(weight, lambda _: (watched.pop(key), unsummed.pop(key, None))))
        method = weakref.WeakMethod(self._before_adding)

        def hook(_: Tensor) -> None:
            if (before_adding := method()) is not None:
                before_adding(key)

        weight.register_hook(unserializable_hook(hook))

    def _before_adding(self, key: int) -> None:
        """A backward pass is about to add to the gradient. If that is a sum, only the root keeps it, to count once."""
        watched = self._watched.get(key)
        if watched is None or not self.exist or (weight := watched.weight()) is None:
            return
        gradient = watched.whole() if watched.whole else None
        capturing = weight.is_cuda and torch.cuda.is_current_stream_capturing()
        if gradient is not None and gradient is weight.grad and not capturing:
            for group in self._non_root_groups:
                gradient.detach()[group].zero_()
        watched.version, watched.whole, watched.copied = weight._version, None, False
        self.unsummed[key] = watched

    def require_summed(self, weights: Iterable[Tensor], when: str) -> None:
        for weight in weights:
            if id(weight) in self.unsummed and weight.grad is not None:
                raise _not_summed(weight, when)

    def use(self, weight: Tensor) -> None:
        """For a forward pass. It raises, once, if the weight was changed while its gradient was unsummed."""
        self.watch(weight)
        watched = self.unsummed.get(id(weight))
        if watched is not None and watched.version not in (None, weight._version):
            for other in list(self.unsummed.values()):
                other.version = None
            raise _not_summed(weight, "before changing the weight, or the replicas come to differ")

    def _owner(self, gradient: Tensor) -> _Watched | None:
        for watched in list(self._watched.values()):
            weight = watched.weight()
            own = None if weight is None else weight.grad
            if own is not None and (own is gradient or own.is_set_to(gradient)):
                return watched
        return None

    def was_copied(self, gradient: Tensor) -> bool:
        """Whether a rebalance has given every replica all of it, and no backward pass has been seen since."""
        watched = self._owner(gradient)
        return watched is not None and watched.copied

    def note_copied(self, weight: Tensor) -> None:
        self.watch(weight)
        if (watched := self._watched.get(id(weight))) is not None and weight.grad is not None:
            watched.whole, watched.copied = weakref.ref(weight.grad), True

    def note_summed(self, gradient: Tensor) -> None:
        """A tensor that is no weight's `.grad`, such as a float32 copy, stands for an unsummed one of its shape."""
        watched = self._owner(gradient)
        for key, one in list(self.unsummed.items()):
            weight = one.weight()
            if one is watched or (watched is None and weight is not None and weight.shape == gradient.shape):
                del self.unsummed[key]
                break
        if watched is not None and (weight := watched.weight()) is not None and weight.grad is not None:
            watched.whole, watched.copied = weakref.ref(weight.grad), False
