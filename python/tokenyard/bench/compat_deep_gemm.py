"""The stand-in for DeepGEMM in each layout, against `ty.grouped_gemm` on the same real rows.

The native call knows the mean rows a group, and leaves padding untouched. Every layout must match it bit for bit.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tokenyard as ty
from tokenyard.bench.gemm_inputs import Batch, random_experts
from tokenyard.bench.measure import Work, require_close, stand_in, time_on_gpu
from tokenyard.bench.results import Results, Row, print_table
from tokenyard.layer import Weight
from tokenyard.models import MODELS

_MEAN_ROWS = {"deepseek-v3": (20, 128, 1024), "qwen3-30b": (20, 2048)}
_ALIGNMENT = 128
_PADDED_FROM, _PADDED_TO = 4096, 32768
_LAYOUTS = ("masked", "prefix sums", "prefix sums, zeroed", "indices")


class _Run(NamedTuple):
    """A call, its result, where the real rows are in that, and where zeros must be."""

    work: Work
    d: Tensor
    real: Tensor
    zeroed: Tensor | None = None

    def check(self, name: str, expected: Tensor) -> None:
        if not torch.equal(self.d[self.real], expected):
            raise SystemExit(f"The {name} layout is wrong: its bits differ from the native call's.")
        if self.zeroed is not None and self.d[self.zeroed].any():
            raise SystemExit(f"The {name} layout is wrong: its padding is not zero.")


class _Problem:
    """One batch and one stack of weights, laid out as DeepGEMM's callers do."""

    def __init__(self, batch: Batch, w: Weight) -> None:
        self.batch, self.w, self.counts = batch, w, batch.groups.counts
        self.fp8 = isinstance(w, ty.Quantized)
        self.b = (w.data, w.scales) if isinstance(w, ty.Quantized) else w
        self.deep_gemm = stand_in("deep_gemm")
        self.padded = (self.counts + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
        self.rows = int(self.padded.sum())

    def _function(self, layout: str) -> Any:
        return getattr(self.deep_gemm, f"m_grouped_{'fp8' if self.fp8 else 'bf16'}_gemm_nt_{layout}")

    def _spread(self, starts: Tensor, *shape: int) -> tuple[Any, Tensor, Tensor]:
        """`a` with its groups at `starts`, a blank `d`, and the real rows' indices."""
        real = self.batch.rows_at(starts)
        a = self.batch.rows.new_zeros(*shape, self.w.shape[2])
        a.flatten(0, -2)[real] = self.batch.rows
        d = a.new_full((math.prod(shape), self.w.shape[1]), torch.nan)
        if not self.fp8:
            return a, d, real
        fp8 = ty.quantize(a, "fp8")
        return (fp8.data, self.deep_gemm.get_mn_major_tma_aligned_tensor(fp8.scales)), d, real

    def native(self) -> tuple[Work, Tensor]:
        rows, out = self.batch.fp8 if self.fp8 else self.batch.rows, self.batch.blank(self.w.shape[1])
        if isinstance(rows, ty.Quantized):
            rows = ty.Quantized(rows.data, self.deep_gemm.get_mn_major_tma_aligned_tensor(rows.scales), "fp8")
        ty.grouped_gemm(rows, self.w, self.batch.groups, out=out)
        require_close("The native call", out, self.batch.exact(rows, self.w), 2**-8)
        return lambda: ty.grouped_gemm(rows, self.w, self.batch.groups, out=out), out

    def masked(self) -> _Run:
        shape = (len(self.counts), max(1024, int(self.padded.max())))
        a, d, real = self._spread(shape[1] * torch.arange(shape[0], device=self.counts.device), *shape)
        call, stacked = self._function("masked"), d.unflatten(0, shape)
        return _Run(lambda: call(a, self.b, stacked, self.counts, self.batch.mean), d, real)

    def contiguous(self, rows: int, *, by_ends: bool = False, zeroed: bool = True) -> _Run:
        starts = self.padded.cumsum(0) - self.padded
        a, d, real = self._spread(starts, rows)
        indices = self.counts.new_full((rows,), -1)
        indices[real] = torch.repeat_interleave(self.counts).int()
        layout, options = indices, dict[str, Any]()
        if by_ends:
            layout = (starts + self.counts).int()
            options.update(
                use_psum_layout=True, ensure_zero_padding=zeroed, expected_m_for_psum_layout=self.batch.mean
            )
        call, padding = self._function("contiguous"), (indices[: self.rows] < 0).nonzero()[:, 0]
        return _Run(lambda: call(a, self.b, d, layout, **options), d, real, padding if zeroed else None)

    def times(self) -> dict[str, float]:
        native, expected = self.native()
        laid_out = (
            self.masked(),
            self.contiguous(self.rows, by_ends=True, zeroed=False),
            self.contiguous(self.rows, by_ends=True),
            self.contiguous(self.rows),
        )
        runs = dict(zip(_LAYOUTS, laid_out, strict=True))
        if self.rows <= _PADDED_FROM:
            runs |= {f"indices, {rows}": self.contiguous(rows) for rows in (_PADDED_FROM, _PADDED_TO)}
        times = time_on_gpu({"native": native} | {name: run.work for name, run in runs.items()})
        for name, run in runs.items():
            run.check(name, expected)
        return times


def _measure(model: str) -> Iterator[Row]:
    for w in random_experts(MODELS[model]):
        groups, n, k = w.shape
        stacks: dict[str, Weight] = {"FP8": ty.quantize(w, "fp8_block"), "BF16": w}
        for mean in _MEAN_ROWS[model]:
            batch = Batch(groups, mean, k)
            for kind, stack in stacks.items():
                case = {"section": "deep_gemm", "model": model, "type": kind, "n": n, "k": k, "rows": mean}
                yield case | _Problem(batch, stack).times()


def measure(results: Results) -> None:
    results.times += (row for model in _MEAN_ROWS for row in _measure(model))
    percents = []
    for row in results.section("deep_gemm"):
        over = {name: 100 * (row[name] / row["native"] - 1) for name in _LAYOUTS}
        # What it costs to pad the same rows to a far larger buffer.
        if f"indices, {_PADDED_TO}" in row:
            over["padded"] = 100 * (row[f"indices, {_PADDED_TO}"] / row[f"indices, {_PADDED_FROM}"] - 1)
        percents.append({key: row[key] for key in ("model", "type", "n", "k", "rows")} | over)
    print_table("deep_gemm in each layout, in µs.", results.section("deep_gemm"))
    print_table("The same, in % over the native call.", percents)
    for name in _LAYOUTS:
        worst = max(row[name] for row in percents)
        results.judge(f"deep_gemm, {name}, worst shape: % over native", worst, at_most=5)
    worst = max(row["padded"] for row in percents if "padded" in row)
    results.judge(f"deep_gemm, indices padded from {_PADDED_FROM} to {_PADDED_TO}: % more", worst, at_most=3)
