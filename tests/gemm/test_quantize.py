"""The number formats, bit for bit against PyTorch's FP8 types and ml_dtypes' FP4."""

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tokenyard as ty
from support.plain import assert_same, assert_same_quantized, make_groups, random_weight

FORMATS = {"fp8": 128, "fp8_row": None, "fp8_block": 128, "mxfp8": 32, "mxfp4": 32, "nvfp4": 16}
E4M3 = torch.float8_e4m3fn


def encode(values, format):
    if "fp4" not in format:
        return values.clamp(-448, 448).to(E4M3)
    codes = torch.from_numpy(values.clamp(-6, 6).numpy().astype(ml_dtypes.float4_e2m1fn).view(np.uint8))
    return codes[..., 0::2] | codes[..., 1::2] << 4


def plain_quantize(x, format, round_scale=False, outer=None):
    """The formats' definitions, in float32 on the CPU."""
    x, (n, k) = x.cpu().float(), x.shape[-2:]
    block = FORMATS[format] or k
    tall = 128 if format == "fp8_block" else 1
    padded = torch.nn.functional.pad(x.abs(), (0, -k % block, 0, -n % tall))
    top = padded.unflatten(-1, (-1, block)).amax(-1).unflatten(-2, (-1, tall)).amax(-2)
    wanted = top / torch.full_like(top, 6 if "fp4" in format else 448)
    if format == "nvfp4":
        largest = x.abs().amax(-1)
        outer = (largest / torch.full_like(largest, 448 * 6)).clamp(min=2**-116) if outer is None else outer
        stored = (wanted / outer[..., None]).clamp(2**-9, 448).to(E4M3)
        divisor = stored.float() * outer[..., None]
    else:
        stored = divisor = wanted.clamp(min=2**-126)
        if round_scale or format.startswith("mx"):
            exponent = divisor.double().log2().ceil()
            stored = divisor = torch.exp2(exponent).float()
        if format.startswith("mx"):
            stored = (exponent + 127).to(torch.uint8)
    divisor = divisor.repeat_interleave(tall, -2).repeat_interleave(block, -1)[..., :n, :k]
    return ty.Quantized(encode(x / divisor, format), stored, format, outer)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("format", FORMATS)
def test_every_16_bit_value_encodes_as_the_reference_types_do(format, dtype, device):
    """Each value shares its blocks with the format's largest, which makes their scale one."""
    largest = 6 if "fp4" in format else 448
    values = torch.arange(2**16).to(torch.uint16).view(dtype)
    values = values[values.abs() <= largest]
    x = torch.stack([values, torch.full_like(values, largest)], 1).repeat(1, 4)
    found = ty.quantize(x.to(device), format, outer_scale=1.0 if format == "nvfp4" else None)
    assert_same(found.data.cpu().view(torch.uint8), encode(x.float(), format).view(torch.uint8))
    assert (found.dequantize()[:, 1] == largest).all()


@pytest.mark.parametrize("format", FORMATS)
def test_every_16_bit_value_scales_its_block_as_defined(format, device):
    values = torch.arange(2**16).to(torch.uint16).view(torch.bfloat16)
    x = (values[values.isfinite(), None] * torch.tensor([1, -0.7, 0.3, 0.01, 0, 0.9, 1e-4, 0.5])).bfloat16()
    assert_same_quantized(ty.quantize(x.to(device), format), plain_quantize(x, format))


def test_every_code_decodes_as_the_reference_types_do(device):
    codes = torch.arange(256, dtype=torch.uint8)
    ones = torch.full((8, 1), 127, dtype=torch.uint8, device=device)
    nibbles = torch.stack([codes & 15, codes >> 4], -1).numpy().view(ml_dtypes.float4_e2m1fn)
    found = ty.Quantized(codes.view(16, 16).to(device), ones.repeat(2, 1), "mxfp4").dequantize()
    assert_same(found.cpu(), torch.from_numpy(nibbles.astype(np.float32)).view(16, 32))
    found = ty.Quantized(
        torch.ones(256, 1, device=device).to(E4M3), codes[:, None].to(device), "mxfp8"
    ).dequantize()
    assert_same(
        found.cpu()[:, 0], torch.from_numpy(codes.numpy().view(ml_dtypes.float8_e8m0fnu).astype(np.float32))
    )


@pytest.mark.memcheck
@given(
    format=st.sampled_from(list(FORMATS)),
    batch=st.integers(1, 2),
    n=st.sampled_from([1, 7, 128, 200]),
    k=st.one_of(st.integers(1, 150), st.sampled_from([352, 1440, 3584])).map(lambda half: 2 * half),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    round_scale=st.booleans(),
    strided=st.booleans(),
)
def test_any_shape_quantises_as_defined(format, batch, n, k, dtype, round_scale, strided, device):
    torch.manual_seed(n * k)
    x = (torch.randn(batch, n, k) * 10 ** torch.empty(n, 1).uniform_(-3, 3)).to(dtype)
    x[:, 0, :130] = 0
    round_scale &= format != "nvfp4"
    given = x.to(device).repeat_interleave(2, -1)[..., ::2] if strided else x.to(device)
    found = ty.quantize(given, format, round_scale=round_scale)
    assert_same_quantized(found, plain_quantize(x, format, round_scale))
    assert not found.dequantize()[:, 0, :130].any()
    assert (found.dequantize().cpu() - x).norm() <= (0.3 if "fp4" in format else 0.06) * x.float().norm()


@pytest.mark.parametrize("format", ["fp8", "fp8_row", "mxfp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_bad_value_stays_bad_and_in_its_row(value, format, device):
    x = torch.randn(3, 256, device=device).bfloat16()
    x[1, 200] = value
    found = ty.quantize(x, format).dequantize()
    assert found[1, 200].isnan()
    assert found[0::2].isfinite().all()


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("k", [8, 70, 768, 2048, 2056, 7168, 14336])
def test_one_scale_covers_a_row_wherever_its_largest_value_lies(k, dtype, device):
    """Rows that a GEMM quantises for itself are the same, so they give the same result."""
    x = torch.randn(67, k).to(dtype)
    x[torch.arange(67), torch.linspace(0, k - 1, 67).long()] = -20
    expected, x = plain_quantize(x, "fp8_row"), x.to(device)
    found = ty.quantize(x, "fp8_row")
    # With one SM, these are many rows, which a GPU shares out in another way.
    assert_same_quantized(ty.quantize(x, "fp8_row", sms=1), expected)
    assert_same_quantized(found, expected)
    w, groups = ty.quantize(random_weight(2, 16, k, device), "fp8_row"), make_groups([60, 7], device)
    assert_same(ty.grouped_gemm(x, w, groups), ty.grouped_gemm(found, w, groups, out=x.new_empty(67, 16)))


def test_nvfp4_takes_a_given_outer_scale(device):
    x = torch.randn(2, 5, 64).bfloat16()
    for outer in (torch.tensor(0.01), torch.tensor([[0.01], [1e-5]]), torch.rand(2, 5) + 0.1):
        found = ty.quantize(x.to(device), "nvfp4", outer_scale=outer.to(device))
        assert_same_quantized(found, plain_quantize(x, "nvfp4", outer=outer.expand(2, 5)))


def test_quantized_wraps_without_copying(device):
    made = ty.quantize(torch.ones(0, 130, 256, device=device), "fp8_block")
    assert (made.shape, made.scales.shape) == ((0, 130, 256), (0, 2, 2))
    data, scales = torch.ones(2, 8, device=device).to(E4M3), torch.ones(2, 1, device=device)
    wrapped = ty.Quantized(data, scales, "fp8")
    scales.fill_(3)
    assert (wrapped.dequantize() == 3).all()


def test_bad_arguments_are_named(device):
    x = torch.ones(2, 9, device=device)
    with pytest.raises(ValueError, match="format is 'logfmt', but must be one of 'fp8'"):
        ty.quantize(x, "logfmt")
    with pytest.raises(ValueError, match="is 9, but 'mxfp4' packs pairs"):
        ty.quantize(x, "mxfp4")
    with pytest.raises(ValueError, match="round_scale is set, but format is 'nvfp4'"):
        ty.quantize(x[:, :8], "nvfp4", round_scale=True)
    with pytest.raises(ValueError, match="only 'nvfp4' has one"):
        ty.quantize(x, "fp8", outer_scale=1.0)
    with pytest.raises(TypeError, match="x is int64"):
        ty.quantize(x.long(), "fp8")
    with pytest.raises(
        TypeError, match=r"data is torch\.float32, but for 'fp8' it must be torch\.float8_e4m3fn"
    ):
        ty.Quantized(x, x, "fp8")
    with pytest.raises(ValueError, match=r"scales has shape \[2, 9\] .* needs \[2, 1\]"):
        ty.Quantized(x.to(E4M3), x, "fp8")


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("n", "k"), [(256, 384), (136, 144), (67, 16), (1, 272)])
@pytest.mark.parametrize("transposed", [False, True])
def test_blocks_of_16_bit_weights_are_those_of_the_same_values_in_float32(transposed, n, k, dtype, device):
    w = (torch.randn(n, k) * torch.rand(n, 1) ** 4).to(dtype)
    w[-1, -1] = torch.nan
    given = w.to(device).T.contiguous().T if transposed else w.to(device)
    found, expected = ty.quantize(given, "fp8_block"), ty.quantize(w.float(), "fp8_block")
    assert_same(found.dequantize().cpu(), expected.dequantize())


def test_mxfp8_as_blocks_changes_only_the_smallest_weights(device):
    values = torch.randn(128, 128, device=device) * 2.0 ** -torch.randint(20, (128, 1), device=device)
    before = ty.quantize(values, "mxfp8").dequantize(torch.bfloat16)
    change = (ty.quantize(before, "fp8_block", round_scale=True).dequantize() - before).abs()
    largest = before.abs().max()
    assert 0 < change.max() <= 2**-17 * largest
    assert before[change > 0].abs().max() < 2**-13 * largest
