"""`HybridEPBuffer`, against the layout worked out in plain PyTorch."""

import deep_ep
import pytest
import torch

import tokenyard as ty
from support.ranks import on_threads

RANKS, TOKENS, HIDDEN = 2, 20, 32


def inputs(local, device):
    x = torch.randint(-8, 9, (RANKS, TOKENS, HIDDEN), device=device).bfloat16()
    probs = torch.rand(RANKS, TOKENS, RANKS * local, device=device)
    return x, probs < 1.5 / local, probs


def padded_rows(values, chosen, pad):
    """`values` are `[tokens, local experts, ...]`."""
    groups = [values[:, expert][own] for expert, own in enumerate(chosen.T)]
    groups = [torch.cat([rows, rows.new_zeros(-len(rows) % pad, *rows.shape[1:])]) for rows in groups]
    return torch.cat(groups), [len(rows) for rows in groups]


@pytest.mark.one_host
@pytest.mark.parametrize(("local", "pad", "room"), [(3, None, None), (3, 16, None), (40, 4, 512)])
def test_rows_come_by_expert_with_zeros_as_padding_and_go_back_summed(local, pad, room, device):
    x, chosen, probs = inputs(local, device)

    def body(member):
        # It grows for the tokens that come.
        buffer, rank = deep_ep.HybridEPBuffer(member, HIDDEN, TOKENS // 2, local), member.rank
        rows, weights, _, counts, handle = buffer.dispatch_with_permute(
            **{"hidden": x[rank], "routing_map": chosen[rank], "probs": probs[rank], "pad_multiple": pad},
            **{"num_of_experts_per_rank": local, "num_permuted_tokens": room, "non_blocking": bool(room)},
        )
        again = buffer.dispatch_with_permute(hidden=x[rank], handle=handle, pad_multiple=pad)[0]
        back = buffer.combine_with_unpermute(hidden=rows, probs=weights, handle=handle)
        ty.check()
        return rows, again, weights, counts, handle[-1], back

    for rank, (rows, again, weights, counts, overflow, back) in enumerate(
        on_threads(RANKS, device, body, False)
    ):
        here = slice(rank * local, (rank + 1) * local)
        own = chosen.flatten(0, 1)[:, here]
        expected, sizes = padded_rows(x.flatten(0, 1)[:, None].expand(-1, local, -1), own, pad or 1)
        assert (counts.tolist(), len(rows), len(again)) == (sizes, room or sum(sizes), room or sum(sizes))
        assert not overflow
        assert torch.equal(rows[: sum(sizes)], expected)
        assert torch.equal(again[: sum(sizes)], expected)
        assert torch.equal(weights[: sum(sizes)], padded_rows(probs.flatten(0, 1)[:, here], own, pad or 1)[0])
        assert torch.equal(back[0], x[rank] * chosen[rank].sum(1, keepdim=True))
        assert torch.equal(back[1], probs[rank] * chosen[rank])


@pytest.mark.one_host
def test_rows_past_the_budget_are_dropped_and_flagged(device):
    x, chosen, probs = inputs(3, device)

    def body(member):
        buffer, rank = deep_ep.HybridEPBuffer(member, HIDDEN, TOKENS, 3), member.rank
        rows, weights, _, counts, handle = buffer.dispatch_with_permute(
            **{"hidden": x[rank], "routing_map": chosen[rank], "probs": probs[rank], "pad_multiple": 8},
            **{"num_permuted_tokens": 256 if rank else 32, "non_blocking": True},
        )
        return counts, handle[-1], *buffer.combine_with_unpermute(hidden=rows, probs=weights, handle=handle)

    results = on_threads(RANKS, device, body, False)
    assert [result[1].item() for result in results] == [1, 0]
    assert results[0][0].sum() == 32
    kept = torch.stack([result[3] for result in results])
    assert 0 < kept[..., :3].count_nonzero() <= 32
    assert torch.equal(kept, probs * chosen * (kept != 0))
    assert torch.equal(kept[..., 3:], (probs * chosen)[..., 3:])
    assert torch.equal(torch.stack([result[2] for result in results]), x * (kept != 0).sum(2, keepdim=True))


@pytest.mark.usefixtures("no_earlier_errors")
def test_token_with_too_many_experts_is_an_error_and_not_cut_short(device):
    buffer = deep_ep.HybridEPBuffer(ty.local_group(1)[0], HIDDEN, 2, 70)
    chosen = torch.arange(70, device=device) < torch.tensor([[64], [65]], device=device)

    def round_trip():
        x = torch.ones(2, HIDDEN, dtype=torch.bfloat16, device=device)
        rows, *_, handle = buffer.dispatch_with_permute(hidden=x, routing_map=chosen)
        buffer.combine_with_unpermute(hidden=rows, handle=handle)
        ty.check()

    with pytest.raises(ty.RoutingError):
        round_trip()
