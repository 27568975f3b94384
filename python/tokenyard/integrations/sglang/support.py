"""Which of SGLang's layers tokenyard can run, and their activations in its terms. Any other raises `Unsupported`."""

from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.moe import get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.runtime_context import get_device, get_exec, get_lora, get_model, get_parallel
from sglang.srt.utils import is_cuda

import tokenyard as ty
from tokenyard.integrations.layouts import require_none
from tokenyard.integrations.serving import Unsupported
from tokenyard.integrations.sglang.layouts import LAYOUTS, is_converted
from tokenyard.integrations.sglang.models import Block

# With any other, SGLang or its models reorder the weights, or leave the routing to the kernel.
_RUNNERS = ("auto", "triton", "marlin", "deep_gemm")
# These copy parameters that SGLang has already converted for a kernel, or convert them again later.
_CONVERTED_FORMATS = ("sharded_state", "presharded", "remote", "remote_instance", "flash_rl")
# By the activation's name, and whether it has a gate.
_KINDS = {
    ("silu", True): "swiglu",
    ("gelu", True): "geglu",
    ("gelu_tanh", True): "geglu_tanh",
    ("gelu", False): "gelu",
    ("relu2", False): "relu2",
}


def activation_of(config: Any) -> ty.Activation:
    """What SGLang's Triton kernel makes of a `MoeRunnerConfig`."""
    key = config.activation, config.is_gated
    options = ("gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "swiglu_limit")
    alpha, beta, clamp, limit = values = [getattr(config, option) for option in options]
    if key in _KINDS and values == [None] * 4:
        return ty.Activation(_KINDS[key])
    if key == ("silu", True) and (alpha, beta, clamp) == (None,) * 3:
        return ty.Activation("swiglu", limit=limit)
    if key == ("silu", True) and None not in (alpha, clamp) and beta in (None, 1) and limit is None:
        alternate = config.gate_up_interleaved
        return ty.Activation("swiglu", alpha=alpha, limit=clamp, up_offset=1.0, interleaved=alternate)
    if key == ("situ", True) and alpha in (None, 4) and (beta, clamp, limit) == (None, 25, None):
        return ty.Activation("situ")
    # With `gemm1_clamp_limit` alone, SGLang clamps after the SiLU, and tokenyard would clamp before it.
    given = "".join(f", {o}={value}" for o, value in zip(options, values, strict=True) if value is not None)
    raise Unsupported(
        f"tokenyard has no activation {config.activation!r} with is_gated={config.is_gated}{given}"
    )


def require_options() -> None:
    options, parallel, device, all_to_all = (
        get_exec(),
        get_parallel(),
        get_device().device,
        get_moe_a2a_backend(),
    )
    moe, exchanges = options.moe, all_to_all.is_deepep()
    require_none(
        (device != "cpu" and not is_cuda(), "the device is neither CUDA nor the CPU"),
        (not (exchanges or all_to_all.is_none()), f"--moe-a2a-backend is {all_to_all.value}, and not deepep"),
        (get_lora().enable_lora or get_lora().lora_paths, "--enable-lora is on"),
        (moe.elastic_ep_backend, "--elastic-ep-backend is set"),
        (moe.enable_paged_experts, "--enable-paged-experts is on"),
        (moe.kt_weight_path, "--kt-weight-path is set"),
        (parallel.dwdp_size > 1, "--dwdp-size is over 1"),
        (
            options.offload.cpu_offload_gb > 0 or options.offload.offload_group_size > 0,
            "weights are offloaded to the CPU",
        ),
        (get_model().weight_cache_mode != "off", "--weight-cache-mode is not off"),
        (options.kernel.enable_nvidia_megakernel, "--enable-nvidia-megakernel is on"),
        (options.graph.cuda_graph_persistence, "--cuda-graph-persistence is set"),
        (exchanges and options.overlap.enable_single_batch_overlap, "--enable-single-batch-overlap is on"),
        (
            exchanges and envs.SGLANG_BLACKWELL_OVERLAP_SHARED_EXPERTS_OUTSIDE_SBO.get(),
            "SGLANG_BLACKWELL_OVERLAP_SHARED_EXPERTS_OUTSIDE_SBO is on",
        ),
        # With these, a rank cannot tell how many tokens its peers have.
        (exchanges and parallel.attn_cp_size > 1, "--attn-cp-size is over 1, with an all-to-all"),
        (exchanges and parallel.disable_attn_tp_gather, "--disable-attn-tp-gather is on, with an all-to-all"),
        (exchanges and envs.SGLANG_SCHEDULER_SKIP_ALL_GATHER.get(), "SGLANG_SCHEDULER_SKIP_ALL_GATHER is on"),
    )


def require_layer(layer: Any, method: Any, block: Block) -> None:
    config, name = layer.moe_runner_config, type(layer).__name__
    types = (torch.bfloat16, torch.float16, *([] if is_cuda() else [torch.float32]))
    # ModelOpt's NVFP4 method has already chosen a runner for "auto".
    runner = (getattr(method, "_moe_runner_backend", None) or get_moe_runner_backend()).value
    require_none(
        (name not in ("FusedMoE", "DeepEPMoE"), f"it is a {name}"),
        (
            get_moe_a2a_backend().is_deepep() and (name != "DeepEPMoE" or layer.reduce_results),
            "this model is not written for an all-to-all. Leave out --moe-a2a-backend",
        ),
        (block.has_own_kernels, "this model has code of its own that reads the experts' weights"),
        (
            runner not in _RUNNERS,
            f"--moe-runner-backend is {runner}, and tokenyard takes the place of triton, marlin or deep_gemm",
        ),
        (config.params_dtype not in types, f"its activations are {config.params_dtype}"),
        (config.no_combine, "it has no_combine=True"),
        (
            config.apply_router_weight_on_input and config.top_k != 1,
            "it weighs its input, with a top-k over 1",
        ),
    )


def require_layout(name: str, activation: ty.Activation, block: Block) -> None:
    converted, load_format = is_converted(LAYOUTS[name]), get_model().load_format
    require_none(
        (
            activation.interleaved and name.startswith(("fp8_tensor", "nvfp4")),
            "its gate and up rows alternate, but each has a scale for its whole tensor",
        ),
        (
            converted and load_format in _CONVERTED_FORMATS,
            f"--load-format is {load_format}, with {name} weights",
        ),
        (
            converted and block.has_early_views and get_exec().moe.enable_eplb,
            f"--enable-eplb cannot move this model's {name} weights once they are converted",
        ),
    )
