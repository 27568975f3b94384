"""Small FP8 and MXFP4 checkpoints, and ways to compare the models that are loaded from them."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config

import tokenyard as ty
from support.plain import uneven
from support.sharded_models import whole
from support.small_models import make_model
from tokenyard.integrations.transformers import stacks
from tokenyard.integrations.transformers.new_weights import quantized_weights

SIZES = {
    "hidden_size": 256,
    "intermediate_size": 128,
    "moe_intermediate_size": 128,
    "initializer_range": 0.05,
}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def save_quantized(kind, folder, unquantized=(), **changes):
    """As the models' makers store them: gpt-oss in MXFP4, and any other in FP8, attention included."""
    make_model(kind, **SIZES | changes).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for key, weight in list(tensors.items()):
        if key.startswith(unquantized):
            continue
        if kind == "gpt_oss" and key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            stored = ty.quantize(uneven(tensors.pop(key).mT.contiguous()), "mxfp4")
            tensors[key + "_blocks"] = stored.data.unflatten(-1, (-1, 16))
            tensors[key + "_scales"] = stored.scales
        elif kind != "gpt_oss" and ("experts." in key or key.endswith("o_proj.weight")):
            stored = ty.quantize(uneven(weight), "fp8_block")
            tensors[key], tensors[key + "_scale_inv"] = stored.data, stored.scales
    save_file(tensors, folder / "model.safetensors")
    settings = {"quant_method": "mxfp4"} if kind == "gpt_oss" else FP8
    set_quantization(folder, settings | {"modules_to_not_convert": list(unquantized)})


def set_quantization(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def dequantizing(kind):
    return Mxfp4Config(dequantize=True) if kind == "gpt_oss" else FineGrainedFP8Config(dequantize=True)


def load_dequantized(kind, folder):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder,
        quantization_config=dequantizing(kind),
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values())
    return model.float()


def logits(model):
    """A GPU runs float32 experts only under autocast."""
    types = {one.dtype for name, one in model.named_parameters() if name.endswith("experts.down_proj")}
    narrow = model.device.type == "cuda" and torch.float32 in types and len(types) > 1
    with torch.no_grad(), torch.autocast(model.device.type, torch.bfloat16, enabled=narrow):
        return model(torch.arange(3, 15, device=model.device)[None]).logits[0].to(model.dtype)


def stored_bits(model):
    """The type and the bytes of the quantised weights' parameters, before any repacking."""
    state, found = model.state_dict(), {}
    for key, module, name in quantized_weights(model):
        parts = {part: whole(tensor) for part, tensor in stacks.parts_in(state, key).items()}
        for part, tensor in stacks.unpacked(stacks.storage_of(module, name), parts).items():
            found[key + stacks.SUFFIXES[part]] = tensor.dtype, tensor.view(torch.uint8).numpy().tobytes()
    assert found
    return found


def assert_same_tensors(folder, original, only=""):
    """Those with `only` in their keys. The model holds the reciprocals of NVFP4's global scales."""
    found, expected = (load_file(one / "model.safetensors") for one in (folder, original))
    found, expected = ({key: one for key, one in all.items() if only in key} for all in (found, expected))
    assert found.keys() == expected.keys() != set()
    for key, tensor in expected.items():
        if key.endswith(".weight") and tensor.itemsize > 1:
            tensor = tensor.to(found[key].dtype)  # It has the model's type.
        assert (found[key].dtype, found[key].shape) == (tensor.dtype, tensor.shape), key
        if key.endswith("weight_global_scale"):
            torch.testing.assert_close(found[key], tensor, rtol=2**-22, atol=0)
        else:
            assert torch.equal(*(one.flatten().view(torch.uint8) for one in (found[key], tensor))), key


@torch.no_grad()
def expert_results(models, device, layer=-1, dtype=torch.float32):
    """What one layer's experts give in each model, for the same random tokens."""
    x, ids = torch.randn(9, 256, device=device), torch.randint(3, (9, 2), device=device)
    return [model.model.layers[layer].mlp.experts(x.to(dtype), ids, x[:, :2].abs()) for model in models]
