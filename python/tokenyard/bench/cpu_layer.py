"""`tokenyard bench layer --device cpu`: `moe` beside transformers' own back ends, on Qwen3-30B's 128 experts."""

import functools
import statistics
import time
from typing import Any

import torch

import tokenyard as ty
from tokenyard import _reference
from tokenyard.bench.measure import Work, require_close
from tokenyard.bench.qwen3_layers import MODEL, transformers_module
from tokenyard.bench.results import Results, Row, print_table


def _time_on_cpu(works: dict[str, Work]) -> dict[str, float]:
    """Median microseconds. The candidates take turns for at least three rounds and five seconds."""
    seconds: dict[str, list[float]] = {name: [] for name in works}
    end = time.perf_counter() + 5
    while len(seconds["tokenyard"]) < 3 or time.perf_counter() < end:
        for name, work in works.items():
            start = time.perf_counter()
            work()
            seconds[name].append(time.perf_counter() - start)
    return {name: 1e6 * statistics.median(values) for name, values in seconds.items()}


def _time(module: Any, tokens: int) -> Row:
    x = torch.randn(tokens, MODEL.hidden, dtype=module.down_proj.dtype)
    scores, ids = torch.randn(tokens, MODEL.experts).topk(MODEL.top_k)
    weights, stacks = scores.softmax(-1).to(x.dtype), (module.gate_up_proj, module.down_proj)
    ours = functools.partial(ty.moe, x, ids, weights, *stacks)
    exact = _reference.moe(x.float(), ids, weights, *stacks, activation=MODEL.activation)
    require_close("The layer", ours(), exact, 1e-5 if x.dtype == torch.float32 else 1e-2)

    def theirs(name: str) -> None:
        module.config._experts_implementation = name
        module(x, ids, weights)

    # batched_mm copies an expert for every slot, which takes 150 MB a token.
    back_ends = ["eager", "grouped_mm"] + ["batched_mm"] * (tokens <= 8)
    times = _time_on_cpu({"tokenyard": ours, **{name: functools.partial(theirs, name) for name in back_ends}})
    fastest = min(back_ends, key=times.__getitem__)
    return {"tokens": tokens, "us": times["tokenyard"], "peer_us": times[fastest], "back end": fastest}


@torch.no_grad()
def run() -> bool:
    torch.manual_seed(0)
    speeds = []
    for dtype in (torch.float32, torch.bfloat16):
        module = transformers_module("cpu")
        for weight in module.parameters():
            weight.normal_(std=weight.shape[2] ** -0.5)
        module.to(dtype)
        rows = [_time(module, tokens) for tokens in (1, 8, 64, 512, 2048)]
        print_table(f"{dtype} on {torch.get_num_threads()} CPU threads, beside the fastest back end.", rows)
        speeds += [row["peer_us"] / row["us"] for row in rows]
    results = Results("CPU", copy_gb_per_s=0.0)
    results.judge("the slowest case: × the fastest back end", min(speeds), at_least=1.0)
    results.print_targets()
    return results.all_met
