"""Moves experts' weights and gradients between ranks, as rows of the exchange itself.

Every rank knows the placement, so each works out the same list of transfers, and none needs to ask for anything.
"""

import itertools
import math
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree

from tokenyard import _bridge
from tokenyard._ops.endpoint import Endpoint
from tokenyard._rebalance.memory import is_plain
from tokenyard._rebalance.replicas import replicas_of, root_of
from tokenyard.quantized import Quantized


class Transfer(NamedTuple):
    source: int
    target: int
    source_group: int
    target_group: int


def bytes_per_expert(data: Tensor) -> int:
    return math.prod(data.shape[1:]) * data.itemsize


def flatten(name: str, tree: Any, numbers: bool = False) -> tuple[list[Any], _pytree.TreeSpec]:
    """The leaves of nested lists, tuples or dicts of tensors or Quantized. An optimiser's state has `numbers` too."""
    leaves, structure = _pytree.tree_flatten(tree, lambda node: isinstance(node, Quantized))
    for leaf in leaves:
        if not (isinstance(leaf, Tensor | Quantized | None) or (numbers and isinstance(leaf, int | float))):
            raise TypeError(f"{name} has a {type(leaf).__name__}, but must have only tensors or Quantized.")
    return leaves, structure


class Mover:
    """Sends experts of tensors whose first dimension is this rank's experts in `placement`."""

    def __init__(self, endpoint: Endpoint, rank: int, hidden: int, placement: list[list[int]]) -> None:
        self._endpoint, self._rank, self._hidden, self._placement = endpoint, rank, hidden, placement
        self._sizes = endpoint.sizes

    def check(self, name: str, data: Tensor) -> None:
        groups, device = len(self._placement[self._rank]), self._endpoint.device
        if not is_plain(data) and data.layout == torch.strided:
            raise TypeError(
                f"{name} has a {type(data).__name__}, whose values are not just those in its own memory, so they "
                "cannot be moved. Use plain tensors or Quantized."
            )
        _bridge.require_memory(f"a tensor in {name}", data)
        if data.shape[:1] != (groups,) or data.device != device:
            raise ValueError(
                f"{name} has a tensor of shape {list(data.shape)} on {data.device}, but each must start with "
                f"this rank's {groups} experts and be on {device}."
            )
        expanded = any(size > 1 and not step for size, step in zip(data.shape, data.stride(), strict=True))
        if data.numel() and expanded:
            raise ValueError(
                f"{name} has an expanded tensor, but each must have memory of its own for every expert. "
                "In a Quantized, give each expert a scale of its own."
            )
        if not self._sizes.max_tokens:
            raise ValueError(f"max_tokens is 0, so this Exchange has no room to move {name}.")

    def all_to_all(self, transfers: list[Transfer], data: Tensor) -> list[tuple[Transfer, Tensor]]:
        """Sends the experts of `data` by the sorted `transfers`. Returns those that arrive, by source.

        An expert's bytes are padded to whole rows of the exchange, and travel `max_tokens` rows at a time.
        """
        rank, step, row_bytes = self._rank, self._sizes.max_tokens, 2 * self._hidden
        size, unit = bytes_per_expert(data), math.lcm(row_bytes, 16)
        rows = -(-size // unit) * unit // row_bytes
        queues = {source: list(own) for source, own in itertools.groupby(transfers, lambda one: one.source)}
        leaving, wanted = queues.get(rank, []), [one for one in transfers if one.target == rank]
        outgoing = data.new_empty(len(leaving) * rows, self._hidden, dtype=torch.bfloat16)
        incoming = outgoing.new_empty(len(wanted) * rows, self._hidden)

        def expert(buffer: Tensor, index: int) -> Tensor:
            raw = buffer[index * rows :].flatten().view(torch.uint8)[:size]
            return raw.view(data.dtype).view(data.shape[1:])

        targets = data.new_full((len(outgoing), self._sizes.top_k), -1, dtype=torch.int32)
        for index, one in enumerate(leaving):
            expert(outgoing, index).copy_(data[one.source_group])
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
                _bridge.context(data.device, None),
            )
            for part, values in zip(parts, arrived.split(counts) if parts else (), strict=True):
                part.copy_(values)
        return [(one, expert(incoming, index)) for index, one in enumerate(wanted)]

    def plan_move(self, placement: list[list[int]]) -> list[Transfer]:
        """An expert comes from the nearest rank that has it, and among those from the least busy."""
        holders, hosts = replicas_of(self._placement), self._endpoint.native.hosts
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

    def sum_replicas(self, gradients: Any) -> None:
        """An all-reduce: the root adds the others' gradients in rank order and sends the sum back, bit-identical."""
        leaves = [leaf for leaf in flatten("gradients", gradients)[0] if leaf is not None]
        if not all(isinstance(g, Tensor) and g.is_floating_point() and g.itemsize > 1 for g in leaves):
            raise TypeError("gradients must be floating-point tensors of 16 bits or more.")
        for leaf in leaves:
            self.check("gradients", leaf)
        to_root = []
        for expert, holders in replicas_of(self._placement).items():
            root = root_of(expert, holders)
            others = [one for one in holders if one != root]
            to_root += [Transfer(one.rank, root.rank, one.group, root.group) for one in others]
        to_root.sort()
        from_root = sorted(Transfer(t.target, t.source, t.target_group, t.source_group) for t in to_root)
        replicas = self._endpoint.used.replicas
        for leaf in leaves if to_root else []:
            data, copied = leaf.detach(), replicas.was_copied(leaf)
            sum_type = torch.promote_types(data.dtype, torch.float32)
            sums: dict[int, Tensor] = {}
            for one, values in self.all_to_all(to_root, data):
                own = data[one.target_group]
                if one.target_group not in sums:
                    sums[one.target_group] = own.to(sum_type, copy=copied)
                # After a rebalance, replicas have copies of one sum, which must not be added again. But a CUDA graph's
                # replay may have written new parts since, with no hook to tell, so those that differ are added.
                sums[one.target_group] += values * (values != own).any() if copied else values
            for group, total in sums.items():
                data[group].copy_(total)
            for one, values in self.all_to_all(from_root, data):
                data[one.target_group].copy_(values)
            replicas.note_summed(leaf)
