"""The stand-in for DeepGEMM, against float64 GEMMs of the values that its operands stand for."""

from itertools import accumulate
from typing import NamedTuple

import deep_gemm
import pytest
import torch
from deep_gemm import _dense, _groups, _real, _settings

import tokenyard as ty
from support.plain import assert_same, make_groups, uneven
from tokenyard._reference import worst_row_error

N, K, UNTOUCHED = 136, 272, 7.0
COUNTS = [21, 0, 16, 3]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
# A row's relative error: from rounding the result, from dequantising the operands, or from neither.
ROUNDED, DEQUANTIZED, SUMMED = 2**-8, 2**-7, 5e-5


class Kind(NamedTuple):
    rows: int = 1
    width: int = 128
    packed: bool = False  # Powers of two, four to an int32.
    fp4: bool = False


KINDS = {
    "bf16": (None, None, ROUNDED),
    "fp8": (Kind(), Kind(128), DEQUANTIZED),
    "by_row": (Kind(), Kind(), DEQUANTIZED),
    "ue8m0": (Kind(packed=True), Kind(packed=True), ROUNDED),
    "mxfp4": (Kind(packed=True), Kind(1, 32, True, True), ROUNDED),
    "mxfp8_rows": (Kind(1, 32, True), Kind(128), DEQUANTIZED),
    "odd_blocks": (Kind(2, 32), Kind(32, 32, fp4=True), DEQUANTIZED),
}


@pytest.fixture(autouse=True)
def _fresh_settings(monkeypatch):
    monkeypatch.setattr(_settings, "_current", _settings._Settings(alignment=16))
    monkeypatch.setattr(_real, "_settings", {})


def operand(shape, kind, device):
    """What DeepGEMM takes, and its values in float64."""
    if kind is None:
        values = torch.randn(shape).bfloat16()
        return values.to(device), values.double()
    *outer, mn, k = shape
    blocks = (*outer, -(-mn // kind.rows), -(-k // kind.width))
    exponents = torch.randint(124, 130, blocks, dtype=torch.uint8)
    scales = given = 2.0 ** (exponents.float() - 127) if kind.packed else 0.1 + torch.rand(blocks)
    if kind.packed:
        given = torch.nn.functional.pad(exponents, (0, -blocks[-1] % 4)).view(torch.int32)
    if kind.fp4:
        codes = torch.randint(16, shape, dtype=torch.uint8)
        data, elements = (codes[..., ::2] | codes[..., 1::2] << 4).view(torch.int8), E2M1[codes.long()]
    else:
        data = elements = torch.randn(shape).to(torch.float8_e4m3fn)
    spread = scales.repeat_interleave(kind.rows, -2).repeat_interleave(kind.width, -1)[..., :mn, :k]
    return (data.to(device), given.to(device).mT.contiguous().mT), elements.double() * spread


def call(name, kind, *args, **options):
    left, right, _ = KINDS[kind]
    if kind not in ("bf16", "fp8"):
        options |= {"recipe_a": left[:2], "recipe_b": right[:2]}
    return getattr(deep_gemm, name.format("bf16" if kind == "bf16" else "fp8"))(*args, **options)


def problem(kind, rows, device, groups=(4,)):
    a, exact_a = operand((*rows, K), KINDS[kind][0], device)
    b, exact_b = operand((*groups, N, K), KINDS[kind][1], device)
    return a, b, torch.full((*rows, N), UNTOUCHED, dtype=torch.bfloat16, device=device), exact_a, exact_b


def transposed(values):
    return values.mT.contiguous() if isinstance(values, torch.Tensor) else tuple(map(transposed, values))


def ints(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def assert_groups(d, a, b, spans, kind):
    """Each (group, start, end) of `d` is that group's result, or zeros for group -1. Other rows are untouched."""
    d, a = d.cpu().flatten(0, -2).clone(), a.flatten(0, -2)
    for group, start, end in spans:
        assert worst_row_error(d[start:end], a[start:end] @ b[group].T * (group >= 0)) < KINDS[kind][2]
        d[start:end] = UNTOUCHED
    assert (d == UNTOUCHED).all()


@pytest.mark.portable_too
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("order", ["nt", "nn"])
def test_indices_name_groups_in_any_order_and_their_padding_is_zeroed(kind, order, device):
    indices = [-1] * 16 + [2] * 21 + [-1] * 27 + [0] * 16 + [3] * 5
    a, b, d, *exact = problem(kind, [len(indices)], device)
    if order == "nn":
        b = (b[0].mT, b[1].mT) if kind in ("mxfp4", "odd_blocks") else transposed(b)
    call(f"m_grouped_{{}}_gemm_{order}_contiguous", kind, a, b, d, ints(indices, device))
    assert_groups(d, *exact, [(2, 16, 37), (-1, 37, 48), (0, 64, 80), (3, 80, 85)], kind)


@pytest.mark.memcheck
@pytest.mark.parametrize("kind", ["bf16", "fp8"])
@pytest.mark.parametrize(
    ("alignment", "ends", "padding", "spans"),
    [
        (16, [21, 32, 48, 51], False, [(0, 0, 21), (2, 32, 48), (3, 48, 51)]),
        (16, [21, 21, 48, 51], True, [(0, 0, 21), (-1, 21, 32), (2, 32, 48), (3, 48, 51), (-1, 51, 60)]),
        (24, [0, 5, 5, 30], False, [(1, 0, 5), (3, 24, 30)]),
        (24, [0, 5, 24, 30], True, [(1, 0, 5), (-1, 5, 24), (3, 24, 30), (-1, 30, 48)]),
    ],
)
def test_prefix_sums_start_each_group_at_the_alignment(kind, alignment, ends, padding, spans, device):
    deep_gemm.set_mk_alignment_for_contiguous_layout(alignment)
    a, b, d, *exact = problem(kind, [60], device)
    options = {"use_psum_layout": True, "ensure_zero_padding": padding, "expected_m_for_psum_layout": 9}
    call("m_grouped_{}_gemm_nt_contiguous", kind, a, b, d, ints(ends, device), **options)
    assert_groups(d, *exact, spans, kind)


@pytest.mark.portable_too
@pytest.mark.parametrize("kind", KINDS)
def test_mask_leaves_other_rows_untouched(kind, device):
    a, b, d, *exact = problem(kind, [4, 21], device)
    call("{}_m_grouped_gemm_nt_masked", kind, a, b, d, ints(COUNTS, device), 10)
    assert_groups(d, *exact, [(g, 21 * g, 21 * g + count) for g, count in enumerate(COUNTS)], kind)


def test_usual_recipe_is_bit_identical_to_the_native_call(device):
    a, b, d, *_ = problem("fp8", [32], device)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, d, ints([0] * 16 + [3] * 16, device))
    groups = make_groups([16, 0, 0, 16], device)
    assert_same(d, ty.grouped_gemm(ty.Quantized(*a, "fp8"), ty.Quantized(*b, "fp8_block"), groups))


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("kind", "alignment", "blocks", "n"),
    [("fp8", 128, 9, N), ("bf16", 3, 1100, N), ("mxfp4", 40, 40, N), ("bf16", 16, 9, 13)],
)
def test_group_may_stand_in_several_places(kind, alignment, blocks, n, device):
    deep_gemm.set_mk_alignment_for_contiguous_layout(alignment)
    indices, spans, group = [], [], -1
    while len(indices) < blocks * alignment:
        group = (group + 1 + int(torch.randint(1, 5, ()))) % 5 - 1
        start, count = len(indices), int(torch.randint(1, 3 * alignment, ()))
        indices += [group] * count + [-1] * (-count % alignment)
        spans += [(group, start, start + count), (-1, start + count, len(indices))] * (group >= 0)
    a, b, d, exact_a, exact_b = problem(kind, [len(indices)], device)
    if n != N:
        b, d, exact_b = b[:, :n], d[:, :n], exact_b[:, :n]
    strided = ints(indices, device).repeat_interleave(2)[::2]
    call("m_grouped_{}_gemm_nt_contiguous", kind, a, b, d, strided)
    assert_groups(d, exact_a, exact_b, spans, kind)


@pytest.mark.gpu
def test_large_gemm_claims_its_tiles_and_zeroes_its_padding(device):
    deep_gemm.set_mk_alignment_for_contiguous_layout(128)
    groups = ty.Groups(ints([0, 1024, 1024, 1152], device), ints([900, 0, 1, 3000], device))
    indices = ints([0] * 900 + [-1] * 124 + [2] + [-1] * 127 + [3] * 3000 + [-1] * 12232, device)
    a, b = (torch.randn(shape, device=device).bfloat16() for shape in ((16384, 2048), (4, 4096, 2048)))
    expected = a.new_full((16384, 4096), UNTOUCHED)
    expected[:4224] = 0
    ty.grouped_gemm(a, b, groups, out=expected)
    for _ in range(2):
        d = torch.full_like(expected, UNTOUCHED)
        deep_gemm.m_grouped_bf16_gemm_nt_contiguous(a, b, d, indices)
        assert_same(d, expected)


def test_padding_within_a_block_does_not_hide_the_rows_after_it(device):
    a, b, d, *exact = problem("bf16", [16], device)
    deep_gemm.m_grouped_bf16_gemm_nt_contiguous(a, b, d, ints([2] + [-1] * 11 + [2] + [-1] * 3, device))
    assert_groups(d, *exact, [(2, 0, 13), (-1, 13, 16)], "bf16")


@pytest.mark.gpu
@pytest.mark.memcheck
def test_bad_layouts_stay_within_the_rows(device):
    a, b, d, *exact = problem("bf16", [40], device)
    deep_gemm.m_grouped_bf16_gemm_nt_contiguous(a, b, d, ints([4] * 16 + [-9] * 16 + [1] * 8, device))
    assert_groups(d, *exact, [(1, 32, 40)], "bf16")
    ends = ints([-(2**31), 2**31 - 1, 5, -1], device)
    deep_gemm.m_grouped_bf16_gemm_nt_contiguous(a, b, d, ends, use_psum_layout=True)
    assert_groups(d, *exact, [(1, 0, 40)], "bf16")
    a, b, d, *exact = problem("bf16", [4, 5], device)
    deep_gemm.m_grouped_bf16_gemm_nt_masked(a, b, d, ints([9, -1, 0, 2**31 - 1], device), 1)
    assert_groups(d, *exact, [(0, 0, 5), (3, 15, 20)], "bf16")


def test_many_groups_are_listed_from_their_ends_or_counts(device):
    counts = torch.randint(40, (70,)).tolist()
    for alignment, make in (
        (1, lambda _: _groups.from_counts(ints(counts, device))),
        (16, lambda ends: _groups.from_ends(ends, 9999)),
    ):
        starts = list(accumulate((count + -count % alignment for count in counts), initial=0))[:-1]
        groups = make(ints(starts, device) + ints(counts, device))
        assert (groups.starts.tolist(), groups.counts.tolist()) == (starts, counts)


def test_compiled_call_writes_its_result(device):
    a, b, d, *exact = problem("fp8", [19], device, groups=())
    torch.compile(deep_gemm.fp8_gemm_nt, fullgraph=True, backend="aot_eager")(a, b, d)
    assert worst_row_error(d, exact[0] @ exact[1].T) < DEQUANTIZED


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["fp8", "odd_blocks"])
def test_graph_follows_new_layouts(kind, device):
    a, b, d, *exact = problem(kind, [64], device)
    by_ends = d.clone()
    masked_a, masked_b, masked_d, *masked_exact = problem(kind, [4, 21], device)
    indices, ends, mask = (ints([0] * size, device) for size in (64, 4, 4))

    def work():
        call("m_grouped_{}_gemm_nt_contiguous", kind, a, b, d, indices)
        call("m_grouped_{}_gemm_nt_contiguous", kind, a, b, by_ends, ends, use_psum_layout=True)
        call("m_grouped_{}_gemm_nt_masked", kind, masked_a, masked_b, masked_d, mask, 4)

    work()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    d.fill_(UNTOUCHED)
    indices.copy_(ints([1] * 20 + [-1] * 12 + [3] * 16 + [-1] * 16))
    ends.copy_(ints([0, 20, 32, 48]))
    mask.copy_(ints([0, 5, 0, 0]))
    graph.replay()
    for found in (d, by_ends):
        assert_groups(found, *exact, [(1, 0, 20), (-1, 20, 32), (3, 32, 48)], kind)
    assert_groups(masked_d, *masked_exact, [(1, 21, 26)], kind)


@pytest.mark.parametrize("kind", ["bf16", "fp8", "ue8m0"])
@pytest.mark.parametrize("order", ["nt", "nn", "tn", "tt"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_dense_gemm_sets_or_adds(kind, order, dtype, device):
    a, b, d, exact_a, exact_b = problem(kind, [19], device, groups=())
    a, b = transposed(a) if order[0] == "t" else a, transposed(b) if order[1] == "n" else b
    d, c = d.to(dtype), torch.randn(19, N, dtype=dtype, device=device) * 8
    limit = DEQUANTIZED if kind == "fp8" else SUMMED if dtype == torch.float32 else ROUNDED
    exact = exact_a @ exact_b.T
    for given, expected in ((None, exact), (c, exact + c.cpu()), (d, 2 * exact + c.cpu())):
        call(f"{{}}_gemm_{order}", kind, a, b, d, c=given)
        assert worst_row_error(d, expected) < limit * (2 if given is d else 1)


@pytest.mark.parametrize("kind", ["bf16", "fp8"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_dense_gemm_may_be_wider_than_one_call_takes(kind, dtype, device, monkeypatch):
    monkeypatch.setattr(_dense, "_MAX_WIDTH", 128)
    (a, exact_a), (b, exact_b) = (operand((130 + i, 128), KINDS[kind][i], device) for i in (0, 1))
    d = torch.empty(130, 131, dtype=dtype, device=device)
    call("{}_gemm_nt", kind, a, b, d)
    assert worst_row_error(d, exact_a @ exact_b.T) < DEQUANTIZED


def test_empty_gemms_and_parameters(device):
    a, b, d, *_ = problem("bf16", [3], device)
    deep_gemm.m_grouped_bf16_gemm_nt_contiguous(a[:0], b, d[:0], ints([], device))
    deep_gemm.bf16_gemm_nt(a, torch.nn.Parameter(b[0]), d)
    assert not d.requires_grad
    deep_gemm.bf16_gemm_nt(a[:, :0], b[0, :, :0], d)
    assert not d.any()


def gradient_operand(width, sizes, starts, rows, form, device):
    kind = None if form == "bf16" else Kind(1, 128 if form == "flat" else 32, form == "packed")
    parts, exact = zip(*(operand((width, size), kind, "cpu") for size in sizes if size), strict=True)
    data = [part if kind is None else part[0] for part in parts]
    whole = torch.full((rows, width), torch.nan).to(data[0].dtype)
    used_starts = [start for start, size in zip(starts, sizes, strict=True) if size]
    for start, part in zip(used_starts, data, strict=True):
        whole[start : start + part.shape[1]] = part.T
    if kind is None:
        return whole.to(device), exact
    scales = torch.cat([part[1] for part in parts], 1).to(device)
    if form == "flat":
        return (torch.cat([part.flatten() for part in data]).to(device), scales), exact
    return (whole.to(device), scales.T.contiguous()), exact


@pytest.mark.parametrize(
    ("form", "psum"),
    [*((form, psum) for form in ("bf16", "fp8", "packed") for psum in (False, True)), ("flat", False)],
)
def test_weight_gradient_adds_each_groups_product(form, psum, device):
    sizes = [150, 0, 33] if psum else [256, 0, 128]
    *starts, rows = [0, 160, 160, 208] if psum else accumulate(sizes, initial=0)
    (a, exact_a), (b, exact_b) = (gradient_operand(n, sizes, starts, rows, form, device) for n in (24, 40))
    c = torch.randn(3, 24, 40, device=device)
    d, layout = torch.empty_like(c), ints([150, 160, 193] if psum else sizes, device)
    kind, order = "bf16" if form == "bf16" else "fp8", "nt" if form == "flat" else "tn"
    name = f"k_grouped_{kind}_gemm_{order}_contiguous"
    options = {"recipe": (1, 1, 32)} if form in ("fp8", "packed") else {}
    getattr(deep_gemm, name)(a, b, d, None if psum else sizes, layout, c, use_psum_layout=psum, **options)
    expected = c.cpu().double()
    expected[::2] += torch.stack([left @ right.T for left, right in zip(exact_a, exact_b, strict=True)])
    assert worst_row_error(d, expected) < (SUMMED if form in ("bf16", "packed") else DEQUANTIZED)


def test_scale_layouts_keep_their_values(device):
    codes = torch.randint(100, 140, (2, 5, 6), dtype=torch.uint8, device=device)
    scales = (codes.int() << 23).view(torch.float32)
    by_column = deep_gemm.get_mn_major_tma_aligned_tensor(scales)
    assert by_column.stride() == (48, 1, 8)
    assert_same(by_column, scales)
    assert deep_gemm.utils.layout.get_mn_major_tma_aligned_tensor(by_column) is by_column

    packed = deep_gemm.transform_sf_into_required_layout(scales, 10, 192, (2, 32), num_groups=2)
    assert packed.stride() == (24, 1, 12)
    assert_same(packed.contiguous().view(torch.uint8)[..., :6], codes.repeat_interleave(2, 1))

    packed = deep_gemm.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(
        scales[0].T, ints([160, 0, 32], device), [160, 0, 32], 32, 32
    )
    expected = codes.new_zeros(5, 12)
    expected[:, [0, 1, 2, 3, 4, 8]] = codes[0]
    assert_same(packed.T.contiguous().view(torch.uint8), expected)


def test_scale_that_is_no_power_of_two_packs_as_nan(device):
    packed = deep_gemm.pack_ue8m0_to_int(torch.tensor([0.0, 0.25, 3.0, -1.0], device=device))
    assert_same(deep_gemm.unpack_ue8m0_from_int(packed).cpu(), torch.tensor([0, 0.25, torch.nan, torch.nan]))


@pytest.mark.parametrize(
    ("name", "block"), [("token", (1, 128)), ("channel", (128, 1)), ("block", (128, 128))]
)
@pytest.mark.parametrize("rounded", [False, True])
def test_casts_scale_each_block_by_its_largest_value(name, block, rounded, device):
    x = uneven(torch.randn(N, K, device=device)).bfloat16()
    data, scales = getattr(deep_gemm, f"per_{name}_cast_to_fp8")(x, rounded)
    expected = torch.nn.functional.max_pool2d(x[None].double().abs(), block, ceil_mode=True)[0] / 448
    torch.testing.assert_close(scales, (expected.log2().ceil().exp2() if rounded else expected).float())
    spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:N, :K]
    assert worst_row_error(data.double() * spread, x.double()) < 2**-4


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"a": torch.ones(32, K)}, TypeError, "pair of tensors"),
        ({"d": torch.ones(32, N)}, TypeError, "d is torch.float32"),
        ({"d": torch.ones(31, N).bfloat16()}, ValueError, "m=32"),
        ({"recipe": (1, 1, 128)}, ValueError, "b's scales have shape"),
        ({"recipe_a": (1, 128)}, ValueError, "both of the others"),
        ({"grouped_layout": torch.zeros(32).long()}, TypeError, "grouped_layout is torch.int64"),
        ({"grouped_layout": ints([4] * 32)}, ValueError, "only 4 groups"),
        ({"grouped_layout": ints([0] * 8 + [1] * 24)}, ValueError, "multiple of the alignment"),
        ({"grouped_layout": ints([20, 3, 3, 3]), "use_psum_layout": True}, ValueError, "must rise"),
    ],
)
def test_bad_argument_is_named(change, error, message):
    a, b, d, *_ = problem("fp8", [32], "cpu")
    with pytest.raises(error, match=message):
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(
            **{"a": a, "b": b, "d": d, "grouped_layout": ints([0] * 32)} | change
        )


def test_mask_refuses_too_many_rows_and_bad_signals():
    a, b, d, *_ = problem("fp8", [4, 20], "cpu")
    with pytest.raises(ValueError, match="from 0 to 20 rows"):
        deep_gemm.m_grouped_fp8_gemm_nt_masked(a, b, d, ints(COUNTS), 1)
    for message, options in [
        ("only one of them", {"enable_overlap": True}),
        ("only one of them", {"signal": ints([0] * 4)}),
        ("3 entries, but blocks of 64 rows need 4", {"enable_overlap": True, "signal": ints([0] * 3)}),
    ]:
        with pytest.raises(ValueError, match=message):
            deep_gemm.m_grouped_fp8_gemm_nt_masked(a, b, d, ints([1] * 4), 1, **options)
    assert (d == UNTOUCHED).all()
