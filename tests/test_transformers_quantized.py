"""FP8 and MXFP4 checkpoints give what transformers makes of them once it has widened them."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

import tokenyard as ty
from plain import uneven
from ranks import on_processes
from small_models import generate, make_model
from tokenyard._reference import worst_row_error
from tokenyard.integrations.transformers import from_pretrained, shard_experts

WIDE = {"hidden_size": 256, "intermediate_size": 128, "moe_intermediate_size": 128, "initializer_range": 0.05}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def save_quantized(kind, folder):
    """As the models' makers store them: gpt-oss in MXFP4, and any other in FP8, attention included."""
    make_model(kind, **WIDE).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for key, weight in list(tensors.items()):
        if kind == "gpt_oss" and key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            stored = ty.quantize(uneven(tensors.pop(key).mT.contiguous()), "mxfp4")
            tensors[key + "_blocks"], tensors[key + "_scales"] = (
                stored.data.unflatten(-1, (-1, 16)),
                stored.scales,
            )
        elif kind != "gpt_oss" and ("experts." in key or key.endswith("o_proj.weight")):
            stored = ty.quantize(uneven(weight), "fp8_block")
            tensors[key], tensors[key + "_scale_inv"] = stored.data, stored.scales
    save_file(tensors, folder / "model.safetensors")
    set_quantization(folder, {"quant_method": "mxfp4"} if kind == "gpt_oss" else FP8)


def set_quantization(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def load_widened(kind, folder):
    config = Mxfp4Config(dequantize=True) if kind == "gpt_oss" else FineGrainedFP8Config(dequantize=True)
    return AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, experts_implementation="eager"
    ).float()


def _load_and_generate(group, folder):
    model = from_pretrained(folder, group, max_tokens=8, invariant=True)
    return generate(model, group.rank()), model.model.layers[-1].mlp.experts.down_proj.itemsize


@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_moe", "mixtral", "deepseek_v3"])
def test_checkpoint_has_the_layers_of_its_widened_model(kind, device, tmp_path):
    save_quantized(kind, tmp_path)
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    plain = load_widened(kind, tmp_path).to(device)
    model = from_pretrained(tmp_path, None, max_tokens=64, device=device, dtype=dtype)
    ours, theirs = model.model.layers[-1], plain.model.layers[-1]
    assert ours.mlp.experts.down_proj.itemsize == 1
    assert (
        worst_row_error(ours.self_attn.o_proj.weight.detach(), theirs.self_attn.o_proj.weight.detach())
        < 2**-8
    )
    x, weights = torch.randn(50, 256, device=device).to(dtype), torch.rand(50, 2, device=device)
    ids = torch.randint(3, (50, 2), device=device)
    with torch.no_grad():
        error = worst_row_error(
            ours.mlp.experts(x, ids, weights), theirs.mlp.experts(x.float(), ids, weights)
        )
    assert error < (0.015 if kind == "gpt_oss" else 0.08)


@pytest.mark.parametrize("kind", ["gpt_oss", "mixtral"])
def test_four_processes_generate_the_tokens_of_one(kind, tmp_path):
    """Mixtral has three experts, so one rank has none. MXFP4 rounds no rows, so it matches the widened model too."""
    save_quantized(kind, tmp_path)
    whole = (
        load_widened(kind, tmp_path)
        if kind == "gpt_oss"
        else from_pretrained(tmp_path, None, max_tokens=8, invariant=True)
    )
    assert on_processes(4, _load_and_generate, tmp_path) == [(generate(whole, rank), 1) for rank in range(4)]


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(
    ("format", "scale_format"), [("fp8_block", "float"), ("fp8_block", "ue8m0"), ("mxfp4", "ue8m0")]
)
def test_transformers_own_quantised_experts(format, scale_format, sharded, device):
    model = make_model(
        "qwen3_moe", **WIDE, expert_dtype="fp4" if format == "mxfp4" else "fp8", swiglu_limit=0.5
    )
    settings = FineGrainedFP8Config(scale_fmt=scale_format)
    dense = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    replace_with_fp8_linear(model, dense, settings)
    experts, used = model.to_empty(device=device).model.layers[0].mlp.experts, []
    for name, (n, k) in {"gate_up_proj": (256, 256), "down_proj": (256, 128)}.items():
        stored = ty.quantize(
            torch.randn(10, n, k, device=device) / 16, format, round_scale=scale_format == "ue8m0"
        )
        data, scales = getattr(experts, name), getattr(experts, name + "_scale_inv")
        data.data = stored.data.view(data.dtype)
        scales.data = (
            stored.scales.view(scales.dtype) if format == "mxfp4" else stored.scales.to(scales.dtype)
        )
        used.append(stored.dequantize())
    shard_experts(model, None, max_tokens=32) if sharded else model.set_experts_implementation("tokenyard")
    x, ids = torch.randn(20, 256, device=device).bfloat16(), torch.randint(10, (20, 1), device=device)
    middle = experts._apply_gate(torch.einsum("tnk,tk->tn", used[0][ids[:, 0]], x.float()))
    with torch.no_grad():
        found = experts(x, ids, torch.ones(20, 1, device=device))
    assert worst_row_error(found, torch.einsum("tnk,tk->tn", used[1][ids[:, 0]], middle)) < 0.08


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "awq"}, "quantised by 'awq'"),
        (FP8 | {"weight_block_size": [64, 64]}, r"\[64, 64\]"),
        (FP8, "multiple of 128"),
    ],
)
def test_checkpoint_that_cannot_be_read_is_refused(settings, message, tmp_path):
    make_model("mixtral").save_pretrained(tmp_path)
    set_quantization(tmp_path, settings)
    with pytest.raises(ValueError, match=message):
        from_pretrained(tmp_path, None, max_tokens=8)
