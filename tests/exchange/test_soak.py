"""Many rounds with changing sizes and payloads and random delays stay exact. Call numbers wrap in the first 16."""

import random
import time

import pytest
import torch

import tokenyard as ty
from support.plain import echoed, exact_batch
from support.ranks import on_threads

RANKS, POOL, HIDDEN = 4, 61, 264


@pytest.fixture
def rounds(request):
    return request.config.getoption("--soak-rounds")


@pytest.mark.parametrize("in_flight", [1, 2])
@pytest.mark.alone
def test_soak(in_flight, rounds, device):
    """Each rank goes through its own pool of batches. The pools' sizes differ, so their combinations keep changing."""
    sizes = [0, 1, 2, 31, 32, 33, 96]
    pools = [
        [exact_batch(sizes[(index + rank) % 7], 10, 3, HIDDEN, device) for index in range(POOL + rank)]
        for rank in range(RANKS)
    ]
    right = [[echoed(batch) for batch in pool] for pool in pools]
    wrong = [torch.zeros((), dtype=torch.int64, device=device) for _ in range(RANKS)]

    def count_wrong(rank, out, expected):
        wrong[rank] += (out != expected).sum()

    # Loads PyTorch's kernels now, while no rank is waiting.
    for expected in right[0]:
        count_wrong(0, expected.clone(), expected)
    if device == "cuda":
        torch.cuda._sleep(1)

    def delay(chance):
        if chance.random() < 0.1:
            torch.cuda._sleep(chance.randrange(200_000)) if device == "cuda" else time.sleep(
                chance.random() * 1e-3
            )

    def one_after_the_other(ex, picks, chance):
        """Each rank decides for itself whether a call is whole or in halves, and on how many SMs."""

        def call(name, *args, **options):
            delay(chance)
            options["sms"] = chance.choice([None, 1, 5])
            whole = chance.random() < 0.7
            return (
                getattr(ex, name)(*args, **options)
                if whole
                else getattr(ex, f"start_{name}")(*args, **options).finish()
            )

        for pick, got in [(pick, call("dispatch", *pools[ex.rank][pick])) for pick in picks]:
            count_wrong(
                ex.rank, call("combine", got.rows, got.route, weights=got.weights), right[ex.rank][pick]
            )

    def two_rounds(ex, step, chance):
        picks = [(2 * step + half) % len(pools[ex.rank]) for half in range(2)]
        (one_after_the_other if in_flight == 1 else overlapping)(ex, picks, chance)

    def overlapping(ex, picks, chance):
        delay(chance)
        pending = [ex.start_dispatch(*pools[ex.rank][pick]) for pick in picks]
        delay(chance)
        first, second = pending[1].finish(), pending[0].finish()
        combining = ex.start_combine(first.rows, first.route, weights=first.weights)
        delay(chance)
        count_wrong(
            ex.rank, ex.combine(second.rows, second.route, weights=second.weights), right[ex.rank][picks[0]]
        )
        count_wrong(ex.rank, combining.finish(), right[ex.rank][picks[1]])

    shape = {"num_experts": 10, "top_k": 3, "hidden": HIDDEN, "max_tokens": 96, "in_flight": in_flight}
    exchanges = on_threads(
        RANKS, device, lambda member: ty.Exchange(member, device=device, timeout=20, **shape)
    )
    chances = [random.Random(rank) for rank in range(RANKS)]
    # Python would be far slower than a GPU, so there each rank replays graphs of its steps, in a random order.
    graphs = [[torch.cuda.CUDAGraph() for _ in range(POOL)] for _ in range(RANKS if device == "cuda" else 0)]
    for rank, own in enumerate(graphs):
        for step, graph in enumerate(own):
            with torch.cuda.stream(torch.cuda.Stream()):
                graph.capture_begin(pool=own[0].pool() if step else None)
                two_rounds(exchanges[rank], step, chances[rank])
                graph.capture_end()

    def body(member):
        with exchanges[member.rank] as ex:
            for step in range(rounds // 2):
                chances[ex.rank].choice(graphs[ex.rank]).replay() if graphs else two_rounds(
                    ex, step, chances[ex.rank]
                )
                # A thread that fills its launch queue could block the others' launches.
                if step % 16 == 0:
                    ex.check()
            ex.check()

    on_threads(RANKS, device, body)
    assert [int(count) for count in wrong] == [0] * RANKS
