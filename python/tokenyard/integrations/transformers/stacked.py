"""An expert module with transformers' experts interface, for the families whose own modules lack it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import use_experts_implementation

from tokenyard.integrations.transformers.places import Place


@use_experts_implementation
class StackedExperts(nn.Module):
    """`places` has, for each of its `parameters`, where the family has that within the block around the experts."""

    gate_up_proj: nn.Parameter
    down_proj: nn.Parameter
    config: Any
    has_gate: bool
    has_bias: bool
    is_transposed: bool
    # The probability with which training drops values of the intermediate.
    dropout = 0.0
    # Further experts whose gate and up projections the family stores, though it never runs them.
    unused_experts = 0

    def __init__(
        self,
        config: Any,
        parameters: Mapping[str, nn.Parameter],
        places: Mapping[str, tuple[Place, ...]],
        act_fn: Any,
    ) -> None:
        super().__init__()
        for name, parameter in parameters.items():
            self.register_parameter(name, parameter)
        self.places, self.act_fn, self._is_hf_initialized = places, act_fn, True

    @property
    def num_experts(self) -> int:
        return len(self.down_proj)

    def _project(self, name: str, expert: int, x: Tensor) -> Tensor:
        weight = getattr(self, name)[expert]
        bias = getattr(self, name + "_bias")[expert] if self.has_bias else None
        return nn.functional.linear(x, weight.T if self.is_transposed else weight, bias)

    def activate(self, preactivation: Tensor) -> Tensor:
        activation: Any = self._apply_gate if self.has_gate else self.act_fn
        return nn.functional.dropout(activation(preactivation), self.dropout, self.training)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """The implementation "eager"."""
        result = torch.zeros_like(hidden_states)
        for expert in range(self.num_experts):
            tokens, slots = torch.where(top_k_index == expert)
            first = self._project(
                "gate_up_proj" if self.has_gate else "up_proj", expert, hidden_states[tokens]
            )
            rows = (
                self._project("down_proj", expert, self.activate(first)) * top_k_weights[tokens, slots, None]
            )
            result.index_add_(0, tokens, rows.to(result.dtype))
        return result


class ClampedExperts(StackedExperts):
    """Step-3.7's gate is clamped after its activation."""

    limit: float

    def _apply_gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        result: Tensor = self.act_fn(gate).clamp(max=self.limit) * up.clamp(-self.limit, self.limit)
        return result
