"""Draws the exchange benchmark's results."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def draw(device: str, times: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(12, 4.5), layout="constrained")
    figure.suptitle(f"8 ranks sharing one {device}")
    bars, lines = figure.add_subplot(1, 2, 1), figure.add_subplot(1, 2, 2)
    compared = [row for row in times if row["section"] == "DeepEP V2"]
    steps = list(dict.fromkeys(row["step"] for row in compared))
    for index, step in enumerate(steps):
        rows = [row for row in compared if row["step"] == step]
        places = [case + 0.27 * (index - 1) for case in range(len(rows))]
        bars.bar(places, [row["peer_us"] / row["us"] for row in rows], 0.27, label=step)
        bars.set_xticks(range(len(rows)), [f"{row['tokens']} ×\n{row['hidden']}" for row in rows])
        rows = [row for row in times if row["section"] == "scaling" and row["step"] == step]
        lines.loglog([row["tokens"] for row in rows], [row["us"] for row in rows], "o-", label=step)
    bars.axhline(1, color="black", linewidth=1)
    bars.set(xlabel="tokens a rank × hidden", ylabel="speed over DeepEP V2's recorded speed")
    lines.set(xlabel="tokens a rank (hidden 7168, 256 experts, top-8)", ylabel="µs for all ranks")
    lines.legend()
    figure.savefig(path, dpi=110)
