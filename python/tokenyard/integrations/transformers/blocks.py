"""How the blocks of the families in families.py call `StackedExperts`, which takes tokens, ids and weights."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tokenyard.integrations.transformers.modules import each_slot

Forward = Callable[..., Any]


def _forward(call_experts: Forward, block: Any, *args: Any, **kwargs: Any) -> Any:
    view = copy.copy(block)
    vars(view)["experts"] = functools.partial(call_experts, block)
    return type(block).forward(view, *args, **kwargs)


def with_own_forward(call_experts: Forward) -> Forward:
    """The block's own `forward`, in which `self.experts(...)` is `call_experts(self, ...)`."""
    return functools.partial(_forward, call_experts)


def _top_k_softmax(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    values, ids = logits.topk(top_k, -1)
    return ids, values.softmax(-1)


def aria(block: Any, x: Tensor, logits: Tensor) -> Any:
    return block.experts(x, *_top_k_softmax(logits, block.config.moe_topk))


def dbrx(block: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Any:
    return block.experts(x.flatten(0, -2), ids, weights).view(x.shape)


def longcat(block: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Any:
    """The ids past the last expert stand for the identity."""
    identity = weights.masked_fill(ids < block.config.n_routed_experts, 0).sum(-1, keepdim=True)
    return block.experts(x, ids, weights) + (x * identity).to(x.dtype)


def switch(block: Any, x: Tensor, mask: Tensor, weights: Tensor) -> Any:
    """`mask` is one-hot, or zeros for a token past its expert's capacity."""
    taken, ids = mask.max(-1)
    return block.experts(x, ids.masked_fill(taken == 0, mask.shape[-1]), weights)


def nllb(block: Any, x: Tensor, top_1_mask: Tensor, probabilities: Tensor) -> Any:
    """`probabilities` has a weight for each expert, which is zero but for a token's two."""
    weights, ids = probabilities.topk(2, -1)
    ids, dropout = (
        ids.masked_fill(weights == 0, probabilities.shape[-1]),
        block.experts.config.moe_token_dropout,
    )
    if not (block.training and dropout):
        return block.experts(x, ids, weights * (1 - dropout))
    rows = torch.nn.functional.dropout(each_slot(block.experts, x, ids), dropout)
    return (rows * weights[..., None]).sum(1).to(x.dtype)


def jetmoe_forward(block: Any, layer_input: Tensor) -> Any:
    x = layer_input.flatten(0, -2)
    ids, weights = _top_k_softmax(block.router(x)[-1], block.router.top_k)
    return block.experts(x, ids, weights.to(x.dtype)).view(layer_input.shape) + block.bias


def llama4_forward(block: Any, hidden_states: Tensor) -> Any:
    """The weights scale what enters the experts, so each slot is a token of its own."""
    x = hidden_states.flatten(0, -2)
    scores, logits = block.router(x)
    ids = logits.topk(block.top_k, -1).indices
    rows, slots = (x[:, None] * scores.gather(1, ids)[..., None]).flatten(0, 1), ids.view(-1, 1)
    routed = block.experts(rows, slots, torch.ones_like(slots, dtype=x.dtype)).view(*ids.shape, x.shape[1])
    return block.shared_expert(x) + routed.sum(1), logits
