"""The same steps through an installed DeepEP, with its own defaults."""

import contextlib
import importlib
import importlib.util
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor

from tokenyard import compat
from tokenyard.doctor.steps import BF16_DISPATCH, FP8_DISPATCH, ROUND_TRIP, SMALL, Step, modes
from tokenyard.doctor.workload import Workload


def why_absent() -> str | None:
    found = importlib.util.find_spec("deep_ep")
    if found is None or found.origin is None:
        return "it is not installed"
    if compat.is_stand_in("deep_ep"):
        return "the deep_ep on the path is tokenyard's stand-in"
    return None


def _v2(kind: Any, group: dist.ProcessGroup, work: Workload) -> tuple[Any, list[Step]]:
    """With a row for each slot, as tokenyard gives. Its combine leaves the weights to the caller."""
    sizes = {"num_max_tokens_per_rank": work.tokens}
    buffer = kind(
        group, **sizes, hidden=work.shape.hidden, num_topk=work.shape.top_k, explicitly_destroy=True
    )

    def steps(captured: bool) -> Iterator[Step]:
        def dispatch(x: Any) -> Any:
            routing = {
                "topk_idx": work.ids,
                "topk_weights": work.topk_weights,
                "num_experts": work.shape.experts,
            }
            return buffer.dispatch(x, **routing, **sizes, do_expand=True, do_cpu_sync=not captured)

        def round_trip() -> Any:
            rows, _, _, handle, _ = dispatch(work.x)
            return buffer.combine(rows, handle=handle)[0]

        yield Step(FP8_DISPATCH, captured, lambda: dispatch((work.fp8.data, work.fp8.scales)), None)
        yield Step(BF16_DISPATCH, captured, lambda: dispatch(work.x), None)
        yield Step(ROUND_TRIP, captured, round_trip, lambda out: work.is_echo(out, work.shape.top_k))

    # In a graph it allocates for the worst case, which for a large call may not fit.
    return buffer, [step for mode in modes(work) if not mode or work.tokens <= SMALL for step in steps(mode)]


def _v1_low_latency(kind: Any, group: dist.ProcessGroup, work: Workload) -> tuple[Any, list[Step]]:
    """Its FP8 dispatch takes BF16 tokens, and quantises them."""
    experts, size = work.shape.experts, group.size()
    room = kind.get_low_latency_rdma_size_hint(work.tokens, work.shape.hidden, size, experts)
    buffer = kind(
        group, 0, room, low_latency_mode=True, num_qps_per_rank=experts // size, explicitly_destroy=True
    )

    def dispatch(use_fp8: bool) -> Any:
        return buffer.low_latency_dispatch(work.x, work.ids, work.tokens, experts, use_fp8=use_fp8)

    def round_trip() -> Any:
        rows, _, handle, _, _ = dispatch(False)
        return buffer.low_latency_combine(rows, work.ids, work.topk_weights, handle)[0]

    return buffer, [
        step
        for captured in modes(work)
        for step in (
            Step(FP8_DISPATCH, captured, lambda: dispatch(True), None),
            Step(BF16_DISPATCH, captured, lambda: dispatch(False), None),
            Step(ROUND_TRIP, captured, round_trip, work.is_weighted_echo),
        )
    ]


def _v1_normal(kind: Any, group: dist.ProcessGroup, work: Workload) -> tuple[Any, list[Step]]:
    """It gives one row for each token and rank, which is less work than a row for each slot."""
    experts, size, row_bytes = work.shape.experts, group.size(), 2 * work.shape.hidden
    configs = kind.get_dispatch_config(size), kind.get_combine_config(size)
    nvlink = max(config.get_nvl_buffer_size_hint(row_bytes, size) for config in configs)
    rdma = max(config.get_rdma_buffer_size_hint(row_bytes, size) for config in configs)
    buffer = kind(group, nvlink, rdma, explicitly_destroy=True)

    def dispatch(x: Any) -> Any:
        names = "num_tokens_per_rank", "num_tokens_per_rdma_rank", "num_tokens_per_expert", "is_token_in_rank"
        layout = dict(zip(names, buffer.get_dispatch_layout(work.ids, experts), strict=False))
        return buffer.dispatch(x, topk_idx=work.ids, topk_weights=work.topk_weights, **layout)

    def round_trip() -> Any:
        rows, _, _, _, handle, _ = dispatch(work.x)
        return buffer.combine(rows, handle)[0]

    def is_right(out: Tensor) -> bool:
        ranks = (work.ids // (experts // size)).sort().values
        return work.is_echo(out, 1 + ranks.diff().count_nonzero(1)[:, None])

    return buffer, [
        Step(FP8_DISPATCH, False, lambda: dispatch((work.fp8.data, work.fp8.scales)), None),
        Step(BF16_DISPATCH, False, lambda: dispatch(work.x), None),
        Step(ROUND_TRIP, False, round_trip, is_right),
    ]


@contextlib.contextmanager
def opened(group: dist.ProcessGroup, work: Workload) -> Iterator[tuple[str, list[Step]]]:
    """Which DeepEP this is, and its steps."""
    deep_ep: Any = importlib.import_module("deep_ep")
    if kind := getattr(deep_ep, "EPBuffer", None) or getattr(deep_ep, "ElasticBuffer", None):
        buffer, steps = _v2(kind, group, work)
    else:
        buffer, steps = (_v1_low_latency if work.tokens <= SMALL else _v1_normal)(deep_ep.Buffer, group, work)
    yield f"Version {getattr(deep_ep, '__version__', '1')}, through its {type(buffer).__name__}.", steps
    # Not after a failure, since it waits for the other ranks.
    buffer.destroy()
