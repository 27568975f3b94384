"""Reads transformers' expert modules: which there are, and their weights and activation."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import _default_apply_gate

import tokenyard as ty
from tokenyard.layer import AnyActivation

_FLAGS = ("has_gate", "has_bias", "is_transposed", "is_concatenated")

# By the class of `act_fn`. Any other runs unfused.
_GATED = {"SiLU": "swiglu", "SiLUActivation": "swiglu", "GELUActivation": "geglu", "GELUTanh": "geglu_tanh"}
_UNGATED = {"ReLU": "relu", "ReLUSquaredActivation": "relu2", "GELUActivation": "gelu"}


def parameter_names(module: Any) -> list[str]:
    """The first weight, the second, and their biases if there are any."""
    weights = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
    return weights + [f"{name}_bias" for name in weights if module.has_bias]


def require_supported(name: str, module: Any) -> None:
    """Raises for experts that tokenyard would otherwise compute wrongly, or leave unsharded."""
    problem = None
    if not all(hasattr(module, flag) for flag in _FLAGS):
        problem = "it does not use transformers' experts interface"
    elif (found := sorted(dict(module.named_parameters(recurse=False)))) != sorted(parameter_names(module)):
        problem = f"its parameters are {found}, rather than {sorted(parameter_names(module))}"
    elif module.down_proj.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        problem = f"its weights are {module.down_proj.dtype}, rather than bfloat16, float16 or float32"
    if problem:
        raise ValueError(f"tokenyard does not support {name} ({type(module).__name__}): {problem}.")


def find_experts(model: nn.Module) -> dict[str, Any]:
    """The model's expert modules, by name."""
    found = {
        name: module
        for name, module in model.named_modules()
        if hasattr(module, "is_concatenated") or name.rpartition(".")[2] == "experts"
    }
    if not found:
        raise ValueError(
            f"model is a {type(model).__name__} with no expert modules, but must be a mixture of experts."
        )
    for name, module in found.items():
        require_supported(name, module)
    return found


def hidden_size(module: Any) -> int:
    return int(module.down_proj.shape[2 if module.is_transposed else 1])


def _activation(module: Any) -> AnyActivation:
    if not module.has_gate:
        return _UNGATED.get(type(module.act_fn).__name__, module.act_fn)
    if type(module).__name__ == "GptOssExperts":
        return ty.Activation("gpt_oss", alpha=module.alpha, limit=module.limit, interleaved=True)
    gate: AnyActivation = module._apply_gate
    if getattr(gate, "__func__", None) is _default_apply_gate:
        return _GATED.get(type(module.act_fn).__name__, gate)
    return gate


def run_moe(module: Any, x: Tensor, ids: Tensor, weights: Tensor, **options: Any) -> Tensor:
    """`ty.moe` with the module's experts."""
    gate_up, down, *biases = (getattr(module, name) for name in parameter_names(module))
    if module.is_transposed:
        gate_up, down = gate_up.mT, down.mT
    options.update(zip(("gate_up_bias", "down_bias"), biases, strict=False))
    return ty.moe(x, ids, weights, gate_up, down, activation=_activation(module), **options)
