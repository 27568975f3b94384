"""FP8 and MXFP4 checkpoints give what transformers makes of them once it has dequantised them."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

import tokenyard as ty
from support.plain import uneven
from support.quantized_models import (
    FP8,
    SIZES,
    assert_same_tensors,
    dequantizing,
    expert_results,
    load_dequantized,
    logits,
    save_quantized,
    set_quantization,
    stored_bits,
)
from support.ranks import on_processes
from support.small_models import generate, make_model
from tokenyard._reference import worst_row_error
from tokenyard.integrations.transformers import from_pretrained, shard_experts
from tokenyard.integrations.transformers.modules import activation_of


def _load_and_generate(group, folder):
    model = from_pretrained(folder, group, max_tokens=8, invariant=True)
    return generate(model, group.rank()), model.model.layers[-1].mlp.experts.down_proj.itemsize


@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_moe", "mixtral", "deepseek_v3"])
def test_checkpoint_has_the_layers_of_its_dequantised_model(kind, device, tmp_path):
    save_quantized(kind, tmp_path)
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    plain = load_dequantized(kind, tmp_path).to(device)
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
    """One rank gets none of Mixtral's three experts. MXFP4 rounds no rows, so it matches the dequantised model."""
    save_quantized(kind, tmp_path)
    if kind == "gpt_oss":
        whole = load_dequantized(kind, tmp_path)
    else:
        whole = from_pretrained(tmp_path, None, max_tokens=8, invariant=True)
    assert on_processes(4, _load_and_generate, tmp_path) == [(generate(whole, rank), 1) for rank in range(4)]


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(
    ("format", "scale_format"), [("fp8_block", "float"), ("fp8_block", "ue8m0"), ("mxfp4", "ue8m0")]
)
def test_transformers_own_quantised_experts(format, scale_format, sharded, device):
    model = make_model(
        "qwen3_moe", **SIZES, expert_dtype="fp4" if format == "mxfp4" else "fp8", swiglu_limit=0.5
    )
    settings = FineGrainedFP8Config(scale_fmt=scale_format, expert_dtype=model.config.expert_dtype)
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
    intermediate = experts._apply_gate(torch.einsum("tnk,tk->tn", used[0][ids[:, 0]], x.float()))
    with torch.no_grad():
        found = experts(x, ids, torch.ones(20, 1, device=device))
    assert worst_row_error(found, torch.einsum("tnk,tk->tn", used[1][ids[:, 0]], intermediate)) < 0.08


@pytest.mark.parametrize("inner", [64, 200, 320])
def test_gate_and_up_keep_their_own_blocks_at_any_width(inner, device, tmp_path):
    """At 200, blocks that ran on from gate into up would be as many."""
    save_quantized("mixtral", tmp_path, intermediate_size=inner, num_hidden_layers=1)
    tensors, plain = (
        load_file(tmp_path / "model.safetensors"),
        make_model("mixtral", **SIZES | {"intermediate_size": inner}),
    )

    def stack(name):
        keys = [f"model.layers.0.block_sparse_moe.experts.{expert}.{name}.weight" for expert in range(3)]
        elements, scales = (
            torch.stack([tensors[key + end].float() for key in keys]) for end in ("", "_scale_inv")
        )
        scales = scales.repeat_interleave(128, 1).repeat_interleave(128, 2)
        return elements * scales[:, : elements.shape[1], : elements.shape[2]]

    experts = plain.model.layers[0].mlp.experts
    experts.gate_up_proj.data, experts.down_proj.data = torch.cat([stack("w1"), stack("w3")], 1), stack("w2")
    model = from_pretrained(tmp_path, None, max_tokens=16, device=device)
    assert worst_row_error(*expert_results([model, plain.to(device)], device, layer=0)) < 0.08
    model.save_pretrained(tmp_path / "again")
    assert_same_tensors(tmp_path / "again", tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda scales: None, "no .*w2.weight_scale_inv"),
        (lambda scales: scales.flatten()[0], r"w2.weight_scale_inv in .*safetensors has shape \[\]"),
    ],
)
def test_missing_or_misshapen_scales_are_refused(change, message, tmp_path):
    save_quantized("mixtral", tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    key = "model.layers.1.block_sparse_moe.experts.2.w2.weight_scale_inv"
    if (scales := change(tensors.pop(key))) is not None:
        tensors[key] = scales
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        from_pretrained(tmp_path, None, max_tokens=8)


def test_fp4_experts_with_scales_under_another_name_load_and_save(device, tmp_path):
    """As DeepSeek-V4 stores them. Gemma 4 also has a parameter that is called `scale`."""
    sizes = {"num_experts": 4, "top_k_experts": 2, "vocab_size_per_layer_input": 200, "head_dim": 16}
    make_model("gemma4_text", enable_moe_block=True, **SIZES, **sizes).save_pretrained(tmp_path / "gemma")
    set_quantization(tmp_path / "gemma", FP8)
    loaded = from_pretrained(tmp_path / "gemma", None, max_tokens=16)
    assert "model.layers.0.router.scale" in loaded.state_dict()

    for name in ("fp4", "plain"):
        make_model("mixtral", **SIZES).save_pretrained(tmp_path / name)
    plain_state = load_file(tmp_path / "plain/model.safetensors")
    fp4 = dict(plain_state)
    for key in [key for key in plain_state if ".experts." in key]:
        stored = ty.quantize(uneven(plain_state[key]), "mxfp4")
        plain_state[key], fp4[key] = stored.dequantize(), stored.data.view(torch.int8)
        fp4[key.replace(".weight", ".scale")] = stored.scales.view(torch.float8_e8m0fnu)
    for name, tensors in {"fp4": fp4, "plain": plain_state}.items():
        save_file(tensors, tmp_path / name / "model.safetensors")
    set_quantization(tmp_path / "fp4", FP8 | {"expert_dtype": "fp4", "scale_fmt": "ue8m0"})
    model = from_pretrained(tmp_path / "fp4", None, max_tokens=16, device=device)
    plain = AutoModelForCausalLM.from_pretrained(tmp_path / "plain").to(device)
    found, expected = expert_results([model, plain], device, layer=1)
    assert worst_row_error(found, expected) < 0.015
    model.save_pretrained(tmp_path / "again")
    assert stored_bits(from_pretrained(tmp_path / "again", None, max_tokens=16)) == stored_bits(model)
    assert (
        worst_row_error(logits(load_dequantized("mixtral", tmp_path / "again")), logits(plain).cpu()) < 1e-3
    )


def test_deepseek_v4_loads_as_it_is_published(device, tmp_path):
    """Its experts are in MXFP4 and its attention in FP8, all with E8M0 scales that are named `scale`."""
    sizes = {
        "n_routed_experts": 4,
        "num_experts_per_tok": 4,
        "head_dim": 64,
        "q_lora_rank": 128,
        "o_lora_rank": 32,
    }
    kinds = {"layer_types": ["sliding_attention"], "mlp_layer_types": ["moe"], "num_hidden_layers": 1}
    plain = make_model(
        "deepseek_v4", **SIZES, **sizes, **kinds, num_key_value_heads=1, o_groups=2, swiglu_limit=0.7
    )
    plain.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for key in [key for key in tensors if ".experts." in key or key.endswith("wq_a.weight")]:
        if ".experts." in key:
            stored = ty.quantize(uneven(tensors[key]), "mxfp4")
            data, scales = stored.data.view(torch.int8), stored.scales.view(torch.float8_e8m0fnu)
        else:
            stored = ty.quantize(uneven(tensors[key]), "fp8_block", round_scale=True)
            data, scales = stored.data, stored.scales.to(torch.float8_e8m0fnu)
        tensors[key], tensors[key.replace(".weight", ".scale")] = data, scales
    save_file(tensors, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"expert_dtype": "fp4"}))
    set_quantization(tmp_path, FP8 | {"scale_fmt": "ue8m0"})
    model = from_pretrained(tmp_path, None, max_tokens=16, device=device)
    assert worst_row_error(logits(model).cpu(), logits(load_dequantized("deepseek_v4", tmp_path))) < 0.02
    assert isinstance(activation_of(model.model.layers[0].mlp.experts), ty.Activation)
    model.save_pretrained(tmp_path / "again")
    assert_same_tensors(tmp_path / "again", tmp_path)


def test_kimi_k2_runs_as_deepseek_v3_without_its_own_code(tmp_path):
    save_quantized("deepseek_v3", tmp_path)
    expected = logits(from_pretrained(tmp_path, None, max_tokens=16))
    config = json.loads((tmp_path / "config.json").read_text())
    own = {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config | own))
    assert torch.equal(logits(from_pretrained(tmp_path, None, max_tokens=16)), expected)


@pytest.mark.parametrize("option", ["dtype", "torch_dtype"])
def test_type_option_sets_all_but_the_stored_experts(checkpoint, option):
    model = from_pretrained(checkpoint[1], None, max_tokens=16, **{option: torch.bfloat16})
    layer = model.model.layers[-1]
    assert (layer.self_attn.o_proj.weight.dtype, layer.mlp.experts.down_proj.itemsize) == (torch.bfloat16, 1)
    assert logits(model).dtype == torch.bfloat16


def test_checkpoint_is_dequantised_on_request(checkpoint):
    kind, folder = checkpoint
    model = from_pretrained(folder, None, max_tokens=16, quantization_config=dequantizing(kind))
    assert worst_row_error(logits(model), logits(load_dequantized(kind, folder))) < 1e-4
