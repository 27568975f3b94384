"""The grouped GEMM, row by row against float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tokenyard as ty
from support.plain import assert_same, make_groups, random_weight, spans, value_types
from tokenyard._reference import worst_row_error

pytestmark = pytest.mark.portable_too

# One rounding of a sum that was made in float32.
TOLERANCE = {torch.bfloat16: 2**-8, torch.float16: 2**-11, torch.float32: 1e-5}


def check_gemm(
    counts, n, k, device, *, dtype=torch.bfloat16, gap=3, hint=None, transposed=False, bias=False, sms=None
):
    """Rows in no group hold NaN, as do the weights of empty groups, and `out` starts as sevens."""
    groups = make_groups(counts, device, gap, hint)
    rows = torch.full((sum(counts) + gap * len(counts) + 5, k), torch.nan, dtype=dtype, device=device)
    w = random_weight(len(counts), n, k, device, dtype)
    w[groups.counts == 0] = torch.nan
    w = w.mT.contiguous().mT if transposed else w
    biases = torch.randn(len(counts), n, device=device).to(dtype) if bias else None
    expected = torch.full((len(rows), n), 7.0, dtype=torch.float64, device=device)
    untouched = torch.ones(len(rows), dtype=torch.bool, device=device)
    for group, span in enumerate(spans(groups)):
        if span.stop > span.start:
            rows[span] = torch.randn(span.stop - span.start, k, device=device)
            expected[span] = rows[span].double() @ w[group].double().T + (biases[group] if bias else 0)
            untouched[span] = False
    out = torch.full_like(expected, 7.0, dtype=dtype)
    assert ty.grouped_gemm(rows, w, groups, bias=biases, out=out, sms=sms) is out
    assert (out[untouched] == 7).all()
    torch.testing.assert_close(out.double(), expected, rtol=TOLERANCE[dtype], atol=1e-4)


@pytest.mark.memcheck
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("hint", [4, 30, 64, 1000])
def test_groups_may_be_unaligned_or_empty(hint, transposed, device):
    for dtype in value_types(device):
        check_gemm(
            [1, 0, 257, 63], 328, 200, device, dtype=dtype, hint=hint, transposed=transposed, bias=True
        )


@pytest.mark.parametrize("sms", [None, 1, 5])
def test_every_tile_height(sms, device):
    check_gemm([*range(1, 272, 5), 2300], 384, 320, device, hint=1000, sms=sms)


@pytest.mark.memcheck
@pytest.mark.parametrize(("n", "k"), [(1, 1), (8, 8), (13, 77), (65536, 8), (8, 65536)])
def test_smallest_odd_and_largest_widths(n, k, device):
    check_gemm([20, 3], n, k, device, bias=True)


def test_most_groups(device):
    check_gemm([int(group % 997 == 0) * 5 for group in range(16384)], 16, 16, device, gap=0)


@given(
    counts=st.lists(st.one_of(st.integers(0, 9), st.integers(0, 600)), max_size=40),
    n=st.integers(1, 60).map(lambda n: 8 * n),
    k=st.integers(1, 60).map(lambda k: 8 * k),
    gap=st.integers(0, 20),
    hint=st.sampled_from([None, 1, 50, 500]),
    transposed=st.booleans(),
    bias=st.booleans(),
    sms=st.sampled_from([None, 2, 7]),
)
def test_any_shape(counts, n, k, gap, hint, transposed, bias, sms, device):
    check_gemm(counts, n, k, device, gap=gap, hint=hint, transposed=transposed, bias=bias, sms=sms)


@pytest.mark.memcheck
def test_operands_may_have_any_strides_and_groups_any_order(device):
    rows = torch.randn(96, 70, device=device).bfloat16().T[:, 1:65]
    w = random_weight(1, 80, 128, device)[:, ::2, ::2].expand(2, -1, -1)
    table = torch.tensor([[30, 40], [0, 30]], dtype=torch.int32, device=device)
    out = torch.zeros(40, 70, dtype=torch.bfloat16, device=device).T
    ty.grouped_gemm(rows, w, ty.Groups(table[:, 0], table[:, 1]), out=out)
    assert worst_row_error(out, rows.double() @ w[0].double().T) < TOLERANCE[out.dtype]


def test_bits_depend_on_neither_the_hint_nor_the_sms(device):
    rows, w = torch.randn(700, 1024, device=device).bfloat16(), random_weight(3, 520, 1024, device)
    first = ty.grouped_gemm(rows, w, make_groups([5, 600, 95], device))
    for hint, sms in [(1, None), (60, 3), (999, 1)]:
        assert_same(
            ty.grouped_gemm(rows, w, make_groups([5, 600, 95], device, expected_rows=hint), sms=sms), first
        )


@pytest.mark.gpu
def test_bits_of_a_row_do_not_depend_on_the_other_rows(device):
    rows, w = torch.randn(600, 1024, device=device).bfloat16(), random_weight(1, 520, 1024, device)
    together = ty.grouped_gemm(rows, w, make_groups([600], device))
    for first, count in [(0, 1), (599, 1), (131, 17), (250, 200)]:
        part = slice(first, first + count)
        assert_same(ty.grouped_gemm(rows[part], w, make_groups([count], device)), together[part])


@pytest.mark.memcheck
def test_groups_cannot_reach_past_the_rows(device):
    """The CPU can afford to look and raise. A GPU cuts the groups to the rows that exist."""
    rows, w = torch.ones(20, 8, device=device).bfloat16(), torch.ones(3, 8, 8, device=device).bfloat16()
    groups = ty.Groups(*torch.tensor([[-4, 2, 10], [8, -1, 2**31 - 1]], dtype=torch.int32, device=device))
    memory = torch.zeros(60, 8, dtype=torch.bfloat16, device=device)
    if device == "cpu":
        with pytest.raises(ValueError, match="start -4 and count 8 for group 0"):
            ty.grouped_gemm(rows, w, groups, out=memory[20:40])
    else:
        ty.grouped_gemm(rows, w, groups, out=memory[20:40])
        assert memory[:, 0].tolist() == [0] * 30 + [8] * 10 + [0] * 20


def test_bad_arguments_are_named(device):
    rows, w, groups = (
        torch.ones(4, 8, device=device).bfloat16(),
        random_weight(2, 8, 8, device),
        make_groups([1, 3], device),
    )
    with pytest.raises(ValueError, match=r"w has shape \[1, 8, 8\], but must be \[groups=2, n, k=8\]"):
        ty.grouped_gemm(rows, w[:1], groups)
    with pytest.raises(TypeError, match="w is float16"):
        ty.grouped_gemm(rows, w.half(), groups)
    with pytest.raises(TypeError, match=r"groups\.starts is int64"):
        ty.grouped_gemm(rows, w, ty.Groups(groups.starts.long(), groups.counts))
    with pytest.raises(ValueError, match="out overlaps rows"):
        ty.grouped_gemm(rows, w, groups, out=rows)
    with pytest.raises(ValueError, match="65537, but the limit is 65536"):
        ty.grouped_gemm(rows[:, :1].expand(4, 65537), w, groups)
    if device == "cuda":
        with pytest.raises(ValueError, match="w is on cpu, but must be on cuda:0"):
            ty.grouped_gemm(rows, w.cpu(), groups)
        with pytest.raises(TypeError, match="rows is float32, but on cuda:0 it must be bfloat16 or float16"):
            ty.grouped_gemm(rows.float(), w.float(), groups)
