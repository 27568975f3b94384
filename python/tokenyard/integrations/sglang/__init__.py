"""Runs SGLang's expert layers. `SGLANG_USE_TOKENYARD=1` turns it on: see docs/guides/sglang.md."""

import functools
import logging

from tokenyard.integrations.serving import Engine, Exchanges

SGLANG = Engine("SGLang", "sglang", ["1.0"], "SGLANG_USE_TOKENYARD", logging.getLogger("sglang.tokenyard"))
EXCHANGES = Exchanges()

_MOE = "sglang.srt.layers.moe"
_HOOKS = {
    f"{_MOE}.fused_moe_triton.layer:FusedMoE": ["quant_method"],
    f"{_MOE}.fused_moe_triton.layer:FusedMoE.run_moe_core": ["dispatch_output"],
    f"{_MOE}.fused_moe_triton.layer:create_moe_dispatcher": ["moe_runner_config", "quant_method"],
    f"{_MOE}.fused_moe_triton.layer:_fuses_routed_scaling_factor_in_topk": ["quant_method"],
    f"{_MOE}.ep_moe.layer:DeepEPMoE": [],
    f"{_MOE}.token_dispatcher.base:iter_dispatchers": [],
    f"{_MOE}.token_dispatcher.deepep:DeepEPPDispatchHooks": [],
    "sglang.srt.batch_overlap.operations:_StageExecutor": [],
    "sglang.srt.environ:envs.SGLANG_ENABLE_NAN_LOGITS_CHECK": [],
    "sglang.srt.eplb.expert_distribution:_SelectExpertsSinglePassGatherer": [],
    "sglang.srt.eplb.expert_distribution:_SinglePassGatherer.init_new": ["expert_location_metadata", "rank"],
    "sglang.srt.layers.dp_attention:get_dp_global_num_tokens": [],
    "sglang.srt.layers.dp_attention:require_mlp_tp_gather": ["moe_a2a_backend"],
    "sglang.srt.layers.quantization.base_config:FusedMoEMethodBase.apply": ["layer", "dispatch_output"],
    "sglang.srt.layers.quantization.base_config:FusedMoEMethodBase.get_moe_runner_backend": ["layer"],
    "sglang.srt.managers.scheduler:Scheduler.process_batch_result": ["batch", "result"],
    "sglang.srt.managers.scheduler:Scheduler.run_batch": [],
    "sglang.srt.mem_cache.kv_cache_configurator:KVCacheConfigurator._profile_available_bytes": [],
    "sglang.srt.model_executor.model_runner:ModelRunner.load_model": [],
    "sglang.srt.model_executor.model_runner_components.weight_updater:_unsupported_derived_weight_cache_error": [],
    "sglang.srt.plugins.hook_registry:_propagate_patch": ["original", "wrapped", "source_module"],
}


@functools.cache
def install() -> None:
    """Hooks into this process's SGLang, which calls it as a plug-in before it builds a model."""
    SGLANG.require(_HOOKS)
    from tokenyard.integrations.sglang import hooks

    hooks.install()
