"""Ten thousand random bad calls each give an error that names an argument, and the exchange goes on working."""

import random
import re
import threading
import types

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import tokenyard as ty
from support.bad_calls import EXPERTS, HIDDEN, SHAPE, TOKENS, TOP_K, bad_call, good_calls
from support.plain import assert_same, echoed, exact_batch, random_weight, round_trip
from support.ranks import on_exchanges

# What an error may name besides the call's own arguments.
PARTS = ("starts", "counts", "expected_rows", "data", "scales", "format", "top_k")


def assert_refused(function, good, spoiled):
    def call():
        made = {name: bad() if isinstance(bad, types.FunctionType) else bad for name, bad in spoiled.items()}
        function(**{**good, **made})

    with pytest.raises((ValueError, TypeError)) as refusal:
        call()
    assert re.match(rf"(.*\b)?({'|'.join([*good, *PARTS])})\b.*\.$", str(refusal.value), re.DOTALL), list(
        spoiled
    )
    assert "incompatible function" not in str(refusal.value)


def test_random_bad_calls_are_refused_and_send_nothing(device):
    batches = [exact_batch(TOKENS, EXPERTS, TOP_K, HIDDEN, device) for _ in range(20)]
    foreign = ty.Exchange(None, device=device, **SHAPE).dispatch(*batches[0]).route
    seeded, between = random.Random(0), threading.Barrier(2, timeout=100)

    def refuse(ex, batch, got, training):
        calls = good_calls(ex, batch, got, foreign, training)
        for _ in range(500):
            assert_refused(*bad_call(calls, seeded))

    def body(ex):
        outs = []
        for turn, batch in enumerate(batches):
            got = ex.dispatch(*batch)
            between.wait()
            try:
                if ex.rank == turn % 2:
                    refuse(ex, batch, got, training=turn % 4 > 1)
            except BaseException:
                between.abort()
                raise
            between.wait()
            outs.append(ex.combine(got.rows, got.route, weights=got.weights))
        return outs

    for outs in on_exchanges(2, device, body, **SHAPE):
        for out, batch in zip(outs, batches, strict=True):
            assert_same(out, echoed(batch))


@pytest.mark.parametrize("training", [False, True])
def test_calls_that_get_spoiled_are_good_to_begin_with(training, device):
    batch = exact_batch(TOKENS, EXPERTS, TOP_K, HIDDEN, device)
    with ty.Exchange(None, device=device, **SHAPE) as ex:
        for function, arguments in good_calls(ex, batch, ex.dispatch(*batch), None, training):
            result = function(**{name: argument.good for name, argument in arguments.items()})
            if isinstance(result, ty.Pending):
                result.finish()
        assert_same(round_trip(ex, batch)[1], echoed(batch))


@pytest.mark.parametrize("first", [0, 1])
def test_tensor_that_only_wraps_another_is_refused_unless_autograd_unwraps_it(first, device):
    x, ids, weights = (tensor[first:] for tensor in exact_batch(TOKENS, 3, TOP_K, 16, device))
    rest = ids, weights, random_weight(3, 16, 16, device), random_weight(3, 16, 8, device)
    with pytest.raises(TypeError, match="x is a AsyncCollectiveTensor, which has no memory of its own"):
        ty.moe(AsyncCollectiveTensor(x), *rest)
    assert torch.equal(ty.moe(AsyncCollectiveTensor(x.detach().requires_grad_()), *rest), ty.moe(x, *rest))


def test_view_into_freed_memory_is_refused(device):
    x, ids, _ = (tensor[1:] for tensor in exact_batch(TOKENS, EXPERTS, TOP_K, HIDDEN, device))
    x.untyped_storage().resize_(0)
    with ty.Exchange(None, device=device, **SHAPE) as ex, pytest.raises(ValueError, match="has been freed"):
        ex.dispatch(x, ids)
