"""Whichever of a layer's allocations fails, the ranks can go on, and get the bits that they had before."""

import contextlib
import functools
import itertools
import threading

import pytest
import torch

from support.plain import assert_same
from support.ranks import on_exchanges
from support.training import Case, whole_layer
from tokenyard import _bridge


@pytest.fixture
def failing(monkeypatch):
    """Within `failing(number)`, this thread's allocation of that number fails."""
    own, real_context = threading.local(), _bridge.context

    def context(*arguments, **options):
        *rest, allocate = real_context(*arguments, **options)

        def allocate_or_fail(*request):
            if next(getattr(own, "fails", iter(())), False):
                raise torch.OutOfMemoryError("no room")
            return allocate(*request)

        return *rest, allocate_or_fail

    @contextlib.contextmanager
    def failing(number):
        own.fails = iter([False] * number + [True])
        try:
            yield
        finally:
            del own.fails

    monkeypatch.setattr(_bridge, "context", context)
    return failing


def failures_that_need_recovery(case, step, failing, **options):
    """Fails each allocation in turn, on all ranks."""

    def body(ex):
        expected, stopped = step(ex), 0
        for number in itertools.count():
            with contextlib.suppress(torch.OutOfMemoryError), failing(number):
                step(ex)
                break
            try:
                found = step(ex)
            except (RuntimeError, ValueError) as error:
                if "recover()" not in str(error):
                    raise
                stopped += 1
                assert ex.recover() == []
                found = step(ex)
            assert_same(found, expected)
        assert number >= 5
        return stopped

    return max(on_exchanges(2, case.device, body, own_streams=False, **case.sizes, **options))


def even_case(device):
    case = Case([40, 40], 4, device, hidden=128, inner=128)
    # Both ranks get as many rows, so they choose the same kernels, and allocate alike.
    case.ids = torch.arange(160, device=device).view(80, 2) % 4
    return case


@pytest.mark.parametrize("options", [{}, {"format": "fp8"}, {"recompute": True}])
@pytest.mark.parametrize("waves", ["1", "2"])
def test_training_step_can_be_repeated(options, waves, failing, device, monkeypatch):
    monkeypatch.setenv("TOKENYARD_WAVES", waves)
    case, layer = even_case(device), functools.partial(whole_layer, **options)
    assert not failures_that_need_recovery(
        case, lambda ex: case.step(layer, ex, case.leaves(ex.rank)), failing
    )


@pytest.mark.usefixtures("each_link")
def test_training_step_can_be_repeated_across_hosts(failing):
    case = even_case("cpu")
    assert not failures_that_need_recovery(
        case, lambda ex: case.step(whole_layer, ex, case.leaves(ex.rank)), failing, hosts="ab"
    )


def forward(case, **options):
    @torch.no_grad()
    def step(ex):
        return whole_layer(ex, ids=case.share("x", case.ids, ex.rank), **case.leaves(ex.rank), **options)

    return step


@pytest.mark.parametrize("waves", [1, 2])
def test_shared_expert_adds_no_failure_that_needs_recovery_but_that_of_the_rows(
    waves, failing, device, monkeypatch
):
    monkeypatch.setenv("TOKENYARD_WAVES", str(waves))
    case = even_case(device)
    shared = case.values["gate_up"][0], case.values["down"][0]
    plain, with_shared = (
        failures_that_need_recovery(case, forward(case, shared=one), failing) for one in (None, shared)
    )
    # With no waves, the rows and their weights are allocated after the shared expert has run.
    assert (plain, with_shared) == ((0, 2) if waves == 1 else (plain, plain))


def test_backward_that_finds_no_free_buffer_can_be_repeated(device):
    case = even_case(device)

    def body(ex):
        expected = case.step(whole_layer, ex, case.leaves(ex.rank))
        leaves, ids = case.leaves(ex.rank), case.share("x", case.ids, ex.rank)
        out, grad = whole_layer(ex, ids=ids, **leaves), case.share("x", case.grad, ex.rank)
        with torch.no_grad():
            got = ex.dispatch(leaves["x"], ids)
            held = ex.start_combine(got.rows, got.route)
        with pytest.raises(ValueError, match="that many combines are pending"):
            out.backward(grad, retain_graph=True)
        held.finish()
        out.backward(grad)
        assert_same({"out": out.detach()} | {name: leaf.grad for name, leaf in leaves.items()}, expected)

    on_exchanges(2, device, body, own_streams=False, **case.sizes)
