"""A SwiGLU layer on one rank, by default Qwen3-30B's, in tokenyard and in the baselines, on the same values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import tokenyard as ty
from tokenyard import _reference
from tokenyard.bench.gemm_inputs import random_bf16, random_experts
from tokenyard.models import MODELS, Model

MODEL = MODELS["qwen3-30b"]


class Inputs:
    """`leaves` are x, the top-k weights, gate_up and down. `grad` is the gradient of the result."""

    def __init__(self, tokens: int, model: Model = MODEL) -> None:
        self.model = model
        scores, self.ids = torch.randn(tokens, model.experts, device="cuda").topk(model.top_k)
        self.grad = random_bf16(tokens, model.hidden)
        x, weights = random_bf16(tokens, model.hidden), scores.softmax(-1).bfloat16()
        stacks = map(torch.nn.Parameter, random_experts(model, ranks=1))
        self.leaves = [x.requires_grad_(), weights.requires_grad_(), *stacks]

    def exact_gradients(self) -> list[Tensor]:
        """In float32."""
        x, weights, *stacks = (leaf.detach().float().requires_grad_() for leaf in self.leaves)
        # Taken apart once, so that each expert's gradient is not padded to the size of them all.
        gate_up, down = (stack.unbind() for stack in stacks)
        out = _reference.moe(x, self.ids, weights, gate_up, down, activation=self.model.activation)
        return list(torch.autograd.grad(out, [x, weights, *stacks], self.grad.float()))


@dataclass
class Layer:
    forward: Callable[[], Tensor]
    leaves: Sequence[Tensor]
    grad: Tensor
    # Lays the gradients out as those of Inputs.leaves. None if the layer chose its own routing.
    as_ours: Callable[[Sequence[Tensor]], Sequence[Tensor]] | None = list

    def step(self) -> Sequence[Tensor]:
        return torch.autograd.grad(self.forward(), self.leaves, self.grad)


def ours(inputs: Inputs, format: str | None = None) -> Layer:
    x, weights, gate_up, down = inputs.leaves
    return Layer(
        lambda: ty.moe(x, inputs.ids, weights, gate_up, down, format=format), inputs.leaves, inputs.grad
    )


def transformers_module(device: str) -> Any:
    """Its weights are not initialised."""
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    config = Qwen3MoeConfig(
        hidden_size=MODEL.hidden, num_experts=MODEL.experts, moe_intermediate_size=MODEL.inner
    )
    with torch.device(device):
        return Qwen3MoeExperts(config)


def transformers(inputs: Inputs) -> Layer:
    module = transformers_module("meta")
    module.config._experts_implementation = "grouped_mm"
    x, weights, module.gate_up_proj, module.down_proj = inputs.leaves
    return Layer(lambda: module(x, inputs.ids, weights), inputs.leaves, inputs.grad)


def sonic_moe(inputs: Inputs, own_router: bool = False) -> Layer:
    """With its gate and up rows interleaved, as it prefers. Its own router costs a GEMM but plans faster."""
    import sonicmoe
    from sonicmoe.enums import ActivationType

    model, (x, weights, gate_up, down) = inputs.model, inputs.leaves
    mixed = gate_up.detach().unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2).requires_grad_()
    router = random_bf16(model.experts, model.hidden, std=model.hidden**-0.5).requires_grad_()
    tokens = torch.arange(len(x), dtype=torch.int32, device="cuda").repeat_interleave(model.top_k)
    experts = inputs.ids.flatten().int()

    def forward() -> Any:
        stacks = (mixed.permute(1, 2, 0), None, down.permute(1, 2, 0), None)
        options = (torch.cuda.current_stream().cuda_stream, ActivationType.SWIGLU)
        if own_router:
            return sonicmoe.moe_TC_softmax_topk_layer(x, router, *stacks, model.top_k, *options)[0]
        return sonicmoe.moe_general_routing_inputs(
            x, weights.flatten(), tokens, experts, *stacks, model.experts, *options
        )[0]

    def as_ours(grads: Sequence[Tensor]) -> list[Tensor]:
        return [grads[0], grads[1], grads[2].unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2), grads[3]]

    leaves = [x, router if own_router else weights, mixed, down]
    return Layer(forward, leaves, inputs.grad, None if own_router else as_ours)
