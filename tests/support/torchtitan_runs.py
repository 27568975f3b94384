"""torchtitan's own `Trainer`, on a narrower form of its DeepSeek-V3 debug model."""

import json
import sys
import tempfile
import types
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.distributed.fsdp import FSDPModule
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.data import SingleDatasetConfig
from torchtitan.components.data.sources import IndexedJsonlSource
from torchtitan.components.data.text_datasets import TextProcessor
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.config import ConfigLoader
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed.activation_remat import FullActivationRematConfig
from torchtitan.models.common import ComplexRoPE, Sigmoid
from torchtitan.models.common.attention import attention
from torchtitan.models.deepseek_v3 import flavors
from torchtitan_recipes.tests.models.deepseek_v3 import deepseek_v3_debugmodel

from support.trainers import RANKS, TEXT

NAME, LENGTH = "torchtitan", 64
_recipe = []
_kernels = torch.library.Library("aten", "IMPL")


class Bytes(BaseTokenizer):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    def __init__(self, config, **_):
        super().__init__()
        self.eos_id = 0

    def encode(self, text, **_):
        return [1, *text.encode(), 0]

    def decode(self, ids):
        return bytes(ids).decode()

    def get_vocab_size(self):
        return 256


def _attention(q, k, v, starts, *_, scale=None, **__):
    documents = torch.bucketize(torch.arange(len(q)), starts, right=True)
    mask = (documents[:, None] == documents).tril()
    heads = (tensor.transpose(0, 1).float() for tensor in (q, k, v))
    return (
        torch.nn.functional.scaled_dot_product_attention(*heads, mask, scale=scale)
        .transpose(0, 1)
        .to(q.dtype)
    )


def _all_to_all(outputs, inputs, group):
    sizes = [[len(part) for part in parts] for parts in (outputs, inputs)]
    torch.distributed.all_to_all_single(whole := torch.cat(outputs), torch.cat(inputs), *sizes, group=group)
    torch._foreach_copy_(outputs, whole.split(sizes[0]))


def use_cpu():
    """torchtitan wants memory figures and three operators that the CPU lacks, and gloo's lists must be even."""

    def nothing(*_):
        pass

    device = types.SimpleNamespace(
        **dict.fromkeys(("set_device", "reset_peak_memory_stats", "empty_cache", "synchronize"), nothing),
        get_device_name=lambda _: "cpu",
        current_device=lambda: 0,
        get_device_properties=lambda _: types.SimpleNamespace(total_memory=1),
        memory_stats=lambda _: {},
    )
    for name, module in list(sys.modules.items()):
        if name.startswith("torchtitan."):
            replaced = {
                "device_type": "cpu",
                "device_module": device,
                "get_local_device": lambda: torch.device("cpu"),
            }
            vars(module).update({key: value for key, value in replaced.items() if key in vars(module)})
    _kernels.impl("mm.dtype", lambda a, b, dtype: (a.float() @ b.float()).to(dtype), "CPU")
    _kernels.impl("addmm.dtype_out", lambda c, a, b, _, *, out: out.copy_(c + a.float() @ b.float()), "CPU")
    attention.varlen_attn, torch.distributed.all_to_all = _attention, _all_to_all


def recipe():
    """For `--config`."""
    run, folder = _recipe
    parallelism = ParallelismConfig(
        expert_parallel_degree=run.expert_ranks, tensor_parallel_degree=1 + ("tensor parallel" in run.more)
    )
    config = deepseek_v3_debugmodel(LENGTH, parallelism=parallelism)
    config.model.layers = flavors._build_dsv3_layers(
        **{
            "n_layers": 2,
            "n_dense_layers": 2 - run.expert_layers,
            "dim": config.model.dim,
            "n_heads": 2,
            "q_lora_rank": 0,
        },
        **{
            "kv_lora_rank": 32,
            "qk_nope_head_dim": 16,
            "qk_rope_head_dim": 16,
            "v_head_dim": 32,
            "mscale": 1.0,
        },
        **{"dense_hidden_dim": 64, "moe_hidden_dim": 64, "num_experts": 8, "num_shared_experts": 1},
        **{"router_top_k": 3, "router_score_func": Sigmoid.Config(), "router_route_norm": True},
        **{"aux_loss_coeff": 1e-3, "attn_backend": "varlen", "enable_ep": run.expert_ranks > 1},
        rope=ComplexRoPE.Config(dim=16, max_context_length=LENGTH),
        enable_sp=parallelism.enable_sequence_parallel,
    )
    config.model.local_compile_regions = []
    documents = (TEXT[first : first + 500].decode(errors="ignore") for first in range(0, len(TEXT), 500))
    (text := folder / "text.jsonl").write_text("".join(json.dumps({"text": one}) + "\n" for one in documents))
    source = IndexedJsonlSource.Config(patterns=(str(text),))
    config.dataloader.dataset = type(config.dataloader.dataset)(
        dataset=SingleDatasetConfig(source=source, processor=TextProcessor.Config())
    )
    config.tokenizer, config.hf_assets_path = Bytes.Config(), str(folder)
    config.training.steps, config.training.num_tokens_per_microbatch_per_dp_rank = run.steps, LENGTH
    config.training.disable_cuda_graphs = True
    config.optim.optimizer.optimizers[0].lr, config.debug.seed = 3e-3, run.seed
    if "accumulate" in run.more:
        config.training.num_tokens_per_train_step = 2 * RANKS * LENGTH
    if "recompute" in run.more:
        config.activation_remat = FullActivationRematConfig()
    if run.save:
        config.checkpointer = CheckpointManager.Config(
            folder=str(run.save[0]), interval=run.save[1], keep_latest_k=0
        )
    if run.load:
        config.checkpointer = CheckpointManager.Config(
            folder=str(run.load), load_only=True, load_step=run.steps // 2
        )
    return config


def train(run, device):
    losses, grads = [], {}
    with tempfile.TemporaryDirectory() as folder:
        _recipe[:] = run, Path(folder)
        arguments = ["--module", __name__, "--config", "recipe", "--output-dir", folder]
        if run.native is not None:
            options = f"={json.dumps(run.native)}" if run.native else ""
            arguments += ["--override", f"tokenyard.trainers.torchtitan.experts{options}"]
        config = ConfigLoader().load(arguments)
        if device == "cpu":
            use_cpu()
        trainer = config.build()
        for module in trainer.engine.model_parts[0].modules():
            if device == "cpu" and isinstance(module, FSDPModule):
                module.set_force_sum_reduction_for_comms(True)  # gloo has no other.
        step, log = trainer.engine.optim_step, trainer.metrics_processor.log

        def noting_gradients():
            named = () if grads else trainer.engine.model_parts[0].named_parameters()
            grads.update({name: one.grad.full_tensor().to("cpu", copy=True) for name, one in named})
            return step()

        trainer.engine.optim_step = noting_gradients
        trainer.metrics_processor.log = lambda *args, **more: (losses.append(args[1]), log(*args, **more))
        trainer.train()
        trainer.close()
    return losses, grads
