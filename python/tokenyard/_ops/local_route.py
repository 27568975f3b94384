"""The operator that stands for `dispatch` in a layer with no exchange. It makes the route, but not the rows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenyard import _C, _bridge
from tokenyard._ops.operator import Operator, Results, register
from tokenyard._ops.plan import Sizes


@register("local_route", results=2, differentiable=0)
@dataclass
class LocalRoute(Operator):
    """Gives the rows' weights and the plan."""

    x: Tensor
    topk_ids: Tensor
    topk_weights: Tensor
    sizes: Sizes
    sms: int | None

    def run(self) -> Results:
        return _C.local_route(
            _bridge.view("x", self.x),
            _bridge.view("topk_ids", self.topk_ids),
            _bridge.view("topk_weights", self.topk_weights),
            self.sizes.local_experts,
            # As in Dispatch.
            _bridge.context(self.x.device, self.sms, zero_integers=True),
        )

    def fake(self) -> Results:
        x, sizes = self.x, self.sizes
        weights = x.new_empty(sizes.worst_case(None), dtype=torch.float32)
        return weights, x.new_empty(sizes.plan_words(x.shape[0]), dtype=torch.int32)
