"""A request for `experts_implementation="tokenyard"` runs tokenyard in every expert layer, or is refused by name."""

import copy

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import tokenyard as ty
import tokenyard.integrations.transformers
from support.small_models import SMALL, make_model

# Aria, JetMoE and Llama-4 lack transformers' experts interface, in some of its versions or in all.
FAMILIES = {
    "aria_text": {"moe_num_experts": 4},
    "jetmoe": {"num_key_value_heads": 2, "kv_channels": 8},
    "llama": {},
    "llama4_text": {"intermediate_size_mlp": 16, "head_dim": 16},
    "mixtral": {},
}


def layers_run(model, monkeypatch):
    calls, moe = [], ty.moe
    monkeypatch.setattr(ty, "moe", lambda *args, **options: calls.append(1) or moe(*args, **options))
    model(torch.arange(3, 9, device=model.device)[None])
    return len(calls)


@pytest.mark.parametrize("way", ["constructor", "from_config", "from_pretrained", "set"])
@pytest.mark.parametrize("kind", FAMILIES)
def test_request_runs_or_is_refused_by_name(kind, way, tmp_path, monkeypatch):
    model, refusal = make_model(kind, **FAMILIES[kind]), None
    config, state, tokens = copy.deepcopy(model.config), model.state_dict(), torch.arange(3, 9)[None]
    expected = model(tokens).logits
    try:
        if way == "constructor":
            config._experts_implementation = "tokenyard"
            model = type(model)(config)
        elif way == "from_config":
            model = AutoModelForCausalLM.from_config(config, experts_implementation="tokenyard")
        elif way == "from_pretrained":
            model.save_pretrained(tmp_path)
            model = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="tokenyard")
        else:
            model.set_experts_implementation("tokenyard")
    except ValueError as error:
        refusal = str(error)
    if refusal:
        assert kind == "llama"
        assert type(model).__name__.removesuffix("ForCausalLM") in refusal
        assert model.config._experts_implementation == "eager"
    else:
        if way in ("constructor", "from_config"):
            model.load_state_dict(state)
        torch.testing.assert_close(model.eval()(tokens).logits, expected, atol=1e-3, rtol=1e-3)
        assert layers_run(model, monkeypatch) == SMALL["num_hidden_layers"]


def _replace_the_experts(mlp):
    mlp.experts = torch.nn.ModuleList([torch.nn.Linear(64, 64)])


def _give_them_their_own_configuration(mlp):
    mlp.experts.config = copy.deepcopy(mlp.experts.config)


def _replace_the_block_with_a_kernel(mlp):
    mlp.kernel_layer_name, mlp.forward = "Block", torch.nn.Identity().forward


@pytest.mark.parametrize(
    "change", [_replace_the_experts, _give_them_their_own_configuration, _replace_the_block_with_a_kernel]
)
def test_one_layer_that_would_not_run_it_is_refused_and_nothing_changes(change, monkeypatch):
    model = make_model("mixtral")
    change(model.model.layers[1].mlp)
    with pytest.raises(ValueError, match=r"model\.layers\.1\.mlp"):
        model.set_experts_implementation("tokenyard")
    del model.model.layers[1]
    assert layers_run(model, monkeypatch) == 0


@pytest.mark.parametrize("request_", ["tokenyard", {"text_config": "tokenyard"}], ids=str)
def test_vision_tower_without_experts_is_no_obstacle(request_, device, monkeypatch):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlavaConfig(
        text_config=AutoConfig.for_model("mixtral", **SMALL),
        vision_config=transformers.CLIPVisionConfig(**vision),
    )
    model = AutoModel.from_config(config, experts_implementation=request_).to(device, torch.bfloat16)
    assert layers_run(model, monkeypatch) == SMALL["num_hidden_layers"]
    with pytest.raises(ValueError, match="LlavaModel has no expert modules"):
        model.set_experts_implementation({"": "eager", "text_config": "eager", "vision_config": "tokenyard"})
