"""A sharded model is saved whole, copied, and given new weights."""

import copy
import gc
import io
import time
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM
from transformers.core_model_loading import Chunk, WeightConverter

import tokenyard as ty
from support.ranks import device_mesh, on_processes
from support.sharded_models import (
    assert_near,
    assert_same_steps,
    logits,
    loss,
    plain_model,
    sharded_model,
    weights,
)
from support.small_models import CONFIGS
from tokenyard.integrations.transformers import from_pretrained
from tokenyard.shards import gathering


def _assert_equal_weights(model, plain):
    torch.testing.assert_close(weights(model), weights(plain), rtol=0, atol=0)


def _save(group, device, folder):
    send, received = gathering._send, []

    def counting(*args):
        received.append((result := send(*args)).numel())
        return result

    gathering._send = counting
    for kind in ("mixtral", "qwen3_moe", "gpt_oss", "granitemoe"):
        model = sharded_model(kind, device, group)
        model.save_pretrained(folder / kind, max_shard_size="60KB")
        _assert_equal_weights(AutoModelForCausalLM.from_pretrained(folder / kind), plain_model(kind, device))
    if group.rank() == 0:
        model.save_pretrained(folder / "alone")
        _assert_equal_weights(
            AutoModelForCausalLM.from_pretrained(folder / "alone"), plain_model(kind, device)
        )
    dist.barrier()
    assert_near(
        logits(model, group.rank(), device), logits(plain_model(kind, device), group.rank(), device), device
    )
    return sum(received)


def test_save_pretrained_writes_every_expert_and_gathers_on_one_rank(device, tmp_path):
    first, *others = on_processes(4, _save, device, tmp_path)
    assert first > 0
    assert others == [0, 0, 0]


def _save_under_fsdp(group, device, folder):
    experts = dist.new_subgroups(2)[0]
    model = sharded_model("qwen3_moe", device, experts, tie_word_embeddings=True)
    fully_shard(model, mesh=device_mesh(device, (4,))).save_pretrained(folder)
    dist.barrier()
    loaded = from_pretrained(folder, group, max_tokens=8)
    _assert_equal_weights(loaded, plain_model("qwen3_moe", device, tie_word_embeddings=True))


def test_save_pretrained_under_fsdp_with_replicas(device, tmp_path):
    on_processes(4, _save_under_fsdp, device, tmp_path)


def _fail_to_save(group, device, folder):
    with pytest.raises((RuntimeError, OSError), match="Not a directory"):
        sharded_model("mixtral", device, group).save_pretrained(folder / "file" / "model")


def test_a_failed_save_raises_on_every_rank(device, tmp_path):
    (tmp_path / "file").touch()
    on_processes(2, _fail_to_save, device, tmp_path)


def _step(model, optimiser, first, shares, device):
    (sum(loss(model, first + share, device) for share in shares) / len(shares)).backward()
    optimiser.step()
    optimiser.zero_grad()


def _adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-2)


def _checkpoint(group, device, folder, wrapper, resume):
    model = sharded_model("mixtral", device, group, seed=5 if resume else 1).train()
    if wrapper == "fsdp":
        wrapped = fully_shard(model, mesh=device_mesh(device, (group.size(),)))
    else:
        wrapped = DistributedDataParallel(model)
    optimiser, shares = _adam(model), range(group.rank(), 4, group.size())
    if not resume:
        _step(wrapped, optimiser, 0, shares, device)
    state = dict(zip(("model", "optimiser"), get_state_dict(wrapped, optimiser), strict=True))
    if not resume and wrapper == "fsdp":
        dcp.save(state, checkpoint_id=folder)
        return
    if not resume:
        saving = dcp.async_save(state, checkpoint_id=folder, process_group=dist.new_group())
        _step(wrapped, optimiser, 8, shares, device)
        saving.result()
        return
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(wrapped, optimiser, model_state_dict=state["model"], optim_state_dict=state["optimiser"])
    _step(wrapped, optimiser, 4, shares, device)

    plain = plain_model("mixtral", device).train()
    start, optimiser = weights(plain), _adam(plain)
    for first in (0, 4):
        _step(plain, optimiser, first, range(4), device)
    assert_same_steps(model, plain, start, device)


@pytest.mark.parametrize(("wrapper", "sizes"), [("ddp", (4, 2)), ("fsdp", (2, 4)), ("ddp", (2, 1))])
def test_a_distributed_checkpoint_resumes_on_another_number_of_ranks(wrapper, sizes, device, tmp_path):
    for resume, size in enumerate(sizes):
        on_processes(size, _checkpoint, device, tmp_path, wrapper, resume)


def _new_weights(group, device, kind, folder):
    rank, model = group.rank(), sharded_model(kind, device, group)

    def check(seed):
        assert_near(
            logits(model, rank, device), logits(plain_model(kind, device, seed), rank, device), device
        )

    check(1)
    model.load_state_dict(plain_model(kind, device, 2).state_dict())
    check(2)
    model.load_state_dict(sharded_model(kind, device, group, 3).state_dict())
    check(3)
    model.load_state_dict(plain_model(kind, device, 4).state_dict(), assign=True)
    check(4)
    model.load_state_dict(load_file(folder / "model.safetensors"))
    check(5)
    for file in (folder / "parts").glob("*.safetensors"):
        assert not model.load_state_dict(load_file(file), strict=False).unexpected_keys
    check(6)
    for name, parameter in plain_model(kind, device, 7).named_parameters():
        model.get_parameter(name).data.copy_(parameter)
    check(7)
    model.model.layers.to("meta").to_empty(device=device)
    model.load_state_dict(plain_model(kind, device, 7).state_dict())
    check(7)
    if rank == 1:
        torch.save(model.state_dict(), stored := io.BytesIO())
        stored.seek(0)
        torch.testing.assert_close(
            torch.load(stored), plain_model(kind, device, 7).state_dict(), check_device=False
        )


@pytest.mark.parametrize("kind", [kind for kind in CONFIGS if kind != "deepseek_v3"])
def test_a_live_model_takes_new_weights(kind, device, tmp_path):
    plain_model(kind, device, 5).save_pretrained(tmp_path)
    plain_model(kind, device, 6).save_pretrained(tmp_path / "parts", max_shard_size="30KB")
    on_processes(4, _new_weights, device, kind, tmp_path)


def test_a_stored_tensor_may_hold_several_parameters(device):
    """This checkpoint stores the attention's three projections as one tensor."""
    name = "model.layers.0.self_attn.{}_proj.weight"
    fused = WeightConverter("qkv_proj.weight", [f"{part}_proj.weight" for part in "qkv"], [Chunk(dim=0)])
    model, new = sharded_model("mixtral", device, None), plain_model("mixtral", device, 2).state_dict()
    model._weight_conversions = [fused]
    model.load_state_dict(
        {name.format("qkv"): torch.cat([new[name.format(part)] for part in "qkv"])}, strict=False
    )
    for part in "qkv":
        assert torch.equal(model.get_parameter(name.format(part)), new[name.format(part)])


def _change_alone(group, device):
    model = sharded_model("mixtral", device, group, timeout=2.0 if device == "cpu" else 6.0)
    # Before the model's first use, and after it.
    for _ in range(2):
        if group.rank() == 0:
            with pytest.raises(ty.PeerTimeout, match="Nothing was changed"):
                model.model.layers[0].mlp.experts.down_proj.detach().zero_()
        dist.barrier()
        assert_near(logits(model, 0, device), logits(plain_model("mixtral", device), 0, device), device)


def test_one_rank_cannot_change_the_experts_alone(device):
    on_processes(2, _change_alone, device)


def _use_between_changes(group, device):
    model = sharded_model("mixtral", device, group)
    for seed in (2, 3, 4):
        model.load_state_dict(plain_model("mixtral", device, seed).state_dict())
        if group.rank() == 0:
            time.sleep(0.2)
            assert_near(
                logits(model, 0, device), logits(plain_model("mixtral", device, seed), 0, device), device
            )


def test_a_fast_rank_keeps_the_weights_that_a_slow_one_still_uses(device):
    on_processes(2, _use_between_changes, device)


def _copies(group, device):
    rank, plain = group.rank(), plain_model("mixtral", device)
    model = sharded_model("mixtral", device, group)
    frozen = copy.deepcopy(model)
    model.load_state_dict(plain_model("mixtral", device, 2).state_dict())
    # Ranks use the two at the same time.
    seed, own = [(1, frozen), (2, model)][rank % 2]
    assert_near(logits(own, rank, device), logits(plain_model("mixtral", device, seed), rank, device), device)
    _assert_equal_weights(frozen, plain)
    with pytest.raises(TypeError, match="cannot be pickled"):
        torch.save(frozen, io.BytesIO())

    experts = weakref.ref(frozen.model.layers[0].mlp.experts.down_proj.detach().to_local().untyped_storage())
    del frozen, own
    gc.collect()
    for _ in range(400):
        dist.barrier()
        logits(model, rank, device)
        dist.all_reduce(left := torch.tensor(int(experts() is not None)))
        if not left:
            return
    pytest.fail("the copy's experts were never freed")


def test_a_copy_is_independent_and_is_freed(device):
    on_processes(4, _copies, device)
