"""Records which weights have been used with each exchange, and which experts each held then.

A rebalance moves all of them, whether it was given them or not. If one is left with the old experts, as after a switch
that moves nothing, its next use raises, unless the program seems to have loaded the new ones. No tensor is kept alive.
"""

import gc
import itertools
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from tokenyard._rebalance.memory import Span, base_of, is_plain, is_within, span_of, tensors_of
from tokenyard._rebalance.replicas import Replicas, watch_optimizers
from tokenyard.quantized import Quantized

PlacementLists: TypeAlias = list[list[int]]

_SAMPLES = 8  # Along each dimension of an expert.

_by_handle: dict[int, "UsedWeights"] = {}


def _address(weight: object) -> tuple[int, int] | None:
    """A quick key, equal for other views of a weight that has been checked. Parameters are checked one by one."""
    if type(weight) is not Tensor or (weight.requires_grad and weight.is_leaf):
        return None
    try:
        return (address, weight.numel()) if (address := weight.data_ptr()) else None
    except RuntimeError:
        return None


def _version(tensor: Tensor | None) -> int | None:
    return None if tensor is None or tensor.is_inference() else tensor._version


def _sample(tensor: Tensor) -> Tensor:
    """A few bytes of each expert, on the host."""
    steps = [slice(None, None, size // _SAMPLES + 1) for size in tensor.shape[1:]]
    few = tensor.detach()[(slice(None), *steps)].clone(memory_format=torch.contiguous_format).cpu()
    return few.flatten().view(torch.uint8).view(len(few), -1)


class Use:
    """One weight's memory, and the experts that it held when it was last used or moved."""

    def __init__(self, tensor: Tensor, owner: "weakref.ref[Any]", number: int, experts: list[int]) -> None:
        self.tensor = weakref.ref(tensor)
        self.shape = list(tensor.shape)
        self.view: Any = None  # Its type, shape and strides, to read it by once the tensor is gone.
        self.number = number  # In the order of first use, which is the same on every rank.
        self.experts = experts
        self.holds_scales = False  # Different experts often have equal scales, so a sample proves nothing.
        self.owner = owner  # The storage. When it is freed, this record goes.
        self._remembered = False
        self._version: int | None = None
        self._sample: Tensor | None = None

    def remember(self, tensor: Tensor | None) -> None:
        """Before a switch that does not move it. A write through `.data` changes no version, so it takes a sample."""
        self._remembered, self._version = True, _version(self.tensor())
        readable = tensor is not None and is_plain(tensor) and tensor.numel() and not tensor.is_meta
        self._sample = _sample(tensor) if tensor is not None and readable else None

    def may_hold(self, experts: list[int], tensor: Tensor) -> bool:
        """Whether the program may have loaded `experts` since `remember`: no changed group has its old sample."""
        if len(experts) != len(self.experts) or len(tensor) != len(experts):
            return len(tensor) == len(experts)
        if not self._remembered:
            return False
        if self.holds_scales or not tensor.numel() or _version(self.tensor()) != self._version:
            return True
        before = self._sample
        if before is None or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
            return False
        if not before.any() or (len(before) > 1 and bool((before == before[0]).all())):
            return True
        now = _sample(tensor)
        return now.shape != before.shape or not any(
            old != new and before[group].any() and torch.equal(before[group], now[group])
            for group, (old, new) in enumerate(zip(self.experts, experts, strict=True))
        )


class _Unseen(NamedTuple):
    """A tensor that existed at a rebalance before the first call, so it may be a weight that was not moved."""

    tensor: "weakref.ref[Tensor]"
    state: tuple[int | None, int]
    placement: PlacementLists


def _stale_weight(shape: Iterable[int], held: list[int], experts: list[int]) -> ValueError:
    return ValueError(
        f"A weight of shape {list(shape)} still holds experts {held}, but since rebalance() this rank has {experts}. "
        "Give rebalance() the weights of every layer and use those that it returns, or load the new experts into it."
    )


class UsedWeights:
    """The weights that one rank has used with one exchange."""

    def __init__(self, rank: int) -> None:
        self.replicas = Replicas(rank)
        self.uses: dict[Span, Use] = {}
        self.quantized: weakref.WeakSet[Quantized] = weakref.WeakSet()
        self.experts: list[int] = []
        self._rank = rank
        self._handle = 0
        self._numbers = itertools.count()
        self._called = False  # Whether any call has used a weight.
        # Caches of what has been checked under this placement, by id and by `_address`, so that calls stay quick.
        self._checked: dict[int, weakref.ref[Tensor | Quantized]] = {}
        self._addresses: dict[tuple[int, int] | None, weakref.ref[torch.UntypedStorage]] = {}
        self._unseen: dict[int, _Unseen] = {}

    def renew(self, handle: int, placement: PlacementLists) -> None:
        """Takes a new placement, under the exchange's new handle."""
        self.forget()
        self._checked.clear()
        self._addresses.clear()
        self._handle, self.experts = handle, placement[self._rank]
        self.replicas.renew(placement)
        _by_handle[handle] = self

    def forget(self) -> None:
        _by_handle.pop(self._handle, None)

    def use(self, weights: Iterable[object]) -> None:
        for weight in weights:
            if weight is None or id(weight) in self._checked:
                continue
            if _address(weight) not in self._addresses:
                self._check(weight)
        if self.replicas.exist and torch.is_grad_enabled():
            for weight in weights:
                if isinstance(weight, Tensor) and weight.requires_grad:
                    self.replicas.use(base_of(weight))

    def _check(self, weight: object) -> None:
        """Anything that is not a weight is skipped, since the call itself refuses it."""
        if isinstance(weight, Quantized):
            for index, data in enumerate(tensors_of(weight)):
                self._check_tensor(data, holds_scales=index > 0)
            self.quantized.add(weight)
            self._mark_checked(weight)
        elif isinstance(weight, Tensor):
            self._check_tensor(weight)
            if id(weight) in self._checked and (address := _address(weight)) is not None:
                addresses, storage = self._addresses, weight.untyped_storage()
                addresses[address] = weakref.ref(storage, lambda _: addresses.pop(address, None))

    def _mark_checked(self, weight: Tensor | Quantized) -> None:
        checked, key = self._checked, id(weight)
        checked[key] = weakref.ref(weight, lambda _: checked.pop(key, None))

    def _check_tensor(self, given: Tensor, holds_scales: bool = False) -> None:
        tensor = base_of(given)
        if id(tensor) not in self._checked:
            computed = tensor.grad_fn is not None and tensor._base is None
            if computed or not tensor.ndim or is_fake(tensor):
                return
            self.require_current(tensor)
            if len(tensor) != len(self.experts):
                return
            self._called = True
            self.note(tensor).holds_scales = holds_scales
            self._mark_checked(tensor)
        if tensor.requires_grad:
            watch_optimizers()
        self._mark_checked(given)

    def require_current(self, tensor: Tensor) -> None:
        earlier = self.earlier_placement(tensor)
        if earlier is not None and earlier[self._rank] != self.experts:
            raise _stale_weight(tensor.shape, earlier[self._rank], self.experts)
        use = self.uses.get(span_of(tensor))
        if use is not None and use.experts != self.experts and not use.may_hold(self.experts, tensor):
            raise _stale_weight(tensor.shape, use.experts, self.experts)

    def note(self, tensor: Tensor, number: int | None = None) -> Use:
        """Records that `tensor` holds the present experts."""
        span, uses = span_of(tensor), self.uses
        use = uses.get(span)
        if use is None:
            storage = tensor.untyped_storage() if is_plain(tensor) else tensor
            owner = weakref.ref(storage, lambda _: uses.pop(span, None))
            number = next(self._numbers) if number is None else number
            use = uses[span] = Use(tensor, owner, number, self.experts)
        if use.tensor() is None or tensor.requires_grad:
            use.tensor = weakref.ref(tensor)
        use.experts = self.experts
        if is_plain(tensor):
            use.view = tensor.dtype, tensor.shape, tensor.stride()
        self._unseen.pop(id(tensor), None)
        return use

    def note_moved(self, tensors: list[Tensor], uses: dict[int, Use]) -> None:
        """Records that a rebalance has given `tensors` the present experts. `uses` has their earlier records, by id."""
        tensors = [tensor for tensor in tensors if len(tensor) == len(self.experts)]
        spans = [span_of(tensor) for tensor in tensors]
        for span, use in list(self.uses.items()):
            if len(use.experts) == len(self.experts) and is_within(span, spans):
                use.experts = self.experts
        for tensor in tensors:
            if (last := uses.get(id(tensor))) is not None:
                self.note(tensor, last.number).holds_scales = last.holds_scales
            self.replicas.note_copied(tensor)
        for key, unseen in list(self._unseen.items()):
            if (other := unseen.tensor()) is not None and is_within(span_of(other), spans):
                del self._unseen[key]

    def in_use(self) -> list[tuple[Span, Use]]:
        """The weights that hold the present experts, in the order of their first calls."""
        for span, use in list(self.uses.items()):
            # It has been given other memory, as Module.to() does.
            if (tensor := use.tensor()) is not None and span_of(tensor) != span:
                self.uses.pop(span, None)
            elif tensor is not None and use.experts != self.experts and use.may_hold(self.experts, tensor):
                use.experts = self.experts
        for reference in list(self._checked.values()):
            weight = reference()
            if isinstance(weight, Tensor) and weight._base is None and weight.is_leaf and weight.ndim:
                self.note(weight)
        present = [(span, use) for span, use in list(self.uses.items()) if use.experts == self.experts]
        return sorted(present, key=lambda item: item[1].number)

    def sample_all(self) -> None:
        """Before a switch that moves nothing, samples every weight, to tell later whether it has been reloaded."""
        self._unseen.clear()
        for span, use in self.in_use():
            tensor, storage = use.tensor(), use.owner()
            if tensor is None and isinstance(storage, torch.UntypedStorage):
                dtype, shape, stride = use.view
                tensor = torch.empty(0, dtype=dtype, device=storage.device)
                tensor.set_(storage, span.begin // dtype.itemsize, shape, stride)
            use.remember(tensor)

    def look_for_unseen(self, placement: PlacementLists) -> None:
        """Until the first call no weight is known, so this notes every tensor that starts with as many experts."""
        if self._called:
            return
        self._unseen = {key: one for key, one in self._unseen.items() if one.tensor() is not None}
        for tensor in gc.get_objects():
            if type(tensor) not in (Tensor, torch.nn.Parameter) or id(tensor) in self._unseen:
                continue
            if is_plain(tensor) and tensor.shape[:1] == (len(self.experts),):
                state = _version(tensor), id(tensor.untyped_storage())
                self._unseen[id(tensor)] = _Unseen(weakref.ref(tensor), state, placement)

    def earlier_placement(self, tensor: Tensor) -> PlacementLists | None:
        """The placement that an unseen tensor was made for, unless it has been written since."""
        unseen = self._unseen.get(id(tensor))
        if unseen is None or unseen.tensor() is not tensor:
            return None
        return unseen.placement if unseen.state == (_version(tensor), id(tensor.untyped_storage())) else None


def use_weights(handle: int, weights: Iterable[object]) -> None:
    """Notes that `weights` hold the local experts of the exchange with this handle. It raises if they do not."""
    if not torch.compiler.is_compiling() and (used := _by_handle.get(handle)) is not None:
        used.use(weights)
