"""Overlaps two batches: while one batch's rows are in flight, the other's experts run.

torchrun --standalone --nproc-per-node 4 examples/overlap.py
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor

import tokenyard as ty

EXPERTS, TOP_K, HIDDEN, INNER, TOKENS = 64, 4, 512, 256, 128

Batch = tuple[Tensor, Tensor, Tensor]


def overlapped(ex: ty.Exchange, batches: list[Batch], gate_up: Tensor, down: Tensor) -> list[Tensor]:
    # Both batches leave now. A pending call holds no SM.
    dispatches = [ex.start_dispatch(*batch) for batch in batches]
    combines = []
    for dispatch in dispatches:
        got = dispatch.finish()
        y = ty.experts(got.rows, gate_up, down, got.route.groups)
        # The slower ranks finish the first batch while this one gets on with the second.
        combines.append(ex.start_combine(y, got.route, weights=got.weights))
    return [combine.finish() for combine in combines]


def make_batch() -> Batch:
    scores, ids = torch.randn(TOKENS, EXPERTS).topk(TOP_K)
    return torch.randn(TOKENS, HIDDEN, dtype=torch.bfloat16), ids, scores.softmax(-1)


def main() -> None:
    dist.init_process_group("gloo")
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")
    torch.manual_seed(dist.get_rank())
    ex = ty.Exchange(
        dist.group.WORLD,
        num_experts=EXPERTS,
        top_k=TOP_K,
        hidden=HIDDEN,
        max_tokens=TOKENS,
        device=device,
        in_flight=2,
    )
    with ex, device:
        gate_up = torch.randn(len(ex.local_experts), 2 * INNER, HIDDEN).bfloat16() * HIDDEN**-0.5
        down = torch.randn(len(ex.local_experts), HIDDEN, INNER).bfloat16() * INNER**-0.5
        batches = [make_batch(), make_batch()]
        outs = overlapped(ex, batches, gate_up, down)
        one_by_one = [ty.moe(*batch, gate_up, down, exchange=ex) for batch in batches]
        ex.check()
    torch.testing.assert_close(outs, one_by_one, rtol=0, atol=0)
    print(f"rank {ex.rank}: the overlapped batches have the bits of one batch after the other")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
