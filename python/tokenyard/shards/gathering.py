"""Puts a sharded tensor together, on the ranks that ask for it.

Parameters and optimiser state have the same key on every rank, so one rank can ask for them alone, as Trainer's rank 0
does when it saves. Any other tensor is gathered by all ranks together.
"""

import contextlib
import math
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor

from tokenyard.exchange import Exchange
from tokenyard.group import default_experts
from tokenyard.shards.coordinator import Coordinator, Request, Step, key_of

_ROW_BYTES, _ROWS = 1 << 16, 256

_exchanges: "weakref.WeakKeyDictionary[Coordinator, Exchange]" = weakref.WeakKeyDictionary()


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class _Origin:
    def __deepcopy__(self, memo: object) -> None:
        """A copy of a tensor's attributes, as an asynchronous checkpoint makes, has other memory."""


class Registered(_Origin):
    """This rank's part of a parameter or of optimiser state."""

    def __init__(self, coordinator: Coordinator, key: int, local: Tensor, experts: int) -> None:
        self.coordinator, self.key, self.local, self.experts = coordinator, key, local, experts
        self.changes = 0
        coordinator.tasks[key] = self

    @contextlib.contextmanager
    def changing(self, device: torch.device, values: bool = True) -> Iterator[None]:
        with self.coordinator.changing(device, values):
            yield
            self.changes += values

    def source_of(self, local: Tensor) -> "Registered | None":
        """What the other ranks would send for a tensor that has this origin."""
        return (
            self if self.coordinator.tasks.get(self.key) is self and _same_view(local, self.local) else None
        )

    def can_serve(self, request: Request) -> bool:
        return request.version == self.coordinator.changes and request.mode == _mode(self.local, self.experts)

    def serve(self, step: Step) -> None:
        _send(self.coordinator, self.local, self.experts, step.ranks)


class Copied(_Origin):
    """A copy of what is registered, such as the one that a state dict offloads to the CPU."""

    def __init__(self, registered: Registered, local: Tensor) -> None:
        self._registered, self._local = weakref.ref(registered), local
        self._state: tuple[int, int] | None = registered.changes, version_of(registered.local)

    @contextlib.contextmanager
    def changing(self, device: torch.device, values: bool = True) -> Iterator[None]:
        self._state = None
        yield

    def source_of(self, local: Tensor) -> Registered | None:
        registered = self._registered()
        if registered and self._state == (registered.changes, version_of(registered.local)):
            return registered.source_of(registered.local) if _same_view(local, self._local) else None
        return None


def gather(
    coordinator: Coordinator, local: Tensor, experts: int, registered: Registered | None = None
) -> Tensor:
    """All `experts`, on the CPU."""
    request = Request(key_of("gather"), _mode(local, experts))
    what = (
        "to gather a sharded tensor too. One rank alone can read parameters and optimiser state, but for "
        "anything else, such as a gradient or a norm, every rank makes the call."
    )
    if registered:
        what = "to send their part of a sharded tensor. They have not made the same changes to its weights."
    with coordinator.calling():
        if registered:
            request = request._replace(key=registered.key, version=coordinator.changes, servable=True)
        step = coordinator.agree(request, what)
        if lost := [
            rank for rank in coordinator.exchange.excluded if default_experts(experts, rank, coordinator.size)
        ]:
            raise RuntimeError(
                f"The experts of ranks {lost} were lost when those were excluded, so the model is not whole. "
                "Load a checkpoint on a new group."
            )
        coordinator.saving = not step.by_all
        whole = _send(coordinator, local, experts, step.ranks)
    return whole.view(local.dtype).view(experts, *local.shape[1:])


def _mode(local: Tensor, experts: int) -> int:
    return key_of(experts, tuple(local.shape[1:]), local.dtype)


def _same_view(a: Tensor, b: Tensor) -> bool:
    return (
        a.dtype == b.dtype
        and a.device == b.device
        and a.data_ptr() == b.data_ptr()
        and (a.shape == b.shape and a.stride() == b.stride())
    )


def _exchange(coordinator: Coordinator) -> Exchange:
    """One "expert" for each rank. All ranks are in the same step, so they can make it now."""
    if coordinator not in _exchanges:
        _exchanges[coordinator] = Exchange(
            coordinator.group,
            num_experts=coordinator.size,
            top_k=1,
            hidden=_ROW_BYTES // 4,
            max_tokens=max(_ROWS, coordinator.size),
            device="cpu",
            timeout=coordinator.timeout,
            excluded=coordinator.exchange.excluded,
        )
    return _exchanges[coordinator]


@torch.no_grad()
def _send(coordinator: Coordinator, local: Tensor, experts: int, targets: list[int]) -> Tensor:
    """The whole tensor's bytes on `targets`, and none elsewhere. They travel a few megabytes at a time."""
    expert_bytes = math.prod(local.shape[1:]) * local.itemsize
    whole = torch.empty(
        experts * expert_bytes * (coordinator.rank in targets), dtype=torch.uint8, device="cpu"
    )
    if coordinator.exchange.excluded:
        return whole
    shares = [default_experts(experts, rank, coordinator.size) for rank in range(coordinator.size)]
    places = [whole[share.start * expert_bytes : share.stop * expert_bytes] for share in shares]
    own = local.new_empty(local.shape).copy_(local) if not local.is_contiguous() else local
    own = own.as_strided((own.numel(),), (1,)).view(torch.uint8)
    step = max(_ROWS // len(targets), 1) * _ROW_BYTES
    for first in range(0, len(shares[0]) * expert_bytes, step):
        part = own[first : first + step]
        rows = torch.empty(len(targets), _rows_for(part) * _ROW_BYTES, dtype=torch.uint8, device="cpu")
        rows[:, : len(part)] = part.cpu()
        ids = torch.tensor(targets, device="cpu").repeat_interleave(_rows_for(part))[:, None]
        parts = [place[first : first + step] for place in places]
        counts = [_rows_for(one) for one in parts]
        x = rows.view(len(ids), _ROW_BYTES).view(torch.float32)
        got = _exchange(coordinator).dispatch(x, ids, capacity=sum(counts)).rows
        for one, arrived in zip(parts, got.view(torch.uint8).split(counts), strict=True):
            one.copy_(arrived.flatten()[: len(one)])
    return whole


def _rows_for(data: Tensor) -> int:
    return -(-len(data) // _ROW_BYTES)
