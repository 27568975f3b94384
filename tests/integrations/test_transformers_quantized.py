"""FP8 and MXFP4 checkpoints give what transformers makes of them once it has widened them."""

import copy
import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import tokenyard as ty
from support.plain import uneven
from support.ranks import FEW_QUEUES, on_processes
from support.small_models import generate, make_model
from tokenyard._reference import worst_row_error
from tokenyard.integrations.transformers import from_pretrained, shard_experts
from tokenyard.shards import ExpertShard

WIDE = {"hidden_size": 256, "intermediate_size": 128, "moe_intermediate_size": 128, "initializer_range": 0.05}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def save_quantized(kind, folder, wide=(), **changes):
    """As the models' makers store them: gpt-oss in MXFP4, and any other in FP8, attention included."""
    make_model(kind, **WIDE | changes).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for key, weight in list(tensors.items()):
        if key.startswith(wide):
            continue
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
    settings = {"quant_method": "mxfp4"} if kind == "gpt_oss" else FP8
    set_quantization(folder, settings | {"modules_to_not_convert": list(wide)})


def set_quantization(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def widening(kind):
    return Mxfp4Config(dequantize=True) if kind == "gpt_oss" else FineGrainedFP8Config(dequantize=True)


def load_widened(kind, folder):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=widening(kind), experts_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    return model.float()


def logits(model):
    """A GPU runs float32 experts only under autocast."""
    types = {one.dtype for name, one in model.named_parameters() if name.endswith("experts.down_proj")}
    narrow = model.device.type == "cuda" and torch.float32 in types and len(types) > 1
    with torch.no_grad(), torch.autocast(model.device.type, torch.bfloat16, enabled=narrow):
        return model(torch.arange(3, 15, device=model.device)[None]).logits[0].to(model.dtype)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, ExpertShard) else tensor


def stored_bits(model):
    """The type and the bytes of the quantised weights' elements and scales."""
    state = model.state_dict()
    return {
        key: (tensor.dtype, whole(tensor).cpu().view(torch.uint8).numpy().tobytes())
        for key, tensor in state.items()
        if key.endswith("_scale_inv") or key + "_scale_inv" in state
    }


@pytest.fixture(scope="module", params=["gpt_oss", "mixtral"])
def checkpoint(request, tmp_path_factory):
    """A kind of model, and its quantised checkpoint, whose first layer's experts are left wide."""
    folder = tmp_path_factory.mktemp(request.param)
    save_quantized(request.param, folder, wide=("model.layers.0",) * (request.param != "gpt_oss"))
    return request.param, folder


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
    save_quantized("mixtral", tmp_path, intermediate_size=64)
    set_quantization(tmp_path, settings)
    with pytest.raises(ValueError, match=message):
        from_pretrained(tmp_path, None, max_tokens=8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda scales: None, "no .*w2.weight_scale_inv"),
        (lambda scales: scales.flatten()[0], r"cannot read .*w2.weight as fp8_block"),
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
    make_model("gemma4_text", enable_moe_block=True, **WIDE, **sizes).save_pretrained(tmp_path / "gemma")
    set_quantization(tmp_path / "gemma", FP8)
    loaded = from_pretrained(tmp_path / "gemma", None, max_tokens=16)
    assert "model.layers.0.router.scale" in loaded.state_dict()

    for name in ("narrow", "wide"):
        make_model("mixtral", **WIDE).save_pretrained(tmp_path / name)
    wide = load_file(tmp_path / "wide/model.safetensors")
    narrow = dict(wide)
    for key in [key for key in wide if ".experts." in key]:
        stored = ty.quantize(uneven(wide[key]), "mxfp4")
        wide[key], narrow[key] = stored.dequantize(), stored.data.view(torch.int8)
        narrow[key.replace(".weight", ".scale")] = stored.scales.view(torch.float8_e8m0fnu)
    for name, tensors in {"narrow": narrow, "wide": wide}.items():
        save_file(tensors, tmp_path / name / "model.safetensors")
    set_quantization(tmp_path / "narrow", FP8 | {"expert_dtype": "fp4", "scale_fmt": "ue8m0"})
    model = from_pretrained(tmp_path / "narrow", None, max_tokens=16, device=device)
    plain = AutoModelForCausalLM.from_pretrained(tmp_path / "wide").to(device)
    x, ids = torch.randn(9, 256, device=device), torch.randint(3, (9, 2), device=device)
    with torch.no_grad():
        found, expected = (one.model.layers[1].mlp.experts(x, ids, x[:, :2].abs()) for one in (model, plain))
    assert worst_row_error(found, expected) < 0.015
    model.save_pretrained(tmp_path / "again")
    assert stored_bits(from_pretrained(tmp_path / "again", None, max_tokens=16)) == stored_bits(model)
    assert worst_row_error(logits(load_widened("mixtral", tmp_path / "again")), logits(plain).cpu()) < 1e-3


def test_scales_that_only_another_file_declares_are_not_dropped(tmp_path):
    """ModelOpt's FP8 has one scale a tensor."""
    make_model("qwen3_moe").save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for key in [key for key in tensors if ".experts." in key]:
        tensors[key + "_scale"] = tensors[key].abs().max() / 448
        tensors[key] = (tensors[key] / tensors[key + "_scale"]).to(torch.float8_e4m3fn)
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    with pytest.raises(ValueError, match=r"would not use: .*_scale"):
        from_pretrained(tmp_path, None, max_tokens=16)


@pytest.mark.parametrize("option", ["dtype", "torch_dtype"])
def test_type_option_sets_all_but_the_stored_experts(checkpoint, option):
    model = from_pretrained(checkpoint[1], None, max_tokens=16, **{option: torch.bfloat16})
    layer = model.model.layers[-1]
    assert (layer.self_attn.o_proj.weight.dtype, layer.mlp.experts.down_proj.itemsize) == (torch.bfloat16, 1)
    assert logits(model).dtype == torch.bfloat16


def test_checkpoint_is_widened_on_request(checkpoint):
    kind, folder = checkpoint
    model = from_pretrained(folder, None, max_tokens=16, quantization_config=widening(kind))
    assert worst_row_error(logits(model), logits(load_widened(kind, folder))) < 1e-4


def test_cast_keeps_elements_and_scales_and_casts_the_rest(checkpoint, device):
    model = from_pretrained(checkpoint[1], None, max_tokens=16)
    before = stored_bits(model)
    x, ids = torch.randn(9, 256, device=device), torch.randint(3, (9, 2), device=device)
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
        with torch.no_grad():
            found, expected = (
                one.model.layers[-1].mlp.experts(x.to(dtype), ids, x[:, :2].abs()) for one in (model, loaded)
            )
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
    assert worst_row_error(logits(load_widened(kind, tmp_path)), logits(load_widened(kind, folder))) < 1e-4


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
    on_processes(4, _copy_cast_and_save, device, folder, tmp_path, environment=FEW_QUEUES)
    saved, original = (from_pretrained(one, None, max_tokens=16) for one in (tmp_path, folder))
    assert stored_bits(saved) == stored_bits(original)
    assert worst_row_error(logits(load_widened(kind, tmp_path)), logits(load_widened(kind, folder))) < 1e-4


@pytest.fixture
def loaded_by_transformers(tmp_path, monkeypatch):
    """With `FP8Experts`, which transformers otherwise makes only if it finds a recent GPU."""
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    save_quantized("mixtral", tmp_path / "first")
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
    for found in (model, from_pretrained(tmp_path / "third", None, max_tokens=16, device=device)):
        assert worst_row_error(logits(found), logits(ours)) < 1e-4
    first, third = (logits(load_widened("mixtral", tmp_path / name)) for name in ("first", "third"))
    assert worst_row_error(third, first) < 1e-4
    assert stored_bits(model.to(torch.bfloat16)) == stored_bits(ours)


def test_copy_casts_and_saves_itself_or_the_state_it_is_given(loaded_by_transformers, tmp_path):
    twin = copy.deepcopy(loaded_by_transformers).to(torch.bfloat16)
    twin.model.layers[0].mlp.experts.down_proj_scale_inv.detach().mul_(2)
    twin.save_pretrained(tmp_path / "own")
    twin.save_pretrained(tmp_path / "given", state_dict=loaded_by_transformers.state_dict())
    assert stored_bits(twin) != stored_bits(loaded_by_transformers)
    for name, model in {"own": twin, "given": loaded_by_transformers}.items():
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
    elements_alone = {key: tensor for key, tensor in state.items() if not key.endswith("_scale_inv")}
    wide, last = load_widened(kind, folder).state_dict(), "model.layers.2.mlp.experts.down_proj"
    for bad in (elements_alone, state | {last: wide[last]}, wide | {last: wide[last][:1]}):
        with pytest.raises(ValueError, match=r"_proj (is quantised|has shape)"):
            model.load_state_dict(bad, strict=False)
    assert torch.equal(logits(model), before)
    model.load_state_dict(state)
    assert torch.equal(logits(model), logits(other))
    assert not torch.equal(logits(model), before)


def test_live_model_quantises_the_wide_weights_that_it_is_given(checkpoint, device):
    kind, folder = checkpoint
    model, trained = from_pretrained(folder, None, max_tokens=16, device=device), make_model(kind, **WIDE)
    for parameter in trained.parameters():
        parameter.data = parameter.data.flip(0)
    model.load_state_dict(trained.to(device).state_dict())
    experts = trained.model.layers[-1].mlp.experts
    for weight in (experts.gate_up_proj.detach(), experts.down_proj.detach()):
        rows, format = (weight.mT, "mxfp4") if kind == "gpt_oss" else (weight, "fp8_block")
        rows.copy_(ty.quantize(rows.contiguous(), format).dequantize())
    x, ids = torch.randn(9, 256, device=device), torch.randint(3, (9, 2), device=device)
    with torch.no_grad():
        found, expected = (
            one.model.layers[-1].mlp.experts(x, ids, x[:, :2].abs()) for one in (model, trained)
        )
    assert model.model.layers[-1].mlp.experts.down_proj.itemsize == 1
    assert worst_row_error(found, expected) < (0.015 if kind == "gpt_oss" else 0.08)


def _push_weights(group, device, kind, folder):
    """From a plain model and from a sharded one, with the checkpoint's own file in between, as Trainer resumes."""
    model, alone, first = (
        from_pretrained(folder, own, max_tokens=16, device=device) for own in (group, None, None)
    )
    for step, sharded in enumerate([False, True], start=1):
        trained = make_model(kind, **WIDE)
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
    on_processes(4, _push_weights, device, *checkpoint, environment=FEW_QUEUES)
