"""Runs a transformers expert module with `moe`, after checking that tokenyard computes the same function.

The modules have no common class. They share the flags of transformers' experts interface, from which this reads
their weights' names and layout, and their activation.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import _default_apply_gate, use_experts_implementation

import tokenyard as ty
from tokenyard.integrations.transformers.stacked import StackedExperts
from tokenyard.integrations.transformers.stacks import SCALES, SUFFIXES, quantized_weight, storage_of
from tokenyard.layer import AnyActivation, GateUp
from tokenyard.shards import local

_FLAGS = ("has_gate", "has_bias", "is_transposed", "is_concatenated")
# What else this version of transformers lets experts ask of an implementation.
_OTHER_FLAGS = [
    name
    for name, option in inspect.signature(use_experts_implementation).parameters.items()
    if option.default is False and name not in (*_FLAGS, "has_post_expert_norm")
]

# tokenyard's activations, by the class of the module's `act_fn`. Any other runs unfused.
_GATED = {"SiLU": "swiglu", "SiLUActivation": "swiglu", "GELUActivation": "geglu", "GELUTanh": "geglu_tanh"}
_UNGATED = {"ReLU": "relu", "ReLUSquaredActivation": "relu2", "GELUActivation": "gelu"}

# Modules with a gate of their own that tokenyard has: its kind, and the attributes that hold `limit` and `alpha`.
_OWN_GATES = {
    "DeepseekV4Experts": ("swiglu", "limit", None),
    "GptOssExperts": ("gpt_oss", "limit", "alpha"),
    "MiniMaxM3VLExperts": ("gpt_oss", "swiglu_limit", "swiglu_alpha"),
    "OpenAIPrivacyFilterExperts": ("gpt_oss", "limit", "alpha"),
    **dict.fromkeys(
        ("Glm5NextTextExperts", "HYV4Experts", "HYV4VLExperts"), ("swiglu", "swiglu_limit", None)
    ),
}

# The experts of one are single neurons, and those of the other single matrices.
_NOT_FEED_FORWARD = ("DogeCDMoE", "VitPoseNaiveMoe")

UNQUANTIZED_TYPES = (torch.bfloat16, torch.float16, torch.float32)


def weight_names(module: Any) -> list[str]:
    return ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]


def is_quantized(module: Any, name: str | None = None) -> bool:
    """Whether the module's weight `name` is, or either of them."""
    names = [name] if name else ["gate_up_proj", "up_proj", "down_proj"]
    return any(own + SCALES in module._parameters or storage_of(module, own) for own in names)


def parameter_names(module: Any) -> list[str]:
    """The two weights, their biases, and the other parts of any that are quantised."""
    names = [name + suffix for suffix in [""] + ["_bias"] * module.has_bias for name in weight_names(module)]
    for name in weight_names(module):
        suffixes = filter(None, SUFFIXES.values()) if storage_of(module, name) else [SCALES]
        names += [name + suffix for suffix in suffixes if name + suffix in module._parameters]
    return names


def refuse_adapter(name: str) -> None:
    raise ValueError(
        f"The experts' {name} is quantised, so an adapter such as LoRA cannot be added to it. Adapt other "
        "layers, or load the model with a quantization_config that has dequantize=True."
    )


def weight_of(module: Any, name: str) -> Any:
    """This rank's experts as `[experts, n, k]`, without a copy of the elements."""
    if not is_quantized(module, name):
        data = local(getattr(module, name))
        return data.mT if module.is_transposed else data
    if name not in module._parameters:
        refuse_adapter(name)
    weight: GateUp = quantized_weight(module, name)
    return weight


def configured_type(config: Any) -> torch.dtype:
    """Saving a model leaves the type's name in its configuration."""
    dtype: torch.dtype = getattr(torch, config.dtype) if isinstance(config.dtype, str) else config.dtype
    return dtype or torch.bfloat16


def value_type(module: Any) -> torch.dtype:
    """The type in which the module's tokens travel and its results come back."""
    dtype: torch.dtype = module.down_proj.dtype
    if not is_quantized(module):
        return dtype
    # It follows the model's casts: see quantized.py.
    dtype = getattr(module, "tokenyard_dtype", None) or configured_type(module.config)
    return torch.bfloat16 if dtype == torch.float32 and module.down_proj.is_cuda else dtype


def has_interface(module: Any) -> bool:
    return all(hasattr(module, flag) for flag in _FLAGS)


def _problem(module: Any) -> str | None:
    """Why tokenyard cannot run the module, or None if it can."""
    if type(module).__name__ in _NOT_FEED_FORWARD:
        return "its experts are not feed-forward layers"
    if not has_interface(module):
        return "it does not use transformers' experts interface"
    if asked := [flag for flag in _OTHER_FLAGS if getattr(module, flag, False)]:
        return f"it sets {asked[0]}"
    # A parametrization, such as LoRA's, turns a parameter into a property.
    own = [name for name, parameter in module._parameters.items() if parameter is not None]
    found = sorted([*own, *module._modules.get("parametrizations", ())])
    if found != sorted(parameter_names(module)):
        return f"its parameters are {found}, rather than {sorted(parameter_names(module))}"
    if "down_proj" not in own or storage_of(module, "down_proj"):
        return None
    dtype = module.down_proj.dtype
    if not is_quantized(module, "down_proj"):
        known = dtype in UNQUANTIZED_TYPES
        return None if known else f"its weights are {dtype}, rather than bfloat16, float16 or float32"
    if dtype.itemsize > 1:
        return f"its quantised weights have been cast to {dtype}"
    block = getattr(module, "block_size", (128, 128))
    if dtype.is_floating_point and list(block or ()) not in ([128, 128], [1, 32]):
        return f"its FP8 blocks are {block}, rather than 128 × 128 or 1 × 32"
    return None


def require_supported(name: str, module: Any) -> None:
    """Raises for experts that tokenyard would otherwise compute wrongly, or leave unsharded."""
    if problem := _problem(module):
        raise ValueError(f"tokenyard does not support {name} ({type(module).__name__}): {problem}.")


def expert_modules(module: nn.Module, name: str = "") -> Iterator[tuple[str, Any]]:
    """The modules that hold routed experts, supported or not. For a wrapper, such as peft's, the module inside."""
    if has_interface(module):
        yield name, module
        return
    if type(module).__name__ == "JetMoeMoA":
        return  # Its experts are attention's projections, which every rank keeps.
    inside = [
        found
        for own, child in module.named_children()
        for found in expert_modules(child, f"{name}.{own}" if name else own)
    ]
    kind = type(module).__name__
    named_so = name.rpartition(".")[2] == "experts" or (kind.endswith("Experts") and "Shared" not in kind)
    named_so |= kind in _NOT_FEED_FORWARD
    # A kernel from the Hub that replaces a whole block reads its experts' weights, and never calls them.
    forward = getattr(module.forward, "__func__", type(module).forward)
    replaced = hasattr(module, "kernel_layer_name") and forward is not type(module).forward
    if (inside and replaced) or (named_so and not any(has_interface(found) for _, found in inside)):
        yield name, module
    else:
        yield from inside


def find_experts(model: nn.Module) -> dict[str, Any]:
    """The model's expert modules, by name."""
    found = dict(expert_modules(model))
    if not found:
        raise ValueError(
            f"model is a {type(model).__name__} with no expert modules, but must be a mixture of experts."
        )
    for name, module in found.items():
        require_supported(f"{type(model).__name__}'s {name}", module)
    return found


def hidden_size(module: Any) -> int:
    if storage := storage_of(module, "down_proj"):
        return storage.n
    return int(module.down_proj.shape[2 if module.is_transposed else 1])


def activation_of(module: Any) -> AnyActivation:
    if isinstance(module, StackedExperts) and module.training and module.dropout:
        return module.activate
    if not module.has_gate:
        return _UNGATED.get(type(module.act_fn).__name__, module.act_fn)
    is_silu = _GATED.get(type(getattr(module, "act_fn", nn.SiLU())).__name__) == "swiglu"
    if own := _OWN_GATES.get(type(module).__name__):
        limit, alpha = (getattr(module, name) if name else None for name in own[1:])
        if is_silu or own[0] == "gpt_oss":
            return ty.Activation(own[0], alpha=alpha, limit=limit, interleaved=not module.is_concatenated)
    gate: AnyActivation = module._apply_gate
    if type(module).__name__ == "FP8Experts":
        if getattr(module, "gate_softcap", None) is not None or getattr(module, "limit_after_act", False):
            return gate
        if module.swiglu_alpha is not None:
            return ty.Activation("gpt_oss", alpha=module.swiglu_alpha, limit=module.limit)
        kind = _GATED.get(type(module.act_fn).__name__)
        return ty.Activation(kind, limit=module.limit) if kind else gate
    if getattr(gate, "__func__", None) is _default_apply_gate:
        return _GATED.get(type(module.act_fn).__name__, gate)
    return gate


def run_moe(module: Any, x: Tensor, ids: Tensor, weights: Tensor, **options: Any) -> Tensor:
    """`ty.moe` with the module's experts."""
    gate_up, down = (weight_of(module, name) for name in weight_names(module))
    if module.has_bias:
        options["gate_up_bias"], options["down_bias"] = (
            local(getattr(module, name + "_bias")) for name in weight_names(module)
        )
    return ty.moe(x, ids, weights, gate_up, down, activation=activation_of(module), **options)


def moe_inputs(
    hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, experts: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    # To transformers, an id past the last expert is an unused slot.
    ids = top_k_index.masked_fill(top_k_index >= experts, -1)
    weights = top_k_weights if top_k_weights.dtype == dtype else top_k_weights.float()
    return hidden_states.to(dtype), ids, weights


def each_slot(experts: Callable[..., Tensor], x: Tensor, ids: Tensor) -> Tensor:
    """`[tokens, top_k, hidden]`: each slot's result, before its weight. Every slot travels as a token of its own."""
    slots = ids.reshape(-1, 1)
    rows = experts(x.repeat_interleave(ids.shape[1], 0), slots, torch.ones_like(slots, dtype=x.dtype))
    return rows.view(*ids.shape, x.shape[1])


def with_any_norm(
    module: Any, experts: Callable[..., Tensor], x: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    """`experts(x, ids, weights)`. If the module has a norm after each expert, the token's own rank applies it."""
    if not getattr(module, "has_post_expert_norm", False):
        return experts(x, ids, weights)
    known = ids.flatten().clamp(max=len(module.down_proj) - 1)
    rows: Tensor = module._apply_post_expert_norm(each_slot(experts, x, ids).flatten(0, 1), known)
    return (rows.view(*ids.shape, x.shape[1]) * weights[..., None]).sum(1).to(x.dtype)


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The forward pass of a module that holds all its experts."""
    require_supported("these experts", module)

    def experts(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return run_moe(module, *moe_inputs(x, ids, weights, len(module.down_proj), value_type(module))).to(
            x.dtype
        )

    return with_any_norm(module, experts, hidden_states, top_k_index, top_k_weights)
