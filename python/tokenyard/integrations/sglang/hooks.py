"""Where tokenyard enters SGLang: the building of a layer, the engine's start-up, and each step's results.

SGLang's own registry of hooks only logs one that it cannot apply, so these are applied directly.
"""

import contextlib
import os
from collections.abc import Callable
from typing import Any

from sglang.srt.batch_overlap.operations import _StageExecutor
from sglang.srt.eplb.expert_distribution import _SelectExpertsSinglePassGatherer, _SinglePassGatherer
from sglang.srt.layers import dp_attention
from sglang.srt.layers.moe import get_moe_a2a_backend
from sglang.srt.layers.moe.ep_moe.layer import DeepEPMoE
from sglang.srt.layers.moe.fused_moe_triton import layer as fused_moe
from sglang.srt.layers.moe.token_dispatcher.base import iter_dispatchers
from sglang.srt.layers.moe.utils import MoeA2ABackend
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.plugins.hook_registry import _propagate_patch
from sglang.srt.runtime_context import get_exec, get_parallel, get_schedule

from tokenyard.integrations.serving import Unsupported
from tokenyard.integrations.sglang import EXCHANGES, SGLANG
from tokenyard.integrations.sglang.dispatcher import Dispatcher
from tokenyard.integrations.sglang.method import Method, name_of, taken_over


def _is_built(layer: Any) -> bool:
    """The last thing that `FusedMoE.__init__` sets."""
    return "runner" in vars(layer)


def _set_method(original: Callable[..., None], layer: Any, name: str, value: Any) -> None:
    """A layer chooses its method and has it create the weights in one constructor, with no call between them."""
    if name == "quant_method" and value is not None and not _is_built(layer):
        try:
            value = taken_over(layer, value)
        except Unsupported as why:
            SGLANG.decline(name_of(layer), why)
    original(layer, name, value)


def _create_dispatcher(original: Callable[..., Any], moe_runner_config: Any, quant_method: Any) -> Any:
    if isinstance(quant_method, Method) and quant_method.tokenyard.exchanges:
        return Dispatcher(moe_runner_config, quant_method.tokenyard)
    return original(moe_runner_config, quant_method)


def _scales_in_router(original: Callable[..., bool], quant_method: Any, runner_backend: Any) -> bool:
    """Some of SGLang's routers would drop `routed_scaling_factor`, and some models would apply it again."""
    return not isinstance(quant_method, Method) and original(quant_method, runner_backend)


def _build_deepep_layer(original: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
    try:
        original(layer, *args, **kwargs)
    except AssertionError:
        # After `FusedMoE.__init__`, it only asserts that DeepGEMM is there.
        if not (_is_built(layer) and isinstance(layer.quant_method, Method)):
            raise
    if isinstance(layer.quant_method, Method):
        layer.deprecate_flag = True  # So it calls its method, as `FusedMoE` does.


def _gathers_counts(original: Callable[..., bool], *, moe_a2a_backend: Any = None) -> bool:
    """If so, each data-parallel rank knows the others' numbers of tokens, and all replay the same graph."""
    backend = get_moe_a2a_backend() if moe_a2a_backend is None else MoeA2ABackend(moe_a2a_backend)
    return original(moe_a2a_backend=backend) or (backend.is_deepep() and get_parallel().attn_dp_enabled)


def _split_batch(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    Dispatcher.unsplit_tokens = dp_attention.get_dp_global_num_tokens()
    original(*args, **kwargs)


def _count_load(original: Callable[..., Any], expert_location_metadata: Any, rank: int) -> Any:
    """For the load balancer, SGLang would count in DeepEP's dispatcher. It can also count in the router."""
    options = get_exec().moe
    if options.moe_a2a_backend == "deepep" and options.expert_distribution_recorder_mode != "per_token":
        return _SelectExpertsSinglePassGatherer(expert_location_metadata, rank)
    return original(expert_location_metadata, rank)


def _load_model(original: Callable[..., None], runner: Any) -> None:
    original(runner)
    for dispatcher in iter_dispatchers(runner.model):
        if isinstance(dispatcher, Dispatcher):
            dispatcher.prebuild()


def _cache_bytes(original: Callable[..., int], *args: Any, **kwargs: Any) -> int:
    """SGLang sizes its KV cache without running the model."""
    available, scratch = original(*args, **kwargs), Dispatcher.scratch_bytes
    if scratch and available <= scratch:
        raise ValueError(
            f"tokenyard needs {scratch / 2**30:.2f} GiB for a full batch, which leaves nothing for the KV cache. "
            "Lower --chunked-prefill-size, or raise --mem-fraction-static."
        )
    return available - scratch


def _copy_status(original: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(scheduler, *args, **kwargs)
    if Dispatcher.scratch_bytes:
        overlaps = get_schedule().launches_before_result
        with scheduler.forward_stream_ctx if overlaps else contextlib.nullcontext():
            result.tokenyard_status = EXCHANGES.status(), scheduler.device_module.Event()
            result.tokenyard_status[1].record()
    return result


def _check_status(original: Callable[..., Any], scheduler: Any, batch: Any, result: Any) -> Any:
    """A pipeline's results come from its last stage, with no status. That stage's check for NaN guards them."""
    if hasattr(result, "tokenyard_status"):
        status, copied = result.tokenyard_status
        copied.synchronize()
        status.check()
    return original(scheduler, batch, result)


def install() -> None:
    # Otherwise SGLang samples tokens from NaN.
    os.environ.setdefault("SGLANG_ENABLE_NAN_LOGITS_CHECK", "1")
    SGLANG.wrap(fused_moe.FusedMoE, "__setattr__", _set_method)
    SGLANG.wrap(fused_moe, "create_moe_dispatcher", _create_dispatcher)
    SGLANG.wrap(fused_moe, "_fuses_routed_scaling_factor_in_topk", _scales_in_router)
    SGLANG.wrap(DeepEPMoE, "__init__", _build_deepep_layer)
    SGLANG.wrap(_StageExecutor, "__init__", _split_batch)
    SGLANG.wrap(_SinglePassGatherer, "init_new", _count_load)
    SGLANG.wrap(ModelRunner, "load_model", _load_model)
    SGLANG.wrap(KVCacheConfigurator, "_profile_available_bytes", _cache_bytes)
    SGLANG.wrap(Scheduler, "run_batch", _copy_status)
    SGLANG.wrap(Scheduler, "process_batch_result", _check_status)
    # Other modules have imported this one by name.
    original = dp_attention.require_mlp_tp_gather
    SGLANG.wrap(dp_attention, "require_mlp_tp_gather", _gathers_counts)
    _propagate_patch(original, dp_attention.require_mlp_tp_gather, dp_attention)
