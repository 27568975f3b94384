"""SGLang's own expert layer on several processes, in each of its kinds of parallelism."""

import os
import time
from types import SimpleNamespace

import pytest
import torch
from checkpoints import DEVICE, Checkpoint, assert_close, batch, expected, repack_on_any_device
from sglang.srt.batch_overlap.operations import YieldOperation, execute_overlapped_operations
from sglang.srt.eplb.expert_location_updater import update_expert_weights_single_layer
from sglang.srt.layers import dp_attention
from sglang.srt.managers.scheduler_components import dp_attn
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.models.qwen3_moe import Qwen3MoeSparseMoeBlock
from sglang_layers import (
    ALL_TO_ALL,
    announce,
    engine,
    load,
    loaded_layer,
    on_ranks,
    quantization,
    qwen3_config,
    routed,
    run,
)

import tokenyard as ty
from tokenyard.integrations.sglang import EXCHANGES
from tokenyard.integrations.sglang.dispatcher import Dispatcher

KINDS = ["bf16", "fp8_block", "mxfp4", "nvfp4_compressed", "int4_compressed", "int4_awq"]


def same_tokens_on_every_rank(group):
    for ep_size in (1, 2):
        engine(ep_size=ep_size)
        for kind in KINDS:
            checkpoint = Checkpoint(kind)
            with repack_on_any_device():
                layer = loaded_layer(checkpoint, reduce_results=True)
            assert (layer.moe_ep_size, layer.moe_tp_size) == (ep_size, 2 // ep_size)
            x, logits = batch(checkpoint, 11)
            assert_close(run(layer, x, logits), expected(checkpoint, x, logits), checkpoint)


def test_tensor_parallelism_and_expert_parallelism_with_no_all_to_all(device):
    on_ranks(2, same_tokens_on_every_rank)


def own_tokens_on_each_rank(group):
    # 16 tokens a rank, so that larger batches go in pieces.
    engine(chunked_prefill_size=32, moe_dense_tp_size=1, enable_dp_lm_head=True, **ALL_TO_ALL)
    # With those options, SGLang's scheduler would otherwise tell a rank only its own number of tokens.
    assert dp_attn.require_mlp_tp_gather()
    exchanges = set()
    for kind in KINDS:
        checkpoint = Checkpoint(kind)
        with repack_on_any_device():
            layer = loaded_layer(checkpoint)
        exchanges.add(layer.dispatcher._exchange)
        for counts in [(7, 3), (0, 9), (1, 64), (0, 0), (35, 0)]:
            announce(counts)
            x, logits = batch(checkpoint, counts[group.rank()], seed=group.rank())
            assert_close(run(layer, x, logits), expected(checkpoint, x, logits), checkpoint)
    announce((2, 2))
    # An idle rank's batch may be padded, and it then has rows but no choice of experts.
    x, logits = batch(checkpoint, 2)
    if group.rank() == 0:
        assert torch.equal(layer(x, routed(logits[:0])), torch.zeros_like(x))
    else:
        # ERNIE 5.5 runs its shared expert in a hook, on the ranks that have tokens.
        hooked = []
        layer.dispatcher.register_deepep_dispatch_hook(hooked.append)
        assert_close(run(layer, x, logits), expected(checkpoint, x, logits), checkpoint)
        assert hooked == [layer.dispatcher]
    with pytest.raises(RuntimeError, match="has 3 tokens, but SGLang said that none has over 2"):
        run(layer, *batch(checkpoint, 3))
    return [exchange.max_tokens for exchange in exchanges]


def test_all_to_all_with_idle_ranks_and_one_exchange_for_all_layers(device):
    assert on_ranks(2, own_tokens_on_each_rank) == [[16]] * 2


def shares_of_a_batch(group, attention_groups):
    engine(attn_dp_size=attention_groups, moe_a2a_backend="deepep")
    checkpoint, counts = Checkpoint(), (10, 4)[:attention_groups]
    own, share = divmod(group.rank(), 2)
    layer = loaded_layer(checkpoint)
    x, logits = (whole.chunk(2)[share] for whole in batch(checkpoint, counts[own], seed=own))
    announce(counts)
    assert_close(run(layer, x, logits), expected(checkpoint, x, logits), checkpoint)


@pytest.mark.parametrize("attention_groups", [1, 2])
def test_all_to_all_with_tensor_parallel_attention(device, attention_groups):
    on_ranks(2 * attention_groups, shares_of_a_batch, attention_groups)


def qwen3_block(checkpoint):
    """Its router's logits are the first columns of `x`."""
    with torch.device(DEVICE):
        torch.set_default_dtype(torch.bfloat16)
        block = Qwen3MoeSparseMoeBlock(
            0, qwen3_config(num_experts=checkpoint.experts), quantization(checkpoint)
        )
        torch.set_default_dtype(torch.float32)
    block.gate.weight.data.copy_(torch.eye(*block.gate.weight.shape))
    with repack_on_any_device():
        load(block.experts, checkpoint)
    return block


def overlapped(group):
    engine(enable_two_batch_overlap=True, chunked_prefill_size=32, **ALL_TO_ALL)
    for kind, halves in [
        ("bf16", [(5, 0), (6, 0)]),
        ("fp8_block", [(5, 8), (6, 2)]),
        ("mxfp4", [(20, 1), (9, 0)]),
    ]:
        checkpoint = Checkpoint(kind)
        block, inputs = qwen3_block(checkpoint), []
        for index, counts in enumerate(halves):
            x, _ = batch(checkpoint, counts[group.rank()], seed=2 * group.rank() + index)
            half = ForwardBatch(ForwardMode.DECODE, len(x), None, None, None, None, 0)
            half.dp_padding_mode = dp_attention.DpPaddingMode.SUM_LEN
            inputs.append({"x": x, "forward_batch": half, "index": index})

        def enter(state, x, forward_batch, index):
            state.update(
                {"hidden_states_mlp_input": x, "forward_batch": forward_batch, "tbo_subbatch_index": index}
            )

        def leave(state):
            return state.pop("hidden_states_mlp_output")

        steps = [enter, block.op_gate, block.op_select_experts, block.op_dispatch_a, YieldOperation()]
        steps += [block.op_dispatch_b, block.op_experts, block.op_combine_a, YieldOperation()]
        steps += [block.op_combine_b, block.op_output, leave]
        announce([sum(counts) for counts in zip(*halves, strict=True)])
        with forward_context(ForwardContext(attn_backend=None)), torch.inference_mode():
            results = execute_overlapped_operations(inputs, [steps] * 2, [0, 0])
        for out, half in zip(results, inputs, strict=True):
            assert_close(out, expected(checkpoint, half["x"], half["x"][:, :4]), checkpoint)


def test_two_batches_overlap_even_if_a_half_is_empty_or_too_large_for_one_call(device):
    on_ranks(2, overlapped)


def rebalanced(group):
    engine(**ALL_TO_ALL)
    old, new = [0, 1, 2, 3], [3, 0, 0, 1]
    for kind in [*KINDS, "fp8_tensor", "mxfp4_deepseek"]:
        checkpoint = Checkpoint(kind)
        with repack_on_any_device():
            layer = loaded_layer(checkpoint)
        weights = Qwen3MoeSparseMoeBlock.get_moe_weights(SimpleNamespace(experts=layer))
        buffers = [torch.empty_like(weight) for weight in weights]
        update_expert_weights_single_layer(weights, buffers, old, new, 2, 2, group.rank(), 2)

        x, logits = batch(checkpoint, 12, seed=group.rank())
        logits[:, 2] = -torch.inf
        choice = routed(logits)
        # Each rank uses another replica of expert 0.
        places = torch.tensor([1 + group.rank(), 3, -1, 0], device=DEVICE)
        announce((12, 12))
        out = layer(x, choice._replace(topk_ids=places[choice.topk_ids]))
        assert_close(out, expected(checkpoint, x, logits), checkpoint)


def test_load_balancer_moves_and_replicates_experts_in_every_format(device):
    on_ranks(2, rebalanced)


def losing_a_peer(group):
    engine(**ALL_TO_ALL)
    checkpoint = Checkpoint()
    layer, (x, logits) = loaded_layer(checkpoint), batch(checkpoint, 4)
    announce((4, 4))
    assert_close(run(layer, x, logits), expected(checkpoint, x, logits), checkpoint)
    group.barrier().wait()
    if group.rank() == 1:
        os._exit(1)

    def whole_step():
        run(layer, x, logits)
        status = EXCHANGES.status()
        torch.get_device_module(DEVICE).synchronize()
        status.check()

    start = time.monotonic()
    with pytest.raises(ty.PeerTimeout) as raised:
        whole_step()
    return raised.value.ranks, time.monotonic() - start < 30


def test_lost_rank_becomes_an_error(device):
    assert on_ranks(2, losing_a_peer, doomed=[1], environment={"TOKENYARD_TIMEOUT": "3"}) == [([1], True)]


def crowded(group):
    engine(chunked_prefill_size=4096, **ALL_TO_ALL)
    checkpoint = Checkpoint()
    layer, (x, logits) = loaded_layer(checkpoint), batch(checkpoint, 2048)
    logits[:, :2] += 100
    announce((2048, 2048))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = run(layer, x, logits)
    # Beside the scratch, there are the input's copy, the result, and a little for the route.
    assert torch.cuda.max_memory_allocated() - before <= 1.1 * Dispatcher.scratch_bytes + 2 * x.nbytes
    assert_close(out, expected(checkpoint, x, logits), checkpoint)


@pytest.mark.gpu
def test_full_batch_on_one_ranks_experts_fits_in_what_was_taken_from_the_kv_cache(device):
    on_ranks(2, crowded)


def replayed(group):
    engine(**ALL_TO_ALL)
    checkpoint, graph = Checkpoint(), torch.cuda.CUDAGraph()
    layer, (x, logits) = loaded_layer(checkpoint), batch(checkpoint, 16, seed=group.rank())
    announce((16, 16))
    run(layer, x, logits)
    with torch.cuda.graph(graph):
        out = layer(x, routed(logits))
    logits.neg_()
    graph.replay()
    assert_close(out, expected(checkpoint, x, logits), checkpoint)


@pytest.mark.gpu
def test_all_to_all_replays_in_a_graph(device):
    on_ranks(2, replayed)
