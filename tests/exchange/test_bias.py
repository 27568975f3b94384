"""The biases of a combine."""

import pytest
import torch

import tokenyard as ty
from support.plain import assert_same, echoed, exact_batch, random_batch, value_types
from support.ranks import on_exchanges
from tokenyard._ops.combine import Combine
from tokenyard._ops.dispatch import Dispatch, DispatchOptions
from tokenyard._ops.endpoint import ExchangeArgs
from tokenyard._ops.operands import Operand
from tokenyard._ops.plan import Sizes

EXPERTS, TOP_K, TOKENS = 6, 4, (33, 0, 20)
SHAPE = {"num_experts": EXPERTS, "top_k": TOP_K, "max_tokens": 40}
WAYS = {
    "whole": lambda ex, *given, **named: ex.combine(*given, **named),
    "split": lambda ex, *given, **named: ex.start_combine(*given, **named).finish(),
}


def summed(batch, biases, rank, size):
    """From the biases, in float32: this rank's rounded share, and then the others' in turn."""
    x, ids = batch.x.cpu(), batch.ids.cpu()
    total = sum(bias.cpu().float() for bias in biases)
    for owner in sorted(range(size), key=lambda owner: owner != rank):
        slots = (ids // (EXPERTS // size) == owner).sum(1, keepdim=True)
        total = total + (x.float() * slots).to(x.dtype).float()
    return total.to(x.dtype)


def make_biases(batch, count):
    """A pair is huge in some columns, where it cancels only if it is added first."""
    biases = [torch.randn_like(batch.x) for _ in range(count)]
    if count == 2:
        biases[0][:, ::3], biases[1][:, ::3] = 2.0**15, -(2.0**15)
        batch.x[:, ::3] *= 2.0**-6
    return biases


@pytest.mark.portable_too
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(("hidden", "strided"), [(2600, False), (2600, True), (13, False)])
def test_sum_starts_from_the_biases_and_is_rounded_once(count, hidden, strided, device):
    for dtype in (torch.bfloat16, torch.float16):
        batches = [random_batch(tokens, EXPERTS, TOP_K, hidden, device, dtype) for tokens in TOKENS]
        batches[0].ids[0], batches[0].ids[1], batches[0].ids[2] = -1, 0, 5
        biases = [make_biases(batch, count) for batch in batches]
        if strided:
            biases = [[*own[:-1], own[-1].T.contiguous().T] for own in biases]
        outs = [[own[-1].clone() for _ in WAYS] for own in biases]

        def body(ex, batches=batches, biases=biases, outs=outs):
            got, own = ex.dispatch(*batches[ex.rank]), biases[ex.rank]
            for way, out in zip(WAYS.values(), outs[ex.rank], strict=True):
                way(ex, got.rows, got.route, bias=(own[0], out) if count == 2 else out, out=out)
            bias = tuple(own) if count == 2 else own[0]
            return [way(ex, got.rows, got.route, bias=bias) for way in WAYS.values()] + outs[ex.rank]

        for rank, found in enumerate(on_exchanges(3, device, body, hidden=hidden, **SHAPE)):
            for out in found:
                assert_same(out.cpu(), summed(batches[rank], biases[rank], rank, 3))


@pytest.mark.parametrize(
    "how", [{"invariant": True}, {"in_flight": 2}, {"format": "fp8"}, {"format": "logfmt"}], ids=str
)
def test_biases_are_added_in_every_kind_of_combine(how, device):
    """The rows are powers of two, which compression keeps closely. Ranks 0 and 2 are on one host, on the CPU."""
    batches = [exact_batch(tokens, EXPERTS, TOP_K, 1160, device) for tokens in TOKENS]
    batches = [batch._replace(x=batch.x.sign()) for batch in batches]
    biases = [tuple(torch.randint_like(batch.x, -40, 40) for _ in range(2)) for batch in batches]
    options = dict(how)
    format = options.pop("format", None)

    def body(ex):
        got = ex.dispatch(*batches[ex.rank])
        named = {"weights": got.weights, "format": format, "bias": biases[ex.rank]}
        return [way(ex, got.rows, got.route, **named) for way in WAYS.values()]

    for hosts in (None, "aba") if device == "cpu" else (None,):
        results = on_exchanges(3, device, body, hosts=hosts, hidden=1160, **SHAPE, **options)
        for batch, (first, second), outs in zip(batches, biases, results, strict=True):
            for out in outs:
                torch.testing.assert_close(
                    out, echoed(batch) + first + second, rtol=0, atol=0.25 if format else 0
                )


def test_rank_that_owns_every_expert_adds_them_too(device):
    local = ExchangeArgs(Sizes(0, 1, EXPERTS, EXPERTS, TOP_K, 9, 1, False), None)
    for dtype in value_types(device):
        batch = random_batch(9, EXPERTS, TOP_K, 72, device, dtype)
        biases = make_biases(batch, 2)
        dispatch = Dispatch(Operand(batch.x), batch.ids, batch.weights, None, DispatchOptions(), local, None)
        got = dispatch.received(dispatch.apply())
        out, _ = Combine(got.rows.data, got.plan, None, None, None, local, None, *biases).apply()
        assert_same(out.cpu(), summed(batch, biases, 0, 1))


def test_bias_is_free_once_the_start_returns_unless_it_is_out(device):
    batch = exact_batch(9, EXPERTS, TOP_K, 72, device)
    bias, out = torch.ones_like(batch.x), torch.zeros_like(batch.x)
    with ty.Exchange(None, hidden=72, device=device, **SHAPE) as ex:
        got = ex.dispatch(*batch)
        pending = ex.start_combine(got.rows, got.route, bias=(bias, out), out=out)
        bias.fill_(50)
        out.fill_(2)
        assert_same(pending.finish(), echoed(batch, weighted=False) + 3)


@pytest.mark.parametrize("way", [*WAYS, "in place", "compiled"])
@pytest.mark.parametrize("rows_too", [False, True])
def test_each_bias_gets_the_gradient_of_the_result(way, rows_too, device):
    batch = exact_batch(9, EXPERTS, TOP_K, 72, device)
    x = batch.x.clone().requires_grad_(rows_too)
    first, second = (torch.ones_like(x, requires_grad=True) for _ in range(2))
    grad = torch.randint_like(x, -3, 4)

    def layer(x, first, second):
        got, doubled = ex.dispatch(x, batch.ids), second * 2
        out = doubled if way in ("in place", "compiled") else None
        return WAYS.get(way, WAYS["whole"])(ex, got.rows, got.route, bias=(first, doubled), out=out)

    with ty.Exchange(None, hidden=72, device=device, **SHAPE) as ex:
        run = torch.compile(layer, fullgraph=True, backend="aot_eager") if way == "compiled" else layer
        out = run(x, first, second)
        out.backward(grad)
    assert_same(out.detach(), echoed(batch, weighted=False) + 3)
    assert_same((first.grad, second.grad), (grad, 2 * grad))
    assert_same(x.grad, echoed(batch._replace(x=grad), weighted=False) if rows_too else None)


@pytest.mark.parametrize("way", WAYS)
def test_gradient_of_a_bias_alone_needs_no_peer(way, device):
    batches = [exact_batch(9, EXPERTS, TOP_K, 72, device) for _ in range(2)]
    bias = torch.ones_like(batches[0].x, requires_grad=True)

    def body(ex):
        got = ex.dispatch(*batches[ex.rank])
        return WAYS[way](ex, got.rows, got.route, bias=None if ex.rank else bias)

    out, other = on_exchanges(2, device, body, hidden=72, **SHAPE)
    out.backward(batches[0].x)
    assert_same(bias.grad, batches[0].x)
    assert not other.requires_grad


@pytest.mark.parametrize("way", WAYS)
def test_bad_bias_is_refused_before_anything_is_sent(way, device):
    batch = exact_batch(9, EXPERTS, TOP_K, 72, device)
    wide = torch.zeros(10, 72, dtype=batch.x.dtype, device=device)
    bad = [
        ({"bias": wide}, ValueError, "bias has shape"),
        ({"bias": batch.x.half()}, TypeError, "bias is float16"),
        ({"bias": 1.0}, TypeError, "bias is a float"),
        ({"bias": (batch.x,) * 3}, ValueError, "bias has 3 items"),
        ({"bias": wide[1:], "out": wide[:9]}, ValueError, "out overlaps a bias"),
    ]
    with ty.Exchange(None, hidden=72, device=device, **SHAPE) as ex:
        got = ex.dispatch(*batch)
        for named, error, message in bad:
            with pytest.raises(error, match=message):
                WAYS[way](ex, got.rows, got.route, **named)
        assert_same(ex.combine(got.rows, got.route, bias=(None, wide[1:])), echoed(batch, weighted=False))
