"""Quantised checkpoints in the names and shapes that some models' makers publish them in."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tokenyard as ty
from support import families
from support.plain import uneven
from support.quantized_models import FP8, assert_same_tensors, set_quantization
from support.ranks import on_threads
from tokenyard._reference import worst_row_error
from tokenyard.integrations.transformers import from_pretrained
from tokenyard.integrations.transformers.modules import find_experts, weight_of


def _in_blocks(key, weight):
    """As Granite's and Step-3.7's, which have a tensor for all the experts."""
    stored = ty.quantize(weight, "fp8_block")
    return {key: stored.data, key + "_scale_inv": stored.scales}, stored.dequantize()


def _in_transposed_blocks(key, weight):
    """As Qwen3-VL's, which are `[experts, k, n]`."""
    tensors, values = _in_blocks(key, weight)
    return {own: one.mT.contiguous() for own, one in tensors.items()}, values


def _by_tensor(key, weight):
    """As Mistral 4's."""
    scales = (weight.abs().amax((1, 2), keepdim=True) / 440).bfloat16()
    data = (weight / scales).to(torch.float8_e4m3fn)
    activations = torch.rand(len(weight)).bfloat16()
    return {
        key: data,
        key + "_scale_inv": scales,
        key + "_activation_scale": activations,
    }, data.float() * scales


def _in_int4(key, weight):
    """As Kimi-K2.5's."""
    stored = ty.quantize(weight, "int4_g32")
    tensors = {"_packed": stored.data.view(torch.int32), "_scale": stored.scales}
    tensors["_shape"] = torch.tensor(weight.shape, dtype=torch.int32)
    return {key + ending: one for ending, one in tensors.items()}, stored.dequantize()


INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "ignore": [
        "lm_head",
        "re:.*self_attn.*",
        "re:.*shared_experts.*",
        r"re:.*mlp\.(gate|up|gate_up|down)_proj.*",
    ],
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}}},
}
CASES = {
    "granitemoe": (_in_blocks, FP8),
    "step3p7": (_in_blocks, FP8),
    "qwen3_vl_moe": (_in_transposed_blocks, FP8),
    "mistral4": (_by_tensor, FP8 | {"weight_block_size": None, "activation_scheme": "static"}),
    "kimi_k25": (_in_int4, INT4),
}


@pytest.mark.parametrize("family", CASES)
def test_published_form_gives_each_rank_its_values_and_is_saved_so(family, tmp_path, monkeypatch):
    quantize, settings = CASES[family]
    for field in ("intermediate_size", "moe_intermediate_size"):
        monkeypatch.setitem(families._SMALL, field, 192)
    plain = families.make_model(family)
    for name in ("stored", "plain"):
        plain.save_pretrained(
            tmp_path / name, save_original_format=family not in ("mistral4", "qwen3_vl_moe")
        )
    widened = load_file(tmp_path / "plain/model.safetensors")
    stored = dict(widened)
    for key in [
        key for key, one in widened.items() if ".experts." in key or (one.ndim == 3 and len(one) == 6)
    ]:
        tensors, widened[key] = quantize(key, uneven(stored.pop(key)))
        stored |= tensors
    save_file(stored, tmp_path / "stored/model.safetensors")
    save_file(widened, tmp_path / "plain/model.safetensors")
    if family == "kimi_k25":
        config = json.loads((tmp_path / "stored/config.json").read_text())
        config["text_config"] |= {"quantization_config": settings, "model_type": "kimi_k2"}
        (tmp_path / "stored/config.json").write_text(json.dumps(config))
    else:
        set_quantization(tmp_path / "stored", settings)
    plain = getattr(transformers, type(plain).__name__).from_pretrained(tmp_path / "plain")

    def body(group):
        model = from_pretrained(tmp_path / "stored", group, max_tokens=16)
        for path, module in find_experts(model).items():
            for name in ("gate_up_proj", "down_proj"):
                halves = weight if isinstance(weight := weight_of(module, name), list) else [weight]
                expected = plain.get_parameter(f"{path}.{name}").chunk(2)[group.rank]
                assert torch.equal(torch.cat([one.dequantize() for one in halves], 1), expected)
        return model

    on_threads(2, "cpu", body)
    model = from_pretrained(tmp_path / "stored", None, max_tokens=16)
    with torch.no_grad():
        assert worst_row_error(families.run(model)[[0, 7]], families.run(plain)[[0, 7]]) < 0.15
    model.load_state_dict(stored, strict=False)
    model.load_state_dict(model.state_dict())
    model.save_pretrained(tmp_path / "again")
    assert_same_tensors(tmp_path / "again", tmp_path / "stored")
