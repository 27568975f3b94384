"""What Hopper's main loops for quantised weights could get wrong. The CPU must pass the same tests."""

import pytest
import torch

import tokenyard as ty
from support.plain import (
    assert_same,
    make_groups,
    mxfp4_with,
    padded_rows,
    quantize_weights,
    random_weight,
    spans,
    uneven,
    widened,
)
from support.tiles import HINTS, TOLERANCE, assert_tiles_of_every_height, each_type, identity_in_fp8
from tokenyard._reference import activate, worst_row_error

# The weights' format and the rows', for each main loop and each way of reading scales.
OPERANDS = [
    *((format, None) for format in ("mxfp4", "nvfp4", "int4_g32", "int4_g64", "int4_g128", "mxfp8", "fp8")),
    ("mxfp4", "fp8_row"),
    ("fp8_row", "fp8_row"),
]
each_loop = pytest.mark.parametrize(("format", "rows_format"), OPERANDS)


@pytest.mark.memcheck
@each_type
@each_loop
def test_tiles_of_every_height_are_right_and_give_the_same_bits(format, rows_format, dtype, device):
    """k ends inside a stage, and rows of scales start on odd bytes."""
    assert_tiles_of_every_height(format, rows_format, dtype, device, n=264, k=1120)


@pytest.mark.memcheck
@pytest.mark.parametrize("order", ["halves", "interleaved", "up first"])
@each_loop
def test_gate_and_up_keep_their_own_scales_and_biases(format, rows_format, order, device):
    counts, hidden, inner = [3, 0, 150, 290], 416, 352
    activation = ty.Activation("gpt_oss", interleaved=order == "interleaved")
    rows = padded_rows(make_groups(counts, device, 2), hidden, torch.bfloat16, rows_format)
    stored = quantize_weights(uneven(random_weight(len(counts), 2 * inner, hidden, device)), format)
    down = quantize_weights(random_weight(len(counts), hidden, inner, device), format)
    bias = torch.randn(len(counts), 2 * inner, device=device)
    weights = torch.rand(rows.shape[0], device=device)
    gate_up, exact = stored, widened(stored)
    if order == "up first":
        gate_up, exact = (
            (some_rows(stored, slice(inner, None)), some_rows(stored, slice(inner))),
            exact.roll(inner, 1),
        )
    for hint in HINTS[::2]:
        groups = make_groups(counts, device, 2, hint)
        options = {"activation": activation, "gate_up_bias": bias, "weights": weights, "format": rows_format}
        out = ty.experts(rows, gate_up, down, groups, **options)
        for group, span in enumerate(spans(groups)):
            between = activate(widened(rows[span]) @ exact[group].T + bias[group], activation)
            expected = between * weights[span, None] @ widened(down[group]).T
            # The reference leaves out the rounding of the intermediate.
            assert worst_row_error(out[span], expected) < (0.05 if rows_format else 0.015)


@pytest.mark.gpu
@each_type
@pytest.mark.parametrize("rows_format", [None, "fp8", "fp8_row"])
@pytest.mark.parametrize("activation", ["swiglu", "relu2"])
@pytest.mark.parametrize("format", ["mxfp4", "mxfp8", "fp8_row"])
def test_bits_of_experts_do_not_depend_on_the_tile(format, activation, rows_format, dtype, device):
    """Short tiles round the intermediate to FP8 themselves, and tall ones leave that to other kernels."""
    counts, hidden, inner = [5, 300], 256, 352
    rows, weights = torch.randn(305, hidden, device=device).to(dtype), 2 * torch.rand(305, device=device)
    gate_up, down = (
        ty.quantize(random_weight(2, n, k, device), format)
        for n, k in ((inner * (2 if activation == "swiglu" else 1), hidden), (hidden, inner))
    )
    options = {"activation": activation, "weights": weights, "format": rows_format}
    first, *others = (
        ty.experts(rows, gate_up, down, make_groups(counts, device, 0, hint), **options) for hint in HINTS
    )
    assert first.isfinite().all()
    for other in others:
        assert_same(other, first)


def some_rows(w, rows):
    outer_scale, zero_points = (None if t is None else t[:, rows] for t in (w.outer_scale, w.zero_points))
    return ty.Quantized(w.data[:, rows], w.scales[:, rows], w.format, outer_scale, zero_points=zero_points)


@each_type
@pytest.mark.parametrize("hint", HINTS[::2])
def test_every_int4_meets_every_zero_point_exactly(hint, dtype, device):
    data = (torch.arange(136)[:, None] * 7 + torch.arange(320) * 17).to(torch.uint8)
    blocks = torch.arange(136)[:, None] + torch.arange(20)
    scales, zero_points = ((-2.0) ** (blocks % 7 - 4)).to(dtype), (blocks % 17).to(torch.uint8)
    data, scales, zero_points = (t[None].to(device) for t in (data, scales, zero_points))
    w = ty.Quantized(data, scales, "int4_g32", zero_points=zero_points)
    out = ty.grouped_gemm(torch.eye(640, dtype=dtype, device=device), w, make_groups([640], device, 0, hint))
    assert_same(out.double(), widened(w[0]).T)


@each_type
@pytest.mark.parametrize("hint", HINTS[::2])
def test_every_fp8_code_unpacks_exactly_and_a_nan_stays_one(hint, dtype, device):
    codes = ((torch.arange(64)[:, None] * 3 + torch.arange(256)) % 256).to(torch.uint8)
    codes[1:][codes[1:] % 128 == 127] = 0
    scales = (120 + (torch.arange(64)[:, None] + torch.arange(8)) % 14).to(torch.uint8)
    w = ty.Quantized(codes.view(torch.float8_e4m3fn)[None].to(device), scales[None].to(device), "mxfp8")
    out = ty.grouped_gemm(torch.eye(256, dtype=dtype, device=device), w, make_groups([256], device, 0, hint))
    assert out[:, 0].isnan().all()
    assert_same(out[:, 1:].double(), widened(w[0]).T[:, 1:])


@pytest.mark.parametrize("spread", [1, 12, 13, 30, 80])
def test_mxfp4_stays_exact_with_fp8_rows_however_far_apart_its_scales_are(spread, device):
    lowest = torch.randint(4, 250 - spread, (136, 1))
    w = mxfp4_with(lowest + torch.randint(spread, (136, 19)), device)
    out = ty.grouped_gemm(identity_in_fp8(608, device), w, make_groups([608], device))
    assert_same(out.double(), widened(w[0]).T)


def test_mxfp4_with_fp8_rows_sums_blocks_of_unlike_scales(device):
    """Some rows have a block of the least scale, as blocks of zeros do, and one has a NaN."""
    exponents = torch.randint(105, 130, (136, 19))
    exponents[::3, 0] = exponents[::5, 7] = 0
    exponents[40, 9] = 255
    w, rows = mxfp4_with(exponents, device), ty.quantize(torch.randn(200, 608, device=device), "fp8_row")
    out = ty.grouped_gemm(rows, w, make_groups([200], device))
    others = torch.arange(136, device=device) != 40
    assert out[:, 40].isnan().all()
    assert worst_row_error(out.T[others], (widened(w[0]) @ widened(rows).T)[others]) < TOLERANCE
