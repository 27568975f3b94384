"""The round trip of the link between a GPU and pinned host memory."""

import functools

import torch
import triton
import triton.language as tl

from tokenyard.bench.measure import time_in_turns

_LOADS = 1000
_LINE = 16  # Entries in a cache line.


@triton.jit  # type: ignore[untyped-decorator]
def _follow(chain: tl.tensor, end: tl.tensor, loads: tl.tensor) -> None:
    """Each load gives the index of the next, and acquires at system scope, as a wait for a flag does."""
    index = tl.zeros((), tl.int64)
    for _ in range(loads):
        index = tl.inline_asm_elementwise(
            "ld.acquire.sys.global.b64 $0, [$1];", "=l,l", [chain + index], tl.int64, is_pure=False, pack=1
        )
    tl.store(end, index)


def round_trip_us() -> float:
    """What a load from pinned host memory takes, in a long chain of them. None waits behind another."""
    chain = ((torch.arange(64 * _LINE) + _LINE) % (64 * _LINE)).pin_memory()
    end = torch.zeros(1, dtype=torch.int64, device="cuda")
    works = {
        name: functools.partial(_follow[(1,)], chain, end, loads, num_warps=1)
        for name, loads in (("short", _LOADS), ("long", 2 * _LOADS))
    }
    times = time_in_turns(works, flush=False, in_order=True)
    if end.item() != 2 * _LOADS * _LINE % len(chain):
        raise SystemExit("The chain of loads from host memory ended in the wrong place.")
    return (times["long"] - times["short"]) / _LOADS
