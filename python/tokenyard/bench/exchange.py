"""`tokenyard bench exchange`: dispatch and combine on one GPU, planning and waiting included.

DeepEP's packaged build needs several GPUs, so its times here are recorded ones (docs/reference/speed.md).
One GPU's memory is not NVLink, so the bytes that crossed between ranks are printed too.
"""

import functools
import itertools
import os
import statistics
from typing import Any
from unittest import mock

import torch

from tokenyard.bench.ranks import ONE_EXPERT, SHARED_GPU, Case, Rank, Ranks, Step
from tokenyard.bench.results import Results, print_table

SMS = 16
SKEWS = {0.0: "uniform", 1.0: "Zipf", ONE_EXPERT: "one expert"}
STEPS: dict[str, Step] = {
    "dispatch FP8": Rank.dispatch_fp8,
    "dispatch BF16": Rank.dispatch_bf16,
    "combine": Rank.combine,
}

# DeepEP V2's microseconds for STEPS.
DEEP_EP = {
    Case(4096): (1776, 3319, 3410),
    Case(4096, 2048, 128): (553, 996, 1032),
    Case(4096, 3584, 896, 16): (1503, 2774, 2778),
    Case(128): (58.1, 109, 125),
    Case(128, 3584, 896, 16): (54.9, 90.8, 133),
    Case(8): (14.8, 16.0, 23.5),
}


def _add(results: Results, section: str, case: Case, times: dict[str, float], **more: Any) -> None:
    for step, us in times.items():
        results.times.append({"section": section, **case._asdict(), "step": step, "us": us, **more})


def _row_bytes(case: Case, step: str) -> int:
    return case.hidden + 4 * -(-case.hidden // 128) if "FP8" in step else 2 * case.hidden


def _bytes_crossed(ranks: Ranks, step: str) -> int:
    """The rows that the routes say were read, and all else that the protocol moves between ranks."""
    case = ranks.case
    rows = sum(int(rank.got.route.remote_tokens) for rank in ranks.all)
    pairs = case.ranks * (case.ranks - 1)
    crossed = rows * _row_bytes(case, step) + pairs * 8
    if step != "combine":
        metadata = pairs * (4 + 4 * -(-case.tokens // 32)) + (case.ranks - 1) * 4 * case.experts
        crossed += metadata + rows * 2 * case.top_k + ranks.remote_slots * 8
    return crossed


def _against_deep_ep(results: Results) -> None:
    excess = 0.0
    for case, baselines in DEEP_EP.items():
        ranks = Ranks(case)
        times = ranks.time(STEPS, calls=case.calls, sms=SMS)
        ranks.check()
        for (step, us), baseline in zip(times.items(), baselines, strict=True):
            tokens, row = case.ranks * case.tokens, _row_bytes(case, step)
            other_rows = 2 * ranks.remote_tokens if step == "combine" else tokens + ranks.received_tokens
            moved = row * (tokens * case.top_k + tokens + other_rows)
            share, crossed = moved / us / 1e3 / results.copy_gb_per_s, _bytes_crossed(ranks, step)
            excess = max(excess, crossed / (ranks.remote_tokens * row) - 1)
            more = {"peer_us": baseline, "memory_share": share, "bytes_crossed": crossed}
            _add(results, "DeepEP V2", case, {step: us}, **more)
            target = 1.2 if case.tokens < 4096 else 1.1 if step == "combine" else 1.3
            what = f"{step}, {case.tokens} × {case.hidden}: × DeepEP V2"
            results.judge(what, baseline / us, at_least=target)
        if case == Case(4096):
            _variations(results, ranks, times)
        if case == Case(128):
            results.judge("window at 128 tokens: MiB", ranks.all[0].exchange.window_bytes / 2**20, at_most=20)
        ranks.close()
    results.judge("bytes between ranks: % over one row per token and rank", 100 * excess, at_most=3)


def _variations(results: Results, ranks: Ranks, times: dict[str, float]) -> None:
    few = ranks.time({"dispatch FP8": Rank.dispatch_fp8}, sms=4)
    ranks.check()
    _add(results, "4 SMs a rank", ranks.case, few)
    percent = 100 * times["dispatch FP8"] / few["dispatch FP8"]
    results.judge("dispatch FP8 on 4 SMs: % of its speed on 16", percent, at_least=75)
    for format, tolerance in (("fp8", 0.04), ("logfmt", 0.012)):
        step = functools.partial(Rank.combine, format=format)
        _add(results, "compressed", ranks.case, ranks.time({f"combine {format}": step}, sms=SMS))
        ranks.check(tolerance)


def _measure(
    results: Results, section: str, case: Case, steps: dict[str, Step], **how: Any
) -> dict[str, float]:
    ranks = Ranks(case)
    times = ranks.time(steps, **how)
    ranks.check()
    _add(results, section, case, times, bytes_crossed=_bytes_crossed(ranks, "dispatch BF16"))
    ranks.close()
    return times


def _other_cases(results: Results) -> None:
    steps: dict[str, Step] = {"quantising dispatch": Rank.quantise_and_dispatch, "combine": Rank.combine}
    times = _measure(results, "low latency", Case(768), steps, sms=SMS)
    speed = 640 / times["quantising dispatch"]
    results.judge("quantising dispatch, 768 tokens: × DeepEP low-latency", speed, at_least=2)
    results.judge("combine, 768 tokens: × DeepEP low-latency", 946 / times["combine"], at_least=1.5)

    halves: dict[str, Step] = {
        "empty": Rank.two_empty_kernels,
        "NVFP4 send": functools.partial(Rank.start_dispatch, format="nvfp4"),
        "NVFP4 receive": Rank.receive_nvfp4,
        "combine send": Rank.send_sums,
        "combine receive": Rank.receive_sums,
    }
    for case in (Case(128, ranks=4), Case(128, ranks=48), Case(768, ranks=48)):
        _measure(results, "halves", case, halves)
    uniform, _, on_one = (_measure(results, "skew", Case(4096, skew=skew), STEPS, sms=SMS) for skew in SKEWS)
    # That expert's rank gets the rows of all eight.
    slowest = max(on_one[step] / 8 / uniform[step] for step in STEPS)
    results.judge("every slot on one expert: × the time for a row of its rank", slowest, at_most=1)

    sizes = [Case(tokens) for tokens in (1, 16, 160, 1600, 16000)]
    scaling = [_measure(results, "scaling", case, STEPS, calls=case.calls, sms=SMS) for case in sizes]
    pairs = itertools.pairwise(scaling[1:])
    growth = max(more[step] / fewer[step] for fewer, more in pairs for step in STEPS)
    results.judge("ten times the tokens: × the time", growth, at_most=10)


def _cost_of_counters(results: Results) -> None:
    """Times move by about 1% with where the tensors lie, so each side is the median of several set-ups."""
    for case in (Case(8), Case(128), Case(4096)):
        totals: dict[bool, list[float]] = {False: [], True: []}
        for seed, counters in itertools.product(range(5), totals):
            torch.manual_seed(seed)
            ranks = Ranks(case, counters)
            totals[counters].append(sum(ranks.time(STEPS, calls=case.calls, sms=SMS).values()))
            ranks.check()
            ranks.close()
        cost = statistics.median(on / off for off, on in zip(*totals.values(), strict=True)) - 1
        results.judge(f"counters, {case.tokens} tokens: % more time", 100 * cost, at_most=1)


def _over_host_link(results: Results) -> None:
    """One token moves next to nothing, so all that windows in host memory add to a call is waiting for the link."""
    # It needs Triton, which only PyTorch for GPUs brings.
    from tokenyard.bench.link_latency import round_trip_us

    case = Case(1, hidden=128, ranks=2)
    steps = {step: STEPS[step] for step in ("dispatch BF16", "combine")}
    times = {}
    for memory in ("device", "host"):
        with mock.patch.dict(os.environ, TOKENYARD_WINDOWS=memory):
            times[memory] = _measure(results, f"{memory} windows", case, steps, calls=case.calls)
    trip = round_trip_us()
    _add(results, "host windows", case, {"the link's round trip": trip})
    for step in steps:
        trips = (times["host"][step] - times["device"][step]) / trip
        results.judge(f"{step}, one token over the host link: round trips added", trips, at_most=3)


def measure(results: Results) -> None:
    print(SHARED_GPU)
    _against_deep_ep(results)
    share = "memory_share is of the copy speed, for the bytes that each step's kernels read and write."
    print_table(f"Beside DeepEP V2. {share}", results.section("DeepEP V2"))
    _other_cases(results)
    _over_host_link(results)
    _cost_of_counters(results)
    rest = (row for row in results.times if row["section"] != "DeepEP V2")
    print_table("Other cases.", ({"case": row["section"], **row, "skew": SKEWS[row["skew"]]} for row in rest))
