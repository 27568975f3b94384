"""`Buffer.dispatch` sends a token where `is_token_in_rank` says, but an exchange follows slots. This makes them."""

import torch
from torch import Tensor

_MOST_SLOTS = 64


def slots_in_ranks(topk_idx: Tensor, in_rank: Tensor, local_experts: int) -> Tensor:
    """A caller may keep a token from a rank, whatever its ids say."""
    owners = (topk_idx // local_experts).clamp_(0, in_rank.shape[1] - 1).long()
    return topk_idx.where(in_rank.gather(1, owners), -1)


def ranks_as_slots(in_rank: Tensor, local_experts: int) -> Tensor:
    ranks = in_rank.shape[1]
    if ranks > _MOST_SLOTS:
        raise ValueError(
            f"A token could go to {ranks} ranks, but the most is {_MOST_SLOTS}. Pass topk_idx, with no more slots."
        )
    return _first_experts(in_rank, local_experts)


def with_extra_ranks(slots: Tensor, extra_ranks: Tensor, most: int, local_experts: int) -> Tensor:
    """Adds slots for the ranks that want a token but have none of its experts. No token has over `most` of those."""
    # The width does not follow `most`, because each width has a window of its own.
    spare = min(extra_ranks.shape[1], _MOST_SLOTS - slots.shape[1])
    if most > spare:
        raise ValueError(
            f"is_token_in_rank sends a token to {most} ranks that have none of its experts, "
            f"but beside {slots.shape[1]} slots the most is {spare}."
        )
    return torch.cat([slots, _first_experts(extra_ranks, local_experts).topk(spare).values], 1)


def _first_experts(in_rank: Tensor, local_experts: int) -> Tensor:
    """Ids that reach the same ranks."""
    end = in_rank.shape[1] * local_experts
    return torch.arange(0, end, local_experts, dtype=torch.int32, device=in_rank.device).where(in_rank, -1)
