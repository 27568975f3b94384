"""The SM budget, and the conversions between bytes and tokens."""

from dataclasses import dataclass

# What a size hint makes room for, and the bounds on what a byte count gives.
_HINTED_TOKENS, _FEWEST_TOKENS, _MOST_TOKENS = 4096, 128, 16384
_USUAL_TOP_K = 8


def bytes_per_token(row_bytes: int, ranks: int, top_k: int = 0) -> int:
    """In a window: a row going out, and one coming back from each of the token's ranks."""
    return (1 + min(ranks, top_k or _USUAL_TOP_K)) * row_bytes


def tokens_in(num_bytes: int, hidden: int, ranks: int) -> int:
    return min(max(num_bytes // bytes_per_token(2 * hidden, ranks), _FEWEST_TOKENS), _MOST_TOKENS)


@dataclass
class Config:
    """Only `num_sms` has an effect, since the exchange has no chunks to tune. 0 sets no limit."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def __post_init__(self) -> None:
        if self.num_sms < 0:
            raise ValueError(f"num_sms is {self.num_sms}, but must not be negative.")

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return _HINTED_TOKENS * bytes_per_token(hidden_bytes, num_ranks)

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """An exchange sizes its own memory for other hosts."""
        return 0
