"""How many tokens go where. The ranks trade these numbers in the calls that may wait on the host."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from deep_ep._exchanges import Exchanges, blank_words


@dataclass
class Counts:
    """What this rank is about to receive."""

    most_tokens: int  # On any one rank.
    most_extra_ranks: int  # Of any one token, on any rank.
    tokens: int
    slots: Tensor  # [local expert, source], on the host.
    align: int
    between_ranks: Tensor  # [source, destination], on the device.

    @functools.cached_property
    def per_expert(self) -> list[int]:
        """Each rounded up to the alignment. Most layouts need it only after their launch."""
        return [count + -count % self.align for count in map(sum, self.slots.tolist())]


def trade_counts(
    exchanges: Exchanges,
    tokens: int,
    per_rank: Tensor,
    per_expert: Tensor,
    align: int,
    extra_ranks: Tensor | None = None,
) -> Counts:
    """Collective, and waits on the host. `extra_ranks` marks those that want a token but have none of its experts."""
    if per_rank.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "This dispatch waits on the host for its counts, which a CUDA graph cannot capture. "
            "Pass num_worst_tokens to a Buffer, or do_cpu_sync=False to an ElasticBuffer."
        )
    ranks = exchanges.size
    end = ranks + 2 + len(per_expert) // ranks
    words = blank_words(ranks, end, per_rank.device)
    words[:, :ranks] = per_rank
    words[:, ranks].fill_(tokens)
    if extra_ranks is not None and tokens:
        words[:, ranks + 1] = extra_ranks.sum(1).max()
    words[:, ranks + 2 : end] = per_expert.reshape(ranks, -1)
    got, exchange = exchanges.all_to_all(words)
    columns = got.to("cpu", non_blocking=True).t()
    own, bounds, slots = columns[exchanges.rank], columns[ranks : ranks + 2], columns[ranks + 2 : end]
    between_ranks = got[:, :ranks]

    # From here until the caller's launch, the GPU idles.
    exchange.check()
    most_tokens, most_extra_ranks = map(max, bounds.tolist())
    return Counts(most_tokens, most_extra_ranks, sum(own.tolist()), slots, align, between_ranks)
