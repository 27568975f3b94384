"""The operators behind `moe`.

Without autograd the layer is one native call. With it, the forward pass is the three named steps, so that selective
checkpointing can tell them apart. Neither the dispatched rows nor the experts' results are kept.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import traceback
from torch.utils.checkpoint import CheckpointPolicy

from tokenyard import _C, _bridge
from tokenyard._formats import CODES
from tokenyard._ops import gradients, kept
from tokenyard._ops.autograd import Needs, Tensors, tracked
from tokenyard._ops.collective import Collective
from tokenyard._ops.combine import Combine
from tokenyard._ops.dispatch import Dispatch, DispatchOptions, Received
from tokenyard._ops.endpoint import Endpoint, ExchangeArgs
from tokenyard._ops.experts import Experts, keeping_is_free
from tokenyard._ops.fp8_weights import Transposed, quantize_experts
from tokenyard._ops.local_route import LocalRoute
from tokenyard._ops.operands import ExpertWeights, Operand
from tokenyard._ops.operator import Forward, Results, register
from tokenyard._ops.plan import Plan
from tokenyard._ops.schema import EagerOnly
from tokenyard._ops.unfused import run_unfused, weighs_in_experts
from tokenyard._rebalance.tracking import use_weights


def _being_checkpointed() -> bool:
    """In a compiled checkpoint. Working the preactivation out again in its forward pass would keep the rows."""
    policy = traceback.get_current_meta().get("recompute")
    return policy in (CheckpointPolicy.PREFER_RECOMPUTE, CheckpointPolicy.MUST_RECOMPUTE)


@register("moe", results=2)
@dataclass
class Moe(Collective):
    """The second result is empty. Inductor fails on an operator that has one result and is given no `order`."""

    x: Tensor
    topk_ids: Tensor
    topk_weights: Tensor
    experts: ExpertWeights
    exchange: ExchangeArgs
    sms: int | None
    max_tokens: int | None = None
    capacity: int | None = None
    out: Tensor | None = None
    invariant: bool = False
    recompute: bool = False
    saves_transposed: bool = True  # FP8 weights. A module decides for itself which copies outlast a call.
    bias: Tensor | None = None  # The shared expert's result, if the call cannot go straight to `run`.
    shared: EagerOnly[ExpertWeights | None] = None

    def inputs(self) -> Tensors:
        return self.x, self.topk_weights, *self.experts.inputs(), self.bias, self.exchange.anchor

    def native(self) -> _C.MoeCall:
        return _C.MoeCall(
            _bridge.view("x", self.x),
            self.experts.native(),
            self.exchange.require_endpoint().native if self.exchange.sizes.handle else None,
            _bridge.optional_integer("max_tokens", self.max_tokens),
            _bridge.optional_integer("capacity", self.capacity),
            CODES[self.experts.format],
            _bridge.optional_view("out", self.out),
            _bridge.optional_view("bias", self.bias),
            None if self.shared is None else self.shared.native(),
            self.invariant,
        )

    def check(self) -> None:
        _bridge.view("topk_weights", self.topk_weights)
        self.native().check(_bridge.view("topk_ids", self.topk_ids))

    def run(self) -> Results:
        if self.recorded and not any(w.format for w in self.experts.stacks):
            # A compiled graph does not run the public function.
            use_weights(self.exchange.sizes.handle, self.experts.inputs())
        out = self.native().forward(
            _bridge.view("topk_ids", self.topk_ids),
            _bridge.view("topk_weights", self.topk_weights),
            _bridge.context(self.x.device, self.sms),
        )
        return out, None

    def fake(self) -> Results:
        return self.x.new_empty(self.x.shape), None

    def forward(self) -> Forward:
        self.exchange, self.out = self.exchange.voting_for(*self.inputs()[:-1]), None
        out, derivative = self.in_steps()
        return (out, out.new_empty(0, dtype=torch.float32)), derivative

    def in_steps(self, endpoint: Endpoint | None = None) -> tuple[Tensor, "MoeDerivative | None"]:
        """The layer as dispatch, experts and combine.

        Without `endpoint`, they are this operator's forward pass, and share its one derivative. With it, the
        activation is a callable, so autograd follows each step, and the ranks agree on gradients for each.
        """
        x, experts, exchange, sms = self.x, self.experts, self.exchange, self.sms
        local = endpoint is None and not exchange.sizes.handle
        if local:
            # The experts read the tokens themselves.
            weights, words = LocalRoute(
                x, self.topk_ids, self.topk_weights, exchange.sizes, sms
            ).through_dispatcher()
            plan = exchange.sizes.new_plan(words, x.shape[0], weights.shape[0], None)
            rows, anchor, wanted = Operand(x), None, exchange.vote
        else:
            (rows, weights, plan, anchor), wanted = self._dispatch(endpoint)

        early, late = (weights, None) if weighs_in_experts(x.dtype) else (None, weights)
        saves = wanted and not self.recompute and not _being_checkpointed()
        keep = saves and keeping_is_free(experts)
        step = Experts(rows, experts, exchange.sizes.groups_in(plan), early, sms, dtype=x.dtype, keep=keep)
        step.plan = plan if local else None
        transposed = None
        if (
            saves
            and self.saves_transposed
            and experts.format == "fp8"
            and not any(w.format for w in experts.stacks)
        ):
            step.experts, transposed = quantize_experts(experts, sms)
        y, preactivation = step.through_dispatcher() if endpoint is None else (run_unfused(step), None)
        del rows, step

        if endpoint is not None:
            exchange = endpoint.arguments("combine", tracked(y, late, anchor), anchor)
        combine = Combine(y, plan, late, None, self.out, exchange, sms, self.bias)
        out = (combine.through_dispatcher() if endpoint is None else combine.apply())[0]
        if not wanted or weights is None:
            return out, None
        saved = preactivation if keep else None
        return out, MoeDerivative(x, experts, plan, weights, saved, transposed, exchange.for_backward(), sms)

    def _dispatch(self, endpoint: Endpoint | None) -> tuple[Received, bool]:
        """The first of those steps, and whether this operator then needs a derivative."""
        x, experts, exchange = self.x, self.experts, self.exchange
        # Tokens travel in the format that the first GEMM takes.
        format = experts.format or experts.gate_up.row_format
        max_tokens, capacity = (self.max_tokens, self.capacity) if exchange.sizes.handle else (None, None)
        if endpoint is not None:
            own = tracked(*self.inputs()[:-1])
            anchor = endpoint.anchor if own and not tracked(x, self.topk_weights) else None
            exchange = endpoint.arguments("dispatch", own, anchor)
        options = DispatchOptions(1, max_tokens, capacity, format)
        dispatch = Dispatch(Operand(x), self.topk_ids, self.topk_weights, None, options, exchange, self.sms)
        results = dispatch.through_dispatcher() if endpoint is None else dispatch.apply()
        wanted = endpoint is None and exchange.any_rank_wants_gradients("moe", results[-1])
        return dispatch.received(results), wanted


@dataclass
class MoeDerivative:
    x: Tensor
    experts: ExpertWeights
    plan: Plan
    weights: Tensor  # Of the rows.
    preactivation: Tensor | None
    transposed: Transposed | None
    exchange: ExchangeArgs
    sms: int | None

    def backward(self, needs: Needs, grads: Tensors) -> Tensors:
        grad = torch.zeros_like(self.x) if grads[0] is None else gradients.dense(grads[0])
        return *MoeBackward(grad, self, gradients.wanted_of(needs)).through_dispatcher(), grad


@register("moe_backward", results=7, differentiable=7)
@dataclass
class MoeBackward(Collective):
    grad: Tensor
    saved: MoeDerivative
    wanted: gradients.Wanted

    def inputs(self) -> Tensors:
        return self.grad, self.saved.x, *self.saved.experts.inputs()

    def run(self) -> Results:
        saved, x = self.saved, self.saved.x
        exchange: Any = saved.exchange.native(x, x.device)
        shared_with_peers = exchange if saved.exchange.sizes.handle else None
        weights, kept_for_each = kept.for_backward(saved.experts, saved.transposed, self.wanted)
        experts, format = weights.native(), CODES[weights.format]
        call = _C.MoeCall(
            _bridge.view("x", x), experts, shared_with_peers, None, None, format, None, None, None, False
        )
        found = call.backward(
            _bridge.view("grad", self.grad),
            exchange,
            saved.plan.native(),
            saved.exchange.sizes.top_k,
            _bridge.view("weights", saved.weights),
            _bridge.optional_view("preactivation", saved.preactivation),
            self.wanted,
            kept_for_each[0],
            kept_for_each[1],
            kept_for_each[2],
            _bridge.context(x.device, saved.sms),
        )
        if not saved.experts.kept.sums:
            return found
        # Autograd runs a parameter's hooks only if it gets a gradient, so one that went to a sum needs a stand-in.
        return tuple(empty if one is None else one for one, empty in zip(found, self.fake(), strict=True))

    def fake(self) -> Results:
        x, top_k = self.saved.x, self.saved.exchange.sizes.top_k
        experts = gradients.empty_for_experts(self.grad, self.saved.experts, self.wanted)
        return x.new_empty(x.shape), x.new_empty(x.shape[0], top_k, dtype=torch.float32), *experts
