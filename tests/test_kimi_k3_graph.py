"""A small model with Kimi-K3's exchange decodes on 16 processes under a CUDA graph, to the bit as a naive all-to-all."""

import functools

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, Qwen3MoeConfig, StaticCache

import tokenyard as ty
from ranks import on_processes
from tokenyard.integrations.transformers import check, shard_experts

RANKS, EXPERTS, TOP_K, HIDDEN, NEW_TOKENS = 16, 896, 16, 3584, 8


def make_model():
    torch.manual_seed(0)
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
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation="eager"
        ).eval()


def all_to_all(tensor, sent, received):
    source = tensor.cpu().contiguous()
    arrived = source.new_empty(sum(received), *source.shape[1:])
    dist.all_to_all_single(arrived.view(torch.uint8), source.view(torch.uint8), received, sent)
    return arrived


def naive_experts(module, x, ids, weights):
    """One row per slot travels each way through gloo, and the source sums in slot order."""
    local = EXPERTS // RANKS
    experts, order = ids.flatten().cpu().sort(stable=True)
    sent = torch.bincount(experts // local, minlength=RANKS).tolist()
    received = all_to_all(torch.tensor(sent)[:, None], [1] * RANKS, [1] * RANKS).flatten().tolist()
    rows = all_to_all(x.cpu()[order // TOP_K], sent, received)
    groups, by_group = (all_to_all(experts[:, None], sent, received).flatten() % local).sort(stable=True)
    counts = torch.bincount(groups, minlength=local)
    layout = ty.Groups((counts.cumsum(0) - counts).int().cuda(), counts.int().cuda())
    y = ty.experts(rows[by_group].cuda(), module.gate_up_proj, module.down_proj, layout).cpu()
    returned = all_to_all(y[by_group.argsort()], received, sent)[order.argsort()].view(-1, TOP_K, HIDDEN)
    out = torch.zeros(x.shape)
    for slot in range(TOP_K):
        out += (returned[:, slot].float() * weights.cpu()[:, slot, None].float()).bfloat16()
    return out.bfloat16().cuda()


@torch.no_grad()
def decode(model, prompt, graphed):
    """Greedy decoding. Returns each step's logits."""
    cache = StaticCache(model.config, max_cache_len=64)
    token = prompt[:, :1].clone()
    position = torch.full_like(token, prompt.shape[1])
    slots = torch.arange(64, device="cuda")

    def step():
        mask = torch.where(slots <= position, 0, -torch.inf).bfloat16()[None, None]
        return model(token, position_ids=position, attention_mask=mask, past_key_values=cache).logits[:, -1]

    logits = [model(prompt, past_key_values=cache).logits[:, -1]]
    if graphed:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            replayed = step()
    for _ in range(NEW_TOKENS):
        token.copy_(logits[-1].argmax(-1, keepdim=True))
        logits.append(graph.replay() or replayed.clone() if graphed else step())
        position += 1
    return torch.cat(logits).cpu()


def _decode_both_ways(group):
    model = shard_experts(make_model(), group, max_tokens=8, invariant=True)
    prompt = torch.randint(
        512, (1, 2 + group.rank()), generator=torch.Generator().manual_seed(group.rank())
    ).cuda()
    ours = decode(model, prompt, graphed=True)
    check(model)
    for layer in model.model.layers:
        layer.mlp.experts.forward = functools.partial(naive_experts, layer.mlp.experts)
    return ours, decode(model, prompt, graphed=False)


@pytest.mark.gpu
def test_sixteen_ranks_in_a_graph_match_a_naive_all_to_all(device):
    results = on_processes(RANKS, _decode_both_ways, seconds=120)
    for ours, naive in results:
        assert ours.argmax(-1).tolist() == naive.argmax(-1).tolist()
        assert torch.equal(ours, naive)
    assert len({tuple(ours.argmax(-1).tolist()) for ours, _ in results}) == RANKS
