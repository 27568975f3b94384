"""The stand-in for DeepEP in each layout, against the exchange's own calls that move the same rows on the same SMs.

Times are of CUDA graphs, so they leave out the host's. What a wait on the host adds is timed apart.
"""

import functools

import torch
from torch import Tensor

import tokenyard as ty
from tokenyard.bench.deep_ep_layouts import LAYOUTS, WAITING, Caller, MakeCaller, ranks_wanted, tensors_of
from tokenyard.bench.measure import require_close, stand_in, time_in_turns
from tokenyard.bench.ranks import Case, Rank, Ranks, Step, on_held_sms
from tokenyard.bench.results import Results, print_table

_TARGET = 1.05


def _warm_up(caller: Caller) -> None:
    """A buffer's first call is collective."""
    with torch.cuda.stream(caller.rank.stream):
        caller.run("dispatch BF16")
    caller.got.clear()


def _check(ranks: Ranks, callers: list[Caller]) -> None:
    """Against the tokens themselves, picked by their ids."""
    case, ids = ranks.case, torch.cat([rank.ids for rank in ranks.all])
    x, local = torch.cat([rank.x for rank in ranks.all]), case.experts // case.ranks
    by_rank, weighted = "combine with weights" in callers[0].steps, "dispatch UE8M0" in callers[0].steps
    for index, caller in enumerate(callers):
        copies: Tensor | int = 1 if weighted else case.top_k
        if by_rank:
            copies = ranks_wanted(case, caller.rank.ids).sum(1, keepdim=True)
        require_close("The round trip", caller.out, caller.rank.x.float() * copies, 5e-3)
        if by_rank:
            sent = x[ranks_wanted(case, ids)[:, index]]
        else:
            sent = x[torch.cat([(ids == index * local + group).nonzero()[:, 0] for group in range(local)])]
        for format in caller.got:
            rows = sent if format == "BF16" else ty.quantize(sent, "fp8", round_scale=format == "UE8M0")
            pairs = zip(caller.arrived(format), tensors_of(rows), strict=True)
            if not all(torch.equal(found, wanted.view(found.dtype)) for found, wanted in pairs):
                raise SystemExit(f"The {format} rows of {type(caller).__name__[1:]} are wrong.")


def _time(ranks: Ranks, make: MakeCaller) -> dict[str, float]:
    """Only one layout is open at a time: a small call's SMs depend on how many exchanges share the GPU."""
    members = ty.local_group(ranks.case.ranks)
    torch.cuda.synchronize()
    callers = on_held_sms(functools.partial(make, ranks.case), ranks.all, members)
    torch.cuda.synchronize()
    on_held_sms(_warm_up, callers)
    torch.cuda.synchronize()
    caller_of = dict(zip(ranks.all, callers, strict=True))

    def run(step: str, rank: Rank) -> None:
        caller_of[rank].run(step)

    steps: dict[str, Step] = {step: functools.partial(run, step) for step in callers[0].steps}
    times = ranks.time(steps, calls=ranks.case.calls)
    _check(ranks, callers)
    for caller in callers:
        caller.close()
    return times


def _time_eagerly(ranks: Ranks, kind: type[Caller], waits: bool) -> float:
    caller = kind(ranks.case, ranks.all[0], ty.local_group(1)[0], waits)
    us = time_in_turns({"us": functools.partial(caller.run, "dispatch BF16")}, flush=False)["us"]
    caller.run("combine")
    _check(ranks, [caller])
    caller.close()
    return us


def _waits(results: Results) -> None:
    """On one rank, because the threads of several would take turns in Python.

    What a wait adds there is judged as part of 8 ranks' FP8 dispatch, against a native one that does not wait.
    """
    dispatches = {row["layout"]: row for row in results.times if row.get("step") == "dispatch FP8"}
    ranks = Ranks(Case(4096, ranks=1))
    for layout, kind in WAITING.items():
        us, without_us = (_time_eagerly(ranks, kind, waits) for waits in (True, False))
        case = {"section": "deep_ep waits", "layout": layout}
        results.times.append({**case, "us": us, "without_us": without_us})
        if row := dispatches.get(layout):
            ratio = (row["us"] + us - without_us) / row["native_us"]
            what = f"{layout}, {row['tokens']}, dispatch FP8 that waits: × native"
            results.judge(what, ratio, at_most=_TARGET)
    ranks.close()
    print_table("Eager dispatch on one rank, with and without a host wait.", results.section("deep_ep waits"))


def _layouts(results: Results) -> None:
    table = []
    for layout, tokens, stand_in_calls, natives in LAYOUTS:
        ranks = Ranks(Case(tokens))
        for rank in ranks.all:
            rank.exchange.close()
            del rank.got
        times = _time(ranks, stand_in_calls)
        for how, native in natives.items():
            for step, native_us in _time(ranks, native).items():
                us, ratio = times[step], times[step] / native_us
                row = {"layout": layout, "tokens": tokens, "step": step, "us": us, "native_us": native_us}
                results.times.append({"section": f"deep_ep{how}", **row})
                table.append(row | {"ratio": ratio, "native": how})
                results.judge(f"{layout}, {tokens}, {step}: × native{how}", ratio, at_most=_TARGET)
        ranks.close()
    print_table("deep_ep on 8 ranks, with DeepSeek-V3's shape.", table)


def measure(results: Results) -> None:
    stand_in("deep_ep")
    _layouts(results)
    _waits(results)
