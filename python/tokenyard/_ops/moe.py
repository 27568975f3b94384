"""The operators behind `moe`.

Without autograd it is one native call. With it, the forward pass is the three named steps, so that selective
checkpointing can tell them apart. Neither the dispatched rows nor the experts' results are kept.

A shared expert is no argument of the operator. It reaches `run` as `a.shared` only if the call goes straight there,
and otherwise its result is the `bias`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import traceback
from torch.utils.checkpoint import CheckpointPolicy

from tokenyard import _C, _bridge
from tokenyard._formats import native_format
from tokenyard._ops import gradients
from tokenyard._ops.endpoint import BACKWARD, FORWARD, ROUTE, Collective, Sizes, native_exchange, native_route
from tokenyard._ops.exchange import combine, dispatch, for_backward, need_gradients, wanted_by_any
from tokenyard._ops.experts import experts, keeping_is_free
from tokenyard._ops.operands import EXPERT_INPUTS, EXPERTS, dense, native_experts
from tokenyard._ops.operator import Arguments, Gradients, Results
from tokenyard._rebalance.tracking import use_weights


def first_format(format: int, gate_up_format: int) -> int:
    """That in which tokens travel."""
    return format or (native_format("fp8") if gate_up_format == native_format("fp8_block") else 0)


def weighs_in_experts(dtype: torch.dtype) -> bool:
    """Rather than in combine, as the native `moe` does. In float16, a result may fit only once it is weighted."""
    return dtype == torch.float16


def _native(a: Arguments) -> _C.MoeCall:
    x = _bridge.view("x", a.x)
    exchange: Any = native_exchange(a, 0, a.x.device) if a.exchange[0] else None
    return _C.MoeCall(
        x,
        native_experts(a),
        exchange,
        _bridge.optional_integer("max_tokens", a.max_tokens),
        _bridge.optional_integer("capacity", a.capacity),
        a.format,
        _bridge.optional_view("out", a.out),
        _bridge.optional_view("bias", a.bias),
        native_experts(Arguments(**a.shared)) if hasattr(a, "shared") else None,
    )


def _being_checkpointed() -> bool:
    """In a compiled checkpoint. Working the product out again in the forward pass would mean keeping the rows."""
    policy = traceback.get_current_meta().get("recompute")
    return policy in (CheckpointPolicy.PREFER_RECOMPUTE, CheckpointPolicy.MUST_RECOMPUTE)


class Moe(Collective):
    schema = (
        f"moe(Tensor x, Tensor topk_ids, Tensor topk_weights, {EXPERTS}, SymInt? max_tokens, SymInt? capacity, "
        f"Tensor? out, {FORWARD}, Tensor? bias=None) -> Tensor"
    )
    inputs = ("x", "topk_weights", *EXPERT_INPUTS, "anchor", "bias")

    def check(self, a: Arguments) -> None:
        _bridge.view("topk_weights", a.topk_weights)
        _bridge.optional_integer("sms", a.sms, 32)
        _native(a).check(_bridge.view("topk_ids", a.topk_ids))

    def run(self, a: Arguments) -> Results:
        if a.recorded and not any(a.weight_formats):
            # A compiled graph does not run the public function.
            use_weights(a.exchange[0], (*a.gate_up, *a.up, *a.down, a.gate_up_bias, a.down_bias))
        out = _native(a).forward(
            _bridge.view("topk_ids", a.topk_ids),
            _bridge.view("topk_weights", a.topk_weights),
            _bridge.context(a.x.device, a.sms),
        )
        return (out,)

    def shapes(self, a: Arguments) -> Results:
        return (a.x.new_empty(a.x.shape),)

    def forward(self, a: Arguments) -> tuple[Results, dict[str, Any] | None]:
        sizes, format = Sizes(*a.exchange), first_format(a.format, a.weight_formats[0])
        defaults: dict[str, Any] = {
            "plan": None,
            "route": [],
            "round_scale": False,
            "column_scales": False,
            "align": 1,
            "group_stride": None,
        }
        a.vote = a.vote or need_gradients(*(getattr(a, name) for name in self.inputs if name != "anchor"))
        if not sizes.handle:
            a.max_tokens = a.capacity = None
        rows, weights, _, plan, *planes, poll = dispatch.call(
            a, x=[a.x], x_format=0, format=format, **defaults
        )
        wanted = wanted_by_any(a, "moe", poll)
        route = sizes.route(a.x.shape[0], rows.shape[0], a.max_tokens)
        starts, counts = sizes.groups_in(plan)
        keep = wanted and keeping_is_free(a) and not _being_checkpointed()
        early = weighs_in_experts(a.x.dtype)
        y, product = experts.call(
            a,
            rows=[None, *planes[:2], planes[2] if format == native_format("nvfp4") else None]
            if format
            else [rows],
            rows_format=format,
            starts=starts,
            counts=counts,
            expected_rows=route[2],
            weights=weights if early else None,
            out=None,
            dtype=a.x.dtype,
            keep=keep,
            clear=False,
        )
        del rows, planes
        along = {"plan": plan, "route": route}
        out, _ = combine.call(
            a, y=y, **along, weights=None if early else weights, format=0, out=None, bias=a.bias
        )
        if not wanted:
            return (out,), None
        kept = {
            name: getattr(a, name) for name in ("x", *EXPERT_INPUTS, "weight_formats", "activation", "format")
        }
        return (out,), for_backward(a) | along | kept | {
            "weights": weights,
            "product": product if keep else None,
        }

    def backward(self, a: Arguments, needed: set[str], *grads: Tensor | None) -> Gradients:
        grad = torch.zeros_like(a.x) if grads[0] is None else dense(grads[0])
        found = moe_backward.call(a, grad=grad, wanted=gradients.wanted_of(needed, "x", "topk_weights"))
        return dict(zip(self.inputs, found, strict=False), bias=grad)


class MoeBackward(Collective):
    schema = (
        f"moe_backward(Tensor grad, Tensor x, {EXPERTS}, {ROUTE}, Tensor weights, Tensor? product, bool[] wanted, "
        f"{BACKWARD}) -> {gradients.RESULTS}"
    )
    inputs = ("grad", "x", *EXPERT_INPUTS)
    outputs = 7

    def run(self, a: Arguments) -> Results:
        a.max_tokens = a.capacity = a.out = a.bias = None
        return _native(a).backward(
            _bridge.view("grad", a.grad),
            native_exchange(a, a.x.shape[1], a.x.device),
            native_route(a),
            Sizes(*a.exchange).top_k,
            _bridge.view("weights", a.weights),
            _bridge.optional_view("product", a.product),
            tuple(a.wanted),
            _bridge.context(a.x.device, a.sms),
        )

    def shapes(self, a: Arguments) -> Results:
        topk_weights = a.x.new_empty(a.x.shape[0], Sizes(*a.exchange).top_k, dtype=torch.float32)
        return a.x.new_empty(a.x.shape), topk_weights, *gradients.empty_experts(a)


moe = Moe()
moe_backward = MoeBackward()
