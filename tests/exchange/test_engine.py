"""The low-level interface, `tokenyard.engine`. tests/package/test_docs.py runs its page's example."""

import gc
import weakref

import pytest
import torch

import tokenyard as ty
from support.plain import assert_same, assert_same_quantized, echoed, exact_batch, random_batch
from support.ranks import on_exchanges, on_threads
from tokenyard import engine
from tokenyard.engine import DispatchOptions, DispatchOutputs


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
        own = DispatchOutputs(**outputs[ex.rank])
        ready = engine.Dispatch(ex, *batches[ex.rank], own, by_token=by_token, skip_bad_ids=True)
        got = ready.launch(DispatchOptions(align=4, capacity=capacity))
        back = engine.combine_with_values(
            ex, got.rows, got.route, own.slot_weights if by_token else got.weights
        )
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
    per_rank, per_expert, in_rank = engine.destinations(ids.to(device), ranks * local, ranks)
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
            got, ids = ex.dispatch(batch.x, batch.ids), kept[index][ex.rank]
            ready = engine.Combine(ex, got.rows, got.route, topk_weights=batch.weights, topk_ids=ids, out=out)
            pending.append(ready.start() if index < 4 else ready.launch())
            while index % 2 and pending:
                if isinstance(call := pending.pop(-(ex.rank % 2)), ty.Pending):
                    call.finish()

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
            weights = (
                {"topk_weights": batch.weights, "topk_ids": batch.ids}
                if ex.rank
                else {"weights": got.weights}
            )

            def combine():
                engine.Combine(ex, got.rows, got.route, **weights).launch()
                ex.check()

            with pytest.raises(ty.MismatchError, match="with topk_weights"):
                combine()

    on_threads(2, device, body)


def test_tokens_past_the_capacity_come_back_as_nan(device):
    x, ids, weights = exact_batch(9, 4, 2, 8, device, unused=0)
    with ty.Exchange(None, num_experts=4, top_k=2, hidden=8, max_tokens=9, device=device) as ex:
        got = engine.Dispatch(ex, x, ids, None, by_token=True).launch(DispatchOptions(capacity=6))
        out, values = engine.combine_with_values(ex, got.rows, got.route, weights[:6])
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
    options = DispatchOptions(capacity=10) if by_token else DispatchOptions(format="fp8", group_stride=10)

    def body(member):
        with ty.Exchange(
            member, num_experts=4, top_k=2, hidden=512, max_tokens=5, device=device, timeout=5
        ) as ex:
            if ex.rank == 0:
                engine.Dispatch(ex, x, ids, None, DispatchOutputs(**outputs), by_token=by_token).launch(
                    options
                )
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
        got, sized = ex.dispatch(*batch), DispatchOptions(capacity=5)
        for message, exchange, routing, options, layout in [
            ("needs a capacity", ex, ids, DispatchOptions(), {"by_token": True}),
            ("invariant Exchange", invariant, ids, sized, {"by_token": True}),
            ("need by_token", ex, ids, sized, {"slot_weights": weights}),
            ("slot_experts has shape", ex, ids, sized, {"by_token": True, "slot_experts": ids[1:]}),
            ("source_ends has shape", ex, ids, sized, {"source_ends": integers("cpu", 2)}),
            ("earlier route", ex, got.route, DispatchOptions(), {"counts": integers("cpu", 4)}),
            ("multiple of 512", ex, ids, DispatchOptions(format="fp8", group_stride=5), {"exponents": ids}),
        ]:
            by_token, outputs = layout.pop("by_token", False), DispatchOutputs(**layout)
            with pytest.raises(ValueError, match=message):
                engine.Dispatch(exchange, x, routing, weights, outputs, by_token=by_token).launch(options)
        with pytest.raises(ValueError, match="values has shape"):
            engine.combine_with_values(ex, got.rows, got.route, weights)
        with pytest.raises(ValueError, match="topk_weights has shape"):
            engine.Combine(ex, got.rows, got.route, topk_weights=weights[1:], topk_ids=ids).launch()
        assert_same(ex.combine(got.rows, got.route, weights=got.weights), echoed(batch))


SMALL = {"num_experts": 4, "top_k": 2, "hidden": 256, "max_tokens": 9}


@pytest.mark.parametrize("format", ["fp8", "fp8_row", "mxfp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("on_the_way", [False, True])
def test_quantized_rows_come_as_the_parts_of_a_quantized(format, on_the_way, device):
    x, ids, _ = random_batch(9, 4, 2, 256, device)
    ids = ids.abs()
    with ty.Exchange(None, device=device, **SMALL) as ex:
        ready = engine.Dispatch(ex, x if on_the_way else ty.quantize(x, format), ids)
        got = ready.launch(DispatchOptions(format=format if on_the_way else None))
        by_expert = ids.flatten().argsort(stable=True) // 2
        found = ty.Quantized(got.rows, got.scales, format, got.outer_scale)
        assert_same_quantized(found, ty.quantize(x[by_expert], format))


def test_origins_name_each_received_token_and_its_rows(device):
    batches = [exact_batch(count, 6, 2, 8, device) for count in (7, 0, 5)]

    def body(ex):
        got = ex.dispatch(*batches[ex.rank])
        return got.rows, *engine.origins(got.route, 8)

    shape = {"num_experts": 6, "top_k": 2, "hidden": 8, "max_tokens": 11}
    for rank, (rows, sources, tokens, places) in enumerate(on_exchanges(3, device, body, **shape)):
        here = [batch.ids // 2 == rank for batch in batches]
        expected = [
            (source, token) for source in range(3) for token in here[source].any(1).nonzero()[:, 0].tolist()
        ]
        assert list(zip(sources.tolist(), tokens.tolist(), strict=True)) == expected + [(-1, -1)] * (
            24 - len(expected)
        )
        assert (places[len(expected) :] == -1).all()
        for (source, token), place in zip(expected, places, strict=False):
            assert (place >= 0).tolist() == here[source][token].tolist()
            assert (rows[place[place >= 0]] == batches[source].x[token]).all()


def test_halves_give_the_results_that_they_reserved(device):
    batches = [exact_batch(count, 4, 2, 256, device) for count in (9, 4)]

    def body(ex):
        pending = engine.Dispatch(ex, *batches[ex.rank]).start(DispatchOptions(capacity=26))
        got = pending.reserve()
        assert pending.finish() is got
        pending = engine.Combine(
            ex, got.rows, got.route, weights=got.weights, biases=[batches[ex.rank].x]
        ).start()
        out = pending.reserve()
        assert pending.finish() is out
        return out

    for batch, out in zip(batches, on_exchanges(2, device, body, **SMALL), strict=True):
        assert_same(out, (echoed(batch).float() + batch.x).to(out.dtype))


def test_prepared_call_holds_its_inputs_and_runs_once(device):
    batch = exact_batch(9, 4, 2, 256, device)
    with ty.Exchange(None, device=device, **SMALL) as ex:
        x = batch.x.clone()
        alive, ready = weakref.ref(x), engine.Dispatch(ex, x, batch.ids, batch.weights)
        del x
        gc.collect()
        assert alive() is not None
        got = ready.launch(DispatchOptions())
        back = engine.Combine(ex, got.rows, got.route, weights=got.weights)
        assert_same(back.launch(), echoed(batch))
        for again in (lambda: ready.launch(DispatchOptions()), back.launch, back.start):
            with pytest.raises(ValueError, match="Prepare a new one"):
                again()


@pytest.mark.usefixtures("no_earlier_errors")
def test_check_covers_the_exchanges_of_an_owner(device):
    class Owner:
        def all(self):
            return still_open

    batch, owner = exact_batch(9, 4, 2, 256, device, unused=0), Owner()
    with ty.Exchange(None, device=device, **SMALL) as ex:
        still_open = [ex]
        engine.Dispatch(ex, batch.x, batch.ids).launch(DispatchOptions(capacity=1))
        engine.include_in_check(owner)
        with pytest.raises(ty.CapacityError):
            ty.check()
        still_open.clear()
