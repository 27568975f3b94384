"""A loaded FP8 or MXFP4 model is cast, copied, saved and given new weights, and its quantised weights stay valid."""

import copy

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import tokenyard as ty
from support.quantized_models import (
    SIZES,
    expert_results,
    load_dequantized,
    logits,
    save_quantized,
    stored_bits,
)
from support.ranks import on_processes
from support.small_models import make_model
from tokenyard._reference import worst_row_error
from tokenyard.integrations.transformers import from_pretrained, shard_experts


def dequantized_logits(kind, folder):
    return logits(load_dequantized(kind, folder))


def test_cast_keeps_elements_and_scales_and_casts_the_rest(checkpoint, device):
    model = from_pretrained(checkpoint[1], None, max_tokens=16)
    before = stored_bits(model)
    for dtype, cast in [
        (torch.float32, lambda: model.to(device, torch.float32)),
        (torch.float16, model.half),
        (torch.bfloat16, model.bfloat16),
        (torch.float32, model.float),
    ]:
        cast()
        assert stored_bits(model) == before
        assert {tensor.dtype for key, tensor in model.state_dict().items() if key not in before} == {dtype}
        loaded = from_pretrained(checkpoint[1], None, max_tokens=16, dtype=dtype, device=device)
        found, expected = expert_results([model, loaded], device, dtype=dtype)
        # Only gpt-oss has biases, which the earlier casts have rounded.
        assert worst_row_error(found, expected) <= (0.01 if checkpoint[0] == "gpt_oss" else 0)


def test_saved_model_is_intact_and_opens_in_both_loaders(checkpoint, device, tmp_path):
    kind, folder = checkpoint
    model = from_pretrained(folder, None, max_tokens=16, device=device)
    before = logits(model)
    model.save_pretrained(tmp_path, max_shard_size="1MB")
    assert torch.equal(logits(model), before)
    again = from_pretrained(tmp_path, None, max_tokens=16, device=device)
    assert stored_bits(again) == stored_bits(model)
    assert torch.equal(logits(again), before)
    assert worst_row_error(dequantized_logits(kind, tmp_path), dequantized_logits(kind, folder)) < 1e-4


def _copy_cast_and_save(group, device, source, target):
    options = {"max_tokens": 16, "device": device}
    model = from_pretrained(source, group, **options)
    before = logits(model)
    other = copy.deepcopy(model)
    other.load_state_dict(model.state_dict())
    other.save_pretrained(target)
    assert worst_row_error(logits(other), before) < 0.05
    assert other.half().model.layers[-1].mlp.experts.down_proj.itemsize == 1
    assert worst_row_error(logits(from_pretrained(target, group, **options)), before) < 0.05


def test_sharded_model_is_saved_whole(checkpoint, device, tmp_path):
    kind, folder = checkpoint
    on_processes(4, _copy_cast_and_save, device, folder, tmp_path)
    saved, original = (from_pretrained(one, None, max_tokens=16) for one in (tmp_path, folder))
    assert stored_bits(saved) == stored_bits(original)
    assert worst_row_error(dequantized_logits(kind, tmp_path), dequantized_logits(kind, folder)) < 1e-4


@pytest.fixture
def loaded_by_transformers(tmp_path, monkeypatch):
    """With `FP8Experts`, which transformers otherwise makes only if it finds a recent GPU."""
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    attention = tuple(f"model.layers.{layer}.self_attn" for layer in range(3))
    save_quantized("mixtral", tmp_path / "first", unquantized=attention)
    from_pretrained(tmp_path / "first", None, max_tokens=16).save_pretrained(tmp_path / "second")
    model, report = AutoModelForCausalLM.from_pretrained(
        tmp_path / "second", experts_implementation="tokenyard", output_loading_info=True
    )
    assert not any(report.values())
    assert type(model.model.layers[0].mlp.experts).__name__ == "FP8Experts"
    return model


@pytest.mark.parametrize("sharded", [False, True])
def test_transformers_own_fp8_model_is_cast_and_saved(loaded_by_transformers, sharded, device, tmp_path):
    model = loaded_by_transformers.to(device)
    if sharded:
        shard_experts(model, None, max_tokens=16)
    ours = from_pretrained(tmp_path / "first", None, max_tokens=16, device=device)
    model.save_pretrained(tmp_path / "third")
    saved = from_pretrained(tmp_path / "third", None, max_tokens=16, device=device)
    assert worst_row_error(logits(saved), logits(ours)) < 1e-4
    # With no exchange a GPU takes other kernels, so some of the intermediate rounds to other FP8 values.
    assert worst_row_error(logits(model), logits(ours)) < (0.06 if device == "cuda" and not sharded else 1e-4)
    first, third = (dequantized_logits("mixtral", tmp_path / name) for name in ("first", "third"))
    assert worst_row_error(third, first) < 1e-4
    assert stored_bits(model.to(torch.bfloat16)) == stored_bits(ours)


def test_copy_casts_and_saves_itself_or_the_state_it_is_given(loaded_by_transformers, tmp_path):
    duplicate = copy.deepcopy(loaded_by_transformers).to(torch.bfloat16)
    duplicate.model.layers[0].mlp.experts.down_proj_scale_inv.detach().mul_(2)
    duplicate.save_pretrained(tmp_path / "own")
    duplicate.save_pretrained(tmp_path / "given", state_dict=loaded_by_transformers.state_dict())
    assert stored_bits(duplicate) != stored_bits(loaded_by_transformers)
    for name, model in {"own": duplicate, "given": loaded_by_transformers}.items():
        assert stored_bits(from_pretrained(tmp_path / name, None, max_tokens=16)) == stored_bits(model)


def test_adapter_on_quantised_experts_is_refused(checkpoint, device):
    """Adding it to the elements would round it away."""
    model = from_pretrained(checkpoint[1], None, max_tokens=16, device=device)
    settings = peft.LoraConfig(target_modules=[], target_parameters=["mlp.experts.down_proj"])
    with pytest.raises(ValueError, match="down_proj is quantised"):
        peft.get_peft_model(model, settings)


def test_live_model_takes_quantised_weights_and_refuses_others_untouched(checkpoint, device):
    kind, folder = checkpoint
    model, other = (from_pretrained(folder, None, max_tokens=16, device=device) for _ in range(2))
    before = logits(model)
    for parameter in other.parameters():
        values = parameter.detach()
        values.copy_(values.view(torch.uint8).flip(0).view(values.dtype))
    state = other.state_dict()
    # A GPU's repacked weights have their scales within them.
    on_host = from_pretrained(folder, None, max_tokens=16).state_dict()
    elements_alone = {key: tensor for key, tensor in on_host.items() if not key.endswith("_scale_inv")}
    plain, last = load_dequantized(kind, folder).state_dict(), "model.layers.2.mlp.experts.down_proj"
    for bad in (elements_alone, on_host | {last: plain[last]}, plain | {last: plain[last][:1]}):
        with pytest.raises(ValueError, match=r"_proj (is quantised|has shape)"):
            model.load_state_dict(bad, strict=False)
    assert torch.equal(logits(model), before)
    model.load_state_dict(state)
    assert torch.equal(logits(model), logits(other))
    assert not torch.equal(logits(model), before)


def test_live_model_quantises_the_unquantised_weights_that_it_is_given(checkpoint, device):
    kind, folder = checkpoint
    model, trained = from_pretrained(folder, None, max_tokens=16, device=device), make_model(kind, **SIZES)
    for parameter in trained.parameters():
        parameter.data = parameter.data.flip(0)
    model.load_state_dict(trained.to(device).state_dict())
    experts = trained.model.layers[-1].mlp.experts
    for weight in (experts.gate_up_proj.detach(), experts.down_proj.detach()):
        rows, format = (weight.mT, "mxfp4") if kind == "gpt_oss" else (weight, "fp8_block")
        rows.copy_(ty.quantize(rows.contiguous(), format).dequantize())
    found, expected = expert_results([model, trained], device)
    assert model.model.layers[-1].mlp.experts.down_proj.itemsize == 1
    assert worst_row_error(found, expected) < (0.015 if kind == "gpt_oss" else 0.08)


def _push_weights(group, device, kind, folder):
    """From a plain model and from a sharded one, with the checkpoint's own file in between, as Trainer resumes."""
    model, alone, first = (
        from_pretrained(folder, own, max_tokens=16, device=device) for own in (group, None, None)
    )
    for step, sharded in enumerate([False, True], start=1):
        trained = make_model(kind, **SIZES)
        for parameter in trained.parameters():
            parameter.data = parameter.data.roll(step, 0).to(device)
        alone.load_state_dict(trained.state_dict())
        if sharded:
            shard_experts(trained, group, max_tokens=16)
        model.load_state_dict(trained.state_dict())
        assert stored_bits(model) == stored_bits(alone)
        assert worst_row_error(logits(model), logits(alone)) < 0.05
        model.load_state_dict(load_file(folder / "model.safetensors"))
        assert stored_bits(model) == stored_bits(first)
        assert worst_row_error(logits(model), logits(first)) < 0.05


def test_sharded_model_takes_new_weights(checkpoint, device):
    on_processes(4, _push_weights, device, *checkpoint)
