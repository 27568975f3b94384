"""Repacked weights keep their values, their size and their meaning, and the grouped GEMM reads them rightly."""

import io

import pytest
import torch
from safetensors.torch import load_file, save_file

import tokenyard as ty
from support.plain import (
    REPACKINGS,
    assert_same,
    assert_same_quantized,
    make_groups,
    mxfp4_with,
    quantize_weights,
    random_weight,
    uneven,
    widened,
)
from support.tiles import HINTS, assert_tiles_of_every_height, each_type, identity_in_fp8
from tokenyard._reference import worst_row_error
from tokenyard.quantized import parts_of

each_layout = pytest.mark.parametrize(("format", "rows_format"), REPACKINGS)


def stored(format, device, experts=2, n=128, k=192, dtype=torch.bfloat16):
    return quantize_weights(uneven(random_weight(experts, n, k, device, dtype)), format)


def size_of(w):
    return sum(part.untyped_storage().nbytes() for part in parts_of(w).values())


def identity(size, rows_format, device):
    return identity_in_fp8(size, device) if rows_format else torch.eye(size, device=device).bfloat16()


@pytest.mark.memcheck
@each_type
@each_layout
def test_repacking_keeps_every_value_in_as_many_bytes(format, rows_format, dtype, device):
    w = stored(format, device, dtype=dtype)
    repacked = ty.repack(w, rows_format)
    assert (type(repacked), repacked.shape, repacked.format) == (ty.Repacked, w.shape, format)
    assert repacked.row_format == rows_format
    assert size_of(repacked) == size_of(w)
    assert_same_quantized(repacked.unpack(), w)
    assert_same(repacked[1].dequantize(), w[1].dequantize())
    assert_same(ty.repack(w[1], rows_format).data, repacked.data[1])


@pytest.mark.parametrize(
    ("format", "rows_format", "layout", "checksum"),
    [
        ("mxfp4", None, "repacked-1/mxfp4/byte/symmetric/16_bit/192", 11037451236602),
        ("mxfp4", "fp8_row", "repacked-1/mxfp4/byte/symmetric/fp8_row/192", 10808906476905),
        ("mxfp4", "fp8", "repacked-1/mxfp4/byte/symmetric/fp8/192", 10808906476905),
        ("nvfp4", None, "repacked-1/nvfp4/byte/symmetric/16_bit/192", 12984381269968),
        ("int4_g32", None, "repacked-1/int4_g32/bfloat16/zero_points/16_bit/192", 13538753066882),
        ("int4_g128", "fp8_row", "repacked-1/int4_g128/bfloat16/zero_points/fp8_row/192", 10406291153043),
    ],
)
def test_layouts_stay_as_users_have_stored_them(format, rows_format, layout, checksum, device):
    """If this fails, give the new layout a new number, and go on reading the old one."""
    blocks = {"nvfp4": 12, "int4_g128": 2}.get(format, 6)
    data = (torch.arange(64 * 96) ** 2 % 251).to(device, torch.uint8).view(1, 64, 96)
    levels = (torch.arange(64 * blocks, device=device) % 13).view(1, 64, blocks)
    if format.startswith("int4"):
        w = ty.Quantized(data, (levels + 1).bfloat16(), format, zero_points=levels.byte())
    else:
        scales = (levels + 100).byte()
        w = ty.Quantized(data, scales.view(torch.float8_e4m3fn) if format == "nvfp4" else scales, format)
    repacked = ty.repack(w, rows_format)
    flat = repacked.data.flatten().long().cpu()
    assert (repacked.layout, int((flat * torch.arange(len(flat)) ** 2).sum())) == (layout, checksum)


@pytest.mark.memcheck
@each_type
@each_layout
def test_tiles_of_every_height_are_right_and_give_the_same_bits(format, rows_format, dtype, device):
    """k ends inside a stage, and n inside a tile."""
    assert_tiles_of_every_height(format, rows_format, dtype, device, n=320, k=1088, repack=True)


@pytest.mark.parametrize("rows_format", [None, "fp8_row"])
@pytest.mark.parametrize("hint", HINTS[::2])
def test_every_int4_meets_every_zero_point_exactly(hint, rows_format, device):
    data = (torch.arange(128)[:, None] * 7 + torch.arange(320) * 17).to(torch.uint8)
    blocks = torch.arange(128)[:, None] + torch.arange(5)
    scales = ((-2.0) ** (blocks % 7 - 4) * (blocks % 11 != 0)).bfloat16()
    data, scales, zero_points = (t[None].to(device) for t in (data, scales, (blocks % 17).byte()))
    w = ty.Quantized(data, scales, "int4_g128", zero_points=zero_points)
    repacked = ty.repack(w, rows_format)
    assert repacked.row_format == rows_format
    out = ty.grouped_gemm(identity(640, rows_format, device), repacked, make_groups([640], device, 0, hint))
    assert_same(out.double(), widened(w[0]).T)


@pytest.mark.parametrize(("spread", "row_format"), [(23, "fp8_row"), (27, None)])
def test_mxfp4_goes_to_the_fp8_cores_only_if_that_is_exact(spread, row_format, device):
    exponents = 60 + torch.arange(64)[:, None] + torch.arange(28).clamp(max=spread)
    w = mxfp4_with(exponents, device)
    repacked = ty.repack(w, "fp8_row")
    assert repacked.row_format == row_format
    out = ty.grouped_gemm(identity(896, "fp8_row", device), repacked, make_groups([896], device))
    assert_same(out.double(), widened(w[0]).T)


@pytest.mark.memcheck
@pytest.mark.parametrize("hint", [1, *HINTS])
def test_rows_may_have_any_block_scales(hint, device):
    """Far apart, negative, zero or the tiny one of a block of zeros, in rows of either order."""
    w = stored("mxfp4", device, 1, 64, 4416)
    values = torch.randn(300, 4416, device=device)
    values[::3, 128:256] = values[::5, -64:] = values[7] = 0
    rows = ty.quantize(values, "fp8")
    scales = rows.scales * (-2.0) ** torch.randint(-25, 25, rows.scales.shape, device=device)
    scales[::4, 0] = scales[1::4, -1] = scales[2] = 0
    scales[9, 4] = torch.nan
    expected = widened(ty.Quantized(rows.data, scales, "fp8")) @ widened(w[0]).T
    for laid_out in (scales, scales.T.contiguous().T):
        given = ty.Quantized(rows.data, laid_out, "fp8")
        out = ty.grouped_gemm(given, ty.repack(w, "fp8"), make_groups([300], device, 0, hint))
        assert out.isnan().any(1).nonzero().flatten().tolist() == [9]
        assert out[9].isnan().all()
        assert float(out[[2, 7]].abs().max()) < 1e-30
        rest = [row for row in range(300) if row not in (2, 7, 9)]
        assert worst_row_error(out[rest], expected[rest]) < 2**-7


def test_blocks_of_zeros_may_have_any_scale_and_a_nan_stays_one(device):
    w = mxfp4_with(torch.full((64, 4), 120), device)
    w.data[0, :, 16:32], w.scales[0, :, 1] = 0x80, 0
    repacked = ty.repack(w, "fp8_row")
    assert repacked.row_format == "fp8_row"
    assert_same(repacked.dequantize(), w.dequantize())
    w.scales[0, 5, 1] = 255
    out = ty.grouped_gemm(
        identity(128, "fp8_row", device), ty.repack(w, "fp8_row"), make_groups([128], device)
    )
    assert out.isnan().any(0).nonzero().flatten().tolist() == [5]


@pytest.mark.parametrize(
    ("format", "n", "k"), [(None, 64, 64), ("fp8_row", 64, 64), ("mxfp4", 96, 64), ("nvfp4", 64, 96)]
)
def test_weights_with_no_faster_layout_come_back_as_they_are(format, n, k, device):
    w = stored(format, device, 2, n, k) if format else random_weight(2, n, k, device)
    assert ty.repack(w) is w


@pytest.mark.parametrize("format", ["nvfp4", "int4_g128"])
def test_repacked_weights_survive_saving(format, device, tmp_path):
    w = stored(format, device)
    repacked = ty.repack(w)
    tensors = {"data": repacked.data} | ({"outer_scale": repacked.outer_scale} if format == "nvfp4" else {})
    save_file(tensors, tmp_path / "w.safetensors")
    assert_same_quantized(
        ty.Repacked(layout=repacked.layout, **load_file(tmp_path / "w.safetensors", device)).unpack(), w
    )
    torch.save(repacked, file := io.BytesIO())
    file.seek(0)
    assert_same_quantized(torch.load(file, weights_only=False).unpack(), w)


@each_layout
def test_some_experts_can_be_updated_in_place(format, rows_format, device):
    old, new = stored(format, device, 3), stored(format, device, 2)
    repacked = ty.repack(old, rows_format)
    first = repacked.dequantize()[:1]
    repacked[1:].copy_(new)
    assert_same(repacked.dequantize(), torch.cat([first, new.dequantize()]))


def test_update_that_does_not_fit_raises_and_changes_nothing(device):
    w = mxfp4_with(torch.full((64, 4), 120), device)
    repacked = ty.repack(w, "fp8_row")
    with pytest.raises(ValueError, match="too far apart"):
        repacked.copy_(mxfp4_with(torch.tensor([120, 60, 120, 120]).expand(64, 4), device))
    with pytest.raises(ValueError, match="must have the shape, format and device"):
        repacked.copy_(stored("nvfp4", device, 1, 64, 128))
    with pytest.raises(RuntimeError, match="size"):
        repacked.data.copy_(w.data)
    assert_same_quantized(repacked.unpack(), w)


def test_misuse_names_its_cause(device):
    repacked = ty.repack(stored("mxfp4", device), "fp8_row")
    rows, groups = torch.ones(4, 192, dtype=torch.bfloat16, device=device), make_groups([2, 2], device)
    with pytest.raises(ValueError, match="repacked for 'fp8_row' rows"):
        ty.grouped_gemm(rows, repacked, groups, format="fp8")
    with pytest.raises(TypeError, match="only weights can be"):
        ty.grouped_gemm(repacked[0], repacked, groups)
    with pytest.raises(ValueError, match="repacked already"):
        ty.repack(repacked)
    with pytest.raises(ValueError, match="no such layout"):
        ty.Repacked(repacked.data, repacked.layout.replace("-1", "-2"))
    with pytest.raises(ValueError, match="bytes=6528"):
        ty.Repacked(repacked.data[..., :-64], repacked.layout)
    strided = ty.Repacked(repacked.data.repeat(1, 2, 1)[:, ::2], repacked.layout)
    with pytest.raises(ValueError, match="must be contiguous"):
        ty.grouped_gemm(rows, strided, groups)
    with pytest.raises(ValueError, match="needs a gradient"):
        ty.repack(ty.quantize(random_weight(1, 64, 64, device).requires_grad_(), "mxfp4"))
