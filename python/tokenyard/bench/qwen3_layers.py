"""Qwen3-30B's layer on one rank, in tokenyard and in its peers, on the same values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import tokenyard as ty
from tokenyard import _reference
from tokenyard.models import MODELS

_MODEL = MODELS["qwen3-30b"]


def _random(*shape: int, std: float = 1.0) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(std=std)


class Inputs:
    """`leaves` are x, the top-k weights, gate_up and down. `grad` is the gradient of the result."""

    def __init__(self, tokens: int) -> None:
        experts, hidden, inner = _MODEL.experts, _MODEL.hidden, _MODEL.inner
        scores, self.ids = torch.randn(tokens, experts, device="cuda").topk(_MODEL.top_k)
        self.grad = _random(tokens, hidden)
        self.leaves = [
            _random(tokens, hidden).requires_grad_(),
            scores.softmax(-1).bfloat16().requires_grad_(),
            torch.nn.Parameter(_random(experts, 2 * inner, hidden, std=hidden**-0.5)),
            torch.nn.Parameter(_random(experts, hidden, inner, std=inner**-0.5)),
        ]

    def exact_gradients(self) -> list[Tensor]:
        """In float32."""
        x, weights, *stacks = (leaf.detach().float().requires_grad_() for leaf in self.leaves)
        # Taken apart once, so that each expert's gradient is not padded to the size of them all.
        gate_up, down = (stack.unbind() for stack in stacks)
        out = _reference.moe(x, self.ids, weights, gate_up, down, activation=_MODEL.activation)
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


def transformers(inputs: Inputs) -> Layer:
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    config = Qwen3MoeConfig(
        hidden_size=_MODEL.hidden, num_experts=_MODEL.experts, moe_intermediate_size=_MODEL.inner
    )
    config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        module: Any = Qwen3MoeExperts(config)
    x, weights, module.gate_up_proj, module.down_proj = inputs.leaves
    return Layer(lambda: module(x, inputs.ids, weights), inputs.leaves, inputs.grad)


def sonic_moe(inputs: Inputs, own_router: bool = False) -> Layer:
    """With its gate and up rows interleaved, as it prefers. Its own router costs a product but plans faster."""
    import sonicmoe
    from sonicmoe.enums import ActivationType

    x, weights, gate_up, down = inputs.leaves
    mixed = gate_up.detach().unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2).requires_grad_()
    router = _random(_MODEL.experts, _MODEL.hidden, std=_MODEL.hidden**-0.5).requires_grad_()
    tokens = torch.arange(len(x), dtype=torch.int32, device="cuda").repeat_interleave(_MODEL.top_k)
    experts = inputs.ids.flatten().int()

    def forward() -> Any:
        stacks = (mixed.permute(1, 2, 0), None, down.permute(1, 2, 0), None)
        options = (torch.cuda.current_stream().cuda_stream, ActivationType.SWIGLU)
        if own_router:
            return sonicmoe.moe_TC_softmax_topk_layer(x, router, *stacks, _MODEL.top_k, *options)[0]
        return sonicmoe.moe_general_routing_inputs(
            x, weights.flatten(), tokens, experts, *stacks, _MODEL.experts, *options
        )[0]

    def as_ours(grads: Sequence[Tensor]) -> list[Tensor]:
        return [grads[0], grads[1], grads[2].unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2), grads[3]]

    leaves = [x, router if own_router else weights, mixed, down]
    return Layer(forward, leaves, inputs.grad, None if own_router else as_ours)
