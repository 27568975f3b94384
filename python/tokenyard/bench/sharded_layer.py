"""DeepSeek-V3's whole layer on 8 ranks that are streams of one GPU."""

from collections.abc import Iterator
from typing import Any

import torch

import tokenyard as ty
from tokenyard import _reference
from tokenyard.bench.gemm_inputs import Workload
from tokenyard.bench.measure import require_close
from tokenyard.bench.ranks import Case, Rank, Ranks
from tokenyard.models import MODELS

_NAME = "deepseek-v3"

# By tokens a rank: the sum of DeepEP V2's dispatch, eight of DeepGEMM's FP8 chains and V2's combine, as recorded.
_BASELINE_US = {4096: 24_700, 128: 4_260}

# In a graph. As in the peers' exchange, small calls share the time that it takes to start 8 streams.
_CALLS = {4096: 1, 128: 20}

_CHECKED_TOKENS = 16

# For the worst row. FP8 rounds the tokens and the middle.
_ERRORS = {"fp8_block": 0.06, "mxfp4": 0.01}

Stacks = list[list[ty.Quantized]]


def make_stacks(format: str) -> Stacks:
    """Each rank's gate_up and down."""
    return [[ty.quantize(w, format) for w in Workload(_NAME, ()).weights()] for _ in range(Case(0).ranks)]


def _check(ranks: Ranks, stacks: Stacks) -> None:
    some = [
        [tensor[-_CHECKED_TOKENS:] for tensor in (rank.x, rank.ids, rank.weights, rank.out)]
        for rank in ranks.all
    ]
    x, ids, weights, found = map(torch.cat, zip(*some, strict=True))
    exact = torch.zeros_like(x, dtype=torch.float32)
    for rank, (gate_up, down) in zip(ranks.all, stacks, strict=True):
        rank.exchange.check()
        exact += _reference.moe(
            x.float(),
            ids,
            weights,
            gate_up.dequantize(),
            down.dequantize(),
            activation=MODELS[_NAME].activation,
            expert_ids=rank.exchange.local_experts,
        )
    require_close("The layer", _reference.worst_row_error(found, exact), _ERRORS[stacks[0][0].format])


def _time(tokens: int, stacks: Stacks) -> dict[str, Any]:
    format = stacks[0][0].format

    def layer(rank: Rank) -> None:
        gate_up, down = stacks[rank.exchange.rank]
        rank.out = ty.moe(
            rank.x, rank.ids, rank.weights, gate_up, down, exchange=rank.exchange, capacity=rank.capacity
        )

    def dispatch(rank: Rank) -> None:
        rank.got = rank.exchange.dispatch(
            rank.x,
            rank.ids,
            rank.weights,
            format="fp8" if format == "fp8_block" else None,
            capacity=rank.capacity,
        )

    def experts(rank: Rank) -> None:
        gate_up, down = stacks[rank.exchange.rank]
        y = ty.experts(rank.got.rows, gate_up, down, rank.got.route.groups)
        rank.got = ty.Dispatched(y, rank.got.weights, rank.got.route)

    ranks = Ranks(Case(tokens))
    row = {"section": "sharded", "tokens": tokens, "format": format, "peer_us": _BASELINE_US[tokens]}
    row |= ranks.time({"us": layer}, calls=_CALLS[tokens])
    _check(ranks, stacks)
    row |= ranks.time({"dispatch_us": dispatch, "experts_us": experts, "combine_us": Rank.combine})
    # Between single calls the card rests, while many in a row may hold it at its power limit.
    row |= ranks.time({"single_us": layer}) if _CALLS[tokens] > 1 else {"single_us": row["us"]}
    ranks.close()
    return row


def measure() -> Iterator[dict[str, Any]]:
    for format, sizes in (("fp8_block", (4096, 128)), ("mxfp4", (128,))):
        stacks = make_stacks(format)
        for tokens in sizes:
            yield _time(tokens, stacks)
