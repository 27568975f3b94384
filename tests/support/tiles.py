"""What the tests of Hopper's main loops share, whether the weights are repacked or as checkpoints store them."""

import pytest
import torch

import tokenyard as ty
from support.plain import (
    assert_same,
    make_groups,
    padded_rows,
    quantize_weights,
    random_weight,
    spans,
    uneven,
    widened,
)
from tokenyard._reference import worst_row_error

each_type = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])

# For tiles of 32 rows, of 128 and of the most that a kernel has.
HINTS = (4, 90, 1000)
TOLERANCE = 2**-7


def identity_in_fp8(size, device):
    return ty.Quantized(torch.eye(size, device=device).to(torch.float8_e4m3fn), 1.0, "fp8_row")


def assert_tiles_of_every_height(format, rows_format, dtype, device, n, k, repack=False):
    """They are right, and give the same bits."""
    counts = [*range(1, 256, 15), 0, 256, 530]
    rows = padded_rows(make_groups(counts, device, 2), k, dtype, rows_format)
    w = quantize_weights(uneven(random_weight(len(counts), n, k, device, dtype)), format)
    given = ty.repack(w, rows_format) if repack else w
    results = []
    for hint in HINTS if device == "cuda" else HINTS[:1]:
        groups = make_groups(counts, device, 2, hint)
        out = torch.zeros(rows.shape[0], n, dtype=dtype, device=device)
        results.append(ty.grouped_gemm(rows, given, groups, out=out, sms=6))
        assert_same(results[-1], results[0])
    expected = torch.zeros_like(out, dtype=torch.float64)
    for group, span in enumerate(spans(groups)):
        expected[span] = widened(rows[span]) @ widened(w[group]).T
    assert worst_row_error(out, expected) < TOLERANCE
