"""A sharded model takes the steps that one process takes on the whole batch."""

import contextlib
import functools
import os

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer, TrainingArguments

import tokenyard as ty
from support.ranks import device_mesh, on_processes
from support.sharded_models import (
    assert_near,
    assert_same_steps,
    logits,
    loss,
    plain_model,
    precision,
    sharded_model,
    tokens,
    weights,
    whole,
)
from tokenyard.integrations.transformers import shard_experts

# With a large eps, a step depends on the gradient's size, and rounding cannot flip it.
OPTIMISERS = {
    "sgd": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, foreach=False),
    "foreach": functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-2, foreach=True),
    "fused": functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-2, fused=True),
    "adafactor": functools.partial(torch.optim.Adafactor, lr=0.01, eps=(1e-2, 1e-3)),
}


def _expert_group(size):
    return dist.group.WORLD if size == dist.get_world_size() else dist.new_subgroups(size)[0]


def _train(model, device, optimiser, shares, clip=torch.nn.utils.clip_grad_norm_, steps=2):
    """Each step has two micro-batches on each rank. Returns the gradients' norms."""
    size, norms = dist.get_world_size(), []
    optimiser = OPTIMISERS[optimiser]([one for one in model.parameters() if one.requires_grad])
    for step in range(steps):
        for part in range(2):
            accumulating = part == 0 and hasattr(model, "no_sync")
            with model.no_sync() if accumulating else contextlib.nullcontext():
                first = (2 * step + part) * size
                (sum(loss(model, first + rank, device) for rank in shares) / len(shares)).backward()
        norms.append(float(whole(clip(model.parameters(), 0.5))))
        optimiser.step()
        optimiser.zero_grad()
    return norms


def _assert_trains_alike(wrapped, model, plain, device, optimiser, clip=torch.nn.utils.clip_grad_norm_):
    start = weights(plain)
    expected = _train(plain, device, optimiser, range(dist.get_world_size()))
    assert min(expected) > 0.5, "nothing was clipped"
    found = _train(wrapped, device, optimiser, [dist.get_rank()], clip)
    assert found == pytest.approx(expected, rel=2e-2 if device == "cuda" else 1e-3)
    assert_same_steps(model, plain, start, device)


def _under_ddp(group, device, kind, expert_ranks, optimisers):
    experts = _expert_group(expert_ranks)
    for optimiser in optimisers:
        # DDP gives every replica the first one's weights.
        model = sharded_model(kind, device, experts, seed=1 + group.rank() // expert_ranks).train()
        plain = plain_model(kind, device).train()
        _assert_trains_alike(DistributedDataParallel(model), model, plain, device, optimiser)


@pytest.mark.parametrize(
    ("kind", "ranks", "expert_ranks", "optimisers"),
    [("mixtral", 4, 4, list(OPTIMISERS)), ("gpt_oss", 4, 2, ["fused"]), ("qwen3_moe", 2, 1, ["sgd"])],
)
def test_ddp_with_accumulation_and_clipping(kind, ranks, expert_ranks, optimisers, device):
    on_processes(ranks, _under_ddp, device, kind, expert_ranks, optimisers)


def _fully_shard(model, device, **options):
    mesh = device_mesh(device, (dist.get_world_size(),))
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def _under_fsdp(group, device, kind, expert_ranks, optimisers):
    experts = _expert_group(expert_ranks)
    for optimiser in optimisers:
        model = _fully_shard(sharded_model(kind, device, experts).train(), device)
        clip = ty.clip_grad_norm_ if optimiser == "sgd" else torch.nn.utils.clip_grad_norm_
        _assert_trains_alike(model, model, plain_model(kind, device).train(), device, optimiser, clip)


@pytest.mark.parametrize(
    ("kind", "expert_ranks", "optimisers"),
    [("mixtral", 4, ["sgd", "foreach", "fused"]), ("gpt_oss", 2, ["fused"])],
)
def test_fsdp_with_accumulation_and_clipping(kind, expert_ranks, optimisers, device):
    on_processes(4, _under_fsdp, device, kind, expert_ranks, optimisers)


def _gradients_near(model, plain, device, tolerance):
    for name, parameter in plain.named_parameters():
        error = whole(model.get_parameter(name).grad) - parameter.grad.cpu()
        assert error.norm() <= tolerance * parameter.grad.norm().cpu(), name


def _mixed_precision(group, device):
    plain = plain_model("mixtral", device, num_experts_per_tok=3)
    model = sharded_model("mixtral", device, group, num_experts_per_tok=3)
    _fully_shard(model.train(), device, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    (sum(loss(plain, rank, device) for rank in range(2)) / 2).backward()
    model(tokens(group.rank(), device), labels=tokens(group.rank(), device)).loss.backward()
    _gradients_near(model, plain, device, 0.1)


def test_fsdp_with_mixed_precision(device):
    on_processes(2, _mixed_precision, device)


def _checkpointed(group, device):
    for reentrant in (False, True):
        model = sharded_model("granitemoe", device, group).train()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        plain = plain_model("granitemoe", device).train()
        _assert_trains_alike(DistributedDataParallel(model), model, plain, device, "sgd")


def test_gradient_checkpointing(device):
    on_processes(2, _checkpointed, device)


def _experts_alone(group, device):
    model, plain = sharded_model("gpt_oss", device, dist.new_subgroups(2)[0]), plain_model("gpt_oss", device)
    for name, parameter in [*model.named_parameters(), *plain.named_parameters()]:
        parameter.requires_grad_(".experts." in name)
    _assert_trains_alike(DistributedDataParallel(model.train()), model, plain.train(), device, "sgd")


def test_ddp_with_only_the_experts_trained(device):
    on_processes(4, _experts_alone, device)


def _fsdp1(group, device):
    model, plain = sharded_model("mixtral", device, dist.new_subgroups(2)[0]), plain_model("mixtral", device)
    wrapped = FullyShardedDataParallel(model, device_id=plain.device, use_orig_params=True)
    loss(wrapped, group.rank(), device).backward()
    (sum(loss(plain, rank, device) for rank in range(4)) / 4).backward()
    for one in (wrapped, plain):
        torch.optim.SGD(one.parameters(), lr=0.1).step()
    assert_near(logits(wrapped, 0, device), logits(plain, 0, device), device)


def test_fsdp1_with_replicas(device):
    on_processes(4, _fsdp1, device)


def _refusals(group, device):
    model = plain_model("mixtral", device)
    with pytest.raises(ValueError, match="Shard the experts first"):
        shard_experts(DistributedDataParallel(model), group, max_tokens=16)
    early = torch.optim.SGD(model.parameters())
    start = weights(shard_experts(model, group, max_tokens=16))
    with pytest.raises(ValueError, match="must span whole expert groups"):
        DistributedDataParallel(model, process_group=dist.new_subgroups(1)[0])
    loss(model, 0, device).backward()
    with pytest.raises(RuntimeError, match="made before the experts were sharded"):
        early.step()
    with pytest.raises(RuntimeError, match="an optimiser of their own"):
        ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD).step()
    torch.testing.assert_close(weights(model), start, rtol=0, atol=0)


def test_what_cannot_be_right_raises_before_it_changes_anything(device):
    on_processes(2, _refusals, device)


def _overflow(group, device):
    model = sharded_model("mixtral", device, group).train()
    start, scaler = weights(model), torch.amp.GradScaler(device, init_scale=4.0)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler.scale(loss(model, group.rank(), device)).backward()
    if group.rank() == 0:
        model.model.layers[0].mlp.experts.down_proj.grad.to_local().fill_(torch.inf)
    scaler.step(optimiser)
    scaler.update()
    torch.testing.assert_close(weights(model), start, rtol=0, atol=0)
    assert scaler.get_scale() == 2.0


def test_one_ranks_overflow_skips_the_step_on_all(device):
    on_processes(2, _overflow, device)


def _with_lora(model):
    torch.manual_seed(2)
    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = LoraConfig(r=4, target_modules=["q_proj"], target_parameters=targets, init_lora_weights=False)
    return get_peft_model(model, config)


def _lora(group, device, kind, folder):
    rank = group.rank()
    plain, model = _with_lora(plain_model(kind, device)), _with_lora(sharded_model(kind, device, group))
    _assert_trains_alike(DistributedDataParallel(model.train()), model, plain.train(), device, "sgd")
    model.eval(), plain.eval()
    # The others serve: first while idle, then while they finish sooner.
    if rank == 1:
        assert_near(logits(model, 2, device), logits(plain, 2, device), device)
    dist.barrier()
    options = {"max_new_tokens": 1 + 2 * rank, "do_sample": False, "return_dict_in_generate": True}
    with precision(device):
        found, expected = (
            one.generate(tokens(rank, device), output_logits=True, **options) for one in (model, plain)
        )
    if device == "cpu":
        assert_near(torch.cat(found.logits), torch.cat(expected.logits), device)
    with model.disable_adapter():
        assert_near(logits(model, rank, device), logits(plain_model(kind, device), rank, device), device)
    model.merge_and_unload().save_pretrained(folder)
    merged = type(plain.get_base_model()).from_pretrained(folder, experts_implementation="eager").to(device)
    assert_near(logits(merged, rank, device), logits(plain, rank, device), device)


@pytest.mark.parametrize(("kind", "ranks"), [("mixtral", 4), ("gpt_oss", 2)])
def test_lora_trains_serves_and_merges(kind, ranks, device, tmp_path):
    on_processes(ranks, _lora, device, kind, tmp_path)


def _other_adapters(group, device):
    model = _with_lora(sharded_model("mixtral", device, group, timeout=2.0))
    expected = logits(model, 0, device)
    with model.disable_adapter() if group.rank() == 1 else contextlib.nullcontext():
        dist.barrier()
        if group.rank() == 0:
            with pytest.raises(ty.PeerTimeout, match="other weights or adapters"):
                logits(model, 0, device)
        dist.barrier()
    assert_near(logits(model, 0, device), expected, device)


def test_a_rank_with_other_adapters_does_not_serve(device):
    on_processes(2, _other_adapters, device)


def _trainer_losses(group, device, kind, folder, resume):
    """Every run has the same 8 sequences in a step."""
    size, rank = group.size(), group.rank()
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    # As torchrun does. Otherwise accelerate gives every rank all the cores, and their threads starve each other.
    os.environ["OMP_NUM_THREADS"] = "1"
    # Otherwise transformers 5.17 resumes any model on several CPU ranks with a device that PyTorch refuses.
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu" if device == "cpu" else "cuda:0"
    if size == 1:
        dist.destroy_process_group()
        for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"):
            del os.environ[name]
    seed = 7 if resume else 1
    model = plain_model(kind, device) if size == 1 else sharded_model(kind, device, group, seed)
    data = torch.randint(1, 30, (8 * 26, 12), generator=torch.Generator().manual_seed(0)).sort().values
    arguments = TrainingArguments(
        folder,
        use_cpu=device == "cpu",
        fp16=device == "cuda",
        ddp_backend="gloo" if size > 1 else None,
        max_steps=26,
        per_device_train_batch_size=1 if size == 4 else 2,
        gradient_accumulation_steps=4 if size == 1 else 2,
        learning_rate=2e-3,
        max_grad_norm=0.5,
        logging_steps=1,
        save_steps=20,
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in data])
    trainer.train(resume_from_checkpoint=resume)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_trainer_on_four_ranks_resumed_on_two_follows_one_process(device, tmp_path):
    def losses(size, folder, resume=None):
        return on_processes(size, _trainer_losses, device, "qwen3_moe", str(tmp_path / folder), resume)[0]

    expected = losses(1, "one")
    assert expected[-1] < 0.7 * expected[0]
    tolerance = 2e-2 if device == "cuda" else 1e-3
    assert losses(4, "four") == pytest.approx(expected, rel=tolerance)
    assert losses(2, "two", str(tmp_path / "four/checkpoint-20")) == pytest.approx(expected, rel=tolerance)
