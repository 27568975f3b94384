"""Draws the benchmarks' results. matplotlib is optional, so each function imports it."""

from pathlib import Path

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
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 2.9), layout="constrained")
    figure.suptitle(f"The whole layer on one {results.device}: times as fast as")
    titles = {
        "local": "transformers' grouped_mm\nQwen3-30B, BF16, one rank",
        "sharded": "DeepEP plus DeepGEMM in FP8, as recorded\nDeepSeek-V3, 8 ranks sharing the GPU",
    }
    for place, (section, title) in enumerate(titles.items(), 1):
        rows = [row for row in results.section(section) if "peer_us" in row]
        labels = [f"{row['tokens']:,} {row.get('format', '').removesuffix('_block').upper()}" for row in rows]
        axes = figure.add_subplot(1, 2, place)
        axes.bar_label(axes.barh(labels, [row["peer_us"] / row["us"] for row in rows], 0.6), fmt=" %.2f ×")
        axes.axvline(1, color="black", linewidth=1)
        axes.invert_yaxis()
        axes.set_title(title, fontsize=10)
        axes.set(xlim=(0, 3.8), ylabel="tokens a rank")
    figure.savefig(path, dpi=100)
