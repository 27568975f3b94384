"""Which of Megatron-Core's recipes the native layer can train."""

from typing import Any

from megatron.core.activations import squared_relu
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from torch.nn import functional

from tokenyard.activation import Activation
from tokenyard.trainers.layer import Options

# Each of these changes what the experts compute, or needs their steps apart.
_MUST_BE_OFF = (
    "activation_func_tanh_clamp_scale",
    "add_bias_linear",
    "delay_wgrad_compute",
    "fp4",
    "moe_apply_probs_on_input",
    "moe_expert_rank_capacity_factor",
    "moe_megakernel_backend",
    "moe_mlp_glu_interleave_size",
    "moe_pad_expert_input_to_capacity",
    "moe_paged_stash",
    "moe_shared_expert_overlap",
    "moe_shortcut_connection",
    "moe_training_matches_inference",
    "moe_virtual_expert_load_balance",
    "overlap_dispatch_backward_with_experts_wgrad",
    "overlap_moe_expert_parallel_comm",
)
_MUST_BE_AMONG = {
    "cuda_graph_impl": ("none",),
    "expert_gtp_weight_remat_size": (1,),
    "expert_tensor_parallel_size": (1,),
    "moe_token_dispatcher_type": ("alltoall", "allgather"),
    "transformer_impl": ("local", "transformer_engine"),
}
# By Megatron's function, and by whether there is a gate.
_ACTIVATIONS = {
    (functional.silu, True): ("swiglu", None),
    (quick_gelu, True): ("swiglu", 1.702),
    (functional.gelu, True): ("geglu", None),
    (functional.gelu, False): ("gelu", None),
    (functional.relu, False): ("relu", None),
    (squared_relu, False): ("relu2", None),
}


def require_supported(config: Any, options: Options) -> None:
    """It names every setting that stands in the way."""
    problems = [f"{name} must be off" for name in _MUST_BE_OFF if getattr(config, name, None)]
    for name, allowed in _MUST_BE_AMONG.items():
        if (value := getattr(config, name, allowed[0])) not in allowed:
            problems.append(f"{name} is {value!r}, but must be {' or '.join(map(repr, allowed))}")
    if config.fp8 and options.format is None:
        problems.append("fp8 does not reach these experts, so they need enable(format='fp8')")
    if (config.activation_func, config.gated_linear_unit) not in _ACTIVATIONS:
        gate = "with" if config.gated_linear_unit else "without"
        problems.append(
            f"activation_func is {config.activation_func!r}, which it does not have {gate} a gate"
        )
    if problems:
        raise ValueError(f"tokenyard cannot train these routed experts: {'; '.join(problems)}.")


def activation_of(config: Any) -> Activation:
    kind, alpha = _ACTIVATIONS[config.activation_func, config.gated_linear_unit]
    if not config.gated_linear_unit:
        return Activation(kind)
    return Activation(kind, alpha, config.activation_func_clamp_value, config.glu_linear_offset)
