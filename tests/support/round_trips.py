"""Dispatches and combines on several ranks, and checks every row."""

from support.plain import assert_dispatched, assert_same, echoed, owned, round_trip
from support.ranks import on_exchanges


def check_round_trip(batches, experts, device, *, invariant=False, own_streams=True, hosts=None, **options):
    size = len(batches)
    results = on_exchanges(
        size,
        device,
        lambda ex: (ex.local_experts, *round_trip(ex, batches[ex.rank], **options)),
        own_streams,
        hosts,
        num_experts=experts,
        top_k=batches[0].ids.shape[1],
        hidden=batches[0].x.shape[1],
        max_tokens=max(len(batch.x) for batch in batches),
        invariant=invariant,
    )
    for rank, (local, got, out) in enumerate(results):
        assert local == owned(experts, rank, size)
        assert_dispatched(got, batches, local, options.get("align", 1))
        assert_same(out, echoed(batches[rank]))
    return [got for _, got, _ in results]
