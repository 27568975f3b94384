"""What the exchange does for DeepEP's layouts, at sizes and in failures that the buffers' tests do not reach."""

import pytest
import torch
from deep_ep import _native
from deep_ep._native import Options

import tokenyard as ty
from support.plain import assert_same, echoed, exact_batch
from support.ranks import on_exchanges, on_threads


def integers(device, *shape, dtype=torch.int32):
    return torch.full(shape, 7, dtype=dtype, device=device)


def tallies(device, experts, ranks):
    sizes = {"counts": experts, "totals": experts, "ends": experts, "source_ends": ranks}
    return {name: integers(device, size) for name, size in sizes.items()}


def wanted(ids, local, ranks):
    return (ids.cpu()[:, :, None] // local == torch.arange(ranks)).any(1)


@pytest.mark.portable_too
@pytest.mark.parametrize("by_token", [False, True])
@pytest.mark.parametrize(
    ("tokens", "top_k", "local", "hidden"),
    [((6000, 0, 33), 2, 3, 8), ((9, 70, 1), 40, 150, 13), ((50, 3), 4, 200, 64)],
)
def test_dispatch_fills_its_outputs(by_token, tokens, top_k, local, hidden, device):
    """Some ids are past the last expert, and with 40 slots some tokens' first one here is past the 32nd."""
    size, capacity = len(tokens), sum(tokens) * (1 if by_token else top_k) + 3 * local
    batches = [exact_batch(count, size * local + 1, top_k, hidden, device) for count in tokens]
    batches[0].ids[::2, : top_k - 3] = -1
    outputs = [tallies(device, local, size) | {"topk_ids": torch.zeros_like(batch.ids)} for batch in batches]
    for own in outputs if by_token else ():
        own["slot_experts"] = integers(device, capacity, top_k)
        own["slot_weights"] = integers(device, capacity, top_k, dtype=torch.float32)

    def body(ex):
        layout = {"by_token": by_token, "skip_bad_ids": True, **outputs[ex.rank]}
        got = _native.Dispatch(ex, *batches[ex.rank], **layout).launch(Options(align=4, capacity=capacity))
        back = _native.combine(ex, got.rows, got.route, layout.get("slot_weights", got.weights), [], None)
        return got.rows, outputs[ex.rank], *back

    shape = {"num_experts": size * local, "top_k": top_k, "hidden": hidden, "max_tokens": max(tokens)}
    results = on_exchanges(size, device, body, **shape)
    x, ids, weights = (torch.cat(parts).cpu() for parts in zip(*batches, strict=True))
    for rank, (batch, (rows, filled, out, values)) in enumerate(zip(batches, results, strict=True)):
        found = {name: tensor.cpu() for name, tensor in filled.items()}
        counts = ids[ids // local == rank].remainder(local).bincount(minlength=local)
        padded = (counts + 3) // 4 * 4
        assert found["counts"].tolist() == (found["totals"] - 7).tolist() == counts.tolist()
        assert found["ends"].tolist() == (padded.cumsum(0) - (0 if by_token else padded - counts)).tolist()
        per_source = torch.stack([wanted(other.ids, local, size)[:, rank].sum() for other in batches])
        assert found["source_ends"].tolist() == per_source.cumsum(0).tolist()
        assert_same(found["topk_ids"], batch.ids.cpu())
        if not by_token:
            batch = batch._replace(ids=batch.ids.where(batch.ids < size * local, -1))
            assert_same((out, values), (echoed(batch, weighted=False), batch.weights * (batch.ids >= 0)))
            continue
        here, spare = wanted(ids, local, size)[:, rank], (0, 0, 0, capacity - per_source.sum())
        assert_same(rows.cpu()[: here.sum()], x[here])
        experts = (ids % local).where(ids // local == rank, -1)[here].int()
        assert_same(found["slot_experts"], torch.nn.functional.pad(experts, spare, value=-1))
        assert_same(found["slot_weights"], torch.nn.functional.pad(weights[here], spare))
        copies = wanted(batch.ids, local, size).sum(1, keepdim=True).to(device)
        assert_same((out, values), ((batch.x * copies), batch.weights * copies))


@pytest.mark.parametrize(
    ("tokens", "top_k", "local", "ranks"), [(2500, 5, 1100, 3), (0, 2, 1, 2), (70, 70, 1, 200)]
)
def test_destinations_are_counted(tokens, top_k, local, ranks, device):
    ids = torch.randint(-2, ranks * local + 2, (top_k, tokens)).T
    per_rank, per_expert, in_rank = _native.destinations(ids.to(device), ranks * local, ranks)
    assert_same(in_rank.cpu(), wanted(ids, local, ranks))
    assert per_rank.tolist() == wanted(ids, local, ranks).sum(0).tolist()
    assert per_expert.tolist() == ids[ids >= 0].bincount(minlength=ranks * local)[: ranks * local].tolist()


@pytest.mark.portable_too
@pytest.mark.parametrize("own_streams", [True, False])
@pytest.mark.parametrize(("top_k", "invariant"), [(3, False), (40, False), (40, True)])
def test_weights_may_be_given_at_the_source(top_k, invariant, own_streams, device):
    """Two batches are in flight, and the ranks finish them in unlike orders."""
    steps = [[exact_batch(count, 9, top_k, 72, device) for count in (60, 0, 7)] for _ in range(6)]
    kept = [[batch.ids.where(torch.rand_like(batch.weights) < 0.8, -1) for batch in step] for step in steps]
    outs = [[torch.empty_like(batch.x) for batch in step] for step in steps]

    def body(ex):
        pending = []
        for index, step in enumerate(steps):
            batch, out = step[ex.rank], outs[index][ex.rank]
            got, weights = ex.dispatch(batch.x, batch.ids), (batch.weights, kept[index][ex.rank])
            pending.append(
                _native.weighted_combine(ex, got.rows, got.route, weights, None, out, split=index < 4)
            )
            while index % 2 and pending:
                if finish := pending.pop(-(ex.rank % 2)):
                    finish()

    shape = {"num_experts": 9, "top_k": top_k, "hidden": 72, "max_tokens": 60, "invariant": invariant}
    on_exchanges(3, device, body, own_streams, in_flight=2, **shape)
    for calls in zip(steps, kept, outs, strict=True):
        for batch, ids, out in zip(*calls, strict=True):
            assert_same(out, echoed(batch._replace(ids=ids)))


def test_weights_on_one_rank_alone_are_a_mismatch(device):
    batch = exact_batch(5, 4, 2, 8, device)

    def body(member):
        with ty.Exchange(
            member, num_experts=4, top_k=2, hidden=8, max_tokens=5, device=device, timeout=5
        ) as ex:
            got = ex.dispatch(*batch)
            weights = (batch.weights, batch.ids) if ex.rank else got.weights

            def combine():
                _native.weighted_combine(
                    ex, got.rows, got.route, weights, None, torch.empty_like(batch.x), split=False
                )
                ex.check()

            with pytest.raises(ty.MismatchError, match="with topk_weights"):
                combine()

    on_threads(2, device, body)


def test_tokens_past_the_capacity_come_back_as_nan(device):
    x, ids, weights = exact_batch(9, 4, 2, 8, device, unused=0)
    with ty.Exchange(None, num_experts=4, top_k=2, hidden=8, max_tokens=9, device=device) as ex:
        got = _native.Dispatch(ex, x, ids, None, by_token=True).launch(Options(capacity=6))
        out, values = _native.combine(ex, got.rows, got.route, weights[:6], [], None)
        with pytest.raises(ty.CapacityError, match="9 rows were needed"):
            ex.check()
    assert_same((out[:6], values[:6]), (x[:6], weights[:6]))
    assert out[6:].isnan().all()
    assert values[6:].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("by_token", [False, True])
def test_outputs_of_a_failed_dispatch_name_no_rows(by_token, device):
    """Rank 1 sends another type."""
    x, ids, _ = exact_batch(5, 4, 2, 512, device)
    outputs = tallies(device, 2, 2)
    slots, exponents = integers(device, 10, 2), integers(device, 2, 10, 1)
    outputs |= {"slot_experts": slots} if by_token else {"exponents": exponents}
    options = Options(capacity=10) if by_token else Options(format="fp8", group_stride=10)

    def body(member):
        with ty.Exchange(
            member, num_experts=4, top_k=2, hidden=512, max_tokens=5, device=device, timeout=5
        ) as ex:
            if ex.rank == 0:
                _native.Dispatch(ex, x, ids, None, by_token=by_token, **outputs).launch(options)
            else:
                ex.dispatch(x.view(torch.float16), ids)
            with pytest.raises(ty.MismatchError):
                ex.check()

    on_threads(2, device, body)
    assert [outputs[name].tolist() for name in ("counts", "ends", "source_ends")] == [[0, 0]] * 3
    assert ((slots if by_token else exponents) == -1).all()


def test_bad_layouts_are_refused_before_anything_is_sent():
    x, ids, weights = batch = exact_batch(5, 4, 2, 8, "cpu")
    shape = {"num_experts": 4, "top_k": 2, "hidden": 8, "max_tokens": 5, "device": "cpu"}
    with ty.Exchange(None, **shape) as ex, ty.Exchange(None, invariant=True, **shape) as invariant:
        got, sized = ex.dispatch(*batch), Options(capacity=5)
        for message, exchange, routing, options, layout in [
            ("needs a capacity", ex, ids, Options(), {"by_token": True}),
            ("invariant Exchange", invariant, ids, sized, {"by_token": True}),
            ("need by_token", ex, ids, sized, {"slot_weights": weights}),
            ("slot_experts has shape", ex, ids, sized, {"by_token": True, "slot_experts": ids[1:]}),
            ("source_ends has shape", ex, ids, sized, {"source_ends": integers("cpu", 2)}),
            ("earlier route", ex, got.route, Options(), {"counts": integers("cpu", 4)}),
            ("multiple of 512", ex, ids, Options(format="fp8", group_stride=5), {"exponents": ids}),
        ]:
            with pytest.raises(ValueError, match=message):
                _native.Dispatch(exchange, x, routing, weights, **layout).launch(options)
        with pytest.raises(ValueError, match="values has shape"):
            _native.combine(ex, got.rows, got.route, weights, [], None)
        with pytest.raises(ValueError, match="topk_weights has shape"):
            _native.weighted_combine(
                ex, got.rows, got.route, (weights[1:], ids), None, x.clone(), split=False
            )
        assert_same(ex.combine(got.rows, got.route, weights=got.weights), echoed(batch))
