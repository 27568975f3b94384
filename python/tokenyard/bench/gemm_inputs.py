"""Random weights and rows for the GEMMs, and the float64 results that the benchmarks check against."""

from collections.abc import Iterator

import torch
from torch import Tensor

import tokenyard as ty
from tokenyard import _reference
from tokenyard.layer import Weight
from tokenyard.models import Model


def random_bf16(*shape: int, std: float = 1.0) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(std=std)


def random_experts(model: Model, ranks: int = 8) -> list[Tensor]:
    """One rank's gate_up and down."""
    shapes = ((model.gate_up_rows, model.hidden), (model.hidden, model.inner))
    return [random_bf16(model.experts // ranks, n, k, std=k**-0.5) for n, k in shapes]


# By model, the mean rows an expert at which one of 8 ranks' experts are timed.
MEAN_ROWS = {"deepseek-v3": (4, 32, 128, 1024), "qwen3-30b": (8, 64, 2048), "kimi-k3": (18, 585)}


class Batch:
    """Random rows in packed groups, whose counts are multinomial around the mean."""

    def __init__(self, groups: int, mean: int, width: int) -> None:
        self.mean = mean
        counts = torch.randint(groups, (groups * mean,), device="cuda").bincount(minlength=groups).int()
        self.ends = counts.cumsum(0).int()
        self.groups = ty.Groups(self.ends - counts, counts, expected_rows=mean)
        self.rows = torch.randn(groups * mean, width, dtype=torch.bfloat16, device="cuda")
        self.fp8 = ty.quantize(self.rows, "fp8")

    def spans(self) -> Iterator[slice]:
        return map(slice, self.groups.starts.tolist(), self.ends.tolist())

    def rows_at(self, starts: Tensor) -> Tensor:
        """Each row's index in a padded layout, whose groups begin at `starts`."""
        shifts = (starts - self.groups.starts).repeat_interleave(self.groups.counts)
        return shifts + torch.arange(len(shifts), device="cuda")

    def blank(self, width: int) -> Tensor:
        return self.rows.new_full((len(self.rows), width), torch.nan)

    def exact(self, rows: Weight, first: Weight, second: Weight | None = None) -> Tensor:
        """The GEMM in float64, or with `second` the whole SwiGLU expert."""
        parts = []
        for group, span in enumerate(self.spans()):
            result = _float64(rows[span]) @ _float64(first[group]).T
            if second is not None:
                result = _reference.activate(result, ty.Activation("swiglu")) @ _float64(second[group]).T
            parts.append(result)
        return torch.cat(parts)


def _float64(values: Weight) -> Tensor:
    return values.dequantize(torch.float64) if isinstance(values, ty.Quantized) else values.double()
