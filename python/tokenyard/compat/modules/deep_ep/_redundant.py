"""Redundant experts: a rank's spare slots borrow other ranks' weights, and send the gradients back.

The mapping stays on the device, where a graph's replay may find a new one, so every size is the worst case's.
Experts travel as int32 words, cut into rows of an exchange. Each round takes the next few rows of every expert.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from deep_ep._arguments import FLOAT32, INT32, require, require_positive
from deep_ep._exchanges import Exchanges, Shape
from tokenyard import engine

_ROW_WORDS = 2048
_MOST_BYTES = 256 << 20  # Of a window, and of a round's rows.
_MOST_RANKS = 64  # A row has a slot for each.
_BYTES_ALIGN = 16


def as_list(name: str, tensors: Sequence[Tensor] | Tensor) -> list[Tensor]:
    listed = list(tensors) if isinstance(tensors, Sequence) else [tensors]
    if not listed or not all(isinstance(tensor, Tensor) and tensor.ndim for tensor in listed):
        raise TypeError(f"{name} must be a tensor with a first dimension of experts, or a list of such.")
    return listed


def _words(name: str, tensor: Tensor, experts: int, device: torch.device) -> Tensor:
    """`[experts, words]`. As with DeepEP's kernels, autograd does not see what is written to them."""
    require(name, tensor, (experts, *tensor.shape[1:]), (tensor.dtype,), device)
    size = math.prod(tensor.shape[1:])
    if not tensor.is_contiguous() or size * tensor.itemsize % _BYTES_ALIGN:
        raise ValueError(
            f"{name} has strides {list(tensor.stride())} and {size * tensor.itemsize} bytes for an expert, but "
            f"must be contiguous, with a multiple of {_BYTES_ALIGN}."
        )
    return tensor.data.view(-1).view(torch.int32).view(experts, size * tensor.itemsize // 4)


def _as_rows(words: Tensor, rows: int) -> Tensor:
    """`rows` for each expert. A dispatch copies bfloat16 bit for bit."""
    padded = torch.nn.functional.pad(words, (0, rows * _ROW_WORDS - words.shape[1]))
    return padded.reshape(-1, _ROW_WORDS).view(torch.bfloat16)


def _for_each_row(ids: Tensor, rows: int) -> Tensor:
    return ids[:, None].repeat(1, rows, 1).flatten(0, 1)


class Redundancy:
    """One call's mapping, whose entry `[r, c]` is the expert in slot `c` of rank `r`, or negative for none."""

    def __init__(self, exchanges: Exchanges, mapping: Tensor, local_experts: int, sms: int) -> None:
        self._exchanges, self._sms, self._ranks = exchanges, sms, exchanges.size
        self._mapping = require("redundancy_mapping", mapping, (self._ranks, None), INT32)
        self._local, self._slots = (
            require_positive("the number of local experts", local_experts),
            mapping.shape[1],
        )
        self._experts = self._ranks * local_experts
        if self._ranks > _MOST_RANKS:
            raise ValueError(
                f"The group has {self._ranks} ranks, but for redundant experts the most is {_MOST_RANKS}."
            )
        if mapping.is_cpu and (mapping >= self._experts).any():
            raise ValueError(
                f"redundancy_mapping names expert {int(mapping.max())}, but there are only {self._experts}."
            )
        row_bytes = (1 + self._ranks) * max(local_experts, self._slots) * _ROW_WORDS * 4
        self._most_rows = max(_MOST_BYTES // row_bytes, 1)

    def _pair(self, name: str, redundant: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
        device = self._mapping.device
        spare = _words(f"redundant_{name}", redundant, self._slots, device)
        words = _words(name, own, self._local, device)
        if spare.shape[1] != words.shape[1]:
            raise ValueError(
                f"redundant_{name} has {4 * spare.shape[1]} bytes for an expert, but {name} has {4 * words.shape[1]}."
            )
        return spare, words

    def _rounds(self, spare: Tensor, own: Tensor) -> Iterator[tuple[Tensor, Tensor, int]]:
        """The same columns of both, and how many rows of the exchange they take."""
        step = self._most_rows * _ROW_WORDS
        for first in range(0, own.shape[1], step):
            part = own[:, first : first + step]
            yield spare[:, first : first + step], part, -(-part.shape[1] // _ROW_WORDS)

    def prefetch(self, redundant: list[Tensor], weights: list[Tensor]) -> None:
        """The exchange's experts are the spare slots. An expert goes to the first slot on each rank that wants it."""
        if len(redundant) != len(weights):
            raise ValueError(
                f"redundant_expert_weights has {len(redundant)} tensors, but expert_weights has {len(weights)}."
            )
        pairs = [self._pair("expert_weights", *pair) for pair in zip(redundant, weights, strict=True)]
        if not self._slots:
            return
        mapping, rank, all_slots = self._mapping, self._exchanges.rank, self._ranks * self._slots
        shape = Shape("redundant weights", all_slots, self._ranks, 2 * _ROW_WORDS, mapping.device)
        exchange = self._exchanges.get(shape, self._local * self._most_rows)

        numbers = torch.arange(all_slots, device=mapping.device).view_as(mapping)
        own_ids = torch.arange(self._local, device=mapping.device) + rank * self._local
        ids = numbers.where(mapping == own_ids[:, None, None], all_slots).amin(2)
        # A GPU reports a bad mapping as the exchange does a bad id, and gives bytes that are NaN in every type.
        bad = (mapping >= self._experts).any()
        ids, spoiled = ids.where(ids < all_slots, -1).masked_fill(bad, all_slots), -bad.int()
        wanted = mapping[rank, :, None]
        first_slot = numbers[0].where(wanted == mapping[rank], self._slots).amin(1)
        filled = wanted >= 0

        for pair in pairs:
            for spare, own, rows in self._rounds(*pair):
                ready = engine.Dispatch(
                    exchange, _as_rows(own, rows), _for_each_row(ids, rows), sms=self._sms
                )
                got = ready.launch(engine.DispatchOptions(group_stride=rows)).rows
                words = got.view(torch.int32).view(self._slots, -1)[first_slot, : spare.shape[1]]
                torch.where(filled, words.bitwise_or_(spoiled), spare, out=spare)

    def reduce(self, redundant: Tensor, grads: Tensor) -> None:
        """Each slot goes to its expert as a token would. An expert's slots are summed by rank and slot."""
        require("redundant_expert_grads", redundant, (None, None), FLOAT32)
        pair = self._pair("expert_grads", redundant, grads)
        if not self._slots:
            return
        mapping, all_slots = self._mapping, self._ranks * self._slots
        shape = Shape("redundant gradients", self._experts, 1, 2 * _ROW_WORDS, mapping.device)
        exchange = self._exchanges.get(shape, self._slots * self._most_rows)

        bad = (mapping >= self._experts).any()
        ids = mapping[self._exchanges.rank, :, None].masked_fill(bad, self._experts)
        one_or_nan = grads.new_ones(()).masked_fill_(bad, math.nan)

        for spare, own, rows in self._rounds(*pair):
            ready = engine.Dispatch(exchange, _as_rows(spare, rows), _for_each_row(ids, rows), sms=self._sms)
            got = ready.launch(engine.DispatchOptions(capacity=all_slots * rows))
            terms, counts = got.rows.view(torch.float32).view(all_slots, -1), got.route.groups.counts // rows
            # `unsafe`, because the rows past the last group belong to no segment.
            sums = torch.segment_reduce(terms, "sum", lengths=counts, unsafe=True, initial=0)
            own.view(torch.float32).addcmul_(sums[:, : own.shape[1]], one_or_nan)
