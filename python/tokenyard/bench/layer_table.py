"""Whole layers on one GPU, from tokens and their experts' ids to tokens, timed in turns with the peers.

A cell's row in the JSON has tokenyard's figures and the best peer's. Under `runs` it has everyone's `us` and `error`.
Whoever could not run the cell, or got it wrong, has a `failure` there, and is never the best peer.
"""

import functools
import gc
import importlib.metadata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

import tokenyard as ty
from tokenyard import _reference
from tokenyard.bench import layer_targets
from tokenyard.bench.gemm_inputs import random_bf16
from tokenyard.bench.layer_cells import LAYERS, Batch, Line, Selection, limit_us, route
from tokenyard.bench.layer_inputs import Experts, Tokens, random_layer, sample
from tokenyard.bench.measure import ROUNDS, Work, capture, peak_mib, time_in_turns
from tokenyard.bench.peers import PEERS, why_not
from tokenyard.bench.results import Results, Row, print_table

OURS = "tokenyard"

Call = Callable[[], Tensor]
Run = dict[str, Any]


@functools.cache
def _stream() -> torch.cuda.Stream:
    """For the first calls and the captures, so that what a peer sets up once a stream stays out of its graphs."""
    return torch.cuda.Stream()


def _reason(error: Exception) -> str:
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0]}"


def check(found: Tensor, exact: Tensor, rows: str) -> Run:
    """The relative error of all of `found`, and a failure if any row is further off than rounding explains."""
    run: Run = {"error": float((found.double() - exact).norm() / exact.norm())}
    if not _reference.worst_row_error(found, exact) <= (0.02 if rows == "bf16" else 0.1):
        run["failure"] = "WRONG result"
    return run


def best_peer(runs: dict[str, Run]) -> str | None:
    right = [name for name, run in runs.items() if name != OURS and "failure" not in run]
    return min(right, key=lambda name: runs[name]["us"], default=None)


def summary(runs: dict[str, Run]) -> Row:
    """The figures that the targets are about."""
    row = {} if "failure" in runs[OURS] else dict(runs[OURS])
    if (best := best_peer(runs)) is not None:
        row |= {"peer_us": runs[best]["us"], "peer_error": runs[best]["error"]}
    return row | {"runs": runs}


class Layers:
    """One line's layer, in tokenyard and in each of `peers`."""

    def __init__(self, line: Line, experts: Experts, peers: Iterable[str]) -> None:
        self.line, self.experts = line, experts
        self._format = None if line.rows == "bf16" else line.rows
        # As an engine would at load, and as the peers do.
        self._weights = [ty.repack(w, self._format) for w in (experts.gate_up, experts.down)]
        self.binders: dict[str, Callable[[Tokens], Call]] = {OURS: self._ours}
        self.failures: dict[str, str] = {}
        for name in peers:
            if reason := why_not(PEERS[name], line.weights, line.rows):
                self.failures[name] = reason
                continue
            try:
                from tokenyard.bench.vllm_layer import Layer

                self.binders[name] = Layer(PEERS[name], experts, line.rows).bind
            except Exception as error:  # A peer may refuse with any kind.
                self.failures[name] = _reason(error)

    def _ours(self, tokens: Tokens) -> Call:
        options: dict[str, Any] = self.experts.options | {
            "format": self._format,
            "out": torch.full_like(tokens.x, torch.nan),
        }
        return functools.partial(ty.moe, *tokens, *self._weights, **options)

    def measure(self, batches: Sequence[Batch], rounds: int = ROUNDS) -> list[Row]:
        model = self.experts.model
        inputs = [
            Tokens(random_bf16(batch.tokens, model.hidden), *(t.cuda() for t in route(model, batch)))
            for batch in batches
        ]
        rows = []
        for batch, tokens, exact in zip(batches, inputs, self.experts.exact(inputs), strict=True):
            limit = limit_us(self.line, tokens.ids, self.experts.expert_bytes)
            cell = {"section": "table", **self.line._asdict(), **batch._asdict(), "limit_us": limit}
            torch.cuda.synchronize()
            with torch.cuda.stream(_stream()):
                rows.append(cell | summary(self._runs(tokens, exact, rounds)))
        return rows

    def _runs(self, tokens: Tokens, exact: Tensor, rounds: int) -> dict[str, Run]:
        runs: dict[str, Run] = {name: {} for name in self.binders}
        # All are called before any is captured, since a call may move the workspace that the peers share.
        calls: dict[str, Call] = {}
        for name, bind in self.binders.items():
            try:
                call = bind(tokens)
                call()
                calls[name] = call
            except Exception as error:
                runs[name]["failure"] = _reason(error)
        replays: dict[str, Work] = {}
        for name, call in calls.items():
            try:
                replays[name], out = _captured(call)
            except Exception as error:
                runs[name]["failure"] = _reason(error)
            else:
                out.fill_(torch.nan)
                replays[name]()
                runs[name] |= check(sample(out), exact, self.line.rows)
        if replays:
            for name, us in time_in_turns(replays, flush=True, rounds=rounds).items():
                runs[name]["us"] = us
        if OURS in replays:
            runs[OURS]["scratch_mib"] = peak_mib(calls[OURS])
        return runs | {name: {"failure": reason} for name, reason in self.failures.items()}


def _captured(call: Call) -> tuple[Work, Tensor]:
    """A replay of `call`, and the tensor that it writes."""
    outs: list[Tensor] = []
    return capture(lambda: outs.append(call()), _stream()).replay, outs[0]


def _time_and_error(run: Run) -> str:
    if "us" not in run:
        return "-"
    return f"{run['us']:.{1 if run['us'] < 1000 else 0}f} ({run['error']:.2%}){' WRONG' * ('failure' in run)}"


def print_line(rows: Sequence[Row]) -> None:
    """The cells of one line, and under them every failure."""
    names = [name for name in rows[0]["runs"] if name == OURS or any("us" in r["runs"][name] for r in rows)]
    shown = []
    for row in rows:
        cell = {"routing": row["routing"], "tokens": row["tokens"], "limit": row["limit_us"]}
        cell |= {name: _time_and_error(row["runs"][name]) for name in names}
        if "us" in row and "peer_us" in row:
            cell |= {"best peer": best_peer(row["runs"]), "speedup": f"{row['peer_us'] / row['us']:.2f}"}
        shown.append(cell)
    print_table("{model}, {weights} weights × {rows} rows: µs (error).".format(**rows[0]), shown)
    failed: dict[str, list[str]] = defaultdict(list)
    for name in rows[0]["runs"]:
        reasons = [row["runs"][name].get("failure") for row in rows]
        for reason in dict.fromkeys(filter(None, reasons)):
            tokens = sorted({row["tokens"] for row, r in zip(rows, reasons, strict=True) if r == reason})
            failed[reason].append(name if set(reasons) == {reason} else f"{name} at {tokens} tokens")
    for reason, who in failed.items():
        print(f"  {', '.join(who)}: {reason}", flush=True)


def peer_versions() -> dict[str, str]:
    versions = {}
    for package in ("vllm", "humming-kernels", "deep_gemm", "flashinfer-python", "triton"):
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    return versions


@torch.no_grad()
def measure(results: Results, selection: Selection) -> None:
    print("\nWhole layers on one GPU. Errors are against float64, and limits are an H100's.")
    results.versions |= peer_versions()
    experts = functools.lru_cache(maxsize=1)(random_layer)
    for line in selection.lines:
        rows = Layers(line, experts(LAYERS[line.model], line.weights), selection.peers).measure(
            selection.batches
        )
        results.times += rows
        print_line(rows)
        gc.collect()  # The layers refer to themselves, and each holds a copy of the weights.
    layer_targets.judge(results)
