"""`tokenyard report`: adds up the ranks' saved stats, and draws the load and who waits for whom."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tokenyard.stats import Stats

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_RANKS = 1024


@dataclass(frozen=True)
class Totals:
    """The sums of the files' counters. A rank with no file has NaN."""

    by_expert: NDArray[np.float64]
    by_rank: NDArray[np.float64]
    waited: NDArray[np.float64]  # [rank, peer]
    moved: NDArray[np.float64]


def add_up(paths: list[Path]) -> Totals:
    """Several files of one rank, as from several layers or spans of time, add up."""
    files = [Stats.load(path) for path in paths]
    experts, ranks = len(files[0].rows), len(files[0].bytes_read)
    if ranks > _MOST_RANKS:
        raise ValueError(f"{paths[0]} has {ranks} ranks, but an exchange has at most {_MOST_RANKS}.")
    totals = Totals(np.zeros(experts), np.zeros(ranks), np.zeros((ranks, ranks)), np.zeros((ranks, ranks)))
    for path, stats in zip(paths, files, strict=True):
        if (len(stats.rows), len(stats.bytes_read)) != (experts, ranks):
            raise ValueError(
                f"{path} has {len(stats.rows)} experts and {len(stats.bytes_read)} ranks, but {paths[0]} has "
                f"{experts} and {ranks}. Give the files of one exchange."
            )
        totals.by_expert[:] += np.array(stats.rows, float)
        totals.by_rank[stats.rank] += float(sum(stats.rows))
        totals.waited[stats.rank] += np.array(stats.seconds_waited, float)
        totals.moved[stats.rank] += np.array(stats.bytes_read, float) + np.array(stats.bytes_written, float)
    absent = sorted(set(range(ranks)) - {stats.rank for stats in files})
    for table in (totals.by_rank, totals.waited, totals.moved):
        table[absent] = np.nan
    return totals


def summarise(totals: Totals) -> list[str]:
    lines = []
    for what, loads in (("expert", totals.by_expert), ("rank", totals.by_rank)):
        if np.nansum(loads):
            busiest, share = np.nanargmax(loads), np.nanmax(loads) / np.nanmean(loads)
            lines.append(f"The busiest {what} is {busiest}, with {share:.2f} times the mean load.")
    if (awaited := np.nansum(totals.waited, 0)).any():
        rank, seconds = awaited.argmax(), awaited.max()
        lines.append(f"The others waited longest for rank {rank}: {seconds:.3g} s between them.")
    if absent := np.flatnonzero(np.isnan(totals.by_rank)).tolist():
        some = f"{len(absent)} of the {len(totals.by_rank)} ranks"
        lines.append(f"There is no file for {some}, starting with rank {absent[0]}.")
    return lines or ["Nothing was counted."]


def _draw_loads(axes: "Axes", loads: NDArray[np.float64], what: str) -> None:
    axes.stairs(np.nan_to_num(loads), np.arange(len(loads) + 1) - 0.5, fill=True)
    axes.axhline(float(np.nanmean(loads)), color="black", linestyle="--", linewidth=1, label="mean")
    axes.set(title=f"Load per {what}", xlabel=what, ylabel="rows")
    axes.locator_params("x", integer=True, min_n_ticks=1)
    axes.legend(loc="upper right")


def _draw_pairs(axes: "Axes", table: NDArray[np.float64], title: str, peer: str, unit: str) -> None:
    image = axes.imshow(table, cmap="Oranges", vmin=0, vmax=np.nanmax(table) or 1, interpolation="nearest")
    axes.figure.colorbar(image, label=unit)
    axes.set(title=title, xlabel=peer, ylabel="rank", facecolor="lightgrey")
    axes.locator_params(integer=True, min_n_ticks=1)


def run(paths: list[Path], output: Path) -> None:
    from matplotlib.figure import Figure

    totals = add_up(paths)
    lines = summarise(totals)
    figure = Figure(figsize=(11, 8.5), layout="constrained")
    figure.suptitle("\n".join(lines))
    (experts, ranks), (waited, moved) = figure.subplots(2, 2)
    _draw_loads(experts, totals.by_expert, "expert")
    _draw_loads(ranks, totals.by_rank, "rank")
    _draw_pairs(waited, totals.waited, "Who waits for whom", "waited for", "seconds")
    _draw_pairs(moved, totals.moved / 1e6, "Bytes read and written", "peer", "MB")
    output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output, format=output.suffix[1:] or "png")
    print(*lines, f"Wrote {output}", sep="\n")
