"""Qwen3-30B's whole layer on one rank, beside transformers' `grouped_mm` if that is installed."""

import functools
import importlib.util
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch

import tokenyard as ty
from tokenyard import _reference
from tokenyard.bench import qwen3_layers
from tokenyard.bench.measure import Work, require_close, time_on_gpu
from tokenyard.bench.qwen3_layers import Inputs
from tokenyard.models import MODELS

_MODEL = MODELS["qwen3-30b"]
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


def _peak_mib(work: Work) -> float:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    work()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def _scratch(inputs: Inputs) -> dict[str, float]:
    """Beside the result, with all the experts, and with an eighth of them for the same number of rows."""
    x, weights, gate_up, down = inputs.leaves
    out, few = torch.empty_like(x), _MODEL.experts // 8
    layer = functools.partial(ty.moe, x, topk_weights=weights, out=out)
    return {
        "scratch_mib": _peak_mib(functools.partial(layer, inputs.ids, gate_up=gate_up, down=down)),
        "few_experts_mib": _peak_mib(
            functools.partial(layer, inputs.ids % few, gate_up=gate_up[:few], down=down[:few])
        ),
    }


@torch.no_grad()
def _time(tokens: int) -> dict[str, Any]:
    inputs = Inputs(tokens)
    x, weights, gate_up, down = inputs.leaves
    works: dict[str, Work] = {"us": qwen3_layers.ours(inputs).forward}
    if importlib.util.find_spec("transformers") is not None:
        works["peer_us"] = qwen3_layers.transformers(inputs).forward
    exact = _reference.moe(x.float(), inputs.ids, weights, gate_up, down, activation=_MODEL.activation)
    found: Any = works["us"]()
    require_close("The layer", _reference.worst_row_error(found, exact), 0.01)
    row = {"section": "local", "tokens": tokens, **time_on_gpu(works), **_scratch(inputs)}
    if tokens == 1:
        row |= {f"eager_{name}": _eager_us(work) for name, work in works.items()}
    return row


def measure() -> Iterator[dict[str, Any]]:
    return map(_time, (1, 64, 4096, 16384))
