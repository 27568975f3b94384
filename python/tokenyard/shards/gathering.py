"""Puts a sharded tensor together, on the ranks that ask for it.

Parameters and optimiser state are *registered* with the coordinator, under the same key on every rank. So one rank can
ask for them alone, as Trainer's rank 0 does when it saves, and the others serve their parts. A shard's *origin* says
whether it is such a tensor, or an unchanged copy of one. Any other tensor is gathered by all ranks together.
"""

import contextlib
import math
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor

from tokenyard.exchange import Exchange
from tokenyard.group import default_experts
from tokenyard.shards.coordinator import Coordinator
from tokenyard.shards.requests import Request, Step, key_of

_ROW_BYTES, _ROWS = 1 << 16, 256


def version_of(tensor: Tensor) -> int:
    """Autograd's count of the writes to it."""
    return 0 if tensor.is_inference() else tensor._version


class _Origin:
    def __deepcopy__(self, memo: object) -> None:
        """A deep copy of a shard's attributes, as an asynchronous checkpoint makes, has other memory and no origin."""


class Registered(_Origin):
    """This rank's part of a parameter or of optimiser state, as a task that sends it to whoever asks."""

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
        """The task that has the same values as `local`, which has this origin, or None if it has since diverged."""
        current = self.coordinator.tasks.get(self.key) is self
        return self if current and _same_view(local, self.local) else None

    def can_serve(self, request: Request) -> bool:
        same_shape = request.mode == _shape_key(self.local, self.experts)
        return request.version == self.coordinator.changes and same_shape

    def serve(self, step: Step) -> None:
        _send(self.coordinator, self.local, self.experts, step.ranks)


class Copied(_Origin):
    """A copy of a registered tensor, such as a state dict offloads to the CPU. It is valid until either changes."""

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
    """Returns `[experts, ...]` on the CPU, given this rank's part. With `registered`, this rank may ask alone."""
    request = Request(key_of("gather"), _shape_key(local, experts))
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
        excluded = coordinator.exchange.excluded
        if lost := [rank for rank in excluded if default_experts(experts, rank, coordinator.size)]:
            raise RuntimeError(
                f"The experts of ranks {lost} were lost when those were excluded, so the model is not whole. "
                "Load a checkpoint on a new group."
            )
        coordinator.saving = not step.by_all
        whole = _send(coordinator, local, experts, step.ranks)
    return whole.view(local.dtype).view(experts, *local.shape[1:])


def _shape_key(local: Tensor, experts: int) -> int:
    return key_of(experts, tuple(local.shape[1:]), local.dtype)


def _same_view(a: Tensor, b: Tensor) -> bool:
    same_memory = a.dtype == b.dtype and a.device == b.device and a.data_ptr() == b.data_ptr()
    return same_memory and a.shape == b.shape and a.stride() == b.stride()


def _exchange(coordinator: Coordinator) -> Exchange:
    """All ranks are in the same step, so they can make it now."""
    if coordinator.gather_exchange is None:
        rows, excluded = max(_ROWS, coordinator.size), coordinator.exchange.excluded
        made = coordinator.make_exchange(hidden=_ROW_BYTES // 4, max_tokens=rows, excluded=excluded)
        coordinator.gather_exchange = made
    return coordinator.gather_exchange


@torch.no_grad()
def _send(coordinator: Coordinator, local: Tensor, experts: int, targets: list[int]) -> Tensor:
    """The whole tensor's bytes on `targets`, and none elsewhere. They travel a few megabytes at a time."""
    expert_bytes = math.prod(local.shape[1:]) * local.itemsize
    wanted = experts * expert_bytes if coordinator.rank in targets else 0
    whole = torch.empty(wanted, dtype=torch.uint8, device="cpu")
    if coordinator.exchange.excluded:
        return whole
    shares = [default_experts(experts, rank, coordinator.size) for rank in range(coordinator.size)]
    destinations = [whole[share.start * expert_bytes : share.stop * expert_bytes] for share in shares]
    own = local.new_empty(local.shape).copy_(local) if not local.is_contiguous() else local
    own = own.as_strided((own.numel(),), (1,)).view(torch.uint8)
    step = max(_ROWS // len(targets), 1) * _ROW_BYTES
    for first in range(0, len(shares[0]) * expert_bytes, step):
        part = own[first : first + step]
        rows = torch.empty(len(targets), _rows_for(part) * _ROW_BYTES, dtype=torch.uint8, device="cpu")
        rows[:, : len(part)] = part.cpu()
        ids = torch.tensor(targets, device="cpu").repeat_interleave(_rows_for(part))[:, None]
        parts = [destination[first : first + step] for destination in destinations]
        counts = [_rows_for(one) for one in parts]
        x = rows.view(len(ids), _ROW_BYTES).view(torch.float32)
        got = _exchange(coordinator).dispatch(x, ids, capacity=sum(counts)).rows
        for one, arrived in zip(parts, got.view(torch.uint8).split(counts), strict=True):
            one.copy_(arrived.flatten()[: len(one)])
    return whole


def _rows_for(data: Tensor) -> int:
    return -(-len(data) // _ROW_BYTES)
