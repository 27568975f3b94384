"""The targets of the table of whole layers. Each is judged by its worst cell, among those that were measured."""

import itertools
import statistics
from collections.abc import Iterable

from tokenyard.bench.layer_cells import MAIN_LINES, MAIN_TOKENS, Batch, Line
from tokenyard.bench.results import Results, Row

Cell = tuple[Line, Batch]
Ratios = dict[Cell, float]

MAIN_CELLS = [(line, Batch("uniform", tokens)) for line in MAIN_LINES for tokens in MAIN_TOKENS]

# The format that weights of each other format should keep up with.
_YARDSTICKS = {
    **dict.fromkeys(("fp8", "fp8_row", "mxfp8"), "fp8_block"),
    **dict.fromkeys(("nvfp4", "int4_g32", "int4_g64", "int4_g128", "int4_g128_zp"), "mxfp4"),
}


def by_cell(rows: Iterable[Row]) -> dict[Cell, Row]:
    return {(Line(r["model"], r["weights"], r["rows"]), Batch(r["routing"], r["tokens"])): r for r in rows}


def _judge_worst(results: Results, what: str, ratios: Ratios, **bound: float) -> None:
    if not ratios:
        print(f"Not judged, for want of cells: {what}")
        return
    line, batch = worst = (min if "at_least" in bound else max)(ratios, key=ratios.__getitem__)
    where = f"{line.model}, {line.weights} × {line.rows}, {batch.tokens} tokens, {batch.routing}"
    results.judge(what, ratios[worst], where=f"worst of {len(ratios)}: {where}", **bound)


def _against_peers(results: Results, cells: dict[Cell, Row]) -> None:
    compared = {cell: row for cell, row in cells.items() if "peer_us" in row}
    if len(compared) < len(cells):
        print(f"{len(cells) - len(compared)} of {len(cells)} cells had no peer to compare with.")
    groups: dict[str, Ratios] = {"main table": {}, "INT4": {}, "FP8 by row": {}, "other cells": {}}
    for cell, row in compared.items():
        if row["weights"].startswith("int4"):
            group = "INT4"
        elif row["weights"] == "fp8_row":
            group = "FP8 by row"
        else:
            group = "main table" if cell in MAIN_CELLS else "other cells"
        groups[group][cell] = row["peer_us"] / row["us"]
    for group, speeds in groups.items():
        _judge_worst(results, f"{group}: × the best peer", speeds, at_least=1.0)
    main, what = groups["main table"], "main table, mean: × the best peer"
    if len(main) == len(MAIN_CELLS):
        results.judge(what, statistics.geometric_mean(main.values()), at_least=1.15)
    else:
        print(f"Not judged, with {len(main)} of its {len(MAIN_CELLS)} cells: {what}")
    errors = {cell: row["error"] / row["peer_error"] for cell, row in compared.items()}
    _judge_worst(results, "error: × the best peer's", errors, at_most=1.1)


def _against_formats(cells: dict[Cell, Row]) -> Ratios:
    """Each format's speed over its yardstick's. Block FP8 has its own rows, and MXFP4 takes the cell's."""
    speeds = {}
    for (line, batch), row in cells.items():
        if weights := _YARDSTICKS.get(line.weights):
            yardstick = Line(line.model, weights, "fp8" if weights == "fp8_block" else line.rows)
            if (yardstick, batch) in cells:
                speeds[line, batch] = cells[yardstick, batch]["us"] / row["us"]
    return speeds


def _growth(cells: dict[Cell, Row], figure: str, from_tokens: int = 1) -> Ratios:
    """A figure for each token, over the same in any batch of the line that is at least 8 times smaller."""
    growth: Ratios = {}
    for (line, small), (other, large) in itertools.permutations(cells, 2):
        alike = line == other and small.routing == large.routing
        if alike and 8 * from_tokens <= 8 * small.tokens <= large.tokens and cells[line, small][figure]:
            ratio = cells[line, large][figure] / large.tokens / (cells[line, small][figure] / small.tokens)
            growth[line, large] = max(ratio, growth.get((line, large), 0))
    return growth


def judge(results: Results) -> None:
    rows = results.section("table")
    cells = by_cell(row for row in rows if "us" in row)
    print()
    results.judge("cells that tokenyard refused or got wrong", len(rows) - len(cells), at_most=0)
    _against_peers(results, cells)
    _judge_worst(results, "any format: × block FP8 or MXFP4", _against_formats(cells), at_least=0.85)
    _judge_worst(results, "time a token: × a smaller batch's", _growth(cells, "us"), at_most=1.0)
    # Decoding has kernels of its own, with less scratch.
    scratch = _growth(cells, "scratch_mib", from_tokens=512)
    _judge_worst(results, "scratch a token: × a smaller batch's", scratch, at_most=1.02)
