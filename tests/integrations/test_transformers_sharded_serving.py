"""Ranks of a sharded model have their own loads, are late or idle, and go on after a failure."""

import os
import signal
import time

import pytest
import torch.distributed as dist
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedTokenizerFast, pipeline

import tokenyard as ty
from support.ranks import on_processes
from support.sharded_models import assert_near, logits, loss, plain_model, sharded_model, tokens
from tokenyard.integrations.transformers import check, recover


def _assert_answers(model, plain, index, device):
    assert_near(logits(model, index, device), logits(plain, index, device), device)
    check(model)


def _idle(group, device):
    rank, plain = group.rank(), plain_model("mixtral", device)
    model = sharded_model("mixtral", device, group, timeout=4.0 if device == "cpu" else 20.0)
    for turn in (1, 0):
        if rank == turn:
            _assert_answers(model, plain, rank, device)
        dist.barrier()
        if device == "cpu" and turn:
            time.sleep(4.5)
    # The other ranks' programs end first.
    for index in range(3 * rank):
        _assert_answers(model, plain, index, device)


def test_idle_and_finished_ranks_serve(device):
    on_processes(3, _idle, device)


def _without_no_grad(group, device):
    plain = plain_model("mixtral", device)
    model = sharded_model("mixtral", device, group, timeout=2.0 if device == "cpu" else 6.0)
    logits(model, 0, device)
    if group.rank() == 0:
        found = loss(model, 0, device)
        assert found.item() == pytest.approx(loss(plain, 0, device).item(), rel=1e-2)
        with pytest.raises(RuntimeError, match="has no backward pass"):
            found.backward()
        with pytest.raises(ty.PeerTimeout, match="in grad mode too"):
            loss(model.train(), 0, device)
    dist.barrier()
    loss(model.train(), group.rank(), device).backward()


def test_a_rank_alone_in_grad_mode_gets_an_answer_but_no_gradient(device):
    on_processes(2, _without_no_grad, device)


def _tokenizer():
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(200)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0")


def _uneven_loads(group, device):
    prompts = [tokens(index, device)[0].tolist() for index in range(1 + 3 * group.rank())]
    texts = [" ".join(f"w{token}" for token in prompt) for prompt in prompts]
    settings = GenerationConfig(max_new_tokens=3 + group.rank(), do_sample=False, eos_token_id=-1)
    batching = ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=32)

    def answers(model):
        generator = pipeline("text-generation", model, tokenizer=_tokenizer(), device=device)
        piped = generator(texts, max_new_tokens=3, do_sample=False)
        batched = model.generate_batch(
            prompts, settings, continuous_batching_config=batching, progress_bar=False
        )
        assert len(batched) == len(prompts)
        return piped, [output.generated_tokens for output in batched.values()]

    assert answers(sharded_model("qwen3_moe", device, group)) == answers(plain_model("qwen3_moe", device))


def test_pipeline_and_generate_batch_with_uneven_loads():
    on_processes(2, _uneven_loads, "cpu")


def _stall(group, device, how):
    rank, plain = group.rank(), plain_model("qwen3_moe", device)
    model = sharded_model("qwen3_moe", device, group, timeout=3.0 if device == "cpu" else 10.0)
    _assert_answers(model, plain, rank, device)
    pids = [None] * 3
    dist.all_gather_object(pids, os.getpid())
    if rank == 2:
        os.kill(os.getpid(), how)
    for layer in plain.model.layers if how == signal.SIGKILL else ():
        layer.mlp.experts.down_proj.detach()[7:] = 0
    if rank == 0:
        with pytest.raises(ty.PeerTimeout) as raised:
            _assert_answers(model, plain, rank, device)
        assert raised.value.ranks == [2]
        if how == signal.SIGSTOP:
            os.kill(pids[2], signal.SIGCONT)
        assert recover(model) == ([2] if how == signal.SIGKILL else [])
        _assert_answers(model, plain, rank, device)
        group.get_group_store().set("done", "")
    group.get_group_store().wait(["done"])
    _assert_answers(model, plain, rank, device)


@pytest.mark.parametrize("how", [signal.SIGSTOP, signal.SIGKILL], ids=["slow", "dead"])
def test_one_call_recovers_while_other_ranks_are_idle(how, device):
    on_processes(3, _stall, device, how, doomed=[2] if how == signal.SIGKILL else [])
