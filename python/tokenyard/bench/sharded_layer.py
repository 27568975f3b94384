"""DeepSeek-V3's whole layer on 8 ranks that are streams of one GPU."""

import functools

import torch

import tokenyard as ty
from tokenyard import _reference
from tokenyard.bench.gemm_inputs import random_experts
from tokenyard.bench.measure import require_close
from tokenyard.bench.ranks import SHARED_GPU, Case, Rank, Ranks
from tokenyard.bench.results import Results, Row, print_table
from tokenyard.models import MODELS

_MODEL = MODELS["deepseek-v3"]

# By tokens a rank: the sum of DeepEP V2's dispatch, eight of DeepGEMM's FP8 chains and V2's combine, as recorded.
_BASELINE_US = {4096: 24_700, 128: 4_260}
# By the weights' format and the tokens a rank: how many times as fast as that.
_TARGETS = {"fp8_block": {4096: 1.25, 128: 1.1}, "mxfp4": {128: 1.7}}
# For the worst row. FP8 rounds the tokens and the intermediate.
_ERRORS = {"fp8_block": 0.06, "mxfp4": 0.01}
_CHECKED_TOKENS = 16

Stacks = list[list[ty.Quantized]]  # Each rank's gate_up and down.


def _check(ranks: Ranks, stacks: Stacks) -> None:
    tensors = zip(*((rank.x, rank.ids, rank.weights, rank.out) for rank in ranks.all), strict=True)
    x, ids, weights, found = (torch.cat([one[-_CHECKED_TOKENS:] for one in of_ranks]) for of_ranks in tensors)
    reference = functools.partial(_reference.moe, x.float(), ids, weights, activation=_MODEL.activation)
    exact = torch.zeros_like(x, dtype=torch.float32)
    for rank, (gate_up, down) in zip(ranks.all, stacks, strict=True):
        rank.exchange.check()
        exact += reference(gate_up.dequantize(), down.dequantize(), expert_ids=rank.exchange.local_experts)
    require_close("The layer", found, exact, _ERRORS[stacks[0][0].format])


def _time(tokens: int, stacks: Stacks) -> Row:
    format = stacks[0][0].format

    def layer(rank: Rank) -> None:
        gate_up, down = stacks[rank.exchange.rank]
        rank.out = ty.moe(
            rank.x, rank.ids, rank.weights, gate_up, down, exchange=rank.exchange, capacity=rank.capacity
        )

    def dispatch(rank: Rank) -> None:
        rank.got = rank.dispatch(rank.x, format="fp8" if format == "fp8_block" else None)

    def experts(rank: Rank) -> None:
        gate_up, down = stacks[rank.exchange.rank]
        y = ty.experts(rank.got.rows, gate_up, down, rank.got.route.groups)
        rank.got = ty.Dispatched(y, rank.got.weights, rank.got.route)

    ranks = Ranks(Case(tokens))
    row = {"section": "sharded", "tokens": tokens, "format": format, "peer_us": _BASELINE_US[tokens]}
    row |= ranks.time({"us": layer}, calls=ranks.case.calls)
    _check(ranks, stacks)
    row |= ranks.time({"dispatch_us": dispatch, "experts_us": experts, "combine_us": Rank.combine})
    # Between single calls the card rests, while many in a row may hold it at its power limit.
    row |= ranks.time({"single_us": layer}) if ranks.case.calls > 1 else {"single_us": row["us"]}
    ranks.close()
    return row


def measure(results: Results) -> None:
    print(SHARED_GPU)
    for format, targets in _TARGETS.items():
        stacks = [
            [ty.repack(ty.quantize(w, format)) for w in random_experts(_MODEL)] for _ in range(Case(0).ranks)
        ]
        for tokens, target in targets.items():
            results.times.append(row := _time(tokens, stacks))
            what = f"{format}, {tokens} tokens: × DeepEP plus DeepGEMM, as recorded"
            results.judge(what, row["peer_us"] / row["us"], at_least=target)
    print_table(
        "DeepSeek-V3 on 8 ranks, beside DeepEP plus DeepGEMM as recorded.", results.section("sharded")
    )
