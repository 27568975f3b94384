"""With default settings, ranks make the same backward calls whichever of them need gradients, or else they raise."""

import contextlib
import functools
import gc
import time

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tokenyard as ty
from support.plain import assert_same, exact_batch
from support.ranks import on_processes, on_threads
from support.training import OF_TOKENS, WAYS, Case, weighed_in_experts, whole_layer
from tokenyard._ops import poll
from tokenyard.group import as_rank_group


def as_on_a_gpu(ex, member, timeout=30.0):
    """So that the CPU tests the poll too."""
    if ex.device.type == "cpu":
        ex._endpoint.votes, ex._endpoint.polls = False, ex._endpoint.make_polls(member, timeout)


def train(case, layer, frozen, before=lambda ex: None):
    """Two steps, of which the second must give what the first did."""
    steps = [[case.leaves(rank, frozen.get(rank, ())) for rank in range(len(case.tokens))] for _ in range(2)]

    def body(member):
        with ty.Exchange(member, device=case.device, timeout=30, **case.sizes) as ex:
            as_on_a_gpu(ex, member)
            before(ex)
            return [case.step(layer, ex, leaves[ex.rank]) for leaves in steps]

    first, second = zip(*on_threads(len(case.tokens), case.device, body, own_streams=False), strict=True)
    assert_same(second, first)
    return first


def checkpointed(ex, **inputs):
    return checkpoint(weighed_in_experts, ex, **inputs, use_reentrant=False)


@pytest.mark.parametrize("layer", [*WAYS, checkpointed])
@pytest.mark.parametrize("who", ["one rank", "every rank's tokens", "all but one rank's experts"])
def test_any_inputs_may_be_frozen(layer, who, device):
    case = Case([20, 0, 9], 6, device)
    frozen = {
        "one rank": {1: case.values},
        "every rank's tokens": dict.fromkeys(range(3), OF_TOKENS),
        "all but one rank's experts": {0: case.values, 1: case.values, 2: OF_TOKENS},
    }
    case.assert_right(train(case, layer, frozen[who]))


def test_call_without_gradients_does_not_make_a_frozen_rank_leave_the_training(device):
    def layer(ex, x, ids, topk_weights, **experts):
        first = whole_layer(ex, x, ids, topk_weights * 0.25, **experts)
        ex.dispatch(x.detach(), ids)
        return first + weighed_in_experts(ex, x, ids, topk_weights * 0.75, **experts)

    case = Case([20, 9], 4, device)
    case.assert_right(train(case, layer, {1: case.values}))


@pytest.mark.parametrize("layer", WAYS)
@pytest.mark.parametrize("its_mode", [torch.no_grad, torch.enable_grad])
def test_frozen_rank_waits_for_a_late_peer_after_a_layer_without_autograd(
    layer, its_mode, device, monkeypatch
):
    monkeypatch.setattr(poll, "_PATIENCE", 0)
    case = Case([20, 9], 4, device)
    inputs = [{"ids": case.share("x", case.ids, rank), **case.leaves(rank, case.values)} for rank in range(2)]

    def evaluate(ex):
        with its_mode() if ex.rank == 1 else torch.no_grad():
            layer(ex, **inputs[ex.rank])
        time.sleep(0.2 * (ex.rank == 0))

    case.assert_right(train(case, layer, {1: case.values}, evaluate))


@pytest.mark.parametrize("layer", WAYS)
@pytest.mark.parametrize("peer_mode", [torch.enable_grad, torch.no_grad])
def test_inference_in_grad_mode_gives_plain_tensors(layer, peer_mode, device, monkeypatch):
    case, heard = Case([5, 6], 4, device), []
    inputs = [{"ids": case.share("x", case.ids, rank), **case.leaves(rank, case.values)} for rank in range(2)]
    listen = poll.Poll._listen
    monkeypatch.setattr(poll.Poll, "_listen", lambda self, end: heard.append(self) or listen(self, end))

    def body(member):
        with ty.Exchange(member, device=device, timeout=30, **case.sizes) as ex:
            as_on_a_gpu(ex, member)
            with peer_mode() if ex.rank == 1 else torch.enable_grad():
                return [layer(ex, **inputs[ex.rank]).requires_grad for _ in range(4)]

    assert on_threads(2, device, body, own_streams=False) == [[False] * 4] * 2
    if peer_mode is torch.enable_grad:
        assert 0 < len(heard) == len(set(heard)), "each kind of call asks once"


@pytest.mark.gpu
def test_frozen_rank_may_capture_its_first_call_in_grad_mode(device):
    case = Case([5, 6], 4, device)
    ids, leaves = case.share("x", case.ids, 0), case.leaves(0, case.values)
    exchanges = on_threads(2, device, lambda member: ty.Exchange(member, device=device, **case.sizes))
    with exchanges[0] as ex, exchanges[1] as peer:
        peer._endpoint.polls["moe"].tell(True, False)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            assert whole_layer(ex, ids=ids, **leaves).requires_grad


def test_one_thread_that_captures_every_ranks_first_combine_gets_plain_tensors(device, monkeypatch):
    members, batch = ty.local_group(2), exact_batch(5, 4, 2, 64, device)
    sizes = {"num_experts": 4, "top_k": 2, "hidden": 64, "max_tokens": 5, "device": device}
    exchanges = on_threads(2, "cpu", lambda thread: ty.Exchange(members[thread.rank], **sizes))
    for ex, member in zip(exchanges, members, strict=True):
        as_on_a_gpu(ex, member)
    arrived = [call.finish() for call in [ex.start_dispatch(*batch, capacity=20) for ex in exchanges]]
    if device == "cpu":
        monkeypatch.setattr(poll.Poll, "_capturing", lambda self: True)
    with torch.cuda.graph(torch.cuda.CUDAGraph()) if device == "cuda" else contextlib.nullcontext():
        pending = [ex.start_combine(got.rows, got.route) for ex, got in zip(exchanges, arrived, strict=True)]
        assert [call.finish().requires_grad for call in pending] == [False, False]


def compiled_frozen_rank(group, device):
    """Returns whether the result needed a gradient while the peer was frozen too, and then the step beside it."""
    case = Case([5, 6], 4, device)
    rank, member = group.rank(), as_rank_group(group, 200)
    layer = torch.compile(whole_layer, fullgraph=True, backend="aot_eager") if rank == 0 else whole_layer
    with ty.Exchange(member, device=device, timeout=200, **case.sizes) as ex:
        as_on_a_gpu(ex, member, 200)
        followed = layer(
            ex, ids=case.share("x", case.ids, rank), **case.leaves(rank, case.values)
        ).requires_grad
    with ty.Exchange(member, device=device, timeout=200, **case.sizes) as ex:
        as_on_a_gpu(ex, member, 200)
        found = case.step(layer, ex, case.leaves(rank, () if rank else case.values))
    return followed, {name: tensor.cpu() for name, tensor in found.items()}


def test_compiled_rank_with_frozen_inputs_follows_its_peer(device):
    followed, found = zip(*on_processes(2, compiled_frozen_rank, device), strict=True)
    assert followed == (False, False)
    Case([5, 6], 4, device).assert_right(found)


@pytest.mark.gpu
@pytest.mark.parametrize("own_streams", [False, True])
def test_threads_on_one_gpu_each_run_their_own_backward_pass(own_streams, device):
    def layer(ex, **inputs):
        torch.autograd.set_multithreading_enabled(True)
        return whole_layer(ex, **inputs)

    case = Case([20, 30, 5], 6, device)
    case.on_ranks(whole_layer)
    case.assert_right(case.on_ranks(layer, own_streams=own_streams))


@pytest.mark.parametrize("saved", ["dispatch", "combine", "dispatch combine"])
def test_ranks_that_repeat_different_exchanges_are_told(saved, device):
    case = Case([20, 9], 4, device)
    leaves = [case.leaves(rank) for rank in range(2)]

    def layer(ex, **inputs):
        ops = [getattr(torch.ops.tokenyard, name).default for name in saved.split() if ex.rank == 0]
        contexts = functools.partial(create_selective_checkpoint_contexts, ops)
        return checkpoint(
            lambda **given: whole_layer(ex, **given).square(),
            **inputs,
            use_reentrant=False,
            context_fn=contexts,
        )

    def body(member):
        with (
            ty.Exchange(member, device=device, timeout=10, **case.sizes) as ex,
            pytest.raises(ty.MismatchError),
        ):
            case.step(layer, ex, leaves[ex.rank]), ex.check()

    on_threads(2, device, body, own_streams=False)


@pytest.mark.parametrize("compiled", [False, True])
def test_backward_pass_after_its_exchange_was_dropped_is_right_or_refused(compiled, device):
    torch.compiler.reset()
    case = Case([20], 4, device)
    leaves = case.leaves(0)
    layer = torch.compile(whole_layer, fullgraph=True, backend="aot_eager") if compiled else whole_layer
    out = layer(ty.Exchange(None, device=device, **case.sizes), ids=case.ids, **leaves)
    torch.compiler.reset()
    gc.collect()
    with pytest.raises(ValueError, match="collected") if compiled else contextlib.nullcontext():
        out.backward(case.grad)
    if not compiled:
        case.assert_right([{name: leaf.grad for name, leaf in leaves.items()}])
