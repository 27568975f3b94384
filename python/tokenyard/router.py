"""Chooses each token's experts, and their weights, from a router's logits."""

from torch import Tensor

from tokenyard import _bridge
from tokenyard._ops import router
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
    """`topk_ids` in int32 and `topk_weights` in float32, best first, from `[tokens, experts]` logits.

    `scoring` is `"softmax"`, `"sigmoid"` or `"sqrtsoftplus"`. `bias` is added to the scores for the choice alone. With
    `groups`, the experts form that many equal runs, and a token chooses within its best `top_groups`. A group counts
    as the sum of its `group_top` best. The weights are the chosen scores, divided by their sum with `renormalize`,
    times `scale`.

    Ties go to the lower id. An expert whose logit or bias is -inf is never chosen, and slots that are left over have
    id -1 and weight 0. NaN ranks above every number, so a token with a NaN logit gets a NaN weight.
    """
    _bridge.require_choice("scoring", scoring, router.SCORINGS)
    if not isinstance(scale, int | float):
        raise TypeError(f"scale is {scale!r}, but must be a number.")
    weights, ids = router.route(
        logits=logits,
        top_k=top_k,
        scoring=scoring,
        bias=bias,
        groups=groups,
        top_groups=top_groups,
        group_top=group_top,
        renormalize=bool(renormalize),
        scale=float(scale),
        sms=sms,
    )
    return ids, weights


# The function hides the module `tokenyard.route`, so it answers for that module's names.
vars(route).update(Dispatched=Dispatched, Route=Route)
