"""Compares whole engines' results with each other's, and their layers with float64."""

import itertools
import math
import statistics
from typing import Any, NamedTuple

from tokenyard.bench.results import Results, Row

OURS = "tokenyard"
_Greedy = list[list[list[tuple[int, float]]]]


class Outputs(NamedTuple):
    """What the functions of vllm_process.py give, for one engine."""

    layer_errors: list[list[float]]
    last_errors: list[float]
    forced: dict[str, list[float]]
    greedy: _Greedy


def _distance(a: list[float], b: list[float]) -> float:
    return math.dist(a, b) / math.sqrt(len(a))


def _partings(a: _Greedy, b: _Greedy) -> dict[str, Any]:
    """Where greedy tokens first differ: the step, and by how much `a` preferred its token to that of `b`."""
    steps, margins = [], []
    for one, other in zip(a, b, strict=True):
        for step, (mine, theirs) in enumerate(zip(one, other, strict=True)):
            if mine[0][0] != theirs[0][0]:
                steps.append(step + 1)
                # A token that is not listed is at least as far behind as the last that is.
                margins.append(mine[0][1] - dict(mine).get(theirs[0][0], mine[-1][1]))
                break
    if not steps:
        return {"parted": 0}
    return {"parted": len(steps), "first_step": min(steps), "median_margin": statistics.median(margins)}


def _compare_layers(results: Results, case: str, outputs: dict[str, Outputs]) -> None:
    errors = {name: list(itertools.chain(*o.layer_errors)) for name, o in outputs.items() if o.layer_errors}
    for name, found in errors.items():
        row = {
            "case": case,
            "back_end": name,
            "mean_error": statistics.mean(found),
            "worst_error": max(found),
        }
        results.times.append({"section": "layers", **row})
    ours = errors.pop(OURS)
    if errors:
        ratios = [mine / min(peers) for mine, *peers in zip(ours, *errors.values(), strict=True)]
        # A NaN must not pass for a small error.
        worst = math.inf if any(map(math.isnan, ratios)) else max(ratios)
        results.judge("a layer's error over the closest peer's, worst", worst, at_most=1.1, where=case)


def compare(results: Results, case: str, outputs: dict[str, Outputs]) -> None:
    """`outputs` are by back end, with tokenyard's first. The next is the stock engine that it is judged against."""
    _compare_layers(results, case, outputs)
    rows: list[Row] = []
    for (name, a), (other, b) in itertools.combinations(outputs.items(), 2):
        distances = {step: _distance(a.forced[step], b.forced[step]) for step in a.forced}
        if a.last_errors and b.last_errors:
            distances["layer"] = _distance(a.last_errors, b.last_errors)
        pair = {"section": "tokens", "case": case, "back_end": name, "against": other}
        rows.append(pair | distances | _partings(b.greedy, a.greedy))
    results.times += rows
    stock = [row for row in rows if row["back_end"] != OURS]
    for step in outputs[OURS].forced if stock else ():
        spread = max(row[step] for row in stock)
        ratio = rows[0][step] / spread if spread else math.inf
        results.judge(f"log-probabilities' difference over stock's own, {step}", ratio, at_most=1, where=case)
