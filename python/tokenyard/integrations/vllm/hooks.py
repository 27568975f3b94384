"""Where tokenyard enters vLLM: the choice of a layer's method, the engine's options, and each step's results."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from vllm import envs
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.async_utils import AsyncOutput, AsyncPoolingOutput

from tokenyard.integrations.serving import Unsupported
from tokenyard.integrations.vllm import EXCHANGES, VLLM, nans, support
from tokenyard.integrations.vllm.method import OVERLAP, Method, taken_over

_DEFAULT_ALL2ALL = "allgather_reducescatter"


def _overlaps_by_default_all2all(parallel: Any) -> bool:
    overlaps = parallel.use_ubatching and parallel.dbo_schedule == OVERLAP
    return bool(overlaps and parallel.enable_expert_parallel and parallel.all2all_backend == _DEFAULT_ALL2ALL)


def _choose_method(original: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    config = get_current_vllm_config()
    try:
        support.require_supported(layer, config)
        # vLLM need not have a kernel of its own for these weights on this device.
        with skip_checkpoint_backend_selection():
            try:
                method = original(layer, *args, **kwargs)
            except AssertionError as error:
                raise Unsupported("vLLM loads its weights only for a kernel of its own") from error
        method = taken_over(method, config)
        if current_platform.is_cuda():
            nans.install()
        if method.tokenyard.exchanges:
            _install_status_check()
        return method
    except Unsupported as why:
        if _overlaps_by_default_all2all(config.parallel_config):
            raise ValueError(
                f"tokenyard cannot run {layer.layer_name}, because {why}. vLLM's own kernel cannot overlap batches "
                f"with --all2all-backend {_DEFAULT_ALL2ALL}, so leave out --enable-dbo, or choose another."
            ) from None
        VLLM.decline(layer.layer_name, why)
    return original(layer, *args, **kwargs)


def _select_forward(original: Callable[..., Any], runner: Any) -> Any:
    """On the CPU, vLLM's compiler would trace into the layer, and take the ranks' batch sizes for constants."""
    if not isinstance(runner.routed_experts.quant_method, Method):
        return original(runner)
    return torch.ops.vllm.moe_forward if runner.shared_experts is None else torch.ops.vllm.moe_forward_shared


def _check_config(original: Callable[..., None], config: Any) -> None:
    """vLLM allows overlapped batches only with the exchanges on a list, so tokenyard's passes as one of those."""
    parallel = config.parallel_config
    if not _overlaps_by_default_all2all(parallel):
        return original(config)
    parallel.all2all_backend = "deepep_low_latency"
    try:
        original(config)
    finally:
        parallel.all2all_backend = _DEFAULT_ALL2ALL
    config._sync_draft_all2all_backend()


def _copy_status(original: Callable[..., None], output: Any, *args: Any, **kwargs: Any) -> None:
    """The output's own copies wait for the current stream, and so for this one."""
    output.tokenyard_status = EXCHANGES.status()
    original(output, *args, **kwargs)


def _check_status(original: Callable[..., Any], output: Any) -> Any:
    """The exchange's error says more than vLLM's about the NaN that it caused."""
    try:
        return original(output)
    finally:
        output.tokenyard_status.check()


@functools.cache
def _install_status_check() -> None:
    """It takes the host's time in each step, so an engine with no exchange goes without."""
    for output in (AsyncOutput, AsyncPoolingOutput):
        VLLM.wrap(output, "__init__", _copy_status)
        VLLM.wrap(output, "get_output", _check_status)


def install() -> None:
    # As one of vLLM's own variables, it is a part of the key to the cache of compiled graphs.
    envs.environment_variables[VLLM.switch] = lambda: True
    nans.raise_by_default()
    VLLM.wrap(RoutedExperts, "_get_quant_method", _choose_method)
    VLLM.wrap(MoERunner, "_select_forward", _select_forward)
    VLLM.wrap(VllmConfig, "__post_init__", _check_config)
