"""DeepGEMM on a batch of the GEMM benchmark. It needs `deep_gemm` and `triton` to be installed."""

from typing import Any, NamedTuple

import deep_gemm as _imported
import torch
import triton
import triton.language as tl
from torch import Tensor

import tokenyard as ty
from tokenyard.bench.gemm_inputs import Batch
from tokenyard.bench.measure import Work
from tokenyard.layer import Weight

# Never tokenyard's stand-in: if that was imported, the real library behind it, or None.
deep_gemm: Any = getattr(_imported, "real_deep_gemm", lambda: _imported)()

_ROWS_A_PROGRAM = 16


@triton.jit  # type: ignore[untyped-decorator]
def _swiglu_to_fp8(
    preactivation: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    inner: tl.tensor,
    block_step: tl.tensor,
    group_step: tl.tensor,
    rows_a_program: tl.constexpr,
) -> None:
    """What engines run between DeepGEMM's two GEMMs. It skips the padding."""
    block, group = tl.program_id(0), tl.program_id(2)
    first = tl.program_id(1) * rows_a_program
    count = tl.load(counts + group)
    if first < count:
        inside = first + tl.arange(0, rows_a_program)
        real = inside < count
        rows = (tl.load(starts + group) + inside).to(tl.int64)
        columns = block * 128 + tl.arange(0, 128)
        gates = preactivation + rows[:, None] * (2 * inner) + columns[None, :]
        gate = tl.load(gates, mask=real[:, None]).to(tl.float32)
        values = gate * tl.sigmoid(gate) * tl.load(gates + inner, mask=real[:, None]).to(tl.float32)
        scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-10) / 448
        encoded = (values * (1 / scale)[:, None]).to(tl.float8e4nv)
        tl.store(codes + rows[:, None] * inner + columns[None, :], encoded, mask=real[:, None])
        tl.store(scales + group * group_step + block * block_step + rows, scale, mask=real)


class Run(NamedTuple):
    """A call, the padded tensor that it writes, and the indices of the real rows in that."""

    work: Work
    padded: Tensor
    real: Tensor

    def result(self) -> Tensor:
        return self.padded.flatten(0, -2)[self.real]


class Layout:
    """A batch's rows, padded as DeepGEMM's masked layout or its prefix-sum layout wants them."""

    def __init__(self, batch: Batch, masked: bool) -> None:
        self.batch, self.masked = batch, masked
        counts = batch.groups.counts
        align = deep_gemm.get_mk_alignment_for_contiguous_layout()
        padded = (counts + align - 1) // align * align
        if masked:
            padded = padded.max().repeat(len(padded))
        self.starts = (padded.cumsum(0) - padded).int()
        self.ends = self.starts + counts
        self.leading = (len(padded), int(padded[0])) if masked else (int(padded.sum()),)
        self.real = batch.rows_at(self.starts)

    def gemm(self, w: Weight) -> Run:
        """In FP8 if `w` is."""
        rows = self._fp8(self.batch.fp8) if isinstance(w, ty.Quantized) else self._pad(self.batch.rows)
        out = self._blank(w.shape[1], torch.bfloat16)
        return Run(lambda: self._multiply(rows, w, out), out, self.real)

    def chain(self, gate_up: ty.Quantized, down: ty.Quantized) -> Run:
        inner = down.shape[2]
        rows = self._fp8(self.batch.fp8)
        preactivation, out = (self._blank(width, torch.bfloat16) for width in (2 * inner, down.shape[1]))
        codes = self._blank(inner, torch.uint8).view(torch.float8_e4m3fn)
        scales = self._blank(inner // 128, torch.float32).mT.contiguous().mT
        counts = self.batch.groups.counts
        grid = (inner // 128, triton.cdiv(int(counts.max()), _ROWS_A_PROGRAM), len(counts))
        # A row's index already counts the masked layout's groups once.
        group_step = scales.stride(0) - self.leading[-1] if self.masked else 0
        sizes = (inner, scales.stride(-1), group_step, _ROWS_A_PROGRAM)

        def work() -> None:
            self._multiply(rows, gate_up, preactivation)
            _swiglu_to_fp8[grid](preactivation, codes, scales, self.starts, counts, *sizes)
            self._multiply((codes, scales), down, out)

        return Run(work, out, self.real)

    def _blank(self, width: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(*self.leading, width, dtype=dtype, device="cuda")

    def _pad(self, rows: Tensor) -> Tensor:
        padded = self._blank(rows.shape[1], rows.dtype)
        padded.flatten(0, -2)[self.real] = rows
        return padded

    def _fp8(self, rows: ty.Quantized) -> tuple[Tensor, Tensor]:
        """With the scales already in DeepGEMM's order, so that it need not transpose them."""
        codes = self._pad(rows.data.view(torch.uint8)).view(rows.data.dtype)
        return codes, self._pad(rows.scales).mT.contiguous().mT

    def _multiply(self, rows: Any, w: Weight, out: Tensor) -> None:
        kind, weights = ("fp8", (w.data, w.scales)) if isinstance(w, ty.Quantized) else ("bf16", w)
        if self.masked:
            multiply = getattr(deep_gemm, f"m_grouped_{kind}_gemm_nt_masked")
            multiply(rows, weights, out, self.batch.groups.counts, self.batch.mean)
        else:
            multiply = getattr(deep_gemm, f"m_grouped_{kind}_gemm_nt_contiguous")
            options = {"ensure_zero_padding": False, "expected_m_for_psum_layout": self.batch.mean}
            multiply(rows, weights, out, self.ends, use_psum_layout=True, **options)


def layouts(batch: Batch) -> list[Layout]:
    return [] if deep_gemm is None else [Layout(batch, masked) for masked in (False, True)]
