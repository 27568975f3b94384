"""Builds, loads and runs SGLang's own expert layer, as a model does."""

import copy
import itertools
import multiprocessing
import os
import sys
import tempfile
from multiprocessing import forkserver
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from checkpoints import DEVICE, KINDS, TOP_K, Kind, mxfp4
from sglang.srt.distributed import parallel_state
from sglang.srt.layers.dp_attention import initialize_dp_attention, set_dp_buffer_len
from sglang.srt.layers.moe import initialize_moe_config
from sglang.srt.layers.moe.ep_moe.layer import get_moe_impl_class
from sglang.srt.layers.moe.token_dispatcher.base import prebuild_dispatchers
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.quantization import QUANTIZATION_METHODS, AWQMarlinConfig
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import SpawnRanks, get_parallel, publish
from sglang.srt.server_args import ServerArgs
from transformers import Qwen3MoeConfig

from support import ranks
from tokenyard.integrations.sglang.method import Method

os.environ.update(SGLANG_HOST_IP="127.0.0.1", SGLANG_USE_TOKENYARD="1")

ALL_TO_ALL = {"attn_dp_size": 2, "moe_a2a_backend": "deepep"}
_SHARDS = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
# Those that SGLang chooses on a GPU.
_CONFIGS = {
    "auto_awq": AWQMarlinConfig,
    "auto_gptq": QUANTIZATION_METHODS["gptq_marlin"],
    "modelopt": QUANTIZATION_METHODS["modelopt_fp8"],
    "mxfp4": Mxfp4Config,
}
_names = itertools.count()


def _deepseek_mxfp4(n, k):
    tensors, values = mxfp4(n, k)
    scales = tensors["weight_scale"].view(torch.float8_e8m0fnu)
    return {"weight": tensors["weight"].view(torch.int8), "weight_scale_inv": scales}, values


KINDS["mxfp4_deepseek"] = Kind(_deepseek_mxfp4, KINDS["fp8_block"].config | {"is_fp4_experts": True})


def qwen3_config(**options):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 256, "num_experts": 4, "num_experts_per_tok": TOP_K}
    attention = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 64, "num_hidden_layers": 2}
    names = {"architectures": ["Qwen3MoeForCausalLM"], "dtype": "bfloat16", "norm_topk_prob": True}
    return Qwen3MoeConfig(**sizes | attention | names | options)


def engine(**options):
    """SGLang's options and groups, on this rank of the default process group, or of one of its own."""
    load_plugins()
    parallel_state.destroy_model_parallel()
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.get_device_module(DEVICE).set_device(rank)
    with tempfile.TemporaryDirectory() as folder:
        qwen3_config().save_pretrained(folder)
        arguments = ServerArgs(model_path=folder, device=DEVICE, tp_size=size, **options)
        publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=rank, gpu_id=rank))
    initialize_moe_config()
    parallel_state.init_distributed_environment(size, rank, local_rank=rank, backend="gloo")
    parallel_state.initialize_model_parallel(backend="gloo")
    initialize_dp_attention(arguments)


def on_ranks(size, body, *args, **options):
    """As `on_processes`, but forked from a process that has imported SGLang, which takes long."""
    if DEVICE == "cuda" and torch.cuda.device_count() < size:
        pytest.skip("SGLang sums with NCCL, which refuses ranks that share a GPU")
    multiprocessing.set_forkserver_preload(["test_sglang_ranks", "tokenyard.integrations.sglang.hooks"])
    # In Python 3.11 that process does not get this one's path, where SGLang has to find its platform.
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
        forkserver.ensure_running()
    return ranks.on_processes(size, body, *args, **options)


def quantization(checkpoint):
    settings = copy.deepcopy(checkpoint.kind.config)
    if settings is None:
        return None
    kind = _CONFIGS.get(settings["quant_method"]) or QUANTIZATION_METHODS[settings["quant_method"]]
    # AWQ's would ask for a GPU.
    with mock.patch(f"{AWQMarlinConfig.__module__}.verify_marlin_supported"):
        config = kind.from_config({"group_size": 16, "ignore": []} | settings)
    if settings.get("is_fp4_experts"):
        config.is_fp4_experts = True
    return config


def empty_layer(checkpoint, **options):
    config = options.pop("quant_config", None) or quantization(checkpoint)
    defaults = {"top_k": TOP_K, "params_dtype": torch.bfloat16, "num_experts": checkpoint.experts}
    with torch.device(DEVICE):
        return get_moe_impl_class(config)(
            hidden_size=checkpoint.hidden,
            intermediate_size=checkpoint.inner,
            layer_id=0,
            quant_config=config,
            prefix=f"model.layers.{next(_names)}.mlp.experts",
            # A model that keeps compressed-tensors' names says so.
            serves_fused_mxfp4=False,
            **defaults | options,
        )


def load(layer, checkpoint):
    assert isinstance(layer.quant_method, Method)
    for name, tensor in checkpoint.tensors.items():
        expert, projection, part = name.split(".")
        shard = _SHARDS[projection] if layer.moe_runner_config.is_gated or projection != "up_proj" else "w1"
        own_name = f"{'w2' if shard == 'w2' else 'w13'}_{part}"
        if part.startswith("input_") and not hasattr(layer, own_name):
            continue
        parameter = getattr(layer, own_name)
        parameter.weight_loader(parameter, tensor, own_name, shard_id=shard, expert_id=int(expert))
    return finish_loading(layer)


def finish_loading(layer):
    DefaultModelLoader.postprocess_weights(layer, torch.device(DEVICE))
    prebuild_dispatchers(layer)
    return layer


def loaded_layer(checkpoint, **options):
    return load(empty_layer(checkpoint, **options), checkpoint)


def routed(logits, top_k=TOP_K):
    scores, ids = logits.topk(top_k)
    return StandardTopKOutput(scores.softmax(1), ids.int(), logits)


def announce(counts):
    """What SGLang does before a step: it says how many tokens each data-parallel rank has."""
    set_dp_buffer_len(sum(counts), counts[get_parallel().attn_dp_rank], False, list(counts))


def run(layer, x, logits):
    with torch.inference_mode():
        return layer(x.clone(), routed(logits, layer.top_k))
