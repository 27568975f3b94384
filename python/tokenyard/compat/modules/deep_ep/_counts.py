"""How many tokens go where. The ranks trade these numbers in the calls that may wait on the host."""

from typing import NamedTuple

import torch
from torch import Tensor

from deep_ep._exchanges import Exchanges, blank_words


class Counts(NamedTuple):
    """What this rank is about to receive."""

    most_tokens: int  # On any one rank.
    most_strays: int  # Of any one token, on any rank.
    tokens: int
    per_expert: list[int]  # Each rounded up to the alignment.
    between_ranks: Tensor  # [source, destination], on the device.


def trade_counts(
    exchanges: Exchanges,
    tokens: int,
    per_rank: Tensor,
    per_expert: Tensor,
    align: int,
    strays: Tensor | None = None,
) -> Counts:
    """Collective, and waits on the host. `strays` marks the ranks that want a token but have none of its experts."""
    if per_rank.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "This dispatch waits on the host for its counts, which a CUDA graph cannot capture. "
            "Pass num_worst_tokens to a Buffer, or do_cpu_sync=False to an ElasticBuffer."
        )
    ranks = exchanges.size
    end = 1 + ranks + len(per_expert) // ranks
    words = blank_words(ranks, end + 1, per_rank.device)
    words[:, 0].fill_(tokens)
    words[:, 1 : 1 + ranks] = per_rank
    words[:, 1 + ranks : end] = per_expert.reshape(ranks, -1)
    if strays is not None and tokens:
        words[:, end] = strays.sum(1).max()
    got, exchange = exchanges.all_to_all(words)
    exchange.check()
    columns = list(zip(*got.tolist(), strict=True))
    return Counts(
        most_tokens=max(columns[0]),
        most_strays=max(columns[end]),
        tokens=sum(columns[1 + exchanges.rank]),
        per_expert=[-(-sum(column) // align) * align for column in columns[1 + ranks : end]],
        between_ranks=got[:, 1 : 1 + ranks],
    )
