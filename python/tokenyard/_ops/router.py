"""The operator behind `route`."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tokenyard import _C, _bridge
from tokenyard._ops.autograd import Needs, Tensors
from tokenyard._ops.operator import Forward, Operator, Results, register

# In the order of the native Scoring.
SCORINGS = ("softmax", "sigmoid", "sqrtsoftplus")


@register("route", results=2)
@dataclass
class Router(Operator):
    """Gives the weights, then the ids."""

    logits: Tensor
    top_k: int
    scoring: str
    bias: Tensor | None
    groups: int | None
    top_groups: int | None
    group_top: int
    renormalize: bool
    scale: float
    sms: int | None

    def inputs(self) -> Tensors:
        return (self.logits,)

    def native(self) -> tuple[Any, int, Any]:
        options = (
            SCORINGS.index(self.scoring),
            _bridge.optional_view("bias", self.bias),
            _bridge.optional_integer("groups", self.groups),
            _bridge.optional_integer("top_groups", self.top_groups),
            _bridge.integer("group_top", self.group_top),
            self.renormalize,
            self.scale,
        )
        return _bridge.view("logits", self.logits), _bridge.integer("top_k", self.top_k), options

    def run(self) -> Results:
        ids, weights = _C.route(*self.native(), _bridge.context(self.logits.device, self.sms))
        return weights, ids

    def fake(self) -> Results:
        shape = (self.logits.shape[0], self.top_k)
        return tuple(self.logits.new_empty(shape, dtype=dtype) for dtype in (torch.float32, torch.int32))

    def forward(self) -> Forward:
        results = self.through_dispatcher()
        # Training updates the bias in place, perhaps before the backward pass.
        return results, RouterDerivative(replace(self, bias=None), results[1])


def scores_of(scoring: str, logits: Tensor) -> Tensor:
    if scoring == "softmax":
        # A token whose logits are all -inf has no gradient, rather than NaN.
        return logits.clamp(min=torch.finfo(logits.dtype).min).softmax(1)
    return logits.sigmoid() if scoring == "sigmoid" else torch.nn.functional.softplus(logits).sqrt()


@dataclass
class RouterDerivative:
    call: Router
    ids: Tensor

    def backward(self, needs: Needs, grads: Tensors) -> Tensors:
        if grads[0] is None:
            return ()
        call = self.call
        logits, used, index = call.logits.float(), self.ids >= 0, self.ids.clamp(min=0).long()
        every = scores_of(call.scoring, logits)
        scores, grad = every.gather(1, index).where(used, 0), (call.scale * grads[0]).where(used, 0)
        if call.renormalize:
            total = scores.sum(1, keepdim=True) + 1e-20
            grad = (grad - (grad * scores / total).sum(1, keepdim=True)) / total
        if call.scoring == "sqrtsoftplus":
            slopes = logits.gather(1, index).sigmoid() / (2 * scores.where(scores != 0, torch.inf))
        else:
            slopes = scores if call.scoring == "softmax" else scores * (1 - scores)
        own = grad * slopes
        # Renormalising cancels the softmax's denominator, through which the other experts count.
        others = call.scoring == "softmax" and not call.renormalize
        rest = -every * own.sum(1, keepdim=True) if others else torch.zeros_like(logits)
        return (rest.scatter_add(1, index, own).to(call.logits.dtype),)
