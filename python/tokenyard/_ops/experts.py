"""The operators behind `experts`."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokenyard import _C, _bridge
from tokenyard._formats import CODES
from tokenyard._groups import Groups
from tokenyard._ops import gradients
from tokenyard._ops.autograd import Needs, Tensors
from tokenyard._ops.kept import Fp8Copies
from tokenyard._ops.operands import ExpertWeights, Operand, native_groups
from tokenyard._ops.operator import Forward, Operator, Results, register
from tokenyard._ops.plan import Plan


def keeping_is_free(experts: ExpertWeights) -> bool:
    """Whether the first GEMM's kernel can store the preactivation on the way. If not, backward works it out again."""
    if experts.format not in (None, "fp8") or any(w.format for w in experts.stacks):
        return False
    w = experts.gate_up.data
    gated = experts.up is not None or w.shape[1] != experts.down.data.shape[2]
    first = [(s.data.shape, s.data.stride(), s.data.storage_offset()) for s in experts.stacks[:-1]]
    return _C.preactivation_is_free(w.get_device(), first, bool(gated), bool(experts.activation.interleaved))


@register("experts", results=2)
@dataclass
class Experts(Operator):
    rows: Operand
    experts: ExpertWeights
    groups: Groups
    weights: Tensor | None
    sms: int | None
    out: Tensor | None = None
    clear: bool = False  # This and `dtype` are as in GroupedGemm.
    dtype: torch.dtype | None = None
    keep: bool = False  # Whether the second result is the preactivation.
    plan: Plan | None = None  # A local one. `rows` are then its tokens, and only `moe` has the derivative.

    @property
    def result_type(self) -> torch.dtype:
        return (self.dtype or self.rows.dtype) if self.out is None else self.out.dtype

    def inputs(self) -> Tensors:
        return self.rows.differentiable, self.weights, *self.experts.inputs(), self.out

    def native(self, out: Tensor | None = None, preactivation: Tensor | None = None) -> _C.ExpertsCall:
        return _C.ExpertsCall(
            self.rows.native("rows"),
            self.experts.native(),
            native_groups(self.groups),
            _bridge.optional_view("weights", self.weights),
            CODES[self.experts.format],
            _bridge.optional_view("out", out),
            _bridge.optional_view("preactivation", preactivation),
        )

    def check(self) -> None:
        self.native(self.out).check(_bridge.context(self.rows.data.device, self.sms))

    def run(self) -> Results:
        out, preactivation = self.fake() if self.dtype or self.keep else (None, None)
        out = out if self.out is None else self.out
        call, context = self, _bridge.context(self.rows.data.device, self.sms)
        if copies := Fp8Copies.find(self.experts.kept.copies):
            call = replace(self, experts=copies.for_forward(self.experts, context))
        native = call.native(out, preactivation)
        result = (
            native.forward(context)
            if self.plan is None
            else native.forward_along(self.plan.native(), context)
        )
        result = result if out is None else out
        if self.clear:
            gradients.clear_unused(result if self.out is None else None, self.groups, self.sms)
            gradients.clear_unused(preactivation, self.groups, self.sms)
        return result, preactivation

    def fake(self) -> Results:
        shape = self.rows.shape if self.plan is None else (self.plan.capacity, self.rows.shape[1])
        out = self.rows.data.new_empty(shape, dtype=self.result_type)
        width = self.experts.gate_up.shape[1] * (1 if self.experts.up is None else 2)
        return out, out.new_empty(out.shape[0], width) if self.keep else None

    def forward(self) -> Forward:
        if self.plan is not None:
            raise NotImplementedError(f"{self.op} has no derivative if it is given a plan. Call `moe`.")
        keep = not self.rows.format and keeping_is_free(self.experts)
        out, preactivation = replace(self, keep=keep or self.keep).through_dispatcher()
        results = out, preactivation if self.keep else out.new_empty(0, dtype=torch.float32)
        return results, ExpertsDerivative(replace(self, out=None), preactivation if keep else None)


@dataclass
class ExpertsDerivative:
    call: Experts
    preactivation: Tensor | None

    def backward(self, needs: Needs, grads: Tensors) -> Tensors:
        if grads[0] is None:
            return ()
        call = self.call
        grad = gradients.as_weights_type(grads[0], call.rows, call.experts.gate_up, call.experts.down)
        found = ExpertsBackward(grad, self, gradients.wanted_of(needs)).through_dispatcher()
        return *found, gradients.outside_groups(grads[0], call.groups) if needs[-1] else None


@register("experts_backward", results=7, differentiable=7)
@dataclass
class ExpertsBackward(Operator):
    grad: Tensor
    saved: ExpertsDerivative
    wanted: gradients.Wanted

    def inputs(self) -> Tensors:
        return self.grad, *self.saved.call.inputs()

    def run(self) -> Results:
        call = self.saved.call
        found = call.native(None, self.saved.preactivation).backward(
            _bridge.view("grad", self.grad), self.wanted, _bridge.context(self.grad.device, call.sms)
        )
        gradients.clear_unused(found[0] if call.clear else None, call.groups, call.sms)
        gradients.clear_unused(found[1], call.groups, call.sms)
        return found

    def fake(self) -> Results:
        return (
            gradients.empty_for(self.grad, self.wanted.rows),
            gradients.empty_for(self.saved.call.weights, self.wanted.weights),
            *gradients.empty_for_experts(self.grad, self.saved.call.experts, self.wanted),
        )
