"""How many tokens go where. The ranks trade these numbers in the calls that may wait on the host."""

from typing import NamedTuple

import torch
from torch import Tensor

from deep_ep._arguments import experts_per_rank
from deep_ep._exchanges import Exchanges, blank_words


def histogram(ids: Tensor, bins: int) -> Tensor:
    """int32 counts of the ids from 0 up to `bins`. Unlike `bincount`, it does not wait on the host."""
    places = ids.flatten().long().clamp(-1, bins) + 1
    counts = torch.zeros(bins + 2, dtype=torch.int32, device=ids.device)
    return counts.scatter_add_(0, places, counts.new_ones(1).expand(len(places)))[1:-1]


def ranks_of(topk_idx: Tensor, num_experts: int, ranks: int) -> Tensor:
    """bool `[tokens, ranks]`. An id that names no expert is an unused slot."""
    places = (topk_idx.long() // experts_per_rank(num_experts, ranks)).clamp_(-1, ranks).add_(1)
    wanted = torch.zeros(len(topk_idx), ranks + 2, dtype=torch.bool, device=topk_idx.device)
    return wanted.scatter_(1, places, True)[:, 1:-1].contiguous()


class Counts(NamedTuple):
    """What this rank is about to receive."""

    most_tokens: int  # On any one rank.
    tokens: int
    per_expert: list[int]  # Each rounded up to the alignment.
    between_ranks: Tensor  # [source, destination], on the device.


def trade_counts(exchanges: Exchanges, in_rank: Tensor, per_expert: Tensor, align: int) -> Counts:
    """Collective, and waits on the host."""
    if in_rank.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "This dispatch waits on the host for its counts, which a CUDA graph cannot capture. "
            "Pass num_worst_tokens to a Buffer, or do_cpu_sync=False to an ElasticBuffer."
        )
    ranks = exchanges.size
    end = 1 + ranks + len(per_expert) // ranks
    words = blank_words(ranks, end, in_rank.device)
    words[:, 0].fill_(len(in_rank))
    words[:, 1 : 1 + ranks] = in_rank.sum(0, dtype=torch.int32)
    words[:, 1 + ranks : end] = per_expert.reshape(ranks, -1)
    got, exchange = exchanges.all_to_all(words)
    exchange.check()
    columns = list(zip(*got.tolist(), strict=True))
    return Counts(
        most_tokens=max(columns[0]),
        tokens=sum(columns[1 + exchanges.rank]),
        per_expert=[-(-sum(column) // align) * align for column in columns[1 + ranks : end]],
        between_ranks=got[:, 1 : 1 + ranks],
    )
