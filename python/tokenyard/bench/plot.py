"""Draws the benchmarks' results. matplotlib is optional, so each function imports it."""

import math
from pathlib import Path

from tokenyard.bench.layer_cells import Batch
from tokenyard.bench.layer_targets import by_cell
from tokenyard.bench.results import Results


def draw_exchange(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 4.5), layout="constrained")
    figure.suptitle(f"8 ranks sharing one {results.device}")
    bars, lines = figure.add_subplot(1, 2, 1), figure.add_subplot(1, 2, 2)
    compared = results.section("DeepEP V2")
    steps = list(dict.fromkeys(row["step"] for row in compared))
    for index, step in enumerate(steps):
        rows = [row for row in compared if row["step"] == step]
        places = [case + 0.27 * (index - 1) for case in range(len(rows))]
        bars.bar(places, [row["peer_us"] / row["us"] for row in rows], 0.27, label=step)
        bars.set_xticks(range(len(rows)), [f"{row['tokens']} ×\n{row['hidden']}" for row in rows])
        rows = [row for row in results.section("scaling") if row["step"] == step]
        lines.loglog([row["tokens"] for row in rows], [row["us"] for row in rows], "o-", label=step)
    bars.axhline(1, color="black", linewidth=1)
    bars.set(xlabel="tokens a rank × hidden", ylabel="speed over DeepEP V2's recorded speed")
    lines.set(xlabel="tokens a rank (hidden 7168, 256 experts, top-8)", ylabel="µs for all ranks")
    lines.legend()
    figure.savefig(path, dpi=110)


def draw_layer(results: Results, path: Path) -> None:
    """A grid for each routing, of tokenyard's speed over the best peer's. With no peer at all, over the limit's."""
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure

    rows = results.section("table")
    over = "peer_us" if any("peer_us" in row for row in rows) else "limit_us"
    cells = by_cell(row for row in rows if over in row)
    speeds = {cell: row[over] / row["us"] for cell, row in cells.items() if "us" in row}
    lines = list(dict.fromkeys(line for line, _ in cells))
    routings = dict.fromkeys(batch.routing for _, batch in cells)
    sizes = {routing: sorted({b.tokens for _, b in cells if b.routing == routing}) for routing in routings}
    widths = [len(tokens) for tokens in sizes.values()]

    figure = Figure(figsize=(max(7, 3.2 + 0.5 * sum(widths)), 1.4 + 0.3 * len(lines)), layout="constrained")
    baseline = "the best peer with the same formats" if over == "peer_us" else "an H100's limit"
    figure.suptitle(f"A whole layer on one {results.device}:\ntimes as fast as {baseline}", fontsize=11)
    grids = figure.subplots(1, len(routings), sharey=True, squeeze=False, width_ratios=widths)[0]
    for axes, (routing, tokens) in zip(grids, sizes.items(), strict=True):
        grid = [[speeds.get((line, Batch(routing, count)), math.nan) for count in tokens] for line in lines]
        # White is a tie, and the darkest colours, which would hide the figures, are left out.
        shades = [[min(max(speed, 0.55), 1.8) for speed in of_line] for of_line in grid]
        axes.imshow(shades, cmap="RdBu", norm=LogNorm(1 / 3, 3), aspect="auto")
        for y, of_line in enumerate(grid):
            for x, speed in enumerate(of_line):
                axes.text(
                    x, y, "-" if math.isnan(speed) else f"{speed:.2f}", ha="center", va="center", size=9
                )
        axes.set_xticks(range(len(tokens)), map(str, tokens))
        axes.set_yticks(range(len(lines)), ["{}, {} × {}".format(*line) for line in lines], size=9)
        axes.set_xlabel(f"tokens, {routing.replace('zipf', 'Zipf')} routing")
    grids[0].set_ylabel("model, weights × rows")
    figure.savefig(path, dpi=100)
