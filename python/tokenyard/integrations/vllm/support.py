"""Which of vLLM's layers tokenyard can run, and what they are in its terms. Any other raises `Unsupported`."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.config.kernel import MEGA_MOE_BACKENDS
from vllm.platforms import current_platform

import tokenyard as ty
from tokenyard.integrations.layouts import fp8_block_layout, modelopt_nvfp4_layout, require_none
from tokenyard.integrations.serving import Unsupported, int4_layout

# Other subclasses of RoutedExperts compute something else.
_LAYERS = ("RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts")
# These packages of vllm.models read the experts' parameters with kernels of their own.
_OWN_KERNELS = ("ergo", "flint", "inkling", "inkling2", "muse_spark", "nemotron_shortcut", "step5", "zaya")

_ACTIVATIONS = {
    "silu": ty.Activation("swiglu"),
    "gelu": ty.Activation("geglu"),
    "gelu_tanh": ty.Activation("geglu_tanh"),
    "swigluoai": ty.Activation("swiglu", alpha=1.702, limit=7.0, up_offset=1.0, interleaved=True),
    "situ": ty.Activation("situ"),
    "gelu_no_mul": ty.Activation("gelu"),
    "relu2_no_mul": ty.Activation("relu2"),
}


def _fp8(method: Any) -> str:
    if method.block_quant:
        inner = method.moe.intermediate_size_per_partition
        return fp8_block_layout("fp8_block", method.weight_block_size, inner)
    return "fp8_tensor"


def _compressed_fp8(method: Any) -> str:
    if method.block_quant:
        inner = method.moe.intermediate_size_per_partition
        return fp8_block_layout("fp8_block_compressed", method.weight_block_size, inner)
    return "fp8_channel" if method.weight_quant.strategy == "channel" else "fp8_tensor"


def _compressed_int(method: Any) -> str:
    writer = "compressed" if method.symmetric else "compressed_asymmetric"
    return int4_layout(writer, method.num_bits, method.group_size)


def _modelopt_nvfp4(method: Any) -> str:
    return modelopt_nvfp4_layout(method.quant_config.group_size)


def _gptq(method: Any) -> str:
    config = method.quant_config
    if config.desc_act or not config.is_sym:
        raise Unsupported("its GPTQ weights are reordered or asymmetric")
    return int4_layout("gptq", config.weight_bits, config.group_size)


def _awq(method: Any) -> str:
    config = method.quant_config
    if not config.zero_point:
        raise Unsupported("its AWQ weights have no zero points")
    return int4_layout("awq", config.weight_bits, config.group_size)


# By the name of the class that loads the weights. A subclass may store them otherwise, so it does not count.
_LAYOUTS: dict[str, str | Callable[[Any], str]] = {
    "UnquantizedFusedMoEMethod": "plain",
    "Fp8MoEMethod": _fp8,
    "ModelOptFp8MoEMethod": "fp8_tensor",
    "CompressedTensorsW8A8Fp8MoEMethod": _compressed_fp8,
    "Mxfp4MoEMethod": "mxfp4",
    "GptOssMxfp4MoEMethod": "mxfp4",
    "PackedMxfp4MoEMethod": "mxfp4_compressed",
    "CompressedTensorsW4A4Mxfp4MoEMethod": "mxfp4_compressed",
    "CompressedTensorsW4A8Mxfp4MoEMethod": "mxfp4_compressed",
    "ModelOptNvFp4FusedMoE": _modelopt_nvfp4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": "nvfp4_compressed",
    "CompressedTensorsWNA16MoEMethod": _compressed_int,
    "AutoGPTQMoEMethod": _gptq,
    "AutoAWQMoEMethod": _awq,
}


def layout_of(method: Any) -> str:
    """The key in `LAYOUTS` of the parameters that one of vLLM's quantisation methods creates."""
    name = type(method).__name__
    if name not in _LAYOUTS:
        raise Unsupported(f"tokenyard does not read the weights of {name}")
    entry = _LAYOUTS[name]
    layout = entry if isinstance(entry, str) else entry(method)
    if method.moe.activation.value == "swigluoai" and layout.startswith(("fp8_tensor", "nvfp4")):
        raise Unsupported("its gate and up rows alternate, but each has a scale for its whole tensor")
    return layout


def row_format_of(method: Any) -> str | None:
    """FP8 rows for MXFP4 weights, if the checkpoint or the user asks for them."""
    key = getattr(method, "activation_key", None)
    if key is None or key.dtype != torch.float8_e4m3fn or not layout_of(method).startswith("mxfp4"):
        return None
    return "fp8_row" if key.scale.group_shape.is_per_token() else "fp8"


def activation_of(moe: Any) -> ty.Activation:
    name, limit = moe.activation.value, moe.swiglu_limit
    if name == "swigluoai_uninterleave":
        return ty.Activation("swiglu", alpha=moe.swiglu_alpha, limit=limit, up_offset=moe.swiglu_beta)
    if name not in _ACTIVATIONS:
        raise Unsupported(f"tokenyard has no activation {name!r}")
    found = ty.Activation("swiglu", limit=limit) if name == "silu" else _ACTIVATIONS[name]
    # vLLM's own kernels disagree on what any other value means.
    for option, ours in (
        ("swiglu_limit", found.limit),
        ("swiglu_alpha", found.alpha or 1.0),
        ("swiglu_beta", found.up_offset or 0.0),
    ):
        if getattr(moe, option) not in (None, ours):
            raise Unsupported(f"its activation {name!r} has {option}={getattr(moe, option)}")
    betas = moe.activation_situ_beta, moe.activation_situ_linear_beta
    if name == "situ" and betas != (4.0, 25.0):
        raise Unsupported(f"its activation 'situ' has the constants {betas}, and tokenyard's has (4, 25)")
    return found


def _model_package(config: Any) -> str:
    if config.model_config is None:
        return ""
    from vllm.model_executor.model_loader.utils import get_model_architecture

    module: str = get_model_architecture(config.model_config)[0].__module__
    return module.split(".")[2] if module.startswith("vllm.models.") else ""


def require_supported(layer: Any, config: Any) -> None:
    """Checks all but the weights and the activation."""
    moe, parallel, offload = layer.moe_config, config.parallel_config, config.offload_config
    on_cpu, extra = current_platform.is_cpu(), config.additional_config
    types = (torch.bfloat16, torch.float16, *([torch.float32] if on_cpu else []))
    require_none(
        (not (on_cpu or current_platform.is_cuda()), f"the device is {current_platform.device_name}"),
        (moe.in_dtype not in types, f"its activations are {moe.in_dtype}"),
        (type(layer).__name__ not in _LAYERS, f"it is a {type(layer).__name__}"),
        (_model_package(config) in _OWN_KERNELS, "this model has kernels of its own that read the experts"),
        (moe.is_lora_enabled, "--enable-lora covers its experts"),
        (moe.moe_backend in MEGA_MOE_BACKENDS, f"--moe-backend {moe.moe_backend} replaces the whole layer"),
        (
            isinstance(extra, dict) and extra.get("decode_backend") == "latency_specialized",
            "specialized decode is on",
        ),
        (
            offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
            "weights are offloaded to the CPU",
        ),
        (parallel.enable_elastic_ep, "--enable-elastic-ep is on"),
        (parallel.enable_fault_tolerance, "--enable-fault-tolerance is on"),
        (moe.pcp_size > 1, "--prefill-context-parallel-size is over 1"),
        (layer.expert_map_manager.num_fused_shared_experts, "its shared experts are fused with the others"),
        (layer.apply_router_weight_on_input and layer.top_k > 1, "it weighs its input, with a top-k over 1"),
        (
            moe.moe_parallel_config.use_all2all_kernels and layer.expert_placement_strategy != "linear",
            f"--expert-placement-strategy is {layer.expert_placement_strategy}",
        ),
    )
