"""Tensors of more than 2³¹ elements are right to the last row."""

import pytest
import torch

import tokenyard as ty
from support.plain import assert_rows_close, assert_same, echoed, exact_batch, random_weight, round_trip
from support.ranks import on_exchanges


@pytest.mark.alone
def test_exchange_past_32_bit_offsets(device):
    batches = [exact_batch(tokens, 2, 64, 8192, device, unused=0) for tokens in (1, 4100)]
    for batch in batches:
        batch.ids.fill_(0)
    results = on_exchanges(
        2,
        device,
        lambda ex: round_trip(ex, batches[ex.rank]),
        num_experts=2,
        top_k=64,
        hidden=8192,
        max_tokens=4100,
        timeout=120,
    )
    rows = results[0][0].rows
    assert rows.numel() > 2**31
    assert_same(rows[-1], batches[1].x[-1])
    for batch, (_, out) in zip(batches, results, strict=True):
        assert_same(out, echoed(batch))


@pytest.mark.alone
def test_gemm_past_32_bit_offsets(device):
    """Only the last group has rows, so the rest of these tensors is never touched."""
    width, capacity, groups = 1024, 2**21 + 100, 2050
    rows = torch.empty(capacity, width, dtype=torch.bfloat16, device=device)
    w = torch.empty(groups, width, width, dtype=torch.bfloat16, device=device)
    rows[-70:] = torch.randn(70, width, device=device)
    w[-1] = random_weight(1, width, width, device)
    counts = torch.zeros(groups, dtype=torch.int32, device=device)
    counts[-1] = 70
    out = ty.grouped_gemm(rows, w, ty.Groups(torch.full_like(counts, capacity - 70), counts))
    assert min(rows.numel(), w.numel(), out.numel()) > 2**31
    assert_rows_close(out[-70:], rows[-70:].double() @ w[-1].double().T)
