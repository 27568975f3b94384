"""`from_pretrained` gives the model that transformers does from the same files and options, or says why not."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, GenerationConfig, MixtralConfig

from support.ranks import on_threads
from support.small_models import CONFIGS, SMALL, make_model
from tokenyard.integrations.transformers import from_pretrained

EXPERT = "model.layers.1.block_sparse_moe.experts.{}.w1.weight"


def logits(model):
    with torch.no_grad():
        return model(torch.arange(3, 15, device=model.device)[None]).logits[0].cpu()


def save(folder, seed, **options):
    """Each seed gives other weights."""
    model = make_model("mixtral")
    for parameter in model.parameters():
        parameter.data = parameter.data.roll(seed, -1)
    model.save_pretrained(folder, **options)


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def give_each_tensor_a_file(folder):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    files = {key: f"{key}.safetensors" for key in tensors}
    for key, file in files.items():
        save_file({key: tensors[key]}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def on_two_ranks(name, device="cpu", **options):
    return on_threads(2, device, lambda group: logits(from_pretrained(name, group, max_tokens=16, **options)))


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """A folder with many checkpoints, no two alike."""
    folder = tmp_path_factory.mktemp("crowded")
    save(folder / "inner", 1)
    save(folder, 2, max_shard_size="100KB")
    save(folder / "other", 3)
    torch.save(load_file(folder / "other/model.safetensors"), folder / "pytorch_model.bin")
    for seed, file in [(4, "model.safetensors"), (5, "model.ema.safetensors"), (6, "chosen.safetensors")]:
        save(folder / "other", seed)
        shutil.move(folder / "other/model.safetensors", folder / file)
    save(folder / "other", 7, variant="split", max_shard_size="100KB")
    for file in (folder / "other").glob("*split*"):
        shutil.move(file, folder)
    return folder


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"variant": "ema"},
        {"variant": "split"},
        {"subfolder": "inner"},
        {"use_safetensors": False},
        {"config": MixtralConfig(**SMALL, **CONFIGS["mixtral"], transformers_weights="chosen.safetensors")},
        {"num_experts_per_tok": 1, "rms_norm_eps": 0.1, "attn_implementation": "eager"},
        {"key_mapping": {"k_proj": "was_k", "v_proj": "k_proj", "was_k": "v_proj"}},
    ],
    ids=lambda options: "-".join(options) or "none",
)
def test_files_and_options_are_those_of_transformers(options, crowded):
    expected = logits(AutoModelForCausalLM.from_pretrained(crowded, **options))
    if options:
        assert not torch.allclose(logits(AutoModelForCausalLM.from_pretrained(crowded)), expected, atol=0.01)
    for found in on_two_ranks(crowded, **options):
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_revision_of_a_cached_model_is_loaded_without_other_ranks_files(tmp_path):
    repository = tmp_path / "models--someone--small"
    (repository / "refs").mkdir(parents=True)
    for seed, revision in enumerate(["main", "older"]):
        (repository / "refs" / revision).write_text(str(seed) * 40)
        save(folder := repository / "snapshots" / (str(seed) * 40), seed)
        give_each_tensor_a_file(folder)
    options = {"cache_dir": tmp_path, "local_files_only": True, "revision": "older"}
    expected = logits(AutoModelForCausalLM.from_pretrained("someone/small", **options))
    for rank, foreign in enumerate([2, 0]):
        shutil.copytree(repository, tmp_path / str(rank) / repository.name)
        snapshot = tmp_path / str(rank) / folder.relative_to(tmp_path)
        (snapshot / f"{EXPERT.format(foreign)}.safetensors").unlink()

    def body(group):
        own = options | {"cache_dir": tmp_path / str(group.rank)}
        return logits(from_pretrained("someone/small", group, max_tokens=16, **own))

    for found in on_threads(2, "cpu", body):
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_model_has_the_device_type_and_generation_settings_asked_for(device, tmp_path):
    save(tmp_path, 0)
    GenerationConfig(max_new_tokens=7).save_pretrained(tmp_path)
    model, report = from_pretrained(
        tmp_path, None, max_tokens=16, device_map=device, torch_dtype="bfloat16", output_loading_info=True
    )
    assert {(own.device.type, own.dtype) for own in model.parameters()} == {(device, torch.bfloat16)}
    assert (model.generation_config.max_new_tokens, model.name_or_path) == (7, str(tmp_path))
    assert report == AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)[1]
    model = from_pretrained(
        tmp_path, None, max_tokens=16, generation_config=GenerationConfig(max_new_tokens=3)
    )
    assert model.generation_config.max_new_tokens == 3


@pytest.mark.parametrize(
    "options",
    [
        {"device_map": {"model": "cpu", "lm_head": "disk"}},
        {"experts_implementation": "eager"},
        {"gguf_file": "model.gguf"},
        {"ignore_mismatched_sizes": True},
        {"quantization_config": FineGrainedFP8Config()},
        {"tp_plan": "auto"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_option_that_cannot_be_followed_is_refused_by_name(options, crowded):
    with pytest.raises(ValueError, match=next(iter(options))):
        from_pretrained(crowded, None, max_tokens=16, **options)


def test_adapter_beside_the_weights_is_not_ignored(tmp_path):
    save(tmp_path, 0)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match=r"adapter_config\.json describes an adapter"):
        from_pretrained(tmp_path, None, max_tokens=16)


def test_distributed_checkpoint_is_refused(tmp_path):
    """transformers 5.17 does not know them, and finds no weights."""
    save(tmp_path, 0)
    (tmp_path / "model.safetensors").rename(tmp_path / "shard-00001-model-00001-of-00001.safetensors")
    with pytest.raises((ValueError, OSError), match=r"is a distributed checkpoint|no file named"):
        from_pretrained(tmp_path, None, max_tokens=16)


FAULTS = {
    "would not use: .*_scale": lambda all: all.update({EXPERT.format(2) + "_scale": torch.ones(())}),
    "would not use: stray": lambda all: all.update(stray=torch.ones(3)),
    "has .*experts.3.w1.weight in .*safetensors, but": lambda all: all.update(
        {EXPERT.format(3): all.pop(EXPERT.format(2))}
    ),
    "has both .*norm.weight": lambda all: all.update({"norm.weight": all["model.norm.weight"] + 1}),
    "lacks: model.norm.weight": lambda all: all.pop("model.norm.weight"),
    "safetensors, but lacks .*experts.2.w1": lambda all: all.pop(EXPERT.format(2)),
    r"wrong shape: model.norm.weight in .*safetensors is \[3\]": lambda all: all.update(
        {"model.norm.weight": torch.ones(3)}
    ),
    r"experts.2.w1.weight in .*safetensors has shape \[3, 3\]": lambda all: all.update(
        {EXPERT.format(2): torch.ones(3, 3)}
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_unused_missing_or_misshapen_tensor_is_an_error_on_every_rank(message, tmp_path):
    save(tmp_path, 0)
    edit_tensors(tmp_path, FAULTS[message])

    def body(group):
        with pytest.raises(ValueError, match=message):
            from_pretrained(tmp_path, group, max_tokens=16)

    on_threads(2, "cpu", body)


def test_stack_of_too_many_experts_is_an_error(tmp_path):
    make_model("granitemoe").save_pretrained(tmp_path)
    key = "model.layers.0.block_sparse_moe.input_linear.weight"
    edit_tensors(tmp_path, lambda tensors: tensors.update({key: tensors[key].repeat(2, 1, 1)}))
    with pytest.raises(ValueError, match=r"input_linear\.weight in .* has shape \[12,"):
        on_two_ranks(tmp_path)


def test_tensors_that_transformers_declares_unneeded_are_ignored(tmp_path):
    """Such as DeepSeek-V3's layer for multi-token prediction."""
    plain = make_model("deepseek_v3")
    plain.save_pretrained(tmp_path)
    extra = {"model.layers.61.mlp.experts.99.up_proj.weight": torch.ones(2, 2)}
    edit_tensors(tmp_path, lambda tensors: tensors.update(extra))
    for found in on_two_ranks(tmp_path):
        torch.testing.assert_close(found, logits(plain), atol=1e-4, rtol=1e-4)


def test_routers_tensor_that_is_stored_among_the_experts_stays_whole(tmp_path):
    """As Laguna stores its bias."""
    sizes = {"moe_intermediate_size": 24, "shared_expert_intermediate_size": 24, "head_dim": 16}
    plain = make_model("laguna", num_experts=6, num_experts_per_tok=2, **sizes)
    plain.model.layers[-1].mlp.gate.e_score_correction_bias.normal_()
    plain.save_pretrained(tmp_path)
    assert "model.layers.2.mlp.experts.e_score_correction_bias" in load_file(tmp_path / "model.safetensors")
    for found in on_two_ranks(tmp_path):
        torch.testing.assert_close(found, logits(plain), atol=1e-4, rtol=1e-4)


def test_one_ranks_failure_to_load_reaches_its_peers_and_they_can_try_again(tmp_path):
    for rank in range(3):
        save(tmp_path / str(rank), 0)
    (tmp_path / "1/model.safetensors").write_bytes(b"cut short")

    def body(group):
        cause = r"1/model\.safetensors is damaged"
        with pytest.raises(ValueError, match=cause if group.rank == 1 else f"(?i)rank 1.*{cause}"):
            from_pretrained(tmp_path / str(group.rank), group, max_tokens=16)
        return logits(from_pretrained(tmp_path / "0", group, max_tokens=16))

    for found in on_threads(3, "cpu", body):
        torch.testing.assert_close(found, logits(make_model("mixtral")), atol=1e-4, rtol=1e-4)
