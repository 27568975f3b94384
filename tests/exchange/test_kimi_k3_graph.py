"""A small model with Kimi-K3's exchange decodes on 16 ranks under CUDA graphs, to the bit as a naive all-to-all."""

import copy
import functools
import threading

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, Qwen3MoeConfig, StaticCache

import tokenyard as ty
from support.hosts import Hosts
from support.ranks import on_processes, on_threads
from tokenyard.integrations.transformers import check, shard_experts

RANKS, EXPERTS, TOP_K, HIDDEN, NEW_TOKENS = 16, 896, 16, 3584, 8


def make_model(device):
    config = Qwen3MoeConfig(
        vocab_size=512,
        hidden_size=HIDDEN,
        num_experts=EXPERTS,
        num_experts_per_tok=TOP_K,
        moe_intermediate_size=32,
        norm_topk_prob=True,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=64,
    )
    with torch.device(device):
        return AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation="eager"
        ).eval()


class ThreadsAllToAll:
    def __init__(self):
        self.posted = [None] * RANKS
        self.together = threading.Barrier(RANKS, timeout=60)

    def __call__(self, rank, parts):
        self.posted[rank] = parts
        self.together.wait()
        arrived = [posted[rank] for posted in self.posted]
        self.together.wait()
        return torch.cat(arrived), [len(part) for part in arrived]


def processes_all_to_all(parts):
    values, sent = torch.cat(parts), torch.tensor([len(part) for part in parts])
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent)
    arrived = torch.empty(int(received.sum()), *values.shape[1:], dtype=values.dtype)
    dist.all_to_all_single(arrived, values.cpu(), received.tolist(), sent.tolist())
    return arrived.to(values.device), received.tolist()


def naive_experts(all_to_all, module, x, ids, weights):
    """One row per slot travels each way, and the source sums in slot order."""
    local = EXPERTS // RANKS
    experts, order = ids.flatten().sort(stable=True)
    sent = torch.bincount(experts // local, minlength=RANKS).tolist()
    rows, received = all_to_all(x[order // TOP_K].split(sent))
    groups, by_group = (all_to_all(experts.split(sent))[0] % local).sort(stable=True)
    counts = torch.bincount(groups, minlength=local).int()
    y = ty.experts(
        rows[by_group],
        module.gate_up_proj.to_local(),
        module.down_proj.to_local(),
        ty.Groups(counts.cumsum(0).int() - counts, counts),
    )
    returned = all_to_all(y[by_group.argsort()].split(received))[0][order.argsort()].view(-1, TOP_K, HIDDEN)
    out = torch.zeros_like(x, dtype=torch.float32)
    for slot in range(TOP_K):
        out += (returned[:, slot].float() * weights[:, slot, None].float()).bfloat16()
    return out.bfloat16()


class Decoder:
    """Greedy decoding on one rank, in steps that a graph can replay. Making it runs the prompt."""

    @torch.no_grad()
    def __init__(self, model, prompt):
        self.model, self.cache = model, StaticCache(model.config, max_cache_len=64)
        self.logits = model(prompt, past_key_values=self.cache).logits[:, -1].clone()
        self.position = torch.full_like(prompt[:, :1], prompt.shape[1])
        self.history = [self.logits.clone()]

    @torch.no_grad()
    def step(self):
        mask = torch.where(torch.arange(64, device=self.position.device) <= self.position, 0, -torch.inf)
        token = self.logits.argmax(-1, keepdim=True)
        result = self.model(
            token,
            position_ids=self.position,
            attention_mask=mask.bfloat16()[None, None],
            past_key_values=self.cache,
        )
        self.logits.copy_(result.logits[:, -1])
        self.position += 1

    def record(self):
        self.history.append(self.logits.clone())


def decode_in_graphs(decoders):
    streams, graphs = [torch.cuda.Stream() for _ in decoders], [torch.cuda.CUDAGraph() for _ in decoders]
    decoders[0].logits @ decoders[0].logits.T  # cuBLAS cannot start on this thread during a capture.
    for decoder, stream, graph in zip(decoders, streams, graphs, strict=True):
        with torch.cuda.graph(graph, stream=stream):
            decoder.step()
    for _ in range(NEW_TOKENS):
        torch.cuda.synchronize()
        for stream, graph in zip(streams, graphs, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        for decoder in decoders:
            decoder.record()


def decode_naively(model, prompt, all_to_all):
    for layer in model.model.layers:
        layer.mlp.experts.forward = functools.partial(naive_experts, all_to_all, layer.mlp.experts)
    decoder = Decoder(model, prompt)
    for _ in range(NEW_TOKENS):
        decoder.step()
        decoder.record()
    return torch.cat(decoder.history)


def make_prompts(device):
    return [torch.randint(512, (1, 2 + rank), device=device) for rank in range(RANKS)]


def assert_same_logits(ours, naive):
    ours, naive = torch.stack(ours), torch.stack(naive)
    tokens = ours.argmax(-1).tolist()
    assert tokens == naive.argmax(-1).tolist()
    assert torch.equal(ours, naive)
    assert len(set(map(tuple, tokens))) == RANKS


@pytest.mark.gpu
def test_sixteen_ranks_in_graphs_match_a_naive_all_to_all(device, monkeypatch):
    # Other libraries' kernels run between the layers, and must find room beside fifteen ranks that wait.
    monkeypatch.delenv("TOKENYARD_HOLD_SMS")
    whole = make_model(device)
    models = [copy.deepcopy(whole) for _ in range(RANKS)]
    prompts = make_prompts(device)
    all_to_all = ThreadsAllToAll()

    def run_prompt(member):
        model = shard_experts(models[member.rank], member, max_tokens=8, invariant=True, timeout=20)
        return Decoder(model, prompts[member.rank])

    def run_naively(member):
        return decode_naively(
            models[member.rank], prompts[member.rank], functools.partial(all_to_all, member.rank)
        )

    decoders = on_threads(RANKS, device, run_prompt, own_streams=False)
    decode_in_graphs(decoders)
    for model in models:
        check(model)
    ours = [torch.cat(decoder.history) for decoder in decoders]
    assert_same_logits(ours, on_threads(RANKS, device, run_naively, own_streams=False))


def _decode_both_ways(group, device):
    model = shard_experts(make_model(device), group, max_tokens=20, invariant=True)
    prompt = make_prompts(device)[group.rank()]
    decoder = Decoder(model, prompt)
    decode_in_graphs([decoder])
    check(model)
    return torch.cat(decoder.history).cpu(), decode_naively(model, prompt, processes_all_to_all).cpu()


@pytest.mark.gpu
@pytest.mark.alone
def test_two_nccl_hosts_of_eight_ranks_in_graphs_match_a_naive_all_to_all(device):
    hosts = Hosts("a" * 8 + "b" * 8)
    both = on_processes(RANKS, _decode_both_ways, device, hosts=hosts)
    assert_same_logits(*zip(*both, strict=True))
