"""The layer in plain PyTorch, one expert at a time. It shares no arithmetic with the library that it checks."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from tokenyard.activation import Activation


def activate(x: Tensor, activation: Activation) -> Tensor:
    """From the preactivation `x` to the intermediate."""
    kind = activation.kind
    if not activation.gated:
        return functional.gelu(x) if kind == "gelu" else x.relu() ** (2 if kind == "relu2" else 1)
    if activation.bfloat16_inputs:
        x = x.bfloat16().to(x)
    gate, up = (x[..., 0::2], x[..., 1::2]) if activation.interleaved else x.chunk(2, -1)
    defaults = (1.702, 7.0, 1.0) if kind == "gpt_oss" else (1.0, math.inf, 0.0)
    given = (activation.alpha, activation.limit, activation.up_offset)
    alpha, limit, offset = (
        default if value is None else value for value, default in zip(given, defaults, strict=True)
    )
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + offset
    if kind == "situ":
        return 4 * (gate / 4).tanh() * (alpha * gate).sigmoid() * 25 * (up / 25).tanh()
    if kind in ("geglu", "geglu_tanh"):
        return functional.gelu(gate, approximate="tanh" if kind == "geglu_tanh" else "none") * up
    return gate * (alpha * gate).sigmoid() * up


def moe(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor | Sequence[Tensor],
    down: Tensor | Sequence[Tensor],
    *,
    activation: Activation,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    expert_ids: Sequence[int] | None = None,
) -> Tensor:
    """The part of the layer's result that comes from `expert_ids`, whose weights these are, in the type of `x`."""
    out = torch.zeros_like(x)
    for index, expert in enumerate(range(len(down)) if expert_ids is None else expert_ids):
        tokens, slots = torch.where(ids == expert)
        if len(tokens) == 0:
            continue
        preactivation = x[tokens] @ gate_up[index].to(x).T
        if gate_up_bias is not None:
            preactivation += gate_up_bias[index].to(x)
        y = activate(preactivation, activation) @ down[index].to(x).T
        if down_bias is not None:
            y += down_bias[index].to(x)
        out.index_add_(0, tokens, y * weights[tokens, slots, None].to(x))
    return out


def worst_gradient_error(found: Tensor, expected: Tensor) -> float:
    """As `worst_row_error`, but relative to at least the mean row of its matrix, since a gradient's row may cancel.

    A matrix that should be zero must still be zero.
    """
    if expected.numel() == 0:
        return 0.0
    sizes = expected.norm(dim=-1)
    sizes = sizes.maximum(sizes.mean(-1, keepdim=True)).clamp(min=1e-30)
    return float(((found.to(expected) - expected).norm(dim=-1) / sizes).nan_to_num(math.inf).max())


def worst_row_error(found: Tensor, expected: Tensor) -> float:
    """The largest relative error of any row. A row that should be zero must be zero, and a NaN gives infinity."""
    if expected.numel() == 0:
        return 0.0
    errors = (found.to(expected) - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)
    return float(errors.nan_to_num(math.inf).max())
