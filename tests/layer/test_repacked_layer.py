"""The layer with repacked weights, at every batch size and beside the rest of the package."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tokenyard as ty
from support.graphs import captured
from support.plain import (
    ACTIVATIONS,
    REPACKINGS,
    TOLERANCE,
    Batch,
    assert_layer,
    assert_same,
    make_weights,
    random_batch,
    widened,
)
from support.ranks import on_exchanges
from tokenyard._reference import worst_row_error
from tokenyard.models import MODELS

each_layout = pytest.mark.parametrize(("format", "rows_format"), REPACKINGS)
SWIGLU = ty.Activation("swiglu")


def repacked(weights, rows_format=None):
    return [ty.repack(w, rows_format) for w in weights]


@pytest.mark.memcheck
@pytest.mark.portable_too
@each_layout
def test_any_layer_matches_the_reference(format, rows_format, device):
    @settings(max_examples=3 if device == "cpu" else 25)
    @given(
        tokens=st.sampled_from([1, 2, 3, 8, 40, 300]),
        top_k=st.sampled_from([1, 4, 7]),
        experts=st.sampled_from([1, 3, 20]),
        hidden=st.sampled_from([64, 192, 1088]),
        inner=st.sampled_from([64, 320, 512]),
        activation=st.sampled_from(ACTIVATIONS),
        dtype=st.sampled_from([torch.bfloat16, torch.float16]),
        asked=st.sampled_from([None] if rows_format else [None, None, "fp8", "fp8_row"]),
        biased=st.booleans(),
    )
    def run(tokens, top_k, experts, hidden, inner, activation, dtype, asked, biased):
        weights = make_weights(format, device, experts, hidden, inner, gated=activation.gated, dtype=dtype)
        # Ids repeat, some are unused, and no tensor is dense.
        ids = torch.randint(-1, experts, (top_k, tokens), device=device).T
        x = (2 * torch.randn(tokens, hidden + 8, device=device)).to(dtype)[:, 8:]
        batch = Batch(x, ids, torch.rand(tokens, 2 * top_k, device=device)[:, ::2])
        biases = {
            "gate_up_bias": torch.randn(weights[0].shape[:2], device=device),
            "down_bias": torch.randn(experts, hidden, device=device).to(dtype),
        }
        biases = biases if biased else {}
        layer = repacked(weights, rows_format)
        found = ty.moe(*batch, *layer, activation=activation, format=asked, **biases)
        assert_layer(found, batch, *weights, activation, asked or rows_format, **biases)
        assert_same(ty.moe(*batch, *layer, activation=activation, format=asked, **biases), found)

    run()


@each_layout
@pytest.mark.parametrize("tokens", [2, 500])
def test_gate_and_up_may_be_repacked_apart(tokens, format, rows_format, device):
    both, down = make_weights(format, device, 6, 128, 192, gated=False)
    batch = random_batch(tokens, 3, 2, 128, device)
    gate, up, down_repacked = repacked([both[3:], both[:3], down[:3]], rows_format)
    gate_up = torch.cat([widened(both[3:]), widened(both[:3])], 1)
    assert_layer(ty.moe(*batch, (gate, up), down_repacked), batch, gate_up, down[:3], SWIGLU, rows_format)
    with pytest.raises(ValueError, match="not repacked alike"):
        ty.moe(*batch, (gate, both[:3]), down_repacked)


@pytest.mark.parametrize("tokens", [1, 30, 900])
@pytest.mark.parametrize("tuned", [0, 1])
@pytest.mark.parametrize(
    ("rows_format", "other"),
    [("fp8", "stored"), ("fp8", "repacked"), ("fp8", "fp8_block"), ("fp8_row", "repacked")],
)
def test_only_one_gemm_may_have_the_layout_for_fp8(rows_format, other, tuned, tokens, device):
    weights = list(make_weights("fp8_block" if other == "fp8_block" else "mxfp4", device, 3, 256, 384))
    weights[tuned] = make_weights("mxfp4", device, 3, 256, 384)[tuned]
    layer = repacked(weights) if other == "repacked" else list(weights)
    layer[tuned] = ty.repack(weights[tuned], rows_format)
    batch = random_batch(tokens, 3, 2, 256, device)
    assert_layer(ty.moe(*batch, *layer, format=rows_format), batch, *weights, SWIGLU, rows_format)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("tokens", [1, 50])
def test_inner_may_end_inside_a_panel(tokens, interleaved, device):
    """Then only gate_up is repacked."""
    weights = make_weights("mxfp4", device, 3, 128, 96)
    batch, activation = (
        random_batch(tokens, 3, 2, 128, device),
        ty.Activation("gpt_oss", interleaved=interleaved),
    )
    assert_layer(ty.moe(*batch, *repacked(weights), activation=activation), batch, *weights, activation, None)


@pytest.mark.gpu
@pytest.mark.parametrize("rows_format", [None, "fp8_row"])
@pytest.mark.parametrize(("name", "format"), [("gpt-oss-20b", "mxfp4"), ("deepseek-v3", "int4_g128")])
def test_real_model_decodes_and_prefills(name, format, rows_format, device):
    model = MODELS[name]
    weights = make_weights(format, device, 4, model.hidden, model.inner)
    layer = repacked(weights, rows_format)
    for tokens in (1, 4, 16, 300):
        batch = random_batch(tokens, model.experts, model.top_k, model.hidden, device)
        batch = batch._replace(ids=batch.ids % 4)
        found = ty.moe(*batch, *layer, activation=model.activation)
        assert_layer(found, batch, *weights, model.activation, rows_format)


@pytest.mark.gpu
@each_layout
def test_invariant_call_gives_a_token_the_same_bits_in_any_batch(format, rows_format, device):
    layer = repacked(make_weights(format, device, 5, 1088, 384), rows_format)
    batch = random_batch(700, 5, 3, 1088, device)
    whole = ty.moe(*batch, *layer, invariant=True)
    for tokens in (1, 150):
        assert_same(ty.moe(*(tensor[:tokens] for tensor in batch), *layer, invariant=True), whole[:tokens])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 50])
def test_captured_graph_sees_an_update(tokens, device):
    layer, new = repacked(make_weights("nvfp4", device)), make_weights("nvfp4", device)
    batch = random_batch(tokens, 3, 2, 384, device)
    ty.moe(*batch, *layer)
    graph, out = captured(lambda: ty.moe(*batch, *layer))
    for old, w in zip(layer, new, strict=True):
        old.copy_(w)
    graph.replay()
    assert_layer(out, batch, *new, SWIGLU, None)


@pytest.mark.parametrize("rows_format", [None, "fp8_row", "fp8"])
def test_shared_expert_gradients_and_compilation_work_as_with_stored_weights(rows_format, device):
    weights = make_weights("mxfp4", device)
    batch = random_batch(9, 3, 2, 384, device)

    def run(gate_up, down, wrap=lambda function: function):
        x = batch.x.clone().requires_grad_()
        out = wrap(ty.moe)(x, *batch[1:], gate_up, down, shared=(gate_up[0], down[0]), format=rows_format)
        return out.detach(), *torch.autograd.grad(out, x, torch.ones_like(out))

    layer = repacked(weights, rows_format)
    found = run(*layer)
    compiled = run(*layer, lambda function: torch.compile(function, fullgraph=True, backend="aot_eager"))
    for ours, theirs, expected in zip(found, compiled, run(*weights), strict=True):
        assert_same(theirs, ours)
        # These round their intermediates after sums in FP8 and in 16 bits, and so at times to other values.
        assert worst_row_error(ours, expected.double()) < (
            0.03 if rows_format == "fp8" else TOLERANCE[ours.dtype]
        )


@pytest.mark.parametrize(
    ("format", "rows_format"), [("nvfp4", None), ("int4_g128", "fp8_row"), ("mxfp4", "fp8")]
)
def test_repacked_experts_serve_an_exchange_and_move_in_a_rebalance(format, rows_format, device):
    weights = make_weights(format, device, 6, 128, 64)
    batch = random_batch(20, 6, 2, 128, device)

    def body(ex):
        layer = repacked([w[ex.local_experts] for w in weights], rows_format)
        assert_layer(ty.moe(*batch, *layer, exchange=ex), batch, *weights, SWIGLU, rows_format)
        ex.rebalance([[5, 0], [1, 2, 3, 4]], layer)
        assert_layer(ty.moe(*batch, *layer, exchange=ex), batch, *weights, SWIGLU, rows_format)

    on_exchanges(2, device, body, own_streams=False, num_experts=6, top_k=2, hidden=128, max_tokens=20)


def test_rebalance_refuses_ranks_whose_layouts_differ(device):
    weights = make_weights("mxfp4", device, 2, 128, 64)

    def body(ex):
        layer = repacked([w[ex.local_experts] for w in weights], "fp8_row" if ex.rank else None)
        with pytest.raises(ValueError, match="order_and_types_of_weights"):
            ex.rebalance([[1], [0]], layer)

    on_exchanges(2, device, body, own_streams=False, num_experts=2, top_k=2, hidden=128, max_tokens=20)
