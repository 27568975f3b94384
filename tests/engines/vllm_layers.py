"""Builds, loads and runs vLLM's own expert layer, as a model does, and says what it should give."""

import contextlib
import copy
import itertools
import multiprocessing
from multiprocessing import forkserver
from unittest import mock

import torch
import torch.distributed as dist
from checkpoints import DEVICE, TOP_K
from vllm.config import (
    ParallelConfig,
    SchedulerConfig,
    VllmConfig,
    get_current_vllm_config,
    set_current_vllm_config,
)
from vllm.distributed import parallel_state
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader.reload.direct import direct_reload_enabled, record_checkpoint_layout
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.async_utils import AsyncOutput
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from support import ranks

_names = itertools.count()


def make_config(max_tokens=64, **parallel):
    load_general_plugins()
    scheduler = SchedulerConfig(
        max_model_len=max_tokens, is_encoder_decoder=False, max_num_batched_tokens=max_tokens, max_num_seqs=4
    )
    options = {"distributed_executor_backend": "mp", "disable_custom_all_reduce": True}
    # vLLM would want a GPU for each rank, and on the CPU a build of Triton that no layer here uses.
    with (
        mock.patch.object(current_platform, "device_count", return_value=8),
        mock.patch("vllm.triton_utils.HAS_TRITON"),
    ):
        return VllmConfig(parallel_config=ParallelConfig(**options, **parallel), scheduler_config=scheduler)


@contextlib.contextmanager
def engine(tp=1, dp=1, **options):
    """vLLM's configuration and groups, on this rank of the default process group, or of one of its own."""
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    rank = dist.get_rank()
    config = make_config(
        tensor_parallel_size=tp, data_parallel_size=dp, data_parallel_rank=rank // tp, **options
    )
    with set_current_vllm_config(config):
        if not parallel_state.model_parallel_is_initialized():
            # As vLLM's worker does. That kernel needs a GPU for each rank.
            parallel_state.set_custom_all_reduce(False)
            parallel_state.init_distributed_environment(tp, rank % tp, local_rank=0, backend="gloo")
            parallel_state.initialize_model_parallel(tp, backend="gloo")
        yield config
    if dp > 1:
        # A rank without tokens reads no result, and would exit before its kernels have served its peers.
        torch.get_device_module(DEVICE).synchronize()


def on_ranks(size, body, *args, **options):
    """As `on_processes`, but forked from a process that has imported vLLM, which takes long."""
    multiprocessing.set_forkserver_preload(["pytest", "tokenyard.integrations.vllm.hooks"])
    forkserver.ensure_running()
    # NCCL refuses ranks that share a GPU.
    environment = {"VLLM_DISABLE_PYNCCL": "1", "VLLM_ALLREDUCE_USE_SYMM_MEM": "0"}
    return ranks.on_processes(
        size, body, *args, environment=environment | options.pop("environment", {}), **options
    )


def empty_layer(checkpoint, **options):
    settings = copy.deepcopy(checkpoint.kind.config)
    quantization = settings and get_quantization_config(settings["quant_method"]).from_config(settings)
    defaults = {"quant_config": quantization, "top_k": TOP_K, "params_dtype": torch.bfloat16}
    with torch.device(DEVICE):
        return FusedMoEFactory(
            num_experts=checkpoint.experts,
            hidden_size=checkpoint.hidden,
            intermediate_size=checkpoint.inner,
            has_bias=checkpoint.down_bias is not None,
            prefix=f"model.layers.{next(_names)}.mlp.experts",
            **defaults | options,
        )


def finish_loading(layer):
    if direct_reload_enabled():
        record_checkpoint_layout(layer)
    layer.routed_experts.quant_method.process_weights_after_loading(layer.routed_experts)


def loaded_layer(checkpoint, **options):
    layer = empty_layer(checkpoint, **options)
    assert layer.routed_experts.quant_method.experts_cls.__name__ == "Tokenyard"
    assert list(layer.load_weights(checkpoint.tensors.items()))
    finish_loading(layer)
    return layer


def step(tokens, across_dp=None, **options):
    """The context of a forward pass."""
    sizes = None if across_dp is None else torch.tensor(across_dp, dtype=torch.int32)
    return set_forward_context(None, get_current_vllm_config(), tokens, sizes, **options)


def run(layer, x, logits, across_dp=None):
    with step(len(x), across_dp), torch.inference_mode():
        return layer(x.clone(), logits)


def without_gpu(function):
    """vLLM calls it on any device."""
    return mock.patch(function) if DEVICE == "cpu" else contextlib.nullcontext()


def step_result(nans=0):
    """What a GPU's model runner gives the scheduler for one request, whose logits had that many NaN."""
    one = torch.ones(1, dtype=torch.int32, device=DEVICE)
    sampled = SamplerOutput(7 * one[None], None, nans * one, one, 0 * one)
    with without_gpu("torch.Stream"), without_gpu("torch.Event"), without_gpu("torch.accelerator.set_stream"):
        main = torch.accelerator.current_stream() if DEVICE == "cuda" else None
        output = AsyncOutput(ModelRunnerOutput(["a"]), sampled, one, main, torch.Stream(DEVICE), False, None)
        return output.get_output()
