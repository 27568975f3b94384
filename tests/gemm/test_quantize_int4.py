"""INT4 weights, bit for bit against their definition."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tokenyard as ty
from support.plain import assert_same, assert_same_quantized, make_groups, spans, uneven
from tokenyard._reference import worst_row_error

BLOCKS = [32, 64, 128]
HALVES = [torch.bfloat16, torch.float16]


def packed(codes):
    codes = codes.to(torch.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4


def spread(of_blocks, block, k):
    return of_blocks[..., torch.arange(k) // block]


def plain_quantize(x, block, zero_points):
    """The definition, in float32 on the CPU."""
    dtype, k = torch.float16 if x.dtype == torch.float16 else torch.bfloat16, x.shape[-1]
    x = x.cpu().float()
    blocks = torch.nn.functional.pad(x, (0, -k % block)).unflatten(-1, (-1, block))
    below, above = (-blocks).amax(-1).clamp(min=0), blocks.amax(-1).clamp(min=0)
    if not zero_points:
        below = above = torch.maximum(below, above)
    wanted = ((below / 2 + above / 2) / torch.full_like(below, 7.5)).clamp(min=2**-126)
    nearest = wanted.to(dtype)
    scales = torch.where(nearest < wanted, nearest.nextafter(torch.full_like(nearest, torch.inf)), nearest)
    zeros = (below / scales).round() if zero_points else torch.full_like(below, 8)
    codes = ((x / spread(scales, block, k)).round() + spread(zeros, block, k)).clamp(0, 15)
    stored = zeros.to(torch.uint8) if zero_points else None
    return ty.Quantized(packed(codes), scales, f"int4_g{block}", zero_points=stored)


def random_int4(shape, block, dtype, zero_points, device, place=lambda tensor: tensor):
    """Weights with every code and zero point, and their values in float64. `place` lays out the small tensors."""
    codes, k = torch.randint(16, shape), shape[-1]
    scales = (torch.randn(*shape[:-1], -(-k // block)) / 64).to(dtype)
    zeros = torch.randint(17, scales.shape) if zero_points else torch.full(scales.shape, 8)
    stored = place(zeros.to(device, torch.uint8)) if zero_points else None
    w = ty.Quantized(packed(codes).to(device), place(scales.to(device)), f"int4_g{block}", zero_points=stored)
    return w, ((codes - spread(zeros, block, k)) * spread(scales.double(), block, k)).to(device)


@pytest.mark.memcheck
@given(
    block=st.sampled_from(BLOCKS),
    n=st.sampled_from([1, 7, 200]),
    k=st.one_of(st.integers(1, 150), st.sampled_from([352, 1440])).map(lambda half: 2 * half),
    dtype=st.sampled_from([*HALVES, torch.float32]),
    zero_points=st.booleans(),
    strided=st.booleans(),
)
def test_any_shape_quantises_as_defined(block, n, k, dtype, zero_points, strided, device):
    torch.manual_seed(n * k)
    x = (torch.randn(2, n, k) + 2 * torch.randn(n, 1)) * 10 ** torch.empty(n, 1).uniform_(-7, 3)
    x = x.to(dtype)
    x[:, 0, :130] = 0
    given = x.to(device).repeat_interleave(2, -1)[..., ::2] if strided else x.to(device)
    found = ty.quantize(given, f"int4_g{block}", zero_points=zero_points)
    assert_same_quantized(found, plain_quantize(x, block, zero_points))
    values, steps = found.dequantize().cpu(), spread(found.scales.cpu().float(), block, k)
    assert not values[:, 0, :130].any()
    assert ((values - x).abs() <= 0.5001 * steps).all()


@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize("dtype", HALVES)
def test_every_16_bit_value_scales_its_block_as_defined(dtype, zero_points, device):
    values = torch.arange(2**16).to(torch.uint16).view(dtype)
    x = (values[values.isfinite(), None] * torch.tensor([1, -0.7, 0.3, 0.01, 0, 0.9, 1e-4, 0.5])).to(dtype)
    found = ty.quantize(x.to(device), "int4_g32", zero_points=zero_points)
    assert_same_quantized(found, plain_quantize(x, 32, zero_points))


@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf, torch.inf])
def test_bad_value_stays_bad_and_in_its_block(value, zero_points, device):
    x = torch.randn(3, 256, device=device).half()
    x[1, 200] = value
    expected = torch.zeros_like(x, dtype=torch.bool)
    expected[1, 192:] = True
    assert_same(ty.quantize(x, "int4_g64", zero_points=zero_points).dequantize().isnan(), expected)


def test_words_that_are_packed_from_their_low_bits_are_the_data_as_they_stand(device):
    """As compressed-tensors stores them."""
    words = torch.tensor([[0x76543210, 0x0EDCBA98]], dtype=torch.int32, device=device)
    w = ty.Quantized(words.view(torch.uint8), torch.ones(1, 1, device=device).half(), "int4_g32")
    assert w.dequantize().tolist() == [[*range(-8, 7), -8]]


@pytest.mark.portable_too
@pytest.mark.memcheck
@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("block", "k"), [(32, 512), (64, 320), (128, 704), (32, 78)])
def test_every_weight_is_its_value_rounded_to_the_type_of_the_rows(block, k, dtype, zero_points, device):
    w, values = random_int4((1, 136, k), block, dtype, zero_points, device)
    assert_same(w.dequantize(torch.float64), values)
    out = ty.grouped_gemm(torch.eye(k, dtype=dtype, device=device), w, make_groups([k], device))
    assert_same(out, values[0].T.float().to(dtype))


@pytest.mark.portable_too
@pytest.mark.memcheck
@pytest.mark.parametrize("rows_type", HALVES)
@pytest.mark.parametrize("scales_type", HALVES)
@pytest.mark.parametrize("block", BLOCKS)
def test_scales_and_zero_points_may_have_any_strides_and_type(block, scales_type, rows_type, device):
    groups = make_groups([70, 0, 150], device, gap=1)
    rows = uneven(torch.randn(223, 1024, device=device)).to(rows_type)
    for place in (
        lambda tensor: tensor,
        lambda tensor: tensor.mT.contiguous().mT,
        lambda tensor: torch.cat([tensor[..., :1], tensor], -1)[..., 1:],
    ):
        w, values = random_int4((3, 264, 1024), block, scales_type, True, device, place)
        out = ty.grouped_gemm(rows, w, groups)
        for group, span in enumerate(spans(groups)):
            assert worst_row_error(out[span], rows[span].double() @ values[group].T) < 2**-7.5


@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize("k", [320, 78])
def test_rows_get_the_gradient_of_the_values(k, zero_points, device):
    w, values = random_int4((2, 136, k), 64, torch.float16, zero_points, device)
    groups, grad = make_groups([5, 40], device), torch.randn(45, 136, device=device).bfloat16()
    rows = torch.randn(45, k, device=device).bfloat16().requires_grad_()
    ty.grouped_gemm(rows, w, groups).backward(grad)
    for group, span in enumerate(spans(groups)):
        assert worst_row_error(rows.grad[span], grad[span].double() @ values[group]) < 2**-7.5


def test_bad_arguments_are_named(device):
    x, groups = torch.ones(2, 8, 64, device=device).bfloat16(), make_groups([1, 7], device)
    w, fp8 = ty.quantize(x, "int4_g32", zero_points=True), ty.quantize(x, "fp8")
    down = torch.ones(2, 64, 8, device=device).bfloat16()

    def wrap(scales=w.scales, zero_points=w.zero_points):
        return ty.Quantized(w.data, scales, "int4_g32", zero_points=zero_points)

    for error, message, call in [
        (ValueError, "must be one of .*'int4_g128'", lambda: ty.quantize(x, "int4_g16")),
        (ValueError, "is 63, but 'int4_g32' packs pairs", lambda: ty.quantize(x[..., 1:], "int4_g32")),
        (ValueError, "round_scale is set", lambda: ty.quantize(x, "int4_g32", round_scale=True)),
        (ValueError, "only INT4 has them", lambda: ty.quantize(x, "mxfp4", zero_points=True)),
        (TypeError, "True or False", lambda: ty.quantize(x, "int4_g32", zero_points=w.zero_points)),
        (
            ValueError,
            "only INT4 has them",
            lambda: ty.Quantized(fp8.data, fp8.scales, "fp8", zero_points=w.zero_points),
        ),
        (TypeError, r"must be torch\.bfloat16 or torch\.float16", lambda: wrap(w.scales.float())),
        (TypeError, r"zero_points is torch\.int8", lambda: wrap(zero_points=w.zero_points.char())),
        (
            ValueError,
            r"zero_points has shape .* needs \[2, 8, 2\]",
            lambda: wrap(zero_points=w.zero_points[:, :4]),
        ),
        (
            ValueError,
            "'int4_g32', but rows must be 'fp8', 'fp8_row'",
            lambda: ty.grouped_gemm(w[0], w, groups),
        ),
        (
            ValueError,
            "'int4_g32', but rows must be",
            lambda: ty.grouped_gemm(x[0], w, groups, format="int4_g32"),
        ),
        (ValueError, "both or neither", lambda: ty.experts(x[0], (w, wrap(zero_points=None)), down, groups)),
        (
            TypeError,
            r"gate_up\[1\]\.scales is float16",
            lambda: ty.experts(x[0], (w, wrap(w.scales.half())), down, groups),
        ),
    ]:
        with pytest.raises(error, match=message):
            call()
