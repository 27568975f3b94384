"""Moves experts' weights and gradients between ranks, as rows of the exchange itself.

Every rank knows the placement, so each works out the same list of transfers, and none needs to ask for anything.
"""

import itertools
import math
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree

from tokenyard import _bridge
from tokenyard._ops.endpoint import Endpoint, Sizes
from tokenyard.quantized import Quantized


class Transfer(NamedTuple):
    source: int
    target: int
    source_group: int
    target_group: int


class Holder(NamedTuple):
    rank: int
    group: int


def _holders(placement: list[list[int]]) -> dict[int, list[Holder]]:
    holders = defaultdict(list)
    for rank, own in enumerate(placement):
        for group, expert in enumerate(own):
            holders[expert].append(Holder(rank, group))
    return holders


def _planes(weight: Tensor | Quantized) -> list[Tensor]:
    if isinstance(weight, Tensor):
        return [weight.detach()]
    outer = weight.outer_scale
    if outer is None:
        return [weight.data, weight.scales]
    return [weight.data, weight.scales, outer[..., :1] if outer.stride(-1) == 0 else outer]


def _bytes_per_expert(plane: Tensor) -> int:
    return math.prod(plane.shape[1:]) * plane.itemsize


class Mover:
    """For `tree`: tensors or Quantized with a first dimension of local experts, in any lists, tuples or dicts."""

    def __init__(self, endpoint: Endpoint, rank: int, hidden: int, name: str, tree: Any) -> None:
        self._endpoint, self._rank, self._hidden = endpoint, rank, hidden
        self._sizes = Sizes(*endpoint.sizes)
        self._placement = endpoint.native.placement
        self._leaves, self._structure = _pytree.tree_flatten(tree, lambda node: isinstance(node, Quantized))
        for leaf in self._leaves:
            if not isinstance(leaf, Tensor | Quantized | None):
                raise TypeError(
                    f"{name} has a {type(leaf).__name__}, but must have only tensors or Quantized."
                )
        self._planes = [plane for leaf in self._leaves if leaf is not None for plane in _planes(leaf)]
        for plane in self._planes:
            self._check(name, plane)

    def _check(self, name: str, plane: Tensor) -> None:
        groups, device = self._sizes.groups, self._endpoint.device
        _bridge.require_memory(f"a tensor in {name}", plane)
        if plane.shape[:1] != (groups,) or plane.device != device:
            raise ValueError(
                f"{name} has a tensor of shape {list(plane.shape)} on {plane.device}, but each must start with "
                f"this rank's {groups} experts and be on {device}."
            )
        if plane.numel() and any(
            size > 1 and not step for size, step in zip(plane.shape, plane.stride(), strict=True)
        ):
            raise ValueError(
                f"{name} has an expanded tensor, but each must have memory of its own for every expert."
            )
        if not self._sizes.max_tokens:
            raise ValueError(f"max_tokens is 0, so this Exchange has no room to move {name}.")

    def _trade(self, transfers: list[Transfer], plane: Tensor) -> list[tuple[Transfer, Tensor]]:
        """What this rank gets, in the order of the sources. `transfers` are sorted."""
        rank, step, row_bytes = self._rank, self._sizes.max_tokens, 2 * self._hidden
        size, unit = _bytes_per_expert(plane), math.lcm(row_bytes, 16)
        rows = -(-size // unit) * unit // row_bytes
        queues = {
            source: list(queue) for source, queue in itertools.groupby(transfers, lambda one: one.source)
        }
        leaving, wanted = queues.get(rank, []), [one for one in transfers if one.target == rank]
        outgoing, incoming = (
            plane.new_empty(len(part) * rows, self._hidden, dtype=torch.bfloat16)
            for part in (leaving, wanted)
        )

        def expert(buffer: Tensor, index: int) -> Tensor:
            return (
                buffer[index * rows :]
                .flatten()
                .view(torch.uint8)[:size]
                .view(plane.dtype)
                .view(plane.shape[1:])
            )

        targets = plane.new_full((len(outgoing), self._sizes.top_k), -1, dtype=torch.int32)
        for index, one in enumerate(leaving):
            expert(outgoing, index).copy_(plane[one.source_group])
            targets[index * rows : (index + 1) * rows, 0].fill_(one.target)

        # Each source's rows for this rank: their span among all that it sends, and where they go in `incoming`.
        spans, offset = [], 0
        for queue in queues.values():
            before, count = sum(one.target < rank for one in queue), sum(one.target == rank for one in queue)
            spans.append((before * rows, (before + count) * rows, offset - before * rows))
            offset += count * rows
        for first in range(0, max(map(len, queues.values()), default=0) * rows, step):
            parts = [
                incoming[shift + max(begin, first) : shift + min(end, first + step)]
                for begin, end, shift in spans
                if max(begin, first) < min(end, first + step)
            ]
            counts = [len(part) for part in parts]
            arrived = self._endpoint.native.send_to_ranks(
                _bridge.view("rows", outgoing[first : first + step]),
                _bridge.view("ranks", targets[first : first + step]),
                sum(counts),
                _bridge.context(plane.device, None),
            )
            for part, values in zip(parts, arrived.split(counts) if parts else (), strict=True):
                part.copy_(values)
        return [(one, expert(incoming, index)) for index, one in enumerate(wanted)]

    def _plan_move(self, placement: list[list[int]]) -> list[Transfer]:
        """An expert comes from the nearest rank that has it, and among those from the least busy."""
        holders, hosts = _holders(self._placement), self._endpoint.native.hosts
        sent: Counter[int] = Counter()
        transfers = []
        for rank, (old, new) in enumerate(zip(self._placement, placement, strict=True)):
            for group, expert in enumerate(new):
                if len(old) == len(new) and old[group] == expert:
                    continue
                if expert not in holders:
                    raise ValueError(
                        f"placement lists expert {expert}, whose weights were lost with an excluded rank. "
                        "Leave it out, or give no weights and load them yourself."
                    )
                *_, source = min(
                    (one.rank != rank, hosts[one.rank] != hosts[rank], sent[one.rank], one)
                    for one in holders[expert]
                )
                sent[source.rank] += 1
                transfers.append(Transfer(source.rank, rank, source.group, group))
        return sorted(transfers)

    def rebalance(self, placement: list[list[int]]) -> Any:
        """The weights change only once every rank has all that it needs."""
        arrived: list[list[tuple[Transfer, Tensor]]] = []

        def move() -> None:
            transfers = self._plan_move(placement) if self._planes else []
            arrived.extend(self._trade(transfers, plane) for plane in self._planes)

        size = sum(map(_bytes_per_expert, self._planes))
        self._endpoint.native.rebalance(placement, size, move, _bridge.context(self._endpoint.device, None))
        self._endpoint.renew()
        groups = len(placement[self._rank])
        leaves = (
            self._leaves
            if groups == self._sizes.groups
            else [_resized(leaf, groups) for leaf in self._leaves]
        )
        planes = [plane for leaf in leaves if leaf is not None for plane in _planes(leaf)]
        for plane, experts in zip(planes, arrived, strict=True):
            for one, values in experts:
                plane[one.target_group].copy_(values)
        return _pytree.tree_unflatten(leaves, self._structure)

    def sum_replicas(self) -> None:
        """One replica adds the others' to its own, by rank, and sends the sum back. So all have the same bits."""
        if any(isinstance(leaf, Quantized) for leaf in self._leaves) or not all(
            plane.is_floating_point() and plane.itemsize > 1 for plane in self._planes
        ):
            raise TypeError("gradients must be floating-point tensors of 16 bits or more.")
        inward = []
        for expert, holders in _holders(self._placement).items():
            adder = holders.pop(expert % len(holders))
            inward += [Transfer(one.rank, adder.rank, one.group, adder.group) for one in holders]
        inward.sort()
        outward = sorted(
            Transfer(one.target, one.source, one.target_group, one.source_group) for one in inward
        )
        for plane in self._planes if inward else []:
            sums: dict[int, Tensor] = {}
            for one, values in self._trade(inward, plane):
                if one.target_group not in sums:
                    sums[one.target_group] = plane[one.target_group].to(
                        torch.promote_types(plane.dtype, torch.float32)
                    )
                sums[one.target_group] += values
            for group, total in sums.items():
                plane[group].copy_(total)
            for one, values in self._trade(outward, plane):
                plane[one.target_group].copy_(values)


def _resized(weight: Tensor | Quantized | None, groups: int) -> Tensor | Quantized | None:
    """Room for `groups` experts, each laid out like those of `weight`."""
    if weight is None:
        return None
    planes = [
        torch.empty_permuted(
            (groups, *plane.shape[1:]),
            (0, *sorted(range(1, plane.ndim), key=plane.stride, reverse=True)),
            dtype=plane.dtype,
            device=plane.device,
        )
        for plane in _planes(weight)
    ]
    if isinstance(weight, Tensor):
        return planes[0].requires_grad_(weight.requires_grad)
    return Quantized(planes[0], planes[1], weight.format, *planes[2:])
