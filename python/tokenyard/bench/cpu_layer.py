"""`tokenyard bench layer --device cpu`: `moe` beside transformers' own back ends, on Qwen3-30B's 128 experts."""

import functools
import statistics
import time
from typing import Any

import torch
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import tokenyard as ty
from tokenyard import _reference
from tokenyard.bench.measure import Work, meets, require_close
from tokenyard.models import MODELS

MODEL = MODELS["qwen3-30b"]


def make_experts(dtype: torch.dtype) -> Any:
    config = Qwen3MoeConfig(
        hidden_size=MODEL.hidden, num_experts=MODEL.experts, moe_intermediate_size=MODEL.inner
    )
    module = Qwen3MoeExperts(config)
    for weight in module.parameters():
        weight.normal_(std=weight.shape[2] ** -0.5)
    return module.to(dtype)


def candidates(module: Any, tokens: int, back_ends: list[str]) -> dict[str, Work]:
    """tokenyard, once its result has been checked, and the named back ends."""
    x = torch.randn(tokens, MODEL.hidden, dtype=module.down_proj.dtype)
    scores, ids = torch.randn(tokens, MODEL.experts).topk(MODEL.top_k)
    weights = scores.softmax(-1).to(x.dtype)
    ours = functools.partial(ty.moe, x, ids, weights, module.gate_up_proj, module.down_proj)
    right = _reference.moe(
        x.float(), ids, weights, module.gate_up_proj, module.down_proj, activation=MODEL.activation
    )
    require_close(
        "The layer", _reference.worst_row_error(ours(), right), 1e-5 if x.dtype == torch.float32 else 1e-2
    )

    def theirs(name: str) -> None:
        module.config._experts_implementation = name
        module(x, ids, weights)

    return {"tokenyard": ours, **{name: functools.partial(theirs, name) for name in back_ends}}


def time_on_cpu(works: dict[str, Work]) -> dict[str, float]:
    """Median microseconds. The candidates take turns for at least three rounds and five seconds."""
    seconds: dict[str, list[float]] = {name: [] for name in works}
    end = time.perf_counter() + 5
    while len(seconds["tokenyard"]) < 3 or time.perf_counter() < end:
        for name, work in works.items():
            start = time.perf_counter()
            work()
            seconds[name].append(time.perf_counter() - start)
    return {name: 1e6 * statistics.median(values) for name, values in seconds.items()}


def report(what: str, times: dict[str, float]) -> float:
    ours = times.pop("tokenyard")
    fastest = min(times, key=times.__getitem__)
    print(
        f"{what:<24}{ours:12.0f}{times[fastest]:14.0f}  {fastest:<12}{times[fastest] / ours:5.2f} ×",
        flush=True,
    )
    return times[fastest] / ours


@torch.no_grad()
def run() -> bool:
    torch.manual_seed(0)
    print(f"CPU, {torch.get_num_threads()} threads. Times in µs.")
    print("case                       tokenyard  transformers")
    found = []
    for dtype in (torch.float32, torch.bfloat16):
        module = make_experts(dtype)
        for tokens in (1, 8, 64, 512, 2048):
            # batched_mm copies an expert for every slot, which takes 150 MB a token.
            back_ends = ["eager", "grouped_mm"] + ["batched_mm"] * (tokens <= 8)
            found.append(
                report(
                    f"{str(dtype).removeprefix('torch.')}, {tokens} tokens",
                    time_on_cpu(candidates(module, tokens, back_ends)),
                )
            )
    return meets("The slowest case against the fastest back end", min(found), 1.0)
