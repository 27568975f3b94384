"""Reads transformers' expert modules: which there are, and their weights and activation."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import _default_apply_gate

import tokenyard as ty
from tokenyard.layer import AnyActivation, Weight

_FLAGS = ("has_gate", "has_bias", "is_transposed", "is_concatenated")

# By the class of `act_fn`. Any other runs unfused.
_GATED = {"SiLU": "swiglu", "SiLUActivation": "swiglu", "GELUActivation": "geglu", "GELUTanh": "geglu_tanh"}
_UNGATED = {"ReLU": "relu", "ReLUSquaredActivation": "relu2", "GELUActivation": "gelu"}


# After a quantised weight's name.
SCALES = "_scale_inv"


def weight_names(module: Any) -> list[str]:
    return ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]


def _is_quantized(module: Any) -> bool:
    return hasattr(module, "down_proj" + SCALES)


def parameter_names(module: Any) -> list[str]:
    """The two weights, and any biases and scales that they have."""
    suffixes = [""] + ["_bias"] * module.has_bias + [SCALES] * _is_quantized(module)
    return [name + suffix for suffix in suffixes for name in weight_names(module)]


def _weight(module: Any, name: str) -> Weight:
    """As `[experts, n, k]`, without a copy of the elements."""
    data: Tensor = getattr(module, name)
    if not _is_quantized(module):
        return data.mT if module.is_transposed else data
    scales = getattr(module, name + SCALES)
    if data.dtype in (torch.int8, torch.uint8):
        return ty.Quantized(data.view(torch.uint8), scales, "mxfp4")
    if scales.itemsize == 1 and scales.shape[1] == data.shape[1]:
        return ty.Quantized(data, scales, "mxfp8")
    return ty.Quantized(data, scales.float(), "fp8_block")


def value_type(module: Any) -> torch.dtype:
    """The type in which the module's tokens travel and its results come back."""
    dtype: torch.dtype = (
        (module.config.dtype or torch.bfloat16) if _is_quantized(module) else module.down_proj.dtype
    )
    return (
        torch.bfloat16
        if dtype == torch.float32 and _is_quantized(module) and module.down_proj.is_cuda
        else dtype
    )


def require_supported(name: str, module: Any) -> None:
    """Raises for experts that tokenyard would otherwise compute wrongly, or leave unsharded."""
    problem = None
    if not all(hasattr(module, flag) for flag in _FLAGS):
        problem = "it does not use transformers' experts interface"
    elif (found := sorted(dict(module.named_parameters(recurse=False)))) != sorted(parameter_names(module)):
        problem = f"its parameters are {found}, rather than {sorted(parameter_names(module))}"
    elif _is_quantized(module):
        block = getattr(module, "block_size", (128, 128))
        if module.down_proj.is_floating_point() and list(block or ()) not in ([128, 128], [1, 32]):
            problem = f"its FP8 blocks are {block}, rather than 128 × 128 or 1 × 32"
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
    if type(module).__name__ == "FP8Experts":
        if module.swiglu_alpha is not None:
            return ty.Activation("gpt_oss", alpha=module.swiglu_alpha, limit=module.swiglu_limit)
        kind = _GATED.get(type(module.act_fn).__name__)
        return ty.Activation(kind, limit=module.limit) if kind else gate
    if getattr(gate, "__func__", None) is _default_apply_gate:
        return _GATED.get(type(module.act_fn).__name__, gate)
    return gate


def run_moe(module: Any, x: Tensor, ids: Tensor, weights: Tensor, **options: Any) -> Tensor:
    """`ty.moe` with the module's experts."""
    gate_up, down = (_weight(module, name) for name in weight_names(module))
    if module.has_bias:
        options["gate_up_bias"], options["down_bias"] = (
            getattr(module, name + "_bias") for name in weight_names(module)
        )
    return ty.moe(x, ids, weights, gate_up, down, activation=_activation(module), **options)
