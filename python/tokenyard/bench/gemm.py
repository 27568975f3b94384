"""`tokenyard bench gemm`: the grouped GEMM and the expert chain, beside DeepGEMM if that is installed.

The *chain* is `experts`: two GEMMs with the activation between them.
DeepGEMM's time is that of its faster layout. Every result is checked row by row against float64.
"""

import importlib.util
import math
import os
import statistics
from collections.abc import Callable, Iterable
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import tokenyard as ty
from tokenyard.bench.gemm_inputs import MEAN_ROWS, Batch, random_experts
from tokenyard.bench.measure import Work, require_close, time_on_gpu
from tokenyard.bench.results import Results, Row, print_table
from tokenyard.layer import Weight
from tokenyard.models import MODELS

# For the worst row: one rounding to bfloat16, two, or an intermediate in FP8.
_GEMM_ERROR, _CHAIN_ERROR, _FP8_CHAIN_ERROR = 2**-8, 2**-7, 0.05


def _baseline_runs(batch: Batch, make: Callable[[Any], Any]) -> dict[str, Any]:
    if importlib.util.find_spec("deep_gemm") is None:
        return {}
    from tokenyard.bench.deep_gemm_baseline import layouts

    return {f"DeepGEMM {index}": make(layout) for index, layout in enumerate(layouts(batch))}


def _time(ours: dict[str, Work], baselines: dict[str, Any]) -> Row:
    times: dict[str, Any] = time_on_gpu({**ours, **{name: one.work for name, one in baselines.items()}})
    baseline = min((times.pop(name) for name in baselines), default=None)
    return {**times, "peer_us": baseline}


def _errors(found: Tensor, baselines: dict[str, Any], exact: Tensor, limit: float) -> dict[str, float]:
    """Relative errors of the whole result, once each row has passed."""
    errors = {}
    for name, result in [("error", found), *(("peer_error", one.result()) for one in baselines.values())]:
        require_close("tokenyard" if result is found else "DeepGEMM", result, exact, limit)
        errors[name] = float((result - exact).norm() / exact.norm())
    return errors


def _portable(work: Work) -> Work:
    return mock.patch.dict(os.environ, TOKENYARD_PORTABLE="1")(work)


def _gemm(batch: Batch, w: Weight) -> Row:
    fp8 = isinstance(w, ty.Quantized)
    rows = batch.fp8 if fp8 else batch.rows
    out, portable_out = batch.blank(w.shape[1]), batch.blank(w.shape[1])
    ours: dict[str, Work] = {"us": lambda: ty.grouped_gemm(rows, w, batch.groups, out=out)}
    baselines = _baseline_runs(batch, lambda layout: layout.gemm(w))
    exact = batch.exact(rows, w)
    row = {"section": "FP8" if fp8 else "BF16", "n": w.shape[1], "k": w.shape[2]}
    if isinstance(w, Tensor):
        ours["torch_us"] = lambda: torch._grouped_mm(batch.rows, w.mT, batch.ends)
        ours["portable_us"] = _portable(lambda: ty.grouped_gemm(rows, w, batch.groups, out=portable_out))
    row |= _time(ours, baselines)
    if not fp8:
        require_close("The portable kernel", portable_out, exact, _GEMM_ERROR)
    return row | _errors(out, baselines, exact, _GEMM_ERROR)


def _chain(batch: Batch, fp8: list[ty.Quantized], mxfp4: list[ty.Quantized]) -> Row:
    out, mxfp4_out = (batch.blank(batch.rows.shape[1]) for _ in range(2))
    baselines = _baseline_runs(batch, lambda layout: layout.chain(*fp8))
    ours: dict[str, Work] = {
        "us": lambda: ty.experts(batch.fp8, fp8[0], fp8[1], batch.groups, out=out),
        "mxfp4_us": lambda: ty.experts(batch.rows, mxfp4[0], mxfp4[1], batch.groups, out=mxfp4_out),
    }
    row = {"section": "chain", **_time(ours, baselines)}
    require_close("The MXFP4 chain", mxfp4_out, batch.exact(batch.rows, *mxfp4), _CHAIN_ERROR)
    return row | _errors(out, baselines, batch.exact(batch.fp8, *fp8), _FP8_CHAIN_ERROR)


def _capacity_cost(batch: Batch, fp8: list[ty.Quantized]) -> float:
    """The most by which 8 and 64 times the capacity change the chain's time, in percent."""

    def chain(times: int) -> Work:
        rows = ty.quantize(batch.rows.repeat(times, 1), "fp8")
        return lambda: ty.experts(rows, fp8[0], fp8[1], batch.groups)

    exact, *larger = time_on_gpu({str(times): chain(times) for times in (1, 8, 64)}).values()
    return max(100 * abs(time / exact - 1) for time in larger)


def _measure(model: str) -> Iterable[Row]:
    weights = random_experts(MODELS[model])
    fp8 = [ty.quantize(w, "fp8_block") for w in weights]
    mxfp4 = [ty.repack(ty.quantize(w, "mxfp4")) for w in weights]
    for mean in MEAN_ROWS[model]:
        case = {"model": model, "rows": mean}
        for stack in (0, 1):
            batch = Batch(len(weights[0]), mean, weights[stack].shape[2])
            yield case | _gemm(batch, weights[stack])
            yield case | _gemm(batch, fp8[stack])
        batch = Batch(len(weights[0]), mean, weights[0].shape[2])
        yield case | _chain(batch, fp8, mxfp4)
        if mean <= 128:
            yield case | {"section": "capacity", "percent": _capacity_cost(batch, fp8)}


def _judge(results: Results) -> None:
    def ratios(
        section: str, over: str, under: str = "us", least: int = 0, most: float = math.inf
    ) -> list[float]:
        rows = (row for row in results.section(section) if least <= row["rows"] <= most)
        return [row[over] / row[under] for row in rows]

    mean = statistics.geometric_mean
    capacity = max(row["percent"] for row in results.section("capacity"))
    results.judge("8 and 64 times the capacity: % change in time", capacity, at_most=2)
    portable = mean(ratios("BF16", "us", "portable_us"))
    results.judge("portable BF16, mean: × the Hopper kernel", portable, at_least=0.5)
    results.judge("BF16, mean: × torch._grouped_mm", mean(ratios("BF16", "torch_us")), at_least=1)
    if results.times[0]["peer_us"] is None:
        print("\nDeepGEMM is not installed, so the targets against it were not checked.")
        return
    for section in ("BF16", "FP8"):
        results.judge(f"{section}, mean: × DeepGEMM", mean(ratios(section, "peer_us")), at_least=1.03)
        results.judge(f"{section}, worst shape: × DeepGEMM", min(ratios(section, "peer_us")), at_least=0.97)
    for what, found, target in (
        ("FP8 chain, 585 rows and up", ratios("chain", "peer_us", least=585), 1.15),
        ("FP8 chain, fewer rows", ratios("chain", "peer_us", most=584), 1.05),
        ("MXFP4 chain, up to 32 rows", ratios("chain", "peer_us", "mxfp4_us", most=32), 1.6),
    ):
        results.judge(f"{what}, mean: × DeepGEMM's FP8 chain", mean(found), at_least=target)
    worst = max(ratios("FP8", "error", "peer_error") + ratios("chain", "error", "peer_error"))
    results.judge("FP8's error, worst shape: × DeepGEMM's", round(worst, 3), at_most=1)


def measure(results: Results) -> None:
    for model in MEAN_ROWS:
        results.times += _measure(model)
    for section in ("BF16", "FP8", "chain"):
        print_table(f"{section}, beside DeepGEMM.", results.section(section))
    _judge(results)
