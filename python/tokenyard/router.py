"""Chooses each token's experts, and their weights, from a router's logits."""

from torch import Tensor

from tokenyard import _bridge
from tokenyard._ops.router import SCORINGS, Router
from tokenyard.route import Dispatched, Route


def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    bias: Tensor | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    group_top: int = 2,
    renormalize: bool = False,
    scale: float = 1.0,
    sms: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Chooses each token's `top_k` experts, best first.

    Ties go to the lower id. An expert whose logit or bias is -inf is never chosen, and slots that are left over have
    id -1 and weight 0. NaN ranks above every number, so a token with a NaN logit gets a NaN weight.

    Args:
        logits: `[tokens, experts]` bfloat16, float16 or float32.
        top_k: The slots of each token.
        scoring: `"softmax"`, `"sigmoid"` or `"sqrtsoftplus"`.
        bias: `[experts]` floats, added to the scores for the choice alone.
        groups, top_groups: The experts form `groups` equal runs, and a token chooses within its best `top_groups`.
        group_top: A group counts as the sum of this many of its best scores.
        renormalize: Whether to divide the chosen scores by their sum.
        scale: A number that then multiplies them.
        sms: The most SMs, or CPU threads, to use.

    Returns:
        `topk_ids` in int32 and `topk_weights` in float32, both `[tokens, top_k]`.
    """
    _bridge.require_choice("scoring", scoring, SCORINGS)
    if not isinstance(scale, int | float):
        raise TypeError(f"scale is {scale!r}, but must be a number.")
    weights, ids = Router(
        logits, top_k, scoring, bias, groups, top_groups, group_top, bool(renormalize), float(scale), sms
    ).apply()
    return ids, weights


# The function hides the module `tokenyard.route`, so it answers for that module's names.
vars(route).update(Dispatched=Dispatched, Route=Route)
