"""Dispatch that quantises, and combine that compresses."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tokenyard as ty
from support.plain import (
    Batch,
    assert_dispatched,
    assert_same,
    exact_batch,
    owned,
    planes_of,
    random_batch,
    value_types,
)
from support.ranks import on_exchanges
from tokenyard._reference import worst_row_error

ROW_FORMATS = ["fp8", "fp8_row", "mxfp8", "mxfp4", "nvfp4"]

# For a row of normally distributed values. docs/reference/formats.md has the errors that were measured.
COMBINE_ERROR = {"fp8": 0.04, "logfmt": 0.009}


def as_bytes(values):
    return torch.cat(planes_of(values), 1)


def check_dispatch(
    tokens, hidden, format, device, *, ready=False, dtype=torch.bfloat16, round_scale=False, **options
):
    """The rows are those of `quantize`, to the bit."""
    batches = [random_batch(count, 7, 3, hidden, device, dtype) for count in tokens]
    quantized = [ty.quantize(batch.x, format, round_scale=round_scale) for batch in batches]
    if ready:
        # Scales as a GEMM would have left them.
        quantized = [
            ty.Quantized(q.data, q.scales.T.contiguous().T, format, q.outer_scale) for q in quantized
        ]

    def body(ex):
        x, ids, weights = batches[ex.rank]
        if ready:
            return ex.dispatch(quantized[ex.rank], ids, weights, **options)
        return ex.dispatch(x, ids, weights, format=format, round_scale=round_scale, **options)

    # On a GPU these calls then take a kernel for each step. test_small_calls.py has the fused ones.
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TOKENYARD_HOLD_SMS")
        sizes = {"num_experts": 7, "top_k": 3, "hidden": hidden, "max_tokens": max(tokens)}
        results = on_exchanges(len(tokens), device, body, in_flight=2, **sizes)
    sent = [
        Batch(as_bytes(values), batch.ids, batch.weights)
        for values, batch in zip(quantized, batches, strict=True)
    ]
    for rank, got in enumerate(results):
        assert got.rows.format == format
        assert_dispatched(
            ty.Dispatched(as_bytes(got.rows), got.weights, got.route),
            sent,
            owned(7, rank, len(tokens)),
            options.get("align", 1),
        )
    return results


@pytest.mark.memcheck
@pytest.mark.parametrize("ready", [False, True], ids=["quantising", "ready"])
@pytest.mark.parametrize("hidden", [2, 70, 2880, 7168])
@pytest.mark.parametrize("format", ROW_FORMATS)
def test_dispatch_gives_the_rows_of_quantize(format, hidden, ready, device):
    check_dispatch([37, 0, 5], hidden, format, device, ready=ready, align=4)


@given(
    tokens=st.lists(st.integers(0, 70), min_size=1, max_size=4),
    hidden=st.one_of(st.integers(1, 100).map(lambda n: 2 * n), st.integers(1, 700).map(lambda n: 32 * n)),
    format=st.sampled_from(ROW_FORMATS),
    ready=st.booleans(),
    round_scale=st.booleans(),
    column_scales=st.booleans(),
    data=st.data(),
)
def test_any_shape_dispatches_in_any_format(
    tokens, hidden, format, ready, round_scale, column_scales, data, device
):
    dtype = data.draw(st.sampled_from(value_types(device)))
    check_dispatch(
        tokens,
        hidden,
        format,
        device,
        ready=ready,
        dtype=dtype,
        round_scale=round_scale and format != "nvfp4",
        column_scales=column_scales,
    )


@pytest.mark.parametrize("format", ["fp8", "fp8_row", "nvfp4"])
def test_scales_may_be_laid_out_by_column(format, device):
    for got in check_dispatch([9, 30], 512, format, device, column_scales=True, capacity=121):
        assert got.rows.scales.stride(0) == 1
        assert got.rows.scales.stride(1) * got.rows.scales.itemsize % 16 == 0


@pytest.mark.parametrize("format", ROW_FORMATS)
def test_plain_loads_give_the_same_rows(format, device, monkeypatch):
    monkeypatch.setenv("TOKENYARD_PORTABLE", "1")
    for ready in (False, True):
        check_dispatch([37, 0, 5], 4128, format, device, ready=ready, align=4)


def combine_all(batches, format, device, split=False, **arguments):
    def body(ex):
        got = ex.dispatch(*batches[ex.rank])
        if split:
            return ex.start_combine(got.rows, got.route, weights=got.weights, format=format).finish()
        return ex.combine(got.rows, got.route, weights=got.weights, format=format)

    shape = {"num_experts": 12, "top_k": 4, "hidden": batches[0].x.shape[1], "max_tokens": len(batches[0].x)}
    return torch.cat(on_exchanges(len(batches), device, body, **shape, **arguments))


@pytest.mark.memcheck
@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize("hidden", [101, 1160, 2880])
@pytest.mark.parametrize("format", COMBINE_ERROR)
def test_compressed_combine_is_close_and_has_one_set_of_bits(format, hidden, invariant, device, monkeypatch):
    batches = [random_batch(24, 12, 4, hidden, device, torch.float16) for _ in range(3)]
    out = combine_all(batches, format, device, invariant=invariant)
    # The weights sum to one, and the experts return their rows as they came.
    error = worst_row_error(out, torch.cat([batch.x for batch in batches]).double())
    assert COMBINE_ERROR[format] / 5 < error < COMBINE_ERROR[format]
    assert_same(combine_all(batches, format, device, split=True, invariant=invariant), out)
    monkeypatch.setenv("TOKENYARD_PORTABLE", "1")
    assert_same(combine_all(batches, format, device, invariant=invariant), out)


def travel(x, format, device):
    """What arrives of rows that each travel once."""
    batch = Batch(
        x.to(device),
        torch.tensor([[0, -1, -1, -1]], device=device).expand(len(x), 4),
        torch.ones(len(x), 4, device=device),
    )
    return combine_all([batch], format, device, invariant=True).cpu()


def test_fp8_combine_has_the_values_of_quantize(device):
    x = torch.randn(20, 1300).half()
    assert_same(travel(x, "fp8", device), ty.quantize(x, "fp8").dequantize(torch.float16))


def test_logfmt_has_511_levels_between_a_blocks_extremes(device):
    """Every level comes back as it was, and a value between two goes to the nearer."""
    levels = torch.arange(511 * 3).double().view(-1, 1) / 3
    levels = levels[levels <= 510].view(-1, 1)
    x = torch.cat(
        [
            (2 ** (levels / 51) / 8),
            -(2 ** (levels / 51) / 8),
            torch.tensor([0.125, 128, 0]).expand(len(levels), 3),
        ],
        1,
    )
    expected = x.clone()
    expected[:, :2] = 2 ** (levels.round() / 51) / 8 * torch.tensor([1, -1])
    torch.testing.assert_close(travel(x.half(), "logfmt", device).double(), expected, rtol=2**-10, atol=0)


@pytest.mark.parametrize("format", COMBINE_ERROR)
def test_compression_keeps_zeros_constants_and_bad_values(format, device):
    x = torch.tensor([0, -3.5, 1, 1]).view(4, 1).repeat(1, 256).bfloat16()
    x[2, 5], x[3, 200] = torch.nan, torch.inf
    expected = x.clone()
    expected[2, :128] = expected[3, 128:] = torch.nan
    assert_same(travel(x, format, device), expected)


@pytest.mark.parametrize("format", [None, "fp8", "logfmt"])
def test_invariant_bits_are_the_same_on_1_2_3_and_8_ranks(format, device):
    whole = random_batch(48, 12, 4, 1160, device)
    outs = [
        combine_all(
            [Batch(*parts) for parts in zip(*(tensor.chunk(size) for tensor in whole), strict=True)],
            format,
            device,
            invariant=True,
        )
        for size in (1, 2, 3, 8)
    ]
    for out in outs[1:]:
        assert_same(out, outs[0])


def test_bad_formats_are_named(device):
    x, ids, _ = exact_batch(2, 4, 2, 9, device)
    ready = ty.quantize(x, "fp8")
    with ty.Exchange(None, num_experts=4, top_k=2, hidden=9, max_tokens=2, device=device) as ex:
        got = ex.dispatch(x, ids)
        for message, call in [
            ("format is 'int8', but must be one of", lambda: ex.dispatch(x, ids, format="int8")),
            ("format is 'logfmt', but rows must be", lambda: ex.dispatch(x, ids, format="logfmt")),
            (
                "format is 'fp8_block', but rows must be",
                lambda: ex.dispatch(ty.quantize(x, "fp8_block"), ids),
            ),
            ("format is 'int4_g32', but rows must be", lambda: ex.dispatch(x, ids, format="int4_g32")),
            ("hidden is 9, but 'nvfp4' packs pairs", lambda: ex.dispatch(x, ids, format="nvfp4")),
            ("round_scale is set, but format is None", lambda: ex.dispatch(x, ids, round_scale=True)),
            ("x is already 'fp8'", lambda: ex.dispatch(ready, ids, format="mxfp8")),
            (r"x\.data has shape \[2, 8\]", lambda: ex.dispatch(ty.quantize(x[:, :8], "fp8"), ids)),
            ("format is 'mxfp8', but combine takes", lambda: ex.combine(got.rows, got.route, format="mxfp8")),
        ]:
            with pytest.raises(ValueError, match=message):
                call()
