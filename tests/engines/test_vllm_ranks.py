"""vLLM's own layer on several processes, in each of its kinds of parallelism."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from checkpoints import DEVICE, Checkpoint, assert_close, batch, expected, repack_on_any_device
from vllm.distributed import get_dp_group, get_ep_group
from vllm.distributed.eplb.eplb_communicator import create_eplb_communicator
from vllm.distributed.eplb.rebalance_execute import rearrange_expert_weights_inplace
from vllm.forward_context import get_forward_context, override_forward_context
from vllm.utils.torch_utils import current_stream
from vllm.v1.worker.ubatching import make_ubatch_contexts
from vllm_layers import engine, loaded_layer, on_ranks, run, step, step_result, without_gpu

import tokenyard as ty
from tokenyard.integrations.serving import exchanges

pytestmark = pytest.mark.alone

KINDS = ["bf16", "fp8_block", "mxfp4", "nvfp4_modelopt", "int4_awq"]
EXPERT_PARALLEL = {"dp": 2, "enable_expert_parallel": True}


def exchange_of(layer):
    return layer.routed_experts.quant_method.tokenyard.exchange


class SharedPart(torch.nn.Module):
    """One of `ranks` equal parts of a shared expert that doubles its input."""

    def __init__(self, ranks):
        super().__init__()
        self.ranks = ranks

    def forward(self, x):
        return x * (2 / self.ranks)


def same_tokens_on_every_rank(group, expert_parallel):
    with engine(tp=2, enable_expert_parallel=expert_parallel), repack_on_any_device():
        for kind in KINDS:
            checkpoint = Checkpoint(kind, experts=5, bias=kind in ("bf16", "mxfp4"))
            layer = loaded_layer(checkpoint, shared_experts=SharedPart(2))
            x, logits = batch(checkpoint, 11)
            x *= 0.25
            assert_close(run(layer, x, logits), expected(checkpoint, x, logits) + 2 * x.cpu(), checkpoint)
            assert exchange_of(layer) is None


@pytest.mark.parametrize("expert_parallel", [False, True])
def test_tensor_parallelism(device, expert_parallel):
    on_ranks(2, same_tokens_on_every_rank, expert_parallel)


def gather_with_gloo(ranks):
    """vLLM has these two collectives only in NCCL, which needs a GPU for each rank."""

    def summed(tensor):
        dist.all_reduce(tensor, group=ranks.cpu_group)
        return tensor

    def gathered(tensor, sizes):
        whole = tensor.new_zeros(sum(sizes), *tensor.shape[1:])
        whole.split(sizes)[ranks.rank_in_group].copy_(tensor)
        return summed(whole)

    ranks.all_gatherv = lambda tensors, dim, sizes: [gathered(tensor, sizes) for tensor in tensors]
    ranks.reduce_scatterv = lambda tensor, dim, sizes: summed(tensor).split(sizes)[ranks.rank_in_group]


def own_tokens_on_each_rank(group, expert_parallel, steps):
    # Room for 16 tokens a rank, so that larger batches go in pieces.
    room = mock.patch.object(exchanges, "SCRATCH_BYTES", 16 * 2 * 2 * 2 * (2 * 128 + 256))
    with engine(dp=2, enable_expert_parallel=expert_parallel), repack_on_any_device(), room:
        layers = []
        gather_with_gloo(get_dp_group())
        for kind in KINDS:
            checkpoint = Checkpoint(kind, experts=5)
            layers.append(loaded_layer(checkpoint, shared_experts=SharedPart(1)))
            for sizes in steps:
                x, logits = batch(checkpoint, sizes[group.rank()], seed=group.rank())
                wanted = expected(checkpoint, x, logits) + 2 * x.cpu()
                assert_close(run(layers[-1], x, logits, sizes), wanted, checkpoint)
        return [exchange and exchange.max_tokens for exchange in {exchange_of(layer) for layer in layers}]


def test_expert_parallelism_with_idle_ranks_and_one_exchange_for_all_layers(device):
    assert on_ranks(2, own_tokens_on_each_rank, True, [(7, 3), (0, 9), (1, 64), (35, 0)]) == [[16]] * 2


def test_data_parallelism_alone_leaves_the_gathering_to_vllm(device):
    assert on_ranks(2, own_tokens_on_each_rank, False, [(6, 6), (1, 9)]) == [[None]] * 2


def tensor_and_data_parallel(group):
    with engine(tp=2, **EXPERT_PARALLEL):
        checkpoint, sizes, (dp_rank, tp_rank) = Checkpoint(experts=6), (10, 4), divmod(group.rank(), 2)
        x, logits = batch(checkpoint, sizes[dp_rank], seed=dp_rank)
        wanted = expected(checkpoint, x, logits) + 2 * x.cpu()
        layer = loaded_layer(checkpoint, shared_experts=SharedPart(2))
        assert_close(run(layer, x, logits, sizes), wanted, checkpoint)

        layer = loaded_layer(checkpoint, shared_experts=SharedPart(1), is_sequence_parallel=True)
        with step(len(x), sizes):
            found = layer(x.chunk(2)[tp_rank], logits.chunk(2)[tp_rank])
        assert_close(found, wanted.chunk(2)[tp_rank], checkpoint)


def test_tensor_data_and_expert_parallelism_with_and_without_sequence_parallelism(device):
    on_ranks(4, tensor_and_data_parallel)


def overlapped(group):
    with engine(ubatch_size=2, **EXPERT_PARALLEL), repack_on_any_device():
        checkpoints = [Checkpoint(kind, bias=kind == "bf16") for kind in ("bf16", "fp8_block", "mxfp4")]
        layers = [loaded_layer(checkpoint) for checkpoint in checkpoints]
        sizes, contexts, order = [(5, 8), (6, 2)], [], []
        for across in sizes:
            with step(across[group.rank()], across):
                contexts.append(get_forward_context())
        stream = current_stream()
        barrier = threading.Barrier(3)
        halves = make_ubatch_contexts(2, stream, stream, contexts, barrier, "dispatch-combine-overlap")

        def forward(index):
            x, logits = batch(checkpoints[0], sizes[index][group.rank()], seed=2 * group.rank() + index)
            found = []
            with halves[index]:
                for layer in layers:
                    order.append(("in", index))
                    found.append(layer(x, logits))
                    order.append(("out", index))
                stream.synchronize()
            for out, checkpoint in zip(found, checkpoints, strict=True):
                assert_close(out, expected(checkpoint, x, logits), checkpoint)

        with (
            without_gpu("torch.cuda.set_stream"),
            override_forward_context(None),
            ThreadPoolExecutor(2) as threads,
        ):
            running = [threads.submit(forward, index) for index in range(2)]
            barrier.wait()
            halves[0].cpu_wait_event.set()
            for thread in running:
                thread.result()
        # A batch that vLLM does not split.
        x, logits = batch(checkpoints[0], 3)
        assert_close(run(layers[0], x, logits, (3, 3)), expected(checkpoints[0], x, logits), checkpoints[0])
        return order[:3]


def test_two_batches_take_turns_while_their_tokens_travel(device):
    assert on_ranks(2, overlapped) == [[("in", 0), ("in", 1), ("out", 0)]] * 2


def rebalanced(group):
    old, new = torch.tensor([[0, 1, 2, 3, 0, 1]]), torch.tensor([[3, 2, 1, 2, 0, 3]])
    with engine(**EXPERT_PARALLEL) as config, repack_on_any_device():
        # vLLM accepts the option only on a GPU.
        config.parallel_config.enable_eplb = True
        for kind in [*KINDS, "fp8_tensor", "mxfp4_fp8_rows", "nvfp4_compressed"]:
            checkpoint = Checkpoint(kind)
            layer = loaded_layer(checkpoint, enable_eplb=True, num_redundant_experts=2)
            weights = [list(layer.get_expert_weights())]
            buffers = [torch.empty_like(weight) for weight in weights[0]]
            sender = create_eplb_communicator(get_ep_group(), "torch_gloo", weights, buffers)
            with without_gpu("torch.accelerator.current_stream"):
                rearrange_expert_weights_inplace(old, new, weights, buffers, get_ep_group().cpu_group, sender)

            x, logits = batch(checkpoint, 12, seed=group.rank())
            scores, ids = logits.topk(2)
            # Each rank uses other replicas.
            places = torch.tensor([[4, 2, 1, 0], [4, 2, 3, 5]], device=DEVICE)[group.rank()]
            with step(12, (12, 12)), layer._sequence_parallel_context():
                found = layer.routed_experts.forward_modular(x, scores.softmax(1), places[ids])
            assert_close(found, expected(checkpoint, x, logits), checkpoint)


def test_load_balancer_moves_and_replicates_experts_in_every_format(device):
    on_ranks(2, rebalanced)


def losing_a_peer(group):
    with engine(**EXPERT_PARALLEL):
        checkpoint = Checkpoint()
        layer, (x, logits) = loaded_layer(checkpoint), batch(checkpoint, 4)
        assert_close(run(layer, x, logits, (4, 4)), expected(checkpoint, x, logits), checkpoint)
        group.barrier().wait()
        if group.rank() == 1:
            os._exit(1)

        def whole_step():
            run(layer, x, logits, (4, 4))
            step_result()

        start = time.monotonic()
        with pytest.raises(ty.PeerTimeout) as raised:
            whole_step()
        return raised.value.ranks, time.monotonic() - start < 30


def test_lost_rank_becomes_the_steps_error(device):
    assert on_ranks(2, losing_a_peer, doomed=[1], environment={"TOKENYARD_TIMEOUT": "5"}) == [([1], True)]


def routing_past_the_last_expert(group):
    with engine(**EXPERT_PARALLEL):
        checkpoint = Checkpoint()
        layer, (x, logits) = loaded_layer(checkpoint), batch(checkpoint, 4)
        weights, ids = logits.topk(2)
        ids[0, 0] += checkpoint.experts * group.rank()
        with step(4, (4, 4)), layer._sequence_parallel_context():
            layer.routed_experts.forward_modular(x, weights, ids)
        try:
            return step_result().sampled_token_ids
        except ty.RoutingError:
            return "error"


def test_error_that_only_a_kernel_knows_of_stops_the_steps_tokens(device):
    assert on_ranks(2, routing_past_the_last_expert) == [[[7]], "error"]


def peaks(group):
    with engine(max_tokens=2048, **EXPERT_PARALLEL):
        checkpoint = Checkpoint(experts=8)
        layer, (x, logits) = loaded_layer(checkpoint), batch(checkpoint, 2048)
        crowded = logits + 100 * (torch.arange(8, device=DEVICE) < 2)
        found = []
        for routing in (logits, crowded):
            torch.cuda.reset_peak_memory_stats()
            out = run(layer, x, routing, (2048, 2048)).cpu()
            found.append(torch.cuda.max_memory_allocated())
            assert_close(out, expected(checkpoint, x, routing), checkpoint)

        graph, (x, logits) = torch.cuda.CUDAGraph(), batch(checkpoint, 16)
        with step(16, (16, 16)), torch.cuda.graph(graph):
            out = layer(x, logits)
        logits.neg_()
        graph.replay()
        assert_close(out, expected(checkpoint, x, logits), checkpoint)
        return found


@pytest.mark.gpu
def test_exchange_replays_in_a_graph_and_no_routing_takes_more_memory_than_the_profile(device):
    for even, crowded in on_ranks(2, peaks):
        assert crowded <= even
