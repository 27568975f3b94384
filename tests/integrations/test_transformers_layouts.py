"""Checkpoints that the quantisers' own tools wrote give their libraries' results, and are saved as they came."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

import tokenyard as ty
from support.quantized_models import assert_same_tensors, stored_bits
from support.ranks import on_processes, on_threads
from support.stored_checkpoints import NAMES, ROOT, assert_gives_logits, edited_copy, expected, logits
from tokenyard._reference import worst_row_error
from tokenyard.integrations.transformers import from_pretrained, stacks
from tokenyard.integrations.transformers.modules import find_experts, weight_of
from tokenyard.shards import local

each_checkpoint = pytest.mark.parametrize("name", NAMES)
FOUR_BITS = [name for name in NAMES if "fp8" not in name]


def load(name, group=None, **options):
    return from_pretrained(ROOT / name, group, max_tokens=16, **options)


def settings_of(folder):
    files = {file.name: json.loads(file.read_text()) for file in folder.glob("*quant_config.json")}
    return files, json.loads((folder / "config.json").read_text()).get("quantization_config")


def dequantizing(name):
    return {"quant_method": settings_of(ROOT / name)[1]["quant_method"], "dequantize": True}


def values_of(model, key):
    """A weight's values, as the plain model has them."""
    path, _, own = key.rpartition(".")
    if not path.endswith("experts"):
        return model.get_parameter(key).detach().float()
    module = model.get_submodule(path)
    halves = weight if isinstance(weight := weight_of(module, own), list) else [weight]
    values = torch.cat(
        [one.dequantize() if isinstance(one, ty.Quantized) else one.float() for one in halves], 1
    )
    return values.mT if module.is_transposed else values


def assert_has_the_weights(model, name):
    """By each row's product with a vector. The bound is for the rounding of each value to bfloat16."""
    for key, product in expected(name).items():
        if key != "logits":
            values = values_of(model, key).cpu()
            error = values @ torch.arange(values.shape[-1]).cos() - product
            assert (error.abs() <= 2**-7 * values.norm(dim=-1)).all(), key


def test_every_tool_has_its_checkpoints():
    assert {name.split("-")[0] for name in NAMES} == {"awq", "gptq", "llmcompressor", "modelopt"}


@each_checkpoint
def test_checkpoint_gives_its_readers_weights_and_logits(name, device):
    model = load(name, device=device, dtype=torch.float32 if device == "cpu" else torch.bfloat16)
    assert_has_the_weights(model, name)
    assert_gives_logits(model, name)
    last = list(find_experts(model).values())[-1]
    down = weight_of(last, "down_proj")
    assert last.down_proj.nbytes < down.shape.numel() * (0.7 if name in FOUR_BITS else 1.01)
    on_hopper = device == "cuda" and torch.cuda.get_device_capability() == (9, 0)
    assert isinstance(down, ty.Repacked) == (on_hopper and name in FOUR_BITS)


def _load_and_save_each(group, device, folder):
    for name in NAMES:
        model = load(name, group, device=device, dtype="auto" if device == "cpu" else torch.bfloat16)
        assert_gives_logits(model, name)
        # What is saved has then been read twice.
        for parameter in model.parameters():
            local(parameter.detach()).zero_()
        model.load_state_dict(load_file(ROOT / name / "model.safetensors"), strict=False)
        model.save_pretrained(folder / name)


def test_three_ranks_give_those_logits_and_save_the_same_experts(device, tmp_path):
    """Some of the checkpoints have two experts, so one rank gets none."""
    if device == "cuda":
        on_processes(3, _load_and_save_each, device, tmp_path)
    else:
        on_threads(3, device, lambda group: _load_and_save_each(group, device, tmp_path))
    for name in NAMES:
        assert_same_tensors(tmp_path / name, ROOT / name, only="experts." * (device == "cuda"))


@each_checkpoint
def test_saved_model_has_the_tensors_and_settings_that_it_came_with(name, device, tmp_path):
    model = load(name, device=device)
    copy.deepcopy(model).save_pretrained(tmp_path)
    assert_same_tensors(tmp_path, ROOT / name)
    assert settings_of(tmp_path) == settings_of(ROOT / name)


@each_checkpoint
def test_checkpoint_is_dequantised_on_request(name):
    model = load(name, dtype=torch.float32, quantization_config=dequantizing(name))
    assert {one.dtype for one in model.parameters()} == {torch.float32}
    assert_has_the_weights(model, name)
    assert_gives_logits(model, name)


@each_checkpoint
def test_new_weights_are_quantised_in_the_layout_and_saved(name, device, tmp_path):
    model = load(name, device=device, dtype=torch.bfloat16)
    plain = load(name, dtype=torch.bfloat16, quantization_config=dequantizing(name)).state_dict()
    new = {key: one.flip(-1).to(device) for key, one in plain.items() if key.endswith("_proj")}
    model.load_state_dict(new, strict=False)
    for key, values in new.items():
        assert (values_of(model, key) - values).norm() < (0.15 if name in FOUR_BITS else 0.04) * values.norm()
    if name == "modelopt-nvfp4-llama4":
        with pytest.raises(ValueError, match="weight_scale_2 is one number for all experts"):
            model.save_pretrained(tmp_path)
        return
    model.save_pretrained(tmp_path)
    again = from_pretrained(tmp_path, None, max_tokens=16, dtype=torch.bfloat16)
    for key in new:
        torch.testing.assert_close(values_of(again, key), values_of(model, key).cpu(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", FOUR_BITS)
def test_repacked_model_runs_saves_and_trades_state_with_one_that_is_not(name, monkeypatch, tmp_path):
    stored = load(name, dtype=torch.bfloat16)
    monkeypatch.setattr(stacks, "is_worth_repacking", lambda device: True)
    model, bits = load(name, dtype=torch.bfloat16), stored_bits(stored)
    assert isinstance(weight_of(list(find_experts(model).values())[-1], "down_proj"), ty.Repacked)
    assert worst_row_error(logits(model), logits(stored)) < 0.01
    model.save_pretrained(tmp_path)
    assert_same_tensors(tmp_path, ROOT / name, only="experts.")
    for target, source in [(model, stored), (stored, model), (model, copy.deepcopy(model))]:
        for parameter in target.parameters():
            parameter.detach().zero_()
        target.load_state_dict(source.state_dict())
        assert stored_bits(target) == bits


@pytest.mark.parametrize("name", ["awq", "gptq", "llmcompressor-nvfp4", "modelopt-fp8-tensor"])
def test_layer_that_has_been_trained_is_saved_in_full_and_declared_so(name, tmp_path):
    model = load(name)
    model.model.layers[0].self_attn.q_proj.weight.detach().normal_(std=0.1)
    model.save_pretrained(tmp_path)
    assert_same_tensors(tmp_path, ROOT / name, only="experts.")
    again = from_pretrained(tmp_path, None, max_tokens=16)
    assert torch.equal(logits(again), logits(model))
    scheme = again.tokenyard_checkpoint.scheme
    assert scheme.declared("model.layers.0.self_attn.q_proj").layouts == ("plain",)
    assert scheme.declared("model.layers.0.mlp.experts.0.up_proj").layouts != ("plain",)


def test_trained_model_opens_in_compressed_tensors(tmp_path):
    pytest.importorskip("compressed_tensors")
    model = load("llmcompressor-mxfp4")
    model.model.layers[0].self_attn.q_proj.weight.detach().normal_(std=0.1)
    model.save_pretrained(tmp_path)
    theirs, report = AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=CompressedTensorsConfig(dequantize=True), output_loading_info=True
    )
    assert not any(report.values())
    assert worst_row_error(logits(model), logits(theirs)) < 0.05


def test_other_layers_in_a_scheme_without_a_layout_are_left_to_compressed_tensors(tmp_path):
    pytest.importorskip("compressed_tensors")
    name, key = "llmcompressor-fp8-block", "model.layers.0.self_attn.o_proj"
    elements, scales = torch.randint(-127, 127, (128, 32), dtype=torch.int8), torch.rand(128, 1) / 100

    def declare(settings):
        settings["ignore"].remove(key)
        weights = {"num_bits": 8, "type": "int", "strategy": "channel"}
        settings["config_groups"]["int8"] = {"targets": [key], "format": "int-quantized", "weights": weights}

    edited_copy(
        name,
        tmp_path,
        lambda all: all.update({f"{key}.weight": elements, f"{key}.weight_scale": scales}),
        declare,
    )
    model = from_pretrained(tmp_path, None, max_tokens=16, dtype=torch.float32)
    torch.testing.assert_close(model.get_submodule(key).weight, elements * scales)
    model.save_pretrained(tmp_path / "again")
    assert key in settings_of(tmp_path / "again")[1]["ignore"]


def _as_gptq_v2(tensors):
    tensors.update({key: one + 0x11111111 for key, one in tensors.items() if key.endswith("qzeros")})


def _add_biases_of_zeros(tensors):
    scales = {key: one for key, one in tensors.items() if key.endswith(".scales")}
    tensors.update({key.replace(".scales", ".bias"): one[0] * 0 for key, one in scales.items()})


def _widen_scales(tensors):
    tensors.update(
        {key: one.float() * 1.0001 for key, one in tensors.items() if key.endswith("weight_scale")}
    )


def _add_cache_scales(tensors):
    tensors["model.layers.0.self_attn.k_proj.k_scale"] = torch.tensor(0.5)


@pytest.mark.parametrize(
    ("name", "tensors", "settings", "saved"),
    [
        ("gptq", _as_gptq_v2, lambda own: own.update(checkpoint_format="gptq_v2"), ""),
        ("gptq-zero-points", _as_gptq_v2, lambda own: own.update(checkpoint_format="gptq_v2"), ""),
        ("gptq", _add_biases_of_zeros, None, ".q"),
        ("gptq", None, lambda own: own.update(desc_act=True, static_groups=True), ""),
        ("llmcompressor-int4-zero-points", _widen_scales, None, ""),
        ("modelopt-fp8-tensor", _add_cache_scales, None, ""),
        # Only hf_quant_config.json declares these.
        ("modelopt-fp8-tensor", None, dict.clear, ""),
        ("modelopt-nvfp4", None, dict.clear, ""),
    ],
)
def test_other_versions_of_a_format_load_and_are_saved(name, tensors, settings, saved, tmp_path):
    source = edited_copy(name, tmp_path / "source", tensors, settings)
    assert_has_the_weights(from_pretrained(source, None, max_tokens=16, dtype=torch.float32), name)
    from_pretrained(source, None, max_tokens=16).save_pretrained(tmp_path / "again")
    assert_same_tensors(tmp_path / "again", source, only="proj.q" if saved else "")
    assert settings_of(tmp_path / "again")[0] == settings_of(source)[0]
