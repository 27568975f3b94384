"""Qwen3-30B's whole layer on one rank, beside transformers' `grouped_mm` if that is installed."""

import functools
import importlib.util
import statistics
import time
from typing import Any

import torch

import tokenyard as ty
from tokenyard import _reference
from tokenyard.bench import qwen3_layers
from tokenyard.bench.measure import Work, peak_mib, require_close, time_on_gpu
from tokenyard.bench.qwen3_layers import MODEL, Inputs
from tokenyard.bench.results import Results, Row, print_table

# By tokens: how many times as fast as transformers.
_TARGETS = {1: 2.5, 64: 1.2, 4096: 2.6, 16384: 2.6}
_CALLS = 500


def _eager_us(work: Work) -> float:
    """On the host's clock, for each of many calls in a row. So it is the slower of the host and the GPU."""
    rounds = []
    for _ in range(5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_CALLS):
            work()
        torch.cuda.synchronize()
        rounds.append(1e6 * (time.perf_counter() - start) / _CALLS)
    return statistics.median(rounds)


def _scratch(inputs: Inputs) -> dict[str, float]:
    """The memory that a call takes beyond its result: with all the experts, and with the same rows on an eighth."""
    x, weights, gate_up, down = inputs.leaves
    out, few = torch.empty_like(x), MODEL.experts // 8
    layer = functools.partial(ty.moe, x, topk_weights=weights, out=out)
    all_experts = functools.partial(layer, inputs.ids, gate_up=gate_up, down=down)
    few_experts = functools.partial(layer, inputs.ids % few, gate_up=gate_up[:few], down=down[:few])
    return {"scratch_mib": peak_mib(all_experts), "few_experts_mib": peak_mib(few_experts)}


@torch.no_grad()
def _time(tokens: int) -> Row:
    inputs = Inputs(tokens)
    x, weights, gate_up, down = inputs.leaves
    works: dict[str, Work] = {"us": qwen3_layers.ours(inputs).forward}
    if importlib.util.find_spec("transformers") is not None:
        works["peer_us"] = qwen3_layers.transformers(inputs).forward
    exact = _reference.moe(x.float(), inputs.ids, weights, gate_up, down, activation=MODEL.activation)
    found: Any = works["us"]()
    require_close("The layer", found, exact, 0.01)
    row = {"section": "local", "tokens": tokens, **time_on_gpu(works), **_scratch(inputs)}
    if tokens == 1:
        row |= {f"eager_{name}": _eager_us(work) for name, work in works.items()}
    return row


def measure(results: Results) -> None:
    rows = {tokens: _time(tokens) for tokens in _TARGETS}
    results.times += rows.values()
    print_table("Qwen3-30B in bfloat16 on one rank, beside transformers' grouped_mm.", rows.values())
    if "peer_us" in rows[1]:
        for tokens, target in _TARGETS.items():
            speed = rows[tokens]["peer_us"] / rows[tokens]["us"]
            results.judge(f"one rank, {tokens} tokens: × transformers", speed, at_least=target)
    else:
        print("\ntransformers is not installed, so the targets against it were not checked.")
    results.judge("one rank, 1 token, eager: µs", rows[1]["eager_us"], at_most=60)
    scratch = rows[16384]["scratch_mib"]
    results.judge("scratch, 8 times the experts: ×", scratch / rows[16384]["few_experts_mib"], at_most=1.02)
    results.judge("scratch, 4 times the tokens: ×", scratch / rows[4096]["scratch_mib"], at_most=4.08)
