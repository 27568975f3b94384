"""How the benchmarks time work on the GPU, and check its results."""

import importlib
import statistics
import sys
from collections.abc import Callable, Mapping
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from tokenyard import compat
from tokenyard._reference import worst_row_error

Work = Callable[[], object]
ErrorMeasure = Callable[[Tensor, Tensor], float]

_WARM_UP, ROUNDS = 3, 25


def capture(work: Work, stream: torch.cuda.Stream | None = None) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        work()
    return graph


def time_in_turns(
    works: Mapping[str, Work], *, flush: bool, in_order: bool = False, rounds: int = ROUNDS
) -> dict[str, float]:
    """Median microseconds of each on the GPU. They take turns, so all meet the same clocks.

    The order rotates from round to round, unless each needs the one before it: `in_order`.
    """
    larger_than_l2 = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    names = list(works)
    events: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in names}
    for turn in range(_WARM_UP + rounds):
        first = 0 if in_order else turn % len(names)
        for name in names[first:] + names[:first]:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            # Either keeps the GPU busy while the host queues the work.
            larger_than_l2.zero_() if flush else torch.cuda._sleep(4_000_000)
            start.record()
            works[name]()
            end.record()
            events[name].append((start, end))
    torch.cuda.synchronize()
    return {n: 1e3 * statistics.median(a.elapsed_time(b) for a, b in events[n][_WARM_UP:]) for n in names}


def time_on_gpu(candidates: Mapping[str, Work]) -> dict[str, float]:
    """Median microseconds of each candidate in a CUDA graph, with L2 flushed before each replay."""
    for work in candidates.values():
        work()
    return time_in_turns({name: capture(work).replay for name, work in candidates.items()}, flush=True)


def peak_mib(work: Work) -> float:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    work()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def copy_speed() -> float:
    """GB/s of a device copy, bytes read plus written: the ceiling of the exchange, and a check on the card."""
    source = torch.randn(1 << 28, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / time_on_gpu({"copy": lambda: torch.neg(source, out=target)})["copy"] / 1e3


def require_close(
    what: str, found: Tensor, exact: Tensor, limit: float, error_of: ErrorMeasure = worst_row_error
) -> None:
    if not (error := error_of(found, exact)) <= limit:
        raise SystemExit(
            f"{what} is wrong: its worst row is off by {error:.1e}, and the limit is {limit:.1e}."
        )


def stand_in(name: str) -> Any:
    """tokenyard's `deep_ep` or `deep_gemm`, whatever is on the path."""
    folder = str(compat.path())
    with mock.patch.object(sys, "path", [folder, *sys.path]):
        module: Any = importlib.import_module(name)
    if not compat.is_stand_in(name):
        raise SystemExit(
            f"The real {name} is already imported. Measure the stand-in in a process of its own."
        )
    return module
