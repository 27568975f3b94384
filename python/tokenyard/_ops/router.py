"""The operator behind `route`."""

from typing import Any

import torch
from torch import Tensor

from tokenyard import _C, _bridge
from tokenyard._ops.operator import Arguments, Gradients, Operator, Results

# In the order of the native Scoring.
SCORINGS = ("softmax", "sigmoid", "sqrtsoftplus")


def _native(a: Arguments) -> tuple[Any, int, Any, Any]:
    options = (
        SCORINGS.index(a.scoring),
        _bridge.optional_view("bias", a.bias),
        _bridge.optional_integer("groups", a.groups),
        _bridge.optional_integer("top_groups", a.top_groups),
        _bridge.integer("group_top", a.group_top),
        a.renormalize,
        a.scale,
    )
    logits = _bridge.view("logits", a.logits)
    return logits, _bridge.integer("top_k", a.top_k), options, _bridge.context(a.logits.device, a.sms)


def _scores(scoring: str, logits: Tensor) -> Tensor:
    if scoring == "softmax":
        # A token whose experts are all closed has no gradient, rather than NaN.
        return logits.clamp(min=torch.finfo(logits.dtype).min).softmax(1)
    return logits.sigmoid() if scoring == "sigmoid" else torch.nn.functional.softplus(logits).sqrt()


class Router(Operator):
    """Gives the weights, then the ids."""

    schema = (
        "route(Tensor logits, int top_k, str scoring, Tensor? bias, int? groups, int? top_groups, int group_top, "
        "bool renormalize, float scale, SymInt? sms) -> (Tensor, Tensor)"
    )
    inputs = ("logits",)

    def check(self, a: Arguments) -> object:
        return _native(a)

    def run(self, a: Arguments) -> Results:
        ids, weights = _C.route(*_native(a))
        return weights, ids

    def shapes(self, a: Arguments) -> Results:
        shape = (a.logits.shape[0], a.top_k)
        return a.logits.new_empty(shape, dtype=torch.float32), a.logits.new_empty(shape, dtype=torch.int32)

    def forward(self, a: Arguments) -> tuple[Results, dict[str, Any]]:
        results = self.call(a)
        # Training updates the bias in place, perhaps before the backward pass.
        return results, vars(a) | {"bias": None, "ids": results[1]}

    def backward(self, a: Arguments, needed: set[str], *grads: Tensor | None) -> Gradients:
        if grads[0] is None:
            return {}
        logits, used, index = a.logits.float(), a.ids >= 0, a.ids.clamp(min=0).long()
        every = _scores(a.scoring, logits)
        scores, grad = every.gather(1, index).where(used, 0), (a.scale * grads[0]).where(used, 0)
        if a.renormalize:
            total = scores.sum(1, keepdim=True) + 1e-20
            grad = (grad - (grad * scores / total).sum(1, keepdim=True)) / total
        if a.scoring == "sqrtsoftplus":
            slopes = logits.gather(1, index).sigmoid() / (2 * scores.where(scores != 0, torch.inf))
        else:
            slopes = scores if a.scoring == "softmax" else scores * (1 - scores)
        own = grad * slopes
        # Renormalising cancels the softmax's denominator, through which the other experts count.
        others = a.scoring == "softmax" and not a.renormalize
        rest = -every * own.sum(1, keepdim=True) if others else torch.zeros_like(logits)
        return {"logits": rest.scatter_add(1, index, own).to(a.logits.dtype)}


route = Router()
