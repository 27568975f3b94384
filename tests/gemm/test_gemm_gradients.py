"""The grouped GEMM's gradients, and the weight gradient by itself, against float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tokenyard as ty
from support.plain import assert_same, make_groups, random_weight, spans, uneven, value_types, widened
from support.training import assert_gradient_close

pytestmark = pytest.mark.portable_too

ROUNDING = {torch.bfloat16: 2**-8, torch.float16: 2**-10, torch.float32: 1e-5}


def rows_for(groups, width, dtype=torch.bfloat16):
    """Rows in no group are NaN."""
    capacity = max((span.stop for span in spans(groups)), default=0) + 5
    rows = torch.full((capacity, width), torch.nan, dtype=dtype, device=groups.counts.device)
    for span in spans(groups):
        rows[span].normal_()
    return rows


def exact_wgrad(grad, rows, groups, prepare=torch.Tensor.double):
    return torch.stack([prepare(grad[span]).T @ prepare(rows[span]) for span in spans(groups)])


def by_columns(rows):
    """As FP8 with one scale for 128 rows of a column."""
    return widened(ty.quantize(rows.T, "fp8", round_scale=True)).T if len(rows) else rows.double()


@pytest.mark.memcheck
@pytest.mark.parametrize(("n", "k"), [(8, 8), (136, 264), (384, 512), (67, 21), (1, 1)])
def test_uneven_and_empty_groups(n, k, device):
    groups = make_groups([0, 1, 15, 16, 17, 0, 63, 64, 65, 129, 700, 0], device, gap=3)
    for dtype in value_types(device):
        grad, rows = rows_for(groups, n, dtype), rows_for(groups, k, dtype)
        found = ty.grouped_gemm_wgrad(grad, rows, groups)
        assert found.dtype == dtype
        assert_gradient_close(found, exact_wgrad(grad, rows, groups), ROUNDING[dtype])


@given(
    counts=st.lists(st.integers(0, 400), min_size=1, max_size=6),
    n=st.integers(1, 600),
    k=st.integers(1, 80).map(lambda k: 8 * k),
    gap=st.integers(0, 9),
    sms=st.sampled_from([None, 1, 3]),
)
def test_any_shape_gives_the_same_bits_on_any_number_of_sms(counts, n, k, gap, sms, device):
    groups = make_groups(counts, device, gap)
    grad, rows = rows_for(groups, n), rows_for(groups, k)
    found = ty.grouped_gemm_wgrad(grad, rows, groups, sms=sms)
    assert_gradient_close(found, exact_wgrad(grad, rows, groups), 2**-8)
    assert_same(found, ty.grouped_gemm_wgrad(grad, rows, groups))


@pytest.mark.memcheck
@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", ["plain", "transposed", "part", "strided"])
def test_out_is_written_or_added_to_in_place(layout, dtype, accumulate, device):
    groups = make_groups([100, 0, 7], device)
    grad, rows = rows_for(groups, 200), rows_for(groups, 296)
    memory = torch.randn(3, 600, 600, device=device).to(dtype)
    before = memory.clone()
    index = (slice(None), slice(8, 208), slice(0, 592, 2) if layout == "strided" else slice(8, 304))
    out = (memory.mT if layout == "transposed" else memory)[index]
    if layout == "plain":
        out = memory.flatten()[: out.numel()].view(out.shape)
    start = out.clone()
    assert ty.grouped_gemm_wgrad(grad, rows, groups, out=out, accumulate=accumulate) is out
    assert_gradient_close(out, exact_wgrad(grad, rows, groups) + start * accumulate, ROUNDING[dtype])
    out.copy_(start)
    assert_same(memory, before)


@pytest.mark.parametrize("capacity", [0, 1])
def test_no_rows_give_zeros(capacity, device):
    rows = torch.full((capacity, 64), torch.nan, dtype=torch.bfloat16, device=device)
    assert_same(ty.grouped_gemm_wgrad(rows, rows, make_groups([0, 0], device)), rows.new_zeros(2, 64, 64))


def test_quantized_rows_are_widened(device):
    groups = make_groups([100, 30], device)
    grad, rows = rows_for(groups, 64), ty.quantize(rows_for(groups, 256), "mxfp8")
    assert_gradient_close(
        ty.grouped_gemm_wgrad(grad, rows, groups), exact_wgrad(grad, widened(rows), groups), 2**-8
    )


@pytest.mark.memcheck
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("n", "k"), [(264, 136), (67, 21)])
def test_gradients_of_rows_weights_and_bias(n, k, transposed, device):
    groups = make_groups([40, 0, 300, 1], device, gap=2)
    for dtype in value_types(device):
        rows, grad = rows_for(groups, k, dtype), rows_for(groups, n, dtype)
        w = random_weight(4, k, n, device, dtype).mT if transposed else random_weight(4, n, k, device, dtype)
        leaves = [tensor.requires_grad_() for tensor in (rows, w, torch.randn(4, n, device=device))]
        found = torch.autograd.grad(ty.grouped_gemm(rows, w, groups, bias=leaves[2]), leaves, grad)
        rows, w = rows.detach(), w.detach()
        by_rows = torch.zeros_like(rows).double()
        for group, span in enumerate(spans(groups)):
            by_rows[span] = grad[span].double() @ w[group].double()
        by_bias = torch.stack([grad[span].double().sum(0) for span in spans(groups)])
        for ours, exact in zip(found, (by_rows, exact_wgrad(grad, rows, groups), by_bias), strict=True):
            assert_gradient_close(ours, exact, ROUNDING[ours.dtype])
        assert found[1].stride() == w.stride()


@pytest.mark.memcheck
@pytest.mark.parametrize(("n", "k"), [(384, 256), (208, 400), (67, 21)])
def test_all_three_fp8_gemms_are_those_of_their_quantized_operands(n, k, device):
    groups = make_groups([40, 0, 300, 128, 1], device, gap=2)
    rows, grad, w = (
        uneven(t) for t in (rows_for(groups, k), rows_for(groups, n), random_weight(5, n, k, device))
    )
    leaves = [tensor.clone().requires_grad_() for tensor in (rows, w)]
    out = ty.grouped_gemm(*leaves, groups, format="fp8")
    by_rows, by_w = torch.autograd.grad(out, leaves, grad)
    blocks = widened(ty.quantize(w, "fp8_block"))
    for group, span in enumerate(spans(groups)):
        assert_gradient_close(
            out[span].detach(), widened(ty.quantize(rows[span], "fp8")) @ blocks[group].T, 2**-7
        )
        assert_gradient_close(by_rows[span], widened(ty.quantize(grad[span], "fp8")) @ blocks[group], 2**-7)
    assert_gradient_close(by_w, exact_wgrad(grad, rows, groups, by_columns), 2**-7)
    assert_same(by_w, ty.grouped_gemm_wgrad(grad, rows, groups, format="fp8"))


def test_weight_gradient_has_a_gradient_too(device):
    groups = make_groups([40, 9], device)
    inputs = [rows_for(groups, 64), rows_for(groups, 72)]
    outer = torch.randn(2, 64, 72, device=device).bfloat16()
    exact = [tensor.double().requires_grad_() for tensor in inputs]
    exact_wgrad(*exact, groups).backward(outer.double())
    ty.grouped_gemm_wgrad(*(tensor.requires_grad_() for tensor in inputs), groups).backward(outer)
    for ours, theirs in zip(inputs, exact, strict=True):
        assert_gradient_close(ours.grad, theirs.grad, 2**-8)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda a: {"grad": a["grad"][:-1]}, ValueError, "grad has shape"),
        (lambda a: {"grad": a["grad"].half()}, TypeError, "grad is float16"),
        (lambda a: {"grad": None}, TypeError, "grad is a NoneType"),
        (lambda a: {"accumulate": True}, ValueError, "no out"),
        (lambda a: {"format": "mxfp4"}, ValueError, "format is 'mxfp4'"),
        (lambda a: {"out": a["grad"].new_empty(2, 8, 16)}, ValueError, "out has shape"),
        (lambda a: {"out": a["grad"].new_empty(2, 16, 8).half()}, TypeError, "out is float16"),
    ],
)
def test_bad_argument_is_named(change, error, message, device):
    groups = make_groups([3, 4], device)
    arguments = {"grad": rows_for(groups, 16), "rows": rows_for(groups, 8), "groups": groups}
    with pytest.raises(error, match=message):
        ty.grouped_gemm_wgrad(**(arguments | change(arguments)))
