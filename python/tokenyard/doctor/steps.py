"""What `doctor --cluster` runs over each path, and how it checks and times one step."""

import contextlib
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

import tokenyard as ty
from tokenyard.doctor.workload import TURNS, Workload

FP8_DISPATCH, BF16_DISPATCH, ROUND_TRIP = "FP8 dispatch", "BF16 dispatch", "BF16 dispatch + combine"

# The most tokens of a decoding call.
SMALL = 256

# A time is the median of SAMPLES. Small calls go SMALL_CALLS to a sample, so that starting it does not count.
SAMPLES, SMALL_CALLS = 5, 10

# The layer's names in the report, and their variables.
_LAYERS = {"layer": {}, "layer, 1 wave": {"TOKENYARD_WAVES": "1"}, "layer, 8 waves": {"TOKENYARD_WAVES": "8"}}


class Step(NamedTuple):
    name: str
    captured: bool
    run: Callable[[], Any]
    is_right: Callable[[Any], bool] | None  # None if a later step checks its result.
    uses_weights: bool = False
    variables: Mapping[str, str] = {}


@contextlib.contextmanager
def with_variables(variables: Mapping[str, str]) -> Iterator[None]:
    """Unlike `mock.patch.dict`, it never empties the environment, which NCCL's threads may be reading."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - before:
            del os.environ[name]
        os.environ.update(before)


def modes(work: Workload) -> tuple[bool, ...]:
    """Whether to capture: eager, and then in a graph."""
    return (False, True) if work.x.is_cuda else (False,)


def our_steps(ex: ty.Exchange, work: Workload, captured: bool) -> Iterator[Step]:
    def dispatch(x: torch.Tensor | ty.Quantized) -> ty.Dispatched[Any]:
        return ex.dispatch(x, work.ids, work.topk_weights, capacity=work.capacity if captured else None)

    def round_trip() -> torch.Tensor:
        got = dispatch(work.x)
        return ex.combine(got.rows, got.route, weights=got.weights)

    @torch.no_grad()  # Otherwise the layer takes its steps one by one, and has no waves.
    def layer() -> torch.Tensor:
        weights = work.weights.gate_up, work.weights.down
        return ty.moe(work.x, work.ids, work.topk_weights, *weights, exchange=ex, capacity=work.capacity)

    yield Step(FP8_DISPATCH, captured, lambda: dispatch(work.fp8).rows, work.has_arrived)
    yield Step(BF16_DISPATCH, captured, lambda: dispatch(work.x).rows, work.has_arrived)
    yield Step(ROUND_TRIP, captured, round_trip, work.is_weighted_echo)
    for name, variables in _LAYERS.items():
        yield Step(name, captured, layer, work.is_layer_output, uses_weights=True, variables=variables)


def _repeated(step: Step, calls: int) -> Callable[[], Any]:
    """Makes `calls` of the step, and gives the last one's result."""

    def eager() -> Any:
        for _ in range(calls - 1):
            step.run()
        return step.run()

    if not step.captured:
        return eager
    step.run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = eager()

    def replay() -> Any:
        graph.replay()
        return result

    return replay


def measure(step: Step, work: Workload) -> float | None:
    """Microseconds for one call, or None if a result is wrong. Either way every rank makes the same calls."""
    calls = SMALL_CALLS if work.tokens <= SMALL and work.x.is_cuda else 1
    if step.uses_weights:
        work.weights.make_exact()
    run, right = _repeated(step, calls), True
    for turn in range(TURNS):
        work.load(turn)
        result = run()
        right &= step.is_right is None or step.is_right(result)
    del result
    if step.uses_weights:
        work.weights.make_random()

    # The first sample, which is left out, brings the ranks together.
    ends = []
    for _ in range(1 + SAMPLES):
        run()
        if work.x.is_cuda:
            torch.cuda.synchronize()
        ends.append(time.perf_counter())
    seconds = statistics.median(end - start for start, end in itertools.pairwise(ends))
    return 1e6 * seconds / calls if right else None
