"""The experts and the whole layer with quantised weights and rows, against float64."""

import pytest
import torch

import tokenyard as ty
from support.plain import (
    ACTIVATIONS,
    Batch,
    assert_same,
    default_row_format,
    make_groups,
    make_weights,
    quantize_weights,
    random_batch,
    random_weight,
    rounded,
    spans,
    uneven,
    widened,
)
from support.ranks import on_exchanges
from tokenyard import _reference
from tokenyard._reference import worst_row_error

SWIGLU = ty.Activation("swiglu")
FORMATS = ["fp8_block", "fp8_row", "mxfp4", "nvfp4", "int4_g32", "int4_g128"]

# For the worst row, by the format of the intermediate, which the reference does not round.
TOLERANCE = {None: 1e-2, "fp8": 6e-2, "fp8_row": 6e-2, "mxfp8": 6e-2, "nvfp4": 0.16}


def expected_rows(
    rows, gate_up, down, groups, format, activation=SWIGLU, gate_up_bias=None, down_bias=None, weights=None
):
    """Rows in no group are sevens."""
    rows = rounded(widened(rows), format) if isinstance(rows, torch.Tensor) else widened(rows)
    out = torch.full_like(rows, 7.0)
    for group, span in enumerate(spans(groups)):
        preactivation = rows[span] @ widened(gate_up[group]).T + (
            0 if gate_up_bias is None else gate_up_bias[group]
        )
        weight = 1 if weights is None else weights[span, None]
        intermediate = weight * _reference.activate(preactivation, activation)
        out[span] = intermediate @ widened(down[group]).T + (
            0 if down_bias is None else weight * down_bias[group]
        )
    return out


def check_experts(gate_up, down, device, entering, *, given=None, dtype=torch.bfloat16, hint=None, **options):
    groups = make_groups([150, 0, 7], device, gap=5, expected_rows=hint)
    rows = uneven(torch.randn(175, down.shape[1], device=device)).to(dtype)
    rows[155:165] = torch.nan
    extras = {
        "gate_up_bias": torch.randn(3, gate_up.shape[1], device=device),
        "down_bias": 0.1 * torch.randn(3, down.shape[1], device=device).to(dtype),
        "weights": torch.randn(175, device=device).sign() * (0.5 + torch.rand(175, device=device)),
    }
    activation = options.pop("activation", SWIGLU)
    for chosen in ({}, extras):
        out = torch.full_like(rows, 7.0)
        ty.experts(
            rows, *(given or (gate_up, down)), groups, out=out, activation=activation, **chosen, **options
        )
        right = expected_rows(rows, gate_up, down, groups, entering, activation, **chosen)
        assert (
            (TOLERANCE[entering] / 4 if entering else 0) < worst_row_error(out, right) < TOLERANCE[entering]
        )


@pytest.mark.portable_too
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_every_activation(activation, format, device):
    check_experts(
        *make_weights(format, device, gated=activation.gated),
        device,
        default_row_format(format),
        activation=activation,
    )


@pytest.mark.portable_too
@pytest.mark.memcheck
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("hidden", "inner"), [(704, 320), (352, 160), (256, 200), (200, 136), (134, 70)])
def test_gate_may_end_inside_a_block_of_scales(hidden, inner, format, device):
    weights = make_weights(format, device, hidden=hidden, inner=inner, dtype=torch.float16)
    for interleaved, hint in ((False, 1), (True, 500)):
        activation = ty.Activation("swiglu", interleaved=interleaved)
        check_experts(
            *weights,
            device,
            default_row_format(format),
            activation=activation,
            dtype=torch.float16,
            hint=hint,
        )


@pytest.mark.portable_too
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("reverse", [False, True])
def test_gate_and_up_may_be_apart(reverse, format, device):
    halves = uneven(random_weight(6, 192, 256, device))
    both = quantize_weights(halves, format)
    gate, up = (both[3:], both[:3]) if reverse else (both[:3], both[3:])
    down = ty.quantize(random_weight(3, 256, 192, device), format)
    check_experts(
        torch.cat([widened(gate), widened(up)], 1),
        down,
        device,
        default_row_format(format),
        given=((gate, up), down),
    )


@pytest.mark.portable_too
@pytest.mark.memcheck
@pytest.mark.parametrize("weights", [None, *FORMATS])
@pytest.mark.parametrize("format", ["fp8", "fp8_row", "mxfp8", "nvfp4"])
def test_format_is_that_of_the_rows_entering_each_gemm(format, weights, device):
    given = make_weights(weights, device)
    used = [ty.quantize(w, "fp8_block") for w in given] if format == "fp8" and weights is None else given
    check_experts(*used, device, format, given=given, format=format)


def test_plain_weights_in_any_layout_can_be_quantised_on_the_fly(device):
    gate_up, down = make_weights(None, device)
    used = [ty.quantize(w, "fp8_block") for w in (gate_up, down)]
    check_experts(*used, device, "fp8", given=(gate_up.chunk(2, 1), down.mT.contiguous().mT), format="fp8")


@pytest.mark.parametrize("format", FORMATS)
def test_activation_may_be_a_callable(format, device):
    weights, groups = make_weights(format, device), make_groups([9, 60, 1], device)
    rows = torch.randn(70, 384, device=device).bfloat16()
    out = ty.experts(
        rows, *weights, groups, activation=lambda preactivation: _reference.activate(preactivation, SWIGLU)
    )
    assert (
        worst_row_error(out, expected_rows(rows, *weights, groups, default_row_format(format)))
        < TOLERANCE[default_row_format(format)]
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_quantised_rows_give_bfloat16(dtype, device):
    weights, groups = make_weights(None, device, dtype=dtype), make_groups([9, 60, 1], device)
    rows = ty.quantize(torch.randn(70, 384, device=device), "nvfp4")
    out = ty.experts(rows, *weights, groups)
    assert out.dtype == torch.bfloat16
    assert worst_row_error(out, expected_rows(rows, *weights, groups, None)) < TOLERANCE[None]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("weights", "format"),
    [
        ("fp8_block", None),
        ("mxfp4", None),
        ("nvfp4", "fp8"),
        (None, "fp8"),
        ("fp8_row", None),
        ("int4_g128", None),
        ("mxfp4", "fp8_row"),
    ],
)
def test_layer_on_one_rank_or_several(weights, format, dtype, device):
    gate_up, down = make_weights(weights, device, experts=4, dtype=dtype)
    batches = [random_batch(count, 4, 2, 384, device, dtype) for count in (200, 0, 3, 40, 1)]

    def body(ex):
        own = slice(ex.rank, ex.rank + 1)
        return ty.moe(*batches[ex.rank], gate_up[own], down[own], exchange=ex, format=format)

    arguments = {"num_experts": 4, "top_k": 2, "hidden": 384, "max_tokens": 200}
    whole = Batch(*map(torch.cat, zip(*batches, strict=True)))
    right = _reference.moe(whole.x.double(), *whole[1:], widened(gate_up), widened(down), activation=SWIGLU)
    for out in (
        ty.moe(*whole, gate_up, down, format=format),
        torch.cat(on_exchanges(5, device, body, **arguments)),
    ):
        assert out.dtype == dtype
        assert worst_row_error(out, right) < (
            0.015 if not (format or default_row_format(weights)) else 0.11 if weights is None else 0.08
        )


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("format", FORMATS)
def test_bad_token_affects_only_its_own_result(format, value, device):
    weights, batch = make_weights(format, device), random_batch(40, 3, 2, 384, device)
    clean = ty.moe(*batch, *weights)
    batch.x[17, 5] = value
    spoiled = ty.moe(*batch, *weights)
    assert not spoiled[17].isfinite().any()
    spoiled[17] = clean[17]
    assert_same(spoiled, clean)


@pytest.mark.parametrize("format", FORMATS)
def test_rows_of_zeros_give_zeros(format, device):
    out = ty.experts(
        torch.zeros(30, 384, device=device).bfloat16(),
        *make_weights(format, device),
        make_groups([1, 9, 20], device),
    )
    assert not out.any()


@pytest.mark.gpu
@pytest.mark.portable_too
@pytest.mark.parametrize("format", FORMATS)
def test_graph_follows_new_counts_and_weights_and_keeps_each_rows_bits(format, device):
    weights, groups = make_weights(format, device), make_groups([300, 300, 300], device)
    rows = torch.randn(900, 384, device=device).bfloat16()
    out = torch.zeros_like(rows)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ty.experts(rows, *weights, groups, out=out)
    fresh = make_weights(format, device)
    for old, new in zip(weights, fresh, strict=True):
        for name in ("data", "scales", "outer_scale", "zero_points"):
            if getattr(old, name) is not None:
                getattr(old, name).copy_(getattr(new, name))
    right = ty.experts(rows, *fresh, groups)
    groups.counts.copy_(torch.tensor([1, 0, 131]))
    graph.replay()
    right[1:600] = right[731:] = 0
    assert_same(out, right)


@pytest.mark.gpu
@pytest.mark.parametrize("format", [None, "fp8_block", "mxfp4"])
def test_large_experts_have_the_same_bits_however_their_tiles_are_shared_out(format, device):
    """With this much work, blocks claim their tiles as they come free. A small hint has them dealt in turn."""
    weights = make_weights(format, device, experts=8, hidden=4096, inner=2048)
    counts = [3000, 0, 1, 5111, 700, 129, 2560, 4499]
    rows = torch.randn(sum(counts), 4096, device=device).bfloat16()
    dealt = ty.experts(rows, *weights, make_groups(counts, device, expected_rows=90))
    groups = make_groups(counts, device)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        claimed = ty.experts(rows, *weights, groups)
    for _ in range(2):
        claimed.zero_()
        graph.replay()
        assert_same(claimed, dealt)
    assert (
        worst_row_error(claimed, expected_rows(rows, *weights, groups, default_row_format(format)))
        < TOLERANCE[default_row_format(format)]
    )


def test_bad_arguments_are_named(device):
    gate_up, down = make_weights("mxfp4", device)
    plain = random_weight(3, 256, 384, device)
    batch = random_batch(4, 3, 2, 384, device)
    with pytest.raises(ValueError, match="'logfmt', but rows must be"):
        ty.moe(*batch, gate_up, down, format="logfmt")
    with pytest.raises(ValueError, match=r"format None and gate_up\[1\] has 'mxfp4'"):
        ty.moe(*batch, (plain, ty.quantize(plain, "mxfp4")), down)
    with pytest.raises(ValueError, match=r"gate_up has shape \[3, 256, 384\], but must be .* inner=512"):
        ty.moe(*batch, ty.quantize(plain, "mxfp4"), down)


@pytest.mark.gpu
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("weights", "format"),
    [
        ("plain", None),
        ("transposed", None),
        ("fp8_block", "fp8"),
        ("mxfp4", None),
        ("mxfp4", "fp8"),
        ("nvfp4", "fp8"),
    ],
)
def test_experts_are_two_kernels(weights, format, interleaved, device):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("Only Hopper's kernels fuse every step.")
    stacks = [random_weight(2, 512, 256, device), random_weight(2, 256, 256, device)]
    if weights != "plain":
        stacks = [
            w.mT.contiguous().mT if weights == "transposed" else ty.quantize(w, weights) for w in stacks
        ]
    rows, groups = torch.randn(50, 256, device=device).bfloat16(), make_groups([20, 30], device)
    rows = ty.quantize(rows, format) if format else rows
    options = {
        "activation": ty.Activation("gpt_oss", interleaved=interleaved),
        "gate_up_bias": torch.randn(2, 512, device=device),
        "down_bias": torch.randn(2, 256, device=device),
        "weights": torch.rand(50, device=device),
    }
    torch.cuda.synchronize()
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True
    ) as profile:
        ty.experts(rows, *stacks, groups, format=format, **options)
        torch.cuda.synchronize()
    kernels = [event.name for event in profile.events() if "tokenyard" in event.name]
    # Hopper cannot multiply FP8 by 4 bits, so such rows are widened first.
    widened = format is not None and weights != "fp8_block"
    assert ["grouped_gemm" in name for name in kernels] == [False] * widened + [True, True]
