"""Every family of the installed transformers that has routed experts runs and shards, or is refused by name."""

import copy
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from support import families
from support.families import FAMILIES, REFUSED, as_reference, make_model, run
from support.ranks import on_processes, on_threads
from support.sharded_models import assert_near, precision, whole
from tokenyard._reference import worst_row_error
from tokenyard.integrations.transformers import from_pretrained, shard_experts
from tokenyard.shards import ExpertShard

# Those that take more than transformers' experts interface, in some of its versions.
UNUSUAL = [
    *(
        "aria",
        "dbrx",
        "diffusion_gemma",
        "ergo",
        "ernie4_5_vl_moe",
        "jetmoe",
        "llama4",
        "longcat_flash",
        "muse_spark",
    ),
    *("nllb_moe", "step3p7", "switch_transformers"),
]
UNUSUAL = [family for family in UNUSUAL if family in FAMILIES]


def test_docs_list_every_family():
    """`python tests/support/families.py` prints the list."""
    page = (Path(__file__).parents[2] / "docs/reference/transformers.md").read_text()
    listed = re.findall(r"`(\w+)`", page.partition("### Families")[2].split("\n\n")[2])
    assert len(FAMILIES) > 60
    assert set(FAMILIES) - set(listed) == set(REFUSED)


@pytest.mark.parametrize("family", REFUSED)
def test_experts_that_are_not_feed_forward_layers_are_refused_by_name(family):
    with pytest.raises(ValueError, match=f"{REFUSED[family]}.*not feed-forward layers"):
        shard_experts(make_model(family), None, max_tokens=8)


@pytest.mark.parametrize("family", sorted(set(FAMILIES) - set(REFUSED)))
def test_family_loads_on_two_ranks_and_gives_transformers_logits(family, tmp_path):
    plain = as_reference(make_model(family))
    plain.save_pretrained(tmp_path)

    @torch.no_grad()
    def body(group):
        model = from_pretrained(tmp_path, group, max_tokens=32)
        assert type(model) is type(plain)
        return model, run(model, group.rank)

    with torch.no_grad():
        expected = [run(plain, rank) for rank in range(2)]
        for (model, found), wanted in zip(on_threads(2, "cpu", body), expected, strict=True):
            assert worst_row_error(found, wanted) < 1e-3
            assert any(isinstance(one, ExpertShard) for one in model.parameters())
            assert not [
                name
                for name, one in model.named_parameters()
                if is_expert(name) and type(one) is not ExpertShard
            ]
        # Otherwise the comparison could not fail.
        for name, parameter in plain.named_parameters():
            if is_expert(name):
                parameter.neg_() if "down" in name else parameter.mul_(2)
        assert worst_row_error(run(plain), expected[0]) > 1e-2


def is_expert(name):
    return (
        re.search(r"(?<!shared_)experts\.(?!.*(norm|act_fn))|\.mlp\.(in|out)put_linear", name)
        and "self_attention" not in name
    )


def _train_and_save_each(group, device, folder):
    for family in UNUSUAL:
        plain, model = as_reference(make_model(family)).to(device), make_model(family).to(device)
        shard_experts(model, group, max_tokens=8)
        with precision(device):
            found = run(model, group.rank()).float()
        expected = run(plain, group.rank())
        # Rounding on a GPU may give a token other experts.
        errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
        assert (errors.median() if device == "cuda" else errors.max()) < (
            0.02 if device == "cuda" else 1e-3
        ), family
        if device == "cpu":
            found.square().mean().backward()
            (sum(run(plain, rank).square().mean() for rank in range(3)) / 3).backward()
            for one in (model, plain):
                for name, parameter in one.named_parameters():
                    if is_expert(name) and "norm" not in name and parameter.grad is not None:
                        parameter.detach().sub_(parameter.grad, alpha=10)
        model.save_pretrained(folder / family)
        plain.save_pretrained(folder / f"{family}-plain")


def test_unusual_families_train_on_three_ranks_and_save_under_their_own_names(device, tmp_path):
    on_processes(3, _train_and_save_each, device, tmp_path)
    for family in UNUSUAL:
        found, expected = (
            load_file(tmp_path / name / "model.safetensors") for name in (family, f"{family}-plain")
        )
        assert found.keys() == expected.keys()
        for key in found:
            # LongCat's identity experts have weights that nothing reads.
            if not (family == "longcat_flash" and re.search(r"experts\.[67]\.", key)):
                torch.testing.assert_close(found[key], expected[key], atol=2e-4, rtol=1e-3, msg=key)


@pytest.mark.parametrize("family", UNUSUAL)
def test_unusual_family_switches_implementations_and_takes_its_own_state(family):
    plain = as_reference(make_model(family))
    model = make_model(family)
    model.set_experts_implementation("tokenyard")
    model = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.detach().zero_()
    model.load_state_dict(plain.state_dict())
    with torch.no_grad():
        for implementation in ("tokenyard", "eager"):
            model.set_experts_implementation(implementation)
            assert worst_row_error(run(model), run(plain)) < 1e-3


@pytest.mark.parametrize("family", ["nllb_moe", "switch_transformers"])
def test_dropout_within_the_experts_applies_in_training_alone(family, monkeypatch):
    for name in ("NllbMoeConfig", "SwitchTransformersConfig"):
        monkeypatch.setitem(
            families._CHANGES,
            name,
            families._CHANGES[name] | {"activation_dropout": 0.5, "dropout_rate": 0.5},
        )
    model = shard_experts(make_model(family), None, max_tokens=8)
    experts = next(module for name, module in model.named_modules() if name.endswith(".experts"))
    inputs = torch.randn(5, 64), torch.zeros(5, 1, dtype=torch.long), torch.ones(5, 1)
    assert torch.equal(experts(*inputs), experts(*inputs))
    assert not torch.equal(experts.train()(*inputs), experts(*inputs))


def _describe_an_image(group, device, folder, inputs):
    model = from_pretrained(folder, group, max_tokens=8, device=device)
    with torch.no_grad(), precision(device):
        return whole(model(**{name: one.to(device) for name, one in inputs.items()}).logits[0].float())


def test_model_that_takes_images_is_given_one(device, tmp_path, monkeypatch):
    monkeypatch.setitem(
        families._CHANGES, "Qwen3VLMoeTextConfig", families._SECTIONS | {"num_experts_per_tok": 6}
    )
    monkeypatch.setitem(families._CHANGES, "Qwen3VLMoeConfig", {"image_token_id": 99})
    plain = make_model("qwen3_vl_moe")
    plain.save_pretrained(tmp_path)
    tokens, vision = torch.tensor([[5, 6, 99, 99, 99, 99, 7, 8]]), plain.config.vision_config
    inputs = {
        "input_ids": tokens,
        "mm_token_type_ids": (tokens == 99).long(),
        "pixel_values": torch.randn(16, 3 * vision.temporal_patch_size * vision.patch_size**2),
        "image_grid_thw": torch.tensor([[1, 4, 4]]),
    }
    for found in on_processes(2, _describe_an_image, device, tmp_path, inputs):
        assert_near(found, plain(**inputs).logits[0], device)
