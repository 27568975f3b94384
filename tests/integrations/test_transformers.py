"""A sharded transformers model generates what the whole model does on its plain back end."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.ranks import on_processes, on_threads
from support.small_models import CONFIGS, generate, make_model
from tokenyard.integrations.transformers import from_pretrained, shard_experts


def down_proj(model):
    parameters = model.model.layers[-1].named_parameters()
    return next(value for name, value in parameters if name.endswith(".experts.down_proj"))


def _generate_sharded(group, kind, folder):
    sharded = shard_experts(make_model(kind), group, max_tokens=8)
    loaded = from_pretrained(folder, group, max_tokens=8)
    models = (sharded, loaded, sharded)
    return [(generate(model, group.rank()), len(down_proj(model).to_local())) for model in models]


@pytest.mark.parametrize("kind", CONFIGS)
def test_four_processes_generate_the_tokens_of_the_plain_model(kind, tmp_path):
    plain = make_model(kind)
    plain.save_pretrained(tmp_path, max_shard_size="50KB")
    shares = [len(part) for part in down_proj(plain).tensor_split(4)]
    for rank, results in enumerate(on_processes(4, _generate_sharded, kind, tmp_path)):
        assert results == [(generate(plain, rank), shares[rank])] * 3


@pytest.mark.parametrize("kind", CONFIGS)
def test_tokens_depend_on_the_experts(kind):
    """Otherwise the test above could not fail."""
    plain = make_model(kind)
    before = generate(plain, 0)
    for name, parameter in plain.named_parameters():
        if name.endswith(".experts.down_proj"):
            parameter.data = parameter.data.roll(1, 0)
    assert generate(plain, 0) != before


@pytest.mark.parametrize(
    ("kind", "changes"), [("qwen3_moe", {}), ("qwen3_moe", {"hidden_act": "tanh"}), ("gpt_oss", {})]
)
def test_implementation_runs_unsharded_and_skips_ids_past_the_end(kind, changes, device):
    model = make_model(kind, **changes).to(device)
    experts = model.model.layers[0].mlp.experts
    x, weights = torch.randn(30, 64, device=device), torch.rand(30, 2, device=device)
    ids = torch.randint(len(experts.down_proj) + 1, (30, 2), device=device)
    unused = ids == len(experts.down_proj)
    with torch.no_grad():
        expected = experts(x, ids.masked_fill(unused, 0), weights.masked_fill(unused, 0))
        model.set_experts_implementation("tokenyard")
        model.half()
        torch.testing.assert_close(
            experts(x.half(), ids, weights.half()).float(), expected, atol=0.03, rtol=0.01
        )


def test_loading_needs_only_the_files_of_its_share(tmp_path):
    plain = make_model("mixtral")
    plain.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    files = {key: f"{key.split('.')[5] if '.experts.' in key else 'shared'}.safetensors" for key in tensors}
    for rank in range(3):
        folder = shutil.copytree(tmp_path, tmp_path / f"rank{rank}", ignore=shutil.ignore_patterns("rank*"))
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
        for file in (f"{rank}.safetensors", "shared.safetensors"):
            save_file({key: tensors[key] for key in tensors if files[key] == file}, folder / file)
    assert on_processes(3, _load_from_own_folder, tmp_path) == [generate(plain, rank) for rank in range(3)]


def _load_from_own_folder(group, folder):
    return generate(from_pretrained(folder / f"rank{group.rank()}", group, max_tokens=8), group.rank())


def test_one_ranks_bad_request_does_not_strand_the_others():
    plain = make_model("mixtral")
    models = [make_model("mixtral") for _ in range(2)]

    def body(member):
        model = shard_experts(models[member.rank], member, max_tokens=8, timeout=20)
        if member.rank == 0:
            return generate(model, 0)
        with pytest.raises(ValueError, match="no_such_option"):
            model.generate(torch.ones(1, 1, dtype=torch.long), no_such_option=1)
        return None

    assert on_threads(2, "cpu", body)[0] == generate(plain, 0)


def test_model_without_experts_raises():
    with pytest.raises(ValueError, match="no expert modules"):
        shard_experts(make_model("llama"), None, max_tokens=8)


def test_model_cannot_be_sharded_twice():
    model = shard_experts(make_model("mixtral"), None, max_tokens=8)
    with pytest.raises(ValueError, match="already sharded"):
        shard_experts(model, None, max_tokens=8)


def _loss(model, rank):
    tokens = torch.randint(
        model.config.vocab_size, (1, 5 + 7 * rank), generator=torch.Generator().manual_seed(rank)
    )
    return model(tokens, labels=tokens).loss


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_sharded_experts_get_the_gradient_of_the_ranks_mean_loss(kind):
    plain, models = make_model(kind), [make_model(kind) for _ in range(2)]
    (sum(_loss(plain, rank) for rank in range(2)) / 2).backward()
    on_threads(
        2,
        "cpu",
        lambda group: _loss(shard_experts(models[group.rank], group, max_tokens=8), group.rank).backward(),
    )
    for name, parameter in plain.named_parameters():
        grads = [model.get_parameter(name).grad for model in models]
        found = torch.cat([grad.to_local() for grad in grads]) if ".experts." in name else sum(grads) / 2
        torch.testing.assert_close(found, parameter.grad, atol=1e-4, rtol=1e-3, msg=name)
