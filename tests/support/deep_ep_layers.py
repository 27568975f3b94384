"""What the tests of the stand-in for DeepEP share: every rank's tokens, and a layer through a `Buffer`."""

import contextlib
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from support.ranks import on_processes, on_threads

LOCAL, TOP_K, HIDDEN, TOKENS = 2, 3, 512, (37, 0, 9, 40)
WAYS_TO_WAIT = ({}, {"async_finish": True}, {"return_recv_hook": True})


class Tokens(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor


def make_tokens(count, size, seed):
    """Small integers and quarters, so that sums are exact. A token's experts differ, and some slots are unused."""
    rng = torch.Generator().manual_seed(seed)
    ids = torch.rand(count, max(size * LOCAL, TOP_K), generator=rng).argsort(1)[:, :TOP_K]
    ids = ids.where((ids < size * LOCAL) & (torch.rand(count, TOP_K, generator=rng) < 0.8), -1)
    x = torch.randint(-3, 4, (count, HIDDEN), generator=rng).bfloat16()
    return Tokens(x, ids, torch.randint(1, 5, (count, TOP_K), generator=rng) / 4)


class World:
    """One rank's view of every rank's tokens, with what it should receive. All but `own` is on the CPU."""

    def __init__(self, group, device, counts=TOKENS, seed=0):
        self.rank, self.size = (n() if callable(n) else n for n in (group.rank, group.size))
        self.experts = self.size * LOCAL
        self.each = [make_tokens(counts[rank], self.size, seed * 8 + rank) for rank in range(self.size)]
        self.mine = self.each[self.rank]
        self.own = Tokens(*(tensor.to(device) for tensor in self.mine))
        self.all = Tokens(*map(torch.cat, zip(*self.each, strict=True)))
        self.sources = torch.cat([torch.full((len(t.x),), rank) for rank, t in enumerate(self.each)])
        self.numbers = torch.cat([torch.arange(len(t.x)) for t in self.each])
        here = self.all.ids // LOCAL == self.rank
        self.received = here.any(1)
        self.local_ids = (self.all.ids % LOCAL).where(here, -1)[self.received]
        self.slots = [(self.all.ids == self.rank * LOCAL + g).nonzero(as_tuple=True) for g in range(LOCAL)]
        self.counts = [len(tokens) for tokens, _ in self.slots]
        self.in_rank = (self.mine.ids[:, :, None] // LOCAL == torch.arange(self.size)).any(1)

    def layer(self, weighted=True, lost=()):
        """Where expert `e` multiplies by `e % 3 + 1`."""
        ids = self.mine.ids
        used = (ids >= 0) & ~torch.isin(ids // LOCAL, torch.tensor(lost, dtype=torch.int64))
        factors = ((ids % 3 + 1) * used * (self.mine.weights if weighted else 1)).sum(1, keepdim=True)
        return (self.mine.x * factors).bfloat16()

    def experts_by_rank(self, rows, ids, weights):
        factors = (((ids + self.rank * LOCAL) % 3 + 1) * weights).where(ids >= 0, 0)
        return (rows * factors.sum(1, keepdim=True)).bfloat16()


def on_ranks(size, device, body, *args):
    """GPU ranks are processes: these calls launch PyTorch's kernels, whose loading would stall a waiting thread."""
    if device == "cuda":
        return on_processes(size, body, device, *args)
    return on_threads(size, device, lambda member: body(member, device, *args))


def same(got, expected):
    got = got.cpu()
    if got.dtype == torch.float8_e4m3fn:
        got, expected = got.float(), expected.float()
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def closing(buffer):
    stack = contextlib.ExitStack()
    stack.callback(buffer.destroy)
    return stack


def finished(*results):
    *results, event, hook = results
    # Views that are taken before the hook see what it writes.
    results = tree_map_only(torch.Tensor, lambda tensor: tensor[:], results)
    hook() if hook else event.current_stream_wait()
    return results


def dispatch(buffer, world, x=None, slots=True, **options):
    waits = {name: options[name] for name in ("async_finish",) if name in options}
    per_rank, _, per_expert, in_rank, event = buffer.get_dispatch_layout(
        world.own.ids, world.experts, **waits
    )
    if slots:
        options |= {"topk_idx": world.own.ids, "topk_weights": world.own.weights}
    *got, event = buffer.dispatch(
        world.own.x if x is None else x,
        num_tokens_per_rank=per_rank,
        is_token_in_rank=in_rank,
        num_tokens_per_expert=per_expert,
        previous_event=event,
        **options,
    )
    assert (event.event is not None) == options.get("async_finish", False)
    event.current_stream_wait()
    return got


def check_layer(buffer, world, asynchronous, worst):
    rows, ids, weights, counts, handle = dispatch(
        buffer, world, expert_alignment=4, num_worst_tokens=worst, async_finish=asynchronous
    )
    count = len(world.local_ids)
    assert len(rows) == len(ids) == len(weights) == (worst or count)
    assert counts == ([] if worst else [-(-n // 4) * 4 for n in world.counts])
    same(rows[:count], world.all.x[world.received])
    same(ids[:count], world.local_ids)
    same(weights[:count], world.all.weights[world.received] * (world.local_ids >= 0))
    assert (ids[count:] == -1).all()
    if not worst:
        same(
            handle[0][:, world.rank].long(),
            world.sources[world.received].bincount(minlength=world.size).cumsum(0),
        )

    y = world.experts_by_rank(rows, ids, weights)
    out, none, event = buffer.combine(y, handle, async_finish=asynchronous, previous_event=buffer.capture())
    with event:
        assert none is None
    same(out, world.layer())

    again, *nothing, event = buffer.dispatch(-world.own.x, handle, async_finish=asynchronous)
    event.current_stream_wait()
    assert nothing == [None] * 4
    same(again[:count], -world.all.x[world.received])


def check_replays(group, world, layer):
    layer()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer()
    for seed in (1, 2):
        other = World(group, "cuda", seed=seed)
        for tensor, new in zip(world.own, other.own, strict=True):
            tensor.copy_(new)
        graph.replay()
        same(out, other.layer())
    same(layer(), other.layer())
