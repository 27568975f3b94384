"""The GEMM benchmark's inputs, and the float64 results that it checks against."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

import tokenyard as ty
from tokenyard import _reference
from tokenyard.layer import Weight
from tokenyard.models import MODELS


class Workload(NamedTuple):
    """One rank's experts, of 8 ranks, and the mean rows an expert at which they are timed."""

    model: str
    means: tuple[int, ...]

    def weights(self) -> tuple[Tensor, Tensor]:
        model = MODELS[self.model]
        shapes = ((model.gate_up_rows, model.hidden), (model.hidden, model.inner))
        gate_up, down = (
            torch.empty(model.experts // 8, n, k, dtype=torch.bfloat16, device="cuda").normal_(std=k**-0.5)
            for n, k in shapes
        )
        return gate_up, down


WORKLOADS = (
    Workload("deepseek-v3", (4, 32, 128, 1024)),
    Workload("qwen3-30b", (8, 64, 2048)),
    Workload("kimi-k3", (18, 585)),
)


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

    def blank(self, width: int) -> Tensor:
        return self.rows.new_full((len(self.rows), width), torch.nan)

    def exact(self, rows: Weight, first: Weight, second: Weight | None = None) -> Tensor:
        """The product in float64, or with `second` the whole SwiGLU expert."""
        parts = []
        for group, span in enumerate(self.spans()):
            result = _float64(rows[span]) @ _float64(first[group]).T
            if second is not None:
                result = _reference.activate(result, ty.Activation("swiglu")) @ _float64(second[group]).T
            parts.append(result)
        return torch.cat(parts)


def _float64(values: Weight) -> Tensor:
    return values.dequantize(torch.float64) if isinstance(values, ty.Quantized) else values.double()
