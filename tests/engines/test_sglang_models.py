"""The expert blocks of SGLang's own models, which differ in who scales the routed experts and adds the shared one."""

import importlib
import re
from pathlib import Path

import pytest
import sglang.srt.models
import torch
from checkpoints import DEVICE, TOP_K, Checkpoint, assert_close, batch, expected
from sglang.srt.configs.shared_experts import SharedExpertsConfig
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.runtime_context import get_model
from sglang_layers import ALL_TO_ALL, announce, engine, load, on_ranks
from transformers import PretrainedConfig

from tokenyard.integrations.sglang import models

SCALE, EXPERTS = 2.5, 4
BLOCKS = {
    "deepseek_v2": "DeepseekV2MoE",
    "glm4_moe": "Glm4MoeSparseMoeBlock",
    "glm4_moe_lite": "Glm4MoeLiteSparseMoeBlock",
    "bailing_moe": "BailingMoESparseMoeBlock",
}
CONFIG = {
    **{"hidden_size": 128, "moe_intermediate_size": 256, "hidden_act": "silu", "num_experts_per_tok": TOP_K},
    **{"n_routed_experts": EXPERTS, "num_experts": EXPERTS, "n_shared_experts": 1, "num_shared_experts": 1},
    **{"n_group": 1, "topk_group": 1, "norm_topk_prob": True, "routed_scaling_factor": SCALE},
    **{"scoring_func": "sigmoid", "score_function": "sigmoid", "topk_method": "noaux_tc"},
    **{"moe_router_enable_expert_bias": True, "use_bias": False, "architectures": ["Any"]},
}


def build(model, checkpoint, fused=False):
    """The checkpoint's last expert is the shared one. The router's logits are the first columns of `x`."""
    kind = getattr(importlib.import_module(f"sglang.srt.models.{model}"), BLOCKS[model])
    shared = SharedExpertsConfig(fusion_disabled=not fused, num_fused_shared_experts=int(fused))
    with (
        get_model().override(shared_experts=shared),
        torch.device(DEVICE),
        set_default_torch_dtype(torch.bfloat16),
    ):
        block = kind(config=PretrainedConfig(**CONFIG), layer_id=0)
    for name, parameter in block.gate.named_parameters():
        parameter.data.copy_(torch.eye(*parameter.shape) if name == "weight" else torch.zeros_like(parameter))
    load(block.experts, checkpoint)
    if not fused:
        for linear, stack in (("gate_up_proj", checkpoint.gate_up), ("down_proj", checkpoint.down)):
            weight = getattr(block.shared_experts, linear).weight
            weight.weight_loader(weight, stack[EXPERTS].bfloat16())
    return block


def check(block, checkpoint, tokens, seed=0):
    x, _ = batch(checkpoint, tokens, seed)
    step = ForwardBatch(ForwardMode.DECODE if tokens else ForwardMode.IDLE, tokens, None, None, None, None, 0)
    with forward_context(ForwardContext(attn_backend=None)), torch.inference_mode():
        out = block(x.clone(), step)
    # A softmax of these gives renormalised sigmoids.
    scores = torch.nn.functional.logsigmoid(x[:, :EXPERTS].double())
    shared = expected(checkpoint, x, torch.eye(EXPERTS + 1)[[EXPERTS] * tokens], top_k=1)
    assert_close(out, SCALE * expected(checkpoint, x, scores) + shared, checkpoint)


@pytest.fixture(autouse=True)
def _eager():
    """SGLang's routers would each be compiled for the CPU."""
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.mark.parametrize(("model", "fused"), [*((model, False) for model in BLOCKS), ("deepseek_v2", True)])
def test_block_scales_its_routed_experts_once_and_adds_the_shared_one(device, model, fused):
    engine()
    checkpoint = Checkpoint(experts=EXPERTS + 1)
    check(build(model, checkpoint, fused), checkpoint, 9)


def blocks_with_an_all_to_all(group):
    torch.compiler.set_stance("force_eager")
    engine(**ALL_TO_ALL)
    checkpoint = Checkpoint(experts=EXPERTS + 1)
    for model, fused in [*((model, False) for model in BLOCKS), ("deepseek_v2", True)]:
        block = build(model, checkpoint, fused)
        for counts in [(9, 4), (0, 5)]:
            announce(counts)
            check(block, checkpoint, counts[group.rank()], seed=group.rank())


def test_blocks_do_so_with_an_all_to_all_and_an_idle_rank(device):
    on_ranks(2, blocks_with_an_all_to_all)


def models_with(pattern):
    folder = Path(sglang.srt.models.__path__[0])
    found = (path for path in folder.rglob("*.py") if re.search(pattern, path.read_text()))
    return {path.relative_to(folder).parts[0].removesuffix(".py") for path in found}


def test_no_model_has_begun_to_reach_into_its_experts_unnoticed():
    """If this fails for a new version of SGLang, read the model's source and add it to one of the lists."""
    # These only mention them, read their shapes, or do so on paths that no layer of tokenyard's takes.
    harmless = {"bailing_moe_linear", "deepseek_common", "deepseek_v2", "dots3_common", "glm5_next"}
    harmless |= {"longcat_flash", "qwen3_5"}
    assert (
        models_with(r"(?m)^[^#\"]*\b(experts|ex)\.w(13|2)_weight\w*[,.\n)]") <= models._OWN_KERNELS | harmless
    )
    early = models_with(r"self\.routed_experts_weights_of_layer = \{")
    assert early == models._EARLY_VIEWS
    scaling = models_with(r"(\*= |mul_\(|alpha=)self\.routed_scaling_factor") & models_with(
        r"(?s)(FusedMoE|get_moe_impl_class\(\w+\))\((?:(?!\n {8}\)).)*routed_scaling_factor="
    )
    # Kimi-K3 does so only for MegaMoE.
    assert scaling - models._OWN_KERNELS - {"kimi_k3"} == models._OWN_SCALING
