"""Runs vLLM's expert layers. `VLLM_USE_TOKENYARD=1` turns it on: see docs/guides/vllm.md."""

import functools
import logging

from tokenyard.integrations.serving import Engine, Exchanges

# vLLM shows only the loggers under its own.
VLLM = Engine("vLLM", "vllm", ["0.36"], "VLLM_USE_TOKENYARD", logging.getLogger("vllm.tokenyard"))
EXCHANGES = Exchanges()

_MOE = "vllm.model_executor.layers.fused_moe"
_HOOKS = {
    f"{_MOE}.routed_experts:RoutedExperts._get_quant_method": ["prefix", "quant_config", "moe_config"],
    f"{_MOE}.fused_moe_method_base:FusedMoEMethodBase.apply": ["layer", "x", "topk_weights", "topk_ids"],
    f"{_MOE}.fused_moe_method_base:FusedMoEMethodBase.maybe_roundup_sizes": ["hidden_size"],
    f"{_MOE}.fused_moe_method_base:FusedMoEMethodBase.supports_internal_mk": [],
    f"{_MOE}.modular_kernel:FusedMoEKernel.output_is_reduced": [],
    f"{_MOE}.runner.moe_runner:MoERunner._select_forward": [],
    "vllm.config:VllmConfig.__post_init__": [],
    "vllm.config:VllmConfig._sync_draft_all2all_backend": [],
    "vllm.config.kernel:MEGA_MOE_BACKENDS": [],
    "vllm.envs:VLLM_COMPUTE_NANS_IN_LOGITS": [],
    "vllm.envs:VLLM_RAISE_ON_LOGIT_NANS": [],
    "vllm.forward_context:DPMetadata.get_chunk_sizes_across_dp_rank": [],
    "vllm.model_executor.layers.quantization.online.requantization:skip_checkpoint_backend_selection": [],
    "vllm.v1.worker.gpu.async_utils:AsyncOutput.get_output": [],
    "vllm.v1.worker.gpu.async_utils:AsyncPoolingOutput.get_output": [],
    "vllm.v1.worker.ubatching:dbo_maybe_run_recv_hook": [],
    "vllm.v1.worker.ubatching:dbo_yield": [],
}


@functools.cache
def install() -> None:
    """Hooks into this process's vLLM, which calls it as a plug-in before it builds a model."""
    VLLM.require(_HOOKS)
    from tokenyard.integrations.vllm import hooks

    hooks.install()
