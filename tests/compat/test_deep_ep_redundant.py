"""The stand-in for DeepEP: `EPBuffer`'s redundant experts."""

import deep_ep
import pytest
import torch
from deep_ep import _redundant

import tokenyard as ty
from support.deep_ep_layers import LOCAL, World, closing, on_ranks, same
from support.graphs import captured
from support.ranks import on_threads

SLOTS, UNTOUCHED = 3, 0xA5
# With these, an expert takes part of a row, whole rows, or several rounds and a bit.
WIDTHS, MOST_BYTES = (16, 16384, 70000), 200_000


@pytest.fixture(autouse=True)
def _small_rounds(monkeypatch):
    monkeypatch.setattr(_redundant, "_MOST_BYTES", MOST_BYTES)


def numbers(seed, low, high, *shape, dtype):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def mappings(size):
    """Slots may be empty, repeat an expert, or name one of their own rank's."""
    yield from (torch.full((size, SLOTS), expert, dtype=torch.int32) for expert in (-1, 1))
    yield from (
        numbers(seed, -2, size * LOCAL, size, SLOTS, dtype=torch.int32).clamp(min=-1) for seed in range(4)
    )


def prefetched(weights, wanted):
    return torch.stack([weights[e] if e >= 0 else torch.full_like(weights[0], UNTOUCHED) for e in wanted])


def reduced(grads, spare, mapping):
    grads = grads.clone()
    for expert, grad in zip(mapping.flatten(), spare.flatten(0, 1), strict=True):
        if expert >= 0:
            grads[expert] += grad
    return grads


def there_and_back(group, device):
    _redundant._MOST_BYTES = MOST_BYTES
    world, buffer = World(group, device), deep_ep.EPBuffer(group)
    here = slice(world.rank * LOCAL, (world.rank + 1) * LOCAL)
    weights = [numbers(width, 0, 256, world.experts, width, dtype=torch.uint8) for width in WIDTHS]
    own = [w[here].to(device).view(torch.float8_e4m3fn).unflatten(1, (2, -1)) for w in weights]
    with closing(buffer):
        for mapping in mappings(world.size):
            given = mapping.to(device)
            spare = [
                torch.full((SLOTS, width), UNTOUCHED, dtype=torch.uint8, device=device) for width in WIDTHS
            ]
            buffer.lb_prefetch_weights(spare, own, given, previous_event=buffer.capture()).wait()
            for got, w in zip(spare, weights, strict=True):
                same(got, prefetched(w, mapping[world.rank]))

            for width in WIDTHS:
                # Whole numbers, so that sums are exact, with too many bits for 16.
                grads = numbers(1, -(2**19), 2**19, world.experts, width // 4, dtype=torch.float32)
                parts = numbers(2, -(2**19), 2**19, world.size, SLOTS, width // 4, dtype=torch.float32)
                parts[mapping < 0] = torch.nan
                total = grads[here].to(device, copy=True)
                buffer.lb_reduce_grads(parts[world.rank].to(device), total, given, num_sms=4).wait()
                same(total, reduced(grads, parts, mapping)[here])
        ty.check()


@pytest.mark.usefixtures("no_earlier_errors")
def test_slots_get_their_experts_weights_and_return_their_gradients(device):
    on_ranks(3, device, there_and_back)


@pytest.mark.usefixtures("no_earlier_errors")
def test_ranks_may_be_on_several_hosts():
    on_threads(4, "cpu", lambda member: there_and_back(member, "cpu"), hosts="abab")


def one_rank(device):
    """A buffer, its spare slots, its experts and a mapping."""
    spare, own = (torch.randint(9, (experts, 20000), device=device).float() for experts in (SLOTS, LOCAL))
    mapping = torch.tensor([[1, -1, 0]], dtype=torch.int32, device=device)
    return deep_ep.EPBuffer(ty.local_group(1)[0]), spare, own, mapping


@pytest.mark.gpu
def test_graph_replays_with_a_new_mapping(device):
    buffer, spare, own, mapping = one_rank(device)

    def step():
        spare.fill_(UNTOUCHED)
        buffer.lb_prefetch_weights(spare, own, mapping).wait()
        buffer.lb_reduce_grads(spare, own, mapping, previous_event=buffer.capture()).wait()

    with closing(buffer):
        step()
        graph, _ = captured(step)
        for new in mappings(1):
            mapping.copy_(new)
            before = own.cpu()
            graph.replay()
            same(spare, prefetched(before, new[0]))
            same(own, reduced(before, spare.cpu()[None], new))


@pytest.mark.usefixtures("no_earlier_errors")
@pytest.mark.parametrize("name", ["lb_prefetch_weights", "lb_reduce_grads"])
def test_expert_that_does_not_exist_is_an_error(name, device):
    buffer, spare, own, mapping = one_rank(device)
    mapping[0, 1] = LOCAL
    with closing(buffer):
        if device == "cpu":
            with pytest.raises(ValueError, match="names expert 2, but there are only 2"):
                getattr(buffer, name)(spare, own, mapping)
        else:
            getattr(buffer, name)(spare, own, mapping).wait()
            assert (own if name == "lb_reduce_grads" else spare).isnan().all()
            with pytest.raises(ty.RoutingError):
                ty.check()


def test_weights_that_autograd_saved_may_be_fetched_again(device):
    buffer, spare, own, mapping = one_rank(device)
    with closing(buffer):
        buffer.lb_prefetch_weights(spare, own.requires_grad_(), mapping).wait()
        loss = (spare.requires_grad_() ** 2).sum()
        buffer.lb_prefetch_weights(spare, own, mapping).wait()
        loss.backward()
        same(spare.grad[0], 2 * own.detach()[1].cpu())


def test_planned_tensors_become_real_with_their_buffer(device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    (group,), plan = ty.local_group(1), deep_ep.BufferAllocator()
    weights, grads = plan.allocate((SLOTS, 4, 8), torch.bfloat16), plan.allocate((SLOTS, 8), torch.float32)
    assert (weights.is_meta, plan.num_bytes) == (True, 2 * deep_ep.get_num_allocation_alignment())
    buffer = deep_ep.EPBuffer(group, lb_allocation_plan_or_num_bytes=plan)
    assert (weights.device.type, weights.shape, weights.dtype) == (device, (SLOTS, 4, 8), torch.bfloat16)
    assert grads.data_ptr() - plan.alignment == weights.data_ptr() == buffer.runtime.lb_storage.data_ptr()
    with pytest.raises(ValueError, match="already have their memory"):
        deep_ep.EPBuffer(group, lb_allocation_plan_or_num_bytes=plan)


def test_bad_calls_name_their_cause_and_change_nothing():
    buffer, spare, own, mapping = one_rank("cpu")
    prefetch, reduce, before = (
        buffer.lb_prefetch_weights,
        buffer.lb_reduce_grads,
        (spare.clone(), own.clone()),
    )
    for error, message, call in [
        (TypeError, "expert_weights must be a tensor", lambda: prefetch([spare], [None], mapping)),
        (ValueError, "has 2 tensors", lambda: prefetch([spare, spare], own, mapping)),
        (ValueError, "has 80000 bytes", lambda: prefetch([spare, spare], [own, own.half()], mapping)),
        (ValueError, "must be contiguous", lambda: prefetch(spare[:, ::2], own[:, ::2], mapping)),
        (ValueError, "redundant_expert_weights has shape", lambda: prefetch(spare[1:], own, mapping)),
        (TypeError, "redundancy_mapping is torch.int64", lambda: prefetch(spare, own, mapping.long())),
        (ValueError, "redundancy_mapping has shape", lambda: reduce(spare, own, mapping.expand(8, -1))),
        (TypeError, "expert_grads is torch.float16", lambda: reduce(spare, own.half(), mapping)),
        (
            ValueError,
            "number of bytes",
            lambda: deep_ep.EPBuffer(buffer.group, lb_allocation_plan_or_num_bytes=-1),
        ),
    ]:
        with pytest.raises(error, match=message):
            call()
    for call in (prefetch, reduce):
        call(spare[:0], own, mapping[:, :0]).wait()
    torch.testing.assert_close((spare, own), before, rtol=0, atol=0)
