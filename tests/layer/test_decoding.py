"""Groups of about one row, as a rank gets when it decodes behind an exchange. Hopper splits their `k`."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tokenyard as ty
from support.plain import (
    ACTIVATIONS,
    REPACKINGS,
    Batch,
    assert_layer,
    assert_same,
    make_groups,
    make_weights,
    padded_rows,
    random_batch,
    spans,
    widened,
)
from support.ranks import on_exchanges
from tokenyard._reference import worst_row_error

each_format = pytest.mark.parametrize(
    ("format", "rows_format"),
    [
        *REPACKINGS,
        ("fp8_block", "fp8"),
        ("fp8_row", "fp8_row"),
        ("fp8", "fp8"),
        ("mxfp8", "fp8"),
        ("mxfp8", "fp8_row"),
    ],
)


@pytest.mark.memcheck
@each_format
def test_gemm_is_right_however_wrong_the_hint(format, rows_format, device):
    counts = [0, 1, 4, 5, *[0] * 30, 2, 37, 1]
    groups = make_groups(counts, device, 2, expected_rows=1)
    n, k = (200, 1136) if "fp8" in format else (192, 1088)
    stored, _ = make_weights(format, device, len(counts), k, n, gated=False)
    w = ty.repack(stored, rows_format)
    rows = padded_rows(groups, k, torch.bfloat16, rows_format)
    bias = torch.randn(len(counts), n, device=device)
    out = torch.zeros(rows.shape[0], n, dtype=torch.bfloat16, device=device)
    explained = ty.explain(ty.grouped_gemm, rows, w, groups, out=out, device="H100")
    assert explained.kernels[0].kernel == "hopper_split_k"
    ty.grouped_gemm(rows, w, groups, bias=bias, out=out)
    expected = torch.zeros_like(out, dtype=torch.float64)
    for group, span in enumerate(spans(groups)):
        expected[span] = widened(rows[span]) @ widened(stored[group]).T + bias[group]
    assert worst_row_error(out, expected) < 2**-7


@pytest.mark.memcheck
@each_format
def test_any_experts_match_the_reference(format, rows_format, device):
    @settings(max_examples=2 if device == "cpu" else 12)
    @given(
        counts=st.lists(st.sampled_from([0, 0, 1, 2, 9]), min_size=1, max_size=40).filter(any),
        hidden=st.sampled_from([64, 640, 704]),
        inner=st.sampled_from([64, 384]),
        activation=st.sampled_from(ACTIVATIONS),
        dtype=st.sampled_from([torch.bfloat16, torch.float16]),
    )
    def run(counts, hidden, inner, activation, dtype):
        stored = make_weights(format, device, len(counts), hidden, inner, activation.gated, dtype)
        groups = make_groups(counts, device, expected_rows=1)
        ids = torch.arange(len(counts), device=device).repeat_interleave(groups.counts)
        rows = torch.randn(len(ids), hidden, device=device).to(dtype)
        weights = 2 * torch.rand(len(ids), device=device)
        biases = {
            "gate_up_bias": torch.randn(stored[0].shape[:2], device=device),
            "down_bias": torch.randn(len(counts), hidden, device=device),
        }
        layer = [ty.repack(w, rows_format) for w in stored]
        options = {"activation": activation, "weights": weights, "format": rows_format, **biases}
        out = rows.clone()
        ty.experts(out, *layer, groups, out=out, **options)
        assert_layer(
            out, Batch(rows, ids[:, None], weights[:, None]), *stored, activation, rows_format, **biases
        )

    run()


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8_block", "mxfp4"])
def test_invariant_exchange_gives_one_token_the_bits_of_a_large_batch(format, device):
    stored = make_weights(format, device, 16, 1088, 384)
    batch = random_batch(60, 16, 2, 1088, device)

    def body(ex):
        layer = [ty.repack(w[ex.local_experts]) for w in stored]
        whole, one = ty.moe(*batch, *layer, exchange=ex), [tensor[:1] for tensor in batch]
        assert_same(ty.moe(*one, *layer, exchange=ex, max_tokens=1), whole[:1])
        got = ex.dispatch(*one, max_tokens=1)
        y = ty.experts(got.rows, *layer, got.route.groups)
        assert_same(ex.combine(y, got.route, weights=got.weights), whole[:1])

    shape = {"num_experts": 16, "top_k": 2, "hidden": 1088, "max_tokens": 60}
    on_exchanges(2, device, body, own_streams=False, invariant=True, **shape)


@pytest.mark.parametrize(("invariant", "kernel"), [(False, "hopper_split_k"), (True, "hopper_fp8")])
def test_only_an_exchange_that_is_not_invariant_splits_k(invariant, kernel):
    layer, batch = make_weights("fp8_block", "cpu", 4, 128, 128), random_batch(1, 4, 2, 128, "cpu")
    shape = {"num_experts": 4, "top_k": 2, "hidden": 128, "max_tokens": 1, "device": "cpu"}
    with ty.Exchange(None, invariant=invariant, **shape) as ex:
        got = ex.dispatch(*batch)
        for explained in (
            ty.explain(ty.experts, got.rows, *layer, got.route.groups, device="H100"),
            ty.explain(ty.moe, *batch, *layer, exchange=ex, device="H100"),
        ):
            assert [choice.kernel for choice in explained.kernels] == [kernel] * 2
