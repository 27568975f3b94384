"""The layer's gradients, row by row against plain PyTorch in float64."""

import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tokenyard as ty
from support.plain import (
    ACTIVATIONS,
    assert_same,
    exact_batch,
    make_groups,
    quantize_weights,
    random_weight,
    spans,
    value_types,
)
from support.ranks import on_exchanges
from support.training import SWIGLU, WAYS, Case, assert_gradient_close, whole_layer
from tokenyard import _reference

FP8_TOLERANCE = 0.2


def alone(case, layer=whole_layer):
    return [case.step(layer, None, case.leaves(0))]


@pytest.mark.parametrize("layer", WAYS)
@pytest.mark.parametrize(("tokens", "experts"), [([0, 30, 700, 0], 10), ([9] * 5, 2), ([0, 0], 4), ([50], 3)])
def test_ranks_without_tokens_or_experts_take_part_in_backward(layer, tokens, experts, device):
    for dtype in value_types(device):
        case = Case(tokens, experts, device, dtype, biases=True)
        case.assert_right(case.on_ranks(layer))


@pytest.mark.parametrize("layer", WAYS)
@pytest.mark.parametrize(
    "frozen",
    [("x", "topk_weights"), ("gate_up", "down"), ("x", "topk_weights", "gate_up", "down"), ("x", "gate_up")],
    ids="+".join,
)
def test_rank_with_frozen_inputs_still_serves_its_peers(layer, frozen, device):
    case = Case([20, 30, 0], 6, device)
    found = case.on_ranks(layer, {1: frozen, 2: frozen})
    assert [set(case.values) - set(rank) for rank in found] == [set(), set(frozen), set(frozen)]
    case.assert_right(found)


@pytest.mark.parametrize("layer", WAYS)
def test_results_need_no_gradient_if_no_rank_does(layer, device):
    case = Case([5, 6], 4, device)
    inputs = [{"ids": case.share("x", case.ids, r), **case.leaves(r, case.values)} for r in range(2)]
    outs = on_exchanges(2, device, lambda ex: layer(ex, **inputs[ex.rank]), **case.sizes)
    assert not any(out.requires_grad for out in outs)


@pytest.mark.parametrize("layer", WAYS)
@pytest.mark.parametrize("invariant", [False, True])
def test_two_runs_give_the_same_bits(layer, invariant, device):
    case = Case([300, 40, 500], 7, device, top_k=3, biases=True)
    first = case.on_ranks(layer, invariant=invariant)
    case.assert_right(first)
    assert_same(case.on_ranks(layer, own_streams=True, invariant=invariant), first)


@pytest.mark.parametrize("format", [None, "fp8"])
def test_result_has_the_bits_that_it_has_without_autograd(format, device):
    case = Case([300], 5, device, hidden=256, inner=128, biases=True)
    layer = functools.partial(whole_layer, format=format)
    with torch.no_grad():
        expected = layer(None, ids=case.ids, **case.values)
    assert_same(alone(case, layer)[0]["out"], expected)


@pytest.mark.memcheck
@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize(("size", "top_k"), [(1, 3), (3, 5), (4, 2), (2, 64)])
def test_gradient_of_each_top_k_weight_arrives_bit_for_bit(size, top_k, invariant, device):
    batches = [exact_batch(20 + rank, 7, top_k, 8, device, unused=0.3) for rank in range(size)]
    # Any bits at all, with NaNs, negative zeros and subnormal numbers, which a sum would change.
    bits = [
        torch.randint(-(2**31), 2**31, batch.ids.shape, dtype=torch.int32, device=device) for batch in batches
    ]
    for some in bits:
        some[:3] = torch.tensor([[-(2**31)], [1], [0x7FA00001]])

    def body(ex):
        x, ids, _ = batches[ex.rank]
        x, weights = x.requires_grad_(), bits[ex.rank].view(torch.float32).requires_grad_()
        got = ex.dispatch(x, ids, weights)
        return torch.autograd.grad(
            (got.rows, got.weights), (x, weights), (got.rows.detach(), got.weights.detach())
        )

    sizes = {"num_experts": 7, "top_k": top_k, "hidden": 8, "max_tokens": 30}
    found = on_exchanges(size, device, body, False, invariant=invariant, **sizes)
    for (x, ids, _), sent, (grad_x, grad_weights) in zip(batches, bits, found, strict=True):
        assert_same(grad_weights.view(torch.int32), sent.masked_fill(ids < 0, 0))
        assert_same(grad_x, x.detach() * (ids >= 0).sum(1, keepdim=True).to(x))


def test_dropped_slots_have_no_gradient(device):
    x = torch.ones(6, 8, device=device, dtype=torch.bfloat16, requires_grad=True)
    weights = torch.full((6, 1), 3.0, device=device, requires_grad=True)
    with ty.Exchange(
        None, num_experts=1, top_k=1, hidden=8, max_tokens=6, device=device, on_overflow="drop"
    ) as ex:
        got = ex.dispatch(x, torch.zeros(6, 1, dtype=torch.int32, device=device), weights, capacity=4)
        ex.combine(got.rows, got.route, weights=got.weights).sum().backward()
    assert x.grad[:, 0].tolist() == [3, 3, 3, 3, 0, 0]
    assert weights.grad[:, 0].tolist() == [8, 8, 8, 8, 0, 0]


def test_pending_calls_go_backward_in_step_whatever_order_they_finish_in(device):
    batches = [[exact_batch(10, 4, 2, 8, device, unused=0) for _ in range(3)] for _ in range(2)]

    def body(ex):
        xs = [batch.x.requires_grad_() for batch in batches[ex.rank]]
        order = [0, 1, 2] if ex.rank else [2, 0, 1]
        sent = [ex.start_dispatch(*batch) for batch in batches[ex.rank]]
        got = {index: sent[index].finish() for index in order}
        ys = [got[index].rows.clone() for index in range(3)]
        back = [ex.start_combine(ys[i], got[i].route, weights=got[i].weights) for i in range(3)]
        for y in ys:
            y.detach().fill_(torch.nan)
        return torch.autograd.grad(
            [back[index].finish() for index in order], xs, [xs[i].detach() for i in order]
        )

    sizes = {"num_experts": 4, "top_k": 2, "hidden": 8, "max_tokens": 10}
    for own, grads in zip(batches, on_exchanges(2, device, body, False, in_flight=3, **sizes), strict=True):
        for (x, _, weights), grad in zip(own, grads, strict=True):
            assert_same(grad, x.detach() * weights.sum(1, keepdim=True).to(x))


def test_route_serves_many_steps(device):
    batches = [exact_batch(10, 4, 2, 8, device, unused=0) for _ in range(2)]

    def body(ex):
        x, ids, _ = batches[ex.rank]
        route = ex.dispatch(x, ids).route
        x.requires_grad_()
        for _ in range(3):
            ex.combine(ex.dispatch(x * x, route=route).rows, route).sum().backward()
        return x.grad

    grads = on_exchanges(2, device, body, False, num_experts=4, top_k=2, hidden=8, max_tokens=10)
    for batch, grad in zip(batches, grads, strict=True):
        torch.testing.assert_close(grad, 12 * batch.x.detach())


@pytest.mark.portable_too
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_derivative_of_every_activation(activation, device):
    case = Case([300], 3, device, activation=activation, biases=True)
    # The preactivation is exact, so that rounding moves nothing across a kink.
    for name, steps in (("x", 1), ("gate_up", 8), ("gate_up_bias", 8)):
        case.values[name] = (case.values[name] * steps).round() / steps
    case.assert_right(alone(case))


@pytest.mark.portable_too
@pytest.mark.memcheck
@pytest.mark.parametrize("layout", ["plain", "transposed", "pair", "reversed pair", "odd widths", "strided"])
@pytest.mark.parametrize("tokens", [0, 3, 400])
def test_backward_takes_any_layout(tokens, layout, device):
    widths = {"hidden": 67, "inner": 21} if layout == "odd widths" else {"hidden": 200, "inner": 136}
    case = Case([tokens], 5, device, biases=True, **widths)

    def layer(ex, x, gate_up, down, **rest):
        if layout == "transposed":
            gate_up, down = (w.mT.contiguous().mT for w in (gate_up, down))
        elif layout == "pair":
            gate_up = gate_up.chunk(2, 1)
        elif layout == "reversed pair":
            gate_up = gate_up.roll(136, 1).chunk(2, 1)[::-1]
        elif layout == "strided":
            x, down = (t.repeat_interleave(2, -1)[..., ::2] for t in (x, down))
        return whole_layer(ex, x, gate_up=gate_up, down=down, **rest)

    case.assert_right(alone(case, layer))


@pytest.mark.portable_too
@given(
    tokens=st.lists(st.integers(0, 300), min_size=1, max_size=3),
    experts=st.integers(4, 9),
    top_k=st.integers(1, 4),
    hidden=st.integers(32, 300),
    inner=st.sampled_from([40, 64, 77, 128, 200]),
    layer=st.sampled_from(WAYS),
)
def test_gradients_of_any_shape(tokens, experts, top_k, hidden, inner, layer, device):
    torch.manual_seed(hidden)
    case = Case(tokens, experts, device, torch.float16, hidden, inner, top_k)
    case.assert_right(case.on_ranks(layer), 1e-2)


@pytest.mark.parametrize("layer", WAYS[:3])
@pytest.mark.parametrize("pair", [False, True])
def test_callable_activation_and_its_own_parameter_get_gradients(layer, pair, device):
    case = Case([40, 0, 25], 4, device, biases=True)
    scales = [torch.ones((), device=device, requires_grad=True) for _ in range(3)]

    def custom(ex, activation, gate_up, **rest):
        def scaled(preactivation):
            return (_reference.activate(preactivation.float(), activation) * scales[ex.rank]).bfloat16()

        return layer(ex, activation=scaled, gate_up=gate_up.chunk(2, 1) if pair else gate_up, **rest)

    found = case.on_ranks(custom)
    case.assert_right(found)
    # Scaling the intermediate is scaling `down`.
    for rank, scale in enumerate(scales):
        terms = found[rank]["down"].float() * case.share("down", case.values["down"], rank)
        assert abs(scale.grad - terms.sum()) < 0.1 * terms.norm()


@pytest.mark.portable_too
@pytest.mark.memcheck
@pytest.mark.parametrize("layer", WAYS[:3])
def test_fp8_training_from_16_bit_weights(layer, device):
    case = Case([300, 0, 200], 4, device, hidden=256, inner=144, biases=True)
    found = case.on_ranks(functools.partial(layer, format="fp8"))
    case.assert_right(found, FP8_TOLERANCE)
    for name in ("x", "gate_up", "down"):
        assert found[0][name].dtype == torch.bfloat16
        assert _reference.worst_gradient_error(found[0][name], case.share(name, case.exact()[name], 0)) > 0.03


@pytest.mark.parametrize("format", ["fp8_block", "fp8_row", "mxfp4", "nvfp4", "int4_g128"])
def test_gradients_pass_straight_through_quantized_weights(format, device):
    case = Case([100, 50], 4, device, hidden=256, inner=128)
    for name in ("gate_up", "down"):
        case.values[name] = quantize_weights(case.values[name], format).dequantize(torch.bfloat16)

    def layer(ex, gate_up, down, **rest):
        return whole_layer(
            ex, gate_up=quantize_weights(gate_up, format), down=quantize_weights(down, format), **rest
        )

    case.assert_right(case.on_ranks(layer), FP8_TOLERANCE if format != "mxfp4" else None)


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize(
    ("there", "back"), [("fp8", None), ("fp8_row", None), ("mxfp8", "fp8"), ("nvfp4", "logfmt")]
)
def test_gradients_pass_straight_through_the_wire(there, back, early, device):
    batches = [exact_batch(10, 4, 2, 64, device, unused=0) for _ in range(2)]

    def body(ex):
        x, ids, weights = batches[ex.rank]
        x.requires_grad_()
        got = ex.dispatch(ty.quantize(x, there) if early else x, ids, weights, format=there)
        out = ex.combine(got.rows.dequantize(torch.bfloat16), got.route, weights=got.weights, format=back)
        return torch.autograd.grad(out, x, x.detach())[0]

    grads = on_exchanges(2, device, body, False, num_experts=4, top_k=2, hidden=64, max_tokens=10)
    for (x, _, weights), grad in zip(batches, grads, strict=True):
        assert_same(grad, x.detach() * weights.sum(1, keepdim=True).to(x))


@pytest.mark.parametrize("last", ["moe", "combine"])
def test_out_takes_the_gradient(last, device):
    def layer(ex, x, ids, topk_weights, **experts):
        out = torch.empty_like(x)
        if last == "moe":
            assert ty.moe(x, ids, topk_weights, exchange=ex, out=out, **experts) is out
        else:
            got = ex.dispatch(x, ids, topk_weights)
            y = ty.experts(got.rows, groups=got.route.groups, **experts)
            assert ex.combine(y, got.route, weights=got.weights, out=out) is out
        return out

    case = Case([20, 30], 4, device)
    case.assert_right(case.on_ranks(layer))


@pytest.mark.memcheck
@pytest.mark.parametrize("into", [False, True])
def test_rows_in_no_group_get_zeros_and_leak_no_nan(into, device):
    groups = make_groups([5, 0, 70], device, gap=3)
    inputs = [
        torch.full((90, 64), torch.nan, device=device, dtype=torch.bfloat16),
        random_weight(3, 80, 64, device),
        random_weight(3, 64, 40, device),
        torch.full((90,), torch.nan, device=device),
        torch.randn(90, 64, device=device).bfloat16(),
    ]
    for span in spans(groups):
        inputs[0][span].normal_()
        inputs[3][span].normal_()
    grad = torch.randn_like(inputs[4])

    rows, gate_up, down, weights, before = exact = [tensor.double().requires_grad_() for tensor in inputs]
    expected = before * into
    for group, span in enumerate(spans(groups)):
        expected[span] = (
            _reference.activate(rows[span] @ gate_up[group].T, SWIGLU) @ down[group].T * weights[span, None]
        )
    expected.backward(grad.double())

    rows, gate_up, down, weights, before = (tensor.requires_grad_() for tensor in inputs)
    out = ty.experts(rows, gate_up, down, groups, weights=weights, out=before.clone() if into else None)
    out.backward(grad)
    assert_gradient_close(out.detach(), expected.detach())
    for found, right in zip(inputs[: 4 + into], exact, strict=False):
        assert_gradient_close(torch.atleast_2d(found.grad), torch.atleast_2d(right.grad), 3e-2)
        assert not found.grad[right.grad == 0].any()


def test_layer_keeps_only_the_tokens_and_the_preactivation(device):
    case = Case([256], 8, device, hidden=512, inner=128, top_k=8)
    leaves, saved = case.leaves(0), {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        whole_layer(None, ids=case.ids, **leaves)
    extra = sum(saved.values()) - sum(leaves[name].nbytes for name in ("x", "gate_up", "down"))
    preactivation = 256 * 8 * 256 * 2
    assert preactivation <= extra < 1.05 * preactivation


def test_gradient_of_a_gradient_is_refused(device):
    case = Case([5], 2, device)
    leaves = case.leaves(0)
    out = whole_layer(None, ids=case.ids, **leaves)
    (grad,) = torch.autograd.grad(out, leaves["x"], case.grad, create_graph=True)
    with pytest.raises(NotImplementedError, match="no gradients of gradients"):
        grad.sum().backward()
