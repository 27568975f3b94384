"""Bad input gets an error that names the cause, and the exchange works afterwards."""

import pickle

import pytest
import torch

import tokenyard as ty
from support.plain import Batch, assert_same, echoed, exact_batch, random_weight, round_trip
from support.ranks import on_exchanges, on_threads

SHAPE = {"num_experts": 6, "top_k": 2, "hidden": 16, "max_tokens": 8}


def test_refused_call_sends_nothing(device):
    batch = x, ids, weights = exact_batch(8, 6, 2, 16, device)
    long = exact_batch(9, 6, 2, 16, device)
    gate_up, down = random_weight(3, 16, 16, device), random_weight(3, 16, 8, device)
    double, short_ids, half, half_down = x.double(), ids.short(), weights.half(), down.half()

    def refuse(ex, got):
        def layer(*experts, **options):
            return ty.moe(*batch, *experts, exchange=ex, **options)

        for error, message, call in [
            (
                ValueError,
                "x has 9 tokens, but this Exchange was made with max_tokens=8",
                lambda: ex.dispatch(*long),
            ),
            (
                ValueError,
                "x has 8 tokens, but this call has max_tokens=4",
                lambda: ex.dispatch(*batch, max_tokens=4),
            ),
            (ValueError, "max_tokens is 9, but the limit is 8", lambda: ex.dispatch(*batch, max_tokens=9)),
            (
                ValueError,
                r"x has shape \[8, 8\], but must be \[tokens, hidden=16\]",
                lambda: ex.dispatch(x[:, :8], ids),
            ),
            (ValueError, r"x has shape \[1, 8, 16\]", lambda: ex.dispatch(x[None], ids)),
            (ValueError, "x has 4 dimensions", lambda: ex.dispatch(x[None, None], ids)),
            (
                ValueError,
                r"topk_ids has shape \[7, 2\], but must be \[tokens=8, top_k=2\]",
                lambda: ex.dispatch(x, ids[1:]),
            ),
            (ValueError, "topk_weights has shape", lambda: ex.dispatch(x, ids, weights[:, :1])),
            (ValueError, "x is torch.strided on meta", lambda: ex.dispatch(x.to("meta"), ids)),
            (ValueError, "capacity is -1, but must be at least 0", lambda: ex.dispatch(*batch, capacity=-1)),
            (
                ValueError,
                "capacity is 2147483648, but the limit",
                lambda: ex.dispatch(*batch, capacity=2**31),
            ),
            (ValueError, "capacity is .* far past its limit", lambda: ex.dispatch(*batch, capacity=2**70)),
            (ValueError, "align is 0", lambda: ex.dispatch(*batch, align=0)),
            (ValueError, "with this align", lambda: ex.dispatch(*batch, align=2**30)),
            (ValueError, "sms is 0", lambda: ex.dispatch(*batch, sms=0)),
            (ValueError, "sms is -2", lambda: setattr(ex, "sms", -2)),
            (ValueError, "route fixes topk_ids", lambda: ex.dispatch(x, ids, route=got.route)),
            (ValueError, "the route's tokens=8", lambda: ex.dispatch(x[1:], route=got.route)),
            (
                ValueError,
                r"y has shape \[31, 16\], but must be \[capacity=32",
                lambda: ex.combine(got.rows[1:], got.route),
            ),
            (ValueError, "weights has shape", lambda: ex.combine(got.rows, got.route, weights=weights)),
            (ValueError, "out overlaps y", lambda: ex.combine(got.rows, got.route, out=got.rows[3:11])),
            (
                ValueError,
                "out has stride 0",
                lambda: ex.combine(got.rows, got.route, out=x[:1].expand(8, 16)),
            ),
            (
                ValueError,
                r"down has shape \[2, 16, 8\], but must be \[local experts=3",
                lambda: layer(gate_up, down[1:]),
            ),
            (ValueError, "gate_up has shape .* 2 × inner=16", lambda: layer(gate_up[:, 1:], down)),
            (
                ValueError,
                "activation is 'swish', but must be one of",
                lambda: layer(gate_up, down, activation="swish"),
            ),
            (ValueError, "out has shape", lambda: layer(gate_up, down, out=long.x)),
            (TypeError, "down is float16, but .* must be bfloat16", lambda: layer(gate_up, half_down)),
            (TypeError, "x is torch.float64", lambda: ex.dispatch(double, ids)),
            (TypeError, "x is int64", lambda: ex.dispatch(ids[:, :1].expand(8, 16), ids)),
            (TypeError, "x is a list", lambda: ex.dispatch([1.0], ids)),
            (TypeError, "topk_ids is torch.int16", lambda: ex.dispatch(x, short_ids)),
            (
                TypeError,
                "topk_ids is float32, but .* must be int32 or int64",
                lambda: ex.dispatch(x, weights),
            ),
            (TypeError, "topk_ids is None", lambda: ex.dispatch(x)),
            (TypeError, "topk_weights is float16", lambda: ex.dispatch(x, ids, half)),
            (TypeError, "capacity is 1.5, but must be an integer", lambda: ex.dispatch(*batch, capacity=1.5)),
            (TypeError, "route is a Dispatched", lambda: ex.combine(got.rows, got)),
        ]:
            with pytest.raises(error, match=message):
                call()

    def body(ex):
        got = ex.dispatch(*batch)
        if ex.rank == 0:
            refuse(ex, got)
        return ex.combine(got.rows, got.route, weights=got.weights)

    for out in on_exchanges(2, device, body, **SHAPE):
        assert_same(out, echoed(batch))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_experts": 16385}, "num_experts is 16385, but the limit is 16384"),
        ({"num_experts": 0}, "num_experts is 0, but must be at least 1"),
        ({"top_k": 65}, "top_k is 65, but the limit is 64"),
        ({"hidden": 65537}, "hidden is 65537, but the limit is 65536"),
        ({"max_tokens": 2**30}, "rows on one rank, is 2147483648, but the limit is 2147483647"),
        ({"max_tokens": -1}, "max_tokens is -1"),
        ({"timeout": 0}, "timeout is 0"),
        ({"timeout": float("inf")}, "timeout is inf"),
        ({"sms": 0}, "sms is 0"),
        ({"in_flight": 17}, "in_flight is 17, but the limit is 16"),
        ({"on_overflow": "ignore"}, "on_overflow is 'ignore'"),
        ({"device": "meta"}, "device is 'meta'"),
        ({"device": "cuda:99"}, "device is cuda:99"),
    ],
)
def test_exchange_refuses_what_is_past_a_limit(change, message, device):
    with pytest.raises(ValueError, match=message):
        ty.Exchange(None, **SHAPE | {"device": device} | change)


def test_group_is_refused_past_1024_ranks():
    with pytest.raises(ValueError, match="1025, but the limit is 1024"):
        ty.local_group(1025)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_experts", 7),
        ("top_k", 3),
        ("hidden", 24),
        ("hidden", -1),
        ("max_tokens", 9),
        ("invariant", True),
        ("in_flight", 2),
        ("on_overflow", "drop"),
    ],
)
def test_every_rank_names_the_argument_they_disagree_on(name, value, device):
    def body(member):
        with pytest.raises(ValueError, match=name):
            ty.Exchange(
                member, device=device, timeout=10, **SHAPE | ({name: value} if member.rank == 2 else {})
            )
        with ty.Exchange(member, device=device, timeout=10, **SHAPE) as corrected:
            return corrected.size

    assert on_threads(3, device, body) == [3, 3, 3]


def test_window_too_large_to_make_is_a_clear_error(device):
    with pytest.raises(RuntimeError, match="lower max_tokens"):
        ty.Exchange(
            None, num_experts=1, top_k=1, hidden=65536, max_tokens=2**31 - 1, device=device, invariant=True
        )


def test_closed_exchange_says_so(device):
    ex = ty.Exchange(None, device=device, **SHAPE)
    ex.close()
    ex.close()
    with pytest.raises(ValueError, match="closed"):
        ex.dispatch(*exact_batch(1, 6, 2, 16, device))


@pytest.mark.memcheck
@pytest.mark.parametrize("bad", [6, 2**32 + 4])
def test_bad_id_poisons_its_token_and_is_raised_once_by_check(bad, device, caplog):
    good = exact_batch(8, 6, 2, 16, device)
    broken = Batch(good.x, good.ids.clone(), good.weights)
    broken.ids[5] = torch.tensor([4, bad])

    def body(ex):
        out = round_trip(ex, broken if ex.rank == 1 else good)[1]
        if device == "cuda":
            torch.cuda.current_stream().synchronize()
        later = round_trip(ex, good)[1]
        if ex.rank == 1:
            with pytest.raises(ty.RoutingError, match=f"rank 1 held {bad}, .* num_experts=6"):
                ex.check()
            assert [f"held {bad}" in record.message for record in caplog.records] == [True]
        return out, later

    for rank, (out, later) in enumerate(on_exchanges(2, device, body, **SHAPE)):
        expected = echoed(good)
        assert_same(later, expected)
        if rank == 1:
            expected[5] = torch.nan
        assert_same(out, expected)


@pytest.mark.memcheck
@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize("short_by", [1, 16])
def test_overflow_poisons_the_tokens_that_did_not_fit(short_by, invariant, device):
    batch = exact_batch(8, 6, 2, 16, device)
    batch.ids[:] = torch.tensor([1, 4])

    def body(ex):
        got, out = round_trip(ex, batch, capacity=16 - short_by * (ex.rank == 0))
        if ex.rank == 0:
            with pytest.raises(
                ty.CapacityError, match=f"capacity was {16 - short_by} on rank 0, but 16"
            ) as caught:
                ex.check()
            assert pickle.loads(pickle.dumps(caught.value)).rows_needed == 16
        else:
            with pytest.raises(ty.CapacityError, match="16 rows on rank 0"):
                ex.check()
        return got, out, round_trip(ex, batch, capacity=16)[1]

    results = on_exchanges(2, device, body, invariant=invariant, **SHAPE)
    route = results[0][0].route
    assert route.rows_needed.item() == 16
    assert route.groups.starts.tolist() == [0, 0, 16 - short_by]
    assert route.groups.counts.tolist() == [0, 16 - short_by, 0]
    expected = echoed(batch).repeat(2, 1)
    assert_same(torch.cat([later for _, _, later in results]), expected)
    expected[-short_by:] = torch.nan
    assert_same(torch.cat([out for _, out, _ in results]), expected)


@pytest.mark.parametrize("invariant", [False, True])
def test_dropped_slots_count_as_unused(invariant, device):
    batch = exact_batch(8, 6, 2, 16, device)
    batch.ids[:] = torch.tensor([1, 4])
    outs = on_exchanges(
        2,
        device,
        lambda ex: round_trip(ex, batch, capacity=(5, 14)[ex.rank])[1],
        invariant=invariant,
        on_overflow="drop",
        **SHAPE,
    )
    kept = Batch(*(tensor.repeat(2, 1) for tensor in batch))
    kept.ids[5:, 0] = kept.ids[14:, 1] = -1
    assert_same(torch.cat(outs), echoed(kept))
