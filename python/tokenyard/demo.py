"""`tokenyard demo`: one layer of a real model on several ranks, which are threads of this process."""

import functools
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterable
from concurrent import futures
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from tqdm import tqdm

import tokenyard as ty
from tokenyard import _C, _reference
from tokenyard._threads import in_background, own_stream
from tokenyard.group import default_experts
from tokenyard.models import MODELS, Model

_DTYPE = torch.bfloat16
_TOLERANCE = 0.02  # For a row's relative error. Each of the four roundings to bfloat16 adds about 0.002.
_ROUNDS = 5

_T = TypeVar("_T")


@dataclass
class _Rank:
    """One rank's inputs, and what it measured."""

    experts: range
    batch: tuple[Tensor, Tensor, Tensor]  # x, the top-k ids and their weights.
    stacks: tuple[Tensor, Tensor]  # gate_up and down.
    seconds: dict[str, list[float]] = field(default_factory=dict)
    remote_tokens: int = 0
    window_bytes: int = 0


def _choose_devices(choice: str, ranks: int | None) -> list[torch.device]:
    problem = _C.why_unsupported(0) if torch.cuda.is_available() else "PyTorch sees no GPU"
    if choice == "cuda" and problem:
        raise ValueError(f"--device is cuda, but {problem}.")
    if choice == "auto" and problem:
        print(f"Using the CPU: {problem}.")
    if choice == "cpu" or problem:
        return [torch.device("cpu")] * (ranks or 4)
    gpus = torch.cuda.device_count()
    return [torch.device("cuda", rank % gpus) for rank in range(ranks or (gpus if gpus > 1 else 4))]


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]) * 1024


def _require_memory(model: Model, devices: list[torch.device], tokens: int) -> None:
    weights = 2 * model.experts * (model.gate_up_rows + model.inner) * model.hidden
    rows = len(devices) * tokens * (2 * model.top_k * (3 * model.hidden + model.inner) + 20 * model.hidden)
    for device in set(devices):
        needed, free = (weights + rows) * devices.count(device) / len(devices), _free_bytes(device)
        if needed > 0.9 * free:
            raise ValueError(
                f"this layer needs about {needed / 1e9:.1f} GB on {device}, which has {free / 1e9:.1f} GB free. "
                "Choose a smaller --model, fewer --tokens, or narrower experts with --inner."
            )


def _progress(what: str, total: int, steps: Iterable[_Rank] = ()) -> "tqdm[_Rank]":
    """A bar on a terminal, and a single line in a log."""
    if not sys.stderr.isatty():
        print(f"{what}...", file=sys.stderr, flush=True)
    return tqdm(steps, desc=what, total=total, leave=False, disable=None)


def _make_ranks(model: Model, devices: list[torch.device], tokens: int) -> list[_Rank]:
    torch.manual_seed(0)
    ranks = []
    with _progress("Making experts", model.experts) as progress:
        for rank, device in enumerate(devices):
            experts = default_experts(model.experts, rank, len(devices))
            gate_up = torch.empty(len(experts), model.gate_up_rows, model.hidden, dtype=_DTYPE, device=device)
            down = torch.empty(len(experts), model.hidden, model.inner, dtype=_DTYPE, device=device)
            for index in range(len(experts)):
                for weight in (gate_up[index], down[index]):
                    weight.copy_(torch.randn(weight.shape, device=device).mul_(weight.shape[1] ** -0.5))
                progress.update()
            scores, ids = torch.randn(tokens, model.experts, device=device).topk(model.top_k)
            x = torch.randn(tokens, model.hidden, dtype=_DTYPE, device=device)
            ranks.append(_Rank(experts, (x, ids, scores.softmax(-1)), (gate_up, down)))
    return ranks


def _run_rank(
    model: Model, member: ty.RankGroup, rank: _Rank, together: threading.Barrier, tick: Callable[[], object]
) -> Tensor:
    x = rank.batch[0]
    stream = own_stream(x.device)
    exchange = ty.Exchange(
        member,
        num_experts=model.experts,
        top_k=model.top_k,
        hidden=model.hidden,
        max_tokens=len(x),
        device=x.device,
    )
    experts = functools.partial(ty.experts, activation=model.activation)
    layer = functools.partial(ty.moe, exchange=exchange, activation=model.activation)

    def timed(name: str, step: Callable[..., _T], *args: Any, **options: Any) -> _T:
        together.wait()
        start = time.perf_counter()
        result = step(*args, **options)
        exchange.check()
        rank.seconds.setdefault(name, []).append(time.perf_counter() - start)
        return result

    def three_steps() -> ty.Route:
        got = timed("dispatch", exchange.dispatch, *rank.batch)
        y = timed("experts", experts, got.rows, *rank.stacks, got.route.groups)
        timed("combine", exchange.combine, y, got.route, weights=got.weights)
        return got.route

    with stream, exchange:
        for _ in range(_ROUNDS):
            route = three_steps()
            out = timed("moe, in one call", layer, *rank.batch, *rank.stacks)
            tick()
        together.wait()
        rank.remote_tokens, rank.window_bytes = int(route.remote_tokens), exchange.window_bytes
    return out


def _run_ranks(model: Model, ranks: list[_Rank]) -> list[Tensor]:
    together = threading.Barrier(len(ranks))
    with _progress("Running the layer", _ROUNDS * len(ranks)) as progress:
        running = [
            in_background(functools.partial(_run_rank, model, member, rank, together, progress.update))
            for member, rank in zip(ty.local_group(len(ranks)), ranks, strict=True)
        ]
        first, _ = futures.wait(running, return_when=futures.FIRST_EXCEPTION)
        if any(finished.exception() for finished in first):
            together.abort()
        futures.wait(running)
    for finished in first:
        finished.result()
    return [finished.result() for finished in running]


def _worst_error(model: Model, ranks: list[_Rank], outs: list[Tensor]) -> float:
    home = outs[0].device
    batches = zip(*(rank.batch for rank in ranks), strict=True)
    x, ids, weights = (torch.cat([one.to(home) for one in of_ranks]) for of_ranks in batches)
    expected = torch.zeros(x.shape, device=home)
    for rank in _progress("Checking against plain PyTorch", len(ranks), ranks):
        on = rank.batch[0].device
        batch = x.to(on).float(), ids.to(on), weights.to(on)
        part = _reference.moe(*batch, *rank.stacks, activation=model.activation, expert_ids=rank.experts)
        expected += part.to(home)
    return _reference.worst_row_error(torch.cat([out.to(home) for out in outs]), expected)


def _print_measurements(model: Model, ranks: list[_Rank]) -> None:
    print(f"\nTime for all ranks to finish, Python included (median of {_ROUNDS} rounds)")
    for step in ranks[0].seconds:
        slowest = map(max, zip(*(rank.seconds[step] for rank in ranks), strict=True))
        print(f"  {step:<18}{statistics.median(slowest) * 1e3:10.2f} ms")
    crossed = sum(rank.remote_tokens for rank in ranks)
    megabytes = crossed * model.hidden * _DTYPE.itemsize / 1e6
    print(f"\nBytes moved between ranks: {megabytes:,.1f} MB each way ({crossed:,} rows)")
    print(f"Shared memory: {ranks[0].window_bytes / 2**20:,.1f} MiB a rank")


def run(name: str, num_ranks: int | None, tokens: int | None, device: str, inner: int | None) -> bool:
    """Runs the demo, and returns whether the result was right."""
    model = MODELS[name]._replace(inner=inner or MODELS[name].inner)
    if num_ranks:
        ty.local_group(num_ranks)  # Refuses too many before anything is allocated.
    devices = _choose_devices(device, num_ranks)
    on_gpu = devices[0].type == "cuda"
    tokens = tokens or (4096 if on_gpu else 64)
    _require_memory(model, devices, tokens)
    where = f"{len(set(devices))} × {torch.cuda.get_device_name(devices[0])}" if on_gpu else "the CPU"
    print(
        f"{name}: {model.experts} experts, top-{model.top_k}, hidden {model.hidden}, inner {model.inner}, "
        f"{model.activation.kind}, bfloat16, random weights"
    )
    print(f"{len(devices)} ranks on {where}, {tokens} tokens each", flush=True)

    ranks = _make_ranks(model, devices, tokens)
    for gpu in set(devices) if on_gpu else ():
        torch.cuda.synchronize(gpu)
    error = _worst_error(model, ranks, _run_ranks(model, ranks))
    _print_measurements(model, ranks)
    passed = error < _TOLERANCE
    verdict = "OK" if passed else "WRONG"
    print(
        f"Error against plain PyTorch in float32, worst row: {error:.1e} (limit {_TOLERANCE:.0e}): {verdict}"
    )
    return passed
