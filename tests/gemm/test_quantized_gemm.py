"""The grouped GEMM in every format, row by row against float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tokenyard as ty
from support.plain import (
    assert_same,
    default_row_format,
    make_groups,
    quantize_weights,
    random_weight,
    spans,
    uneven,
    widened,
)
from tokenyard._reference import worst_row_error

pytestmark = pytest.mark.portable_too

TUNED_FORMATS = ["fp8_block", "fp8_row", "mxfp4", "nvfp4", "int4_g32", "int4_g128"]
WEIGHT_FORMATS = [*TUNED_FORMATS, "fp8", "mxfp8", "int4_g64"]
ROW_FORMATS = [None, "fp8", "fp8_row", "mxfp8", "mxfp4", "nvfp4"]

# A rounding to bfloat16 of the result and, where a GPU widens them, of each operand.
TOLERANCE = 2**-7.5


def as_they_enter(rows, format):
    """The rows that meet weights of `format`."""
    wanted, quantized = default_row_format(format), isinstance(rows, ty.Quantized)
    if wanted is None or (quantized and rows.format == wanted):
        return rows
    return ty.quantize(rows.dequantize(torch.bfloat16) if quantized else rows, wanted)


def check_gemm(
    counts, n, k, rows_format, format, device, *, dtype=torch.bfloat16, gap=3, hint=None, bias=False, sms=None
):
    """Rows in no group hold NaN, as do the weights of empty groups, and `out` starts as sevens."""
    groups = make_groups(counts, device, gap, hint)
    rows = uneven(torch.randn(sum(counts) + gap * len(counts) + 5, k, device=device)).to(dtype)
    real = torch.zeros(len(rows), dtype=torch.bool, device=device)
    for span in spans(groups):
        real[span] = True
    rows[~real] = torch.nan
    w = uneven(random_weight(len(counts), n, k, device, dtype))
    w[groups.counts == 0] = torch.nan
    rows = ty.quantize(rows, rows_format) if rows_format else rows
    w = quantize_weights(w, format) if format else w
    entering = as_they_enter(rows, format)
    biases = torch.randn(len(counts), n, device=device) if bias else None
    out = torch.full((len(real), n), 7.0, dtype=dtype, device=device)
    assert ty.grouped_gemm(rows, w, groups, bias=biases, out=out, sms=sms) is out
    assert (out[~real] == 7).all()
    for group, span in enumerate(spans(groups)):
        expected = widened(entering[span]) @ widened(w[group]).T + (biases[group] if bias else 0)
        # A short row's sums may cancel, which leaves more error beside its size.
        assert worst_row_error(out[span], expected) < TOLERANCE * (1 if n >= 64 else 4)


@pytest.mark.memcheck
@pytest.mark.parametrize("format", [None, *WEIGHT_FORMATS])
@pytest.mark.parametrize("rows_format", ROW_FORMATS)
def test_any_rows_meet_any_weights(rows_format, format, device):
    for dtype, hint in ((torch.bfloat16, 4), (torch.float16, 1000)):
        check_gemm([1, 0, 257, 63], 328, 672, rows_format, format, device, dtype=dtype, hint=hint, bias=True)


@pytest.mark.parametrize("format", TUNED_FORMATS)
@pytest.mark.parametrize(("hint", "sms"), [(1, None), (30, 5), (1000, None), (1000, 1)])
def test_every_tile_height(hint, sms, format, device):
    check_gemm(
        [*range(1, 272, 9), 320, 321, 384, 450, 1700], 640, 256, None, format, device, hint=hint, sms=sms
    )


@pytest.mark.memcheck
@pytest.mark.parametrize("format", TUNED_FORMATS)
@pytest.mark.parametrize(
    ("n", "k"), [(8, 32), (13, 78), (72, 200), (64, 2880), (136, 1120), (64, 2560), (8, 65536)]
)
def test_widths_have_tails(n, k, format, device):
    check_gemm([20, 3], n, k, None, format, device, bias=True)


@given(
    counts=st.lists(st.one_of(st.integers(0, 9), st.integers(0, 500)), max_size=36),
    n=st.integers(8, 80).map(lambda n: 8 * n),
    k=st.integers(1, 36).map(lambda k: 32 * k),
    format=st.sampled_from(TUNED_FORMATS),
    gap=st.integers(0, 20),
    hint=st.sampled_from([None, 1, 30, 500]),
    bias=st.booleans(),
    sms=st.sampled_from([None, 2, 7]),
)
def test_any_shape(counts, n, k, format, gap, hint, bias, sms, device):
    check_gemm(counts, n, k, None, format, device, gap=gap, hint=hint, bias=bias, sms=sms)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_every_code_unpacks_exactly_under_every_scale(format, dtype, device):
    if format == "nvfp4":
        scales = torch.arange(0x7F, dtype=torch.uint8).view(torch.float8_e4m3fn)
    else:
        scales = torch.arange(*((40, 161) if dtype == torch.bfloat16 else (105, 141)), dtype=torch.uint8)
    blocks = 512 // (16 if format == "nvfp4" else 32)
    picks = (torch.arange(128)[:, None] + torch.arange(blocks)) % len(scales)
    data = (torch.arange(128)[:, None] * 7 + torch.arange(256)).to(torch.uint8)
    stored = scales.view(torch.uint8)[picks].view(scales.dtype)
    w = ty.Quantized(data[None].to(device), stored[None].to(device), format)
    out = ty.grouped_gemm(torch.eye(512, dtype=dtype, device=device), w, make_groups([512], device))
    assert_same(out.double(), widened(w[0]).T)


@pytest.mark.parametrize("format", WEIGHT_FORMATS)
def test_scale_that_is_nan_spoils_only_its_own_outputs(format, device):
    w = random_weight(1, 256, 256, device)
    w[0, 200, 130] = torch.nan
    out = ty.grouped_gemm(
        torch.randn(9, 256, device=device).bfloat16(), ty.quantize(w, format), make_groups([9], device)
    )
    spoiled = range(128, 256) if format == "fp8_block" else [200]
    assert out.isfinite().tolist() == [[column not in spoiled for column in range(256)]] * 9


@pytest.mark.memcheck
@pytest.mark.parametrize("format", TUNED_FORMATS)
def test_scales_may_lie_anywhere(format, device):
    groups = make_groups([70, 150], device, gap=1)
    rows = ty.quantize(uneven(torch.randn(222, 1024, device=device)), default_row_format(format) or "fp8")
    w = ty.quantize(uneven(random_weight(2, 256, 1024, device)), format)

    def moved(values, move):
        scales = move(values.scales.view(torch.uint8 if values.scales.itemsize == 1 else values.scales.dtype))
        return ty.Quantized(values.data, scales.view(values.scales.dtype), values.format, values.outer_scale)

    def shifted(scales):
        return torch.cat([scales[..., :1], scales], -1)[..., 1:]

    for move in (shifted, lambda scales: scales.mT.contiguous().mT):
        out = ty.grouped_gemm(moved(rows, move), moved(w, move), groups)
        for group, span in enumerate(spans(groups)):
            assert worst_row_error(out[span], widened(rows[span]) @ widened(w[group]).T) < TOLERANCE


@pytest.mark.parametrize("format", ["fp8_row", "mxfp4", None])
def test_rows_may_share_one_scale(format, device):
    groups, w = make_groups([70, 150], device), uneven(random_weight(2, 256, 384, device))
    w = ty.quantize(w, format) if format else w
    data = (50 * torch.randn(220, 384, device=device)).to(torch.float8_e4m3fn)
    out = ty.grouped_gemm(ty.Quantized(data, 0.03, "fp8_row"), w, groups)
    for group, span in enumerate(spans(groups)):
        assert worst_row_error(out[span], 0.03 * data[span].double() @ widened(w[group]).T) < TOLERANCE


def test_fp8_weights_may_be_a_transposed_view(device):
    stored = ty.quantize(uneven(random_weight(1, 200, 328, device)), "fp8_block")
    rows = ty.quantize(torch.randn(33, 200, device=device), "fp8")
    out = ty.grouped_gemm(
        rows, ty.Quantized(stored.data.mT, stored.scales.mT, "fp8_block"), make_groups([33], device)
    )
    assert out.dtype == torch.bfloat16
    assert worst_row_error(out, widened(rows) @ widened(stored[0])) < TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize("format", TUNED_FORMATS)
def test_bits_of_a_row_depend_on_nothing_but_the_row(format, device):
    rows = torch.randn(600, 1024, device=device).bfloat16()
    w = quantize_weights(random_weight(1, 520, 1024, device), format)
    together = ty.grouped_gemm(rows, w, make_groups([600], device))
    for first, count, hint, sms in [(0, 1, 2, None), (599, 1, 500, 3), (131, 17, 30, None), (250, 200, 2, 1)]:
        part = slice(first, first + count)
        assert_same(
            ty.grouped_gemm(rows[part], w, make_groups([count], device, 0, hint), sms=sms), together[part]
        )


def test_bad_arguments_are_named(device):
    rows, groups = torch.ones(4, 64, device=device).bfloat16(), make_groups([1, 3], device)
    w = ty.quantize(random_weight(2, 8, 64, device), "mxfp4")
    with pytest.raises(ValueError, match=r"w has shape \[2, 8, 64\], but must be \[groups=2, n, k=32\]"):
        ty.grouped_gemm(rows[:, :32], w, groups)
    with pytest.raises(ValueError, match="'fp8_block', but rows must be"):
        ty.grouped_gemm(ty.quantize(rows, "fp8_block"), w, groups)
    with pytest.raises(TypeError, match="out is int32"):
        ty.grouped_gemm(ty.quantize(rows, "fp8"), w, groups, out=rows[:, :8].int())
    with pytest.raises(IndexError, match="first dimension"):
        ty.quantize(rows, "fp8_block")[:2]
