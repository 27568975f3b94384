"""What a benchmark measured, and how that compares with its targets."""

import functools
import json
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from tokenyard.bench.measure import copy_speed


@dataclass
class Results:
    device: str
    copy_gb_per_s: float
    times: list[dict[str, Any]] = field(default_factory=list)
    targets: list[dict[str, Any]] = field(default_factory=list)

    def section(self, name: str) -> list[dict[str, Any]]:
        return [row for row in self.times if row["section"] == name]

    def judge(
        self, what: str, value: float, *, at_least: float | None = None, at_most: float | None = None
    ) -> None:
        met = (at_least is None or value >= at_least) and (at_most is None or value <= at_most)
        self.targets.append(
            {"what": what, "value": value, "at_least": at_least, "at_most": at_most, "met": met}
        )

    def print_targets(self) -> None:
        print()
        for target in self.targets:
            bound = f"at least {target['at_least']}" if target["at_least"] else f"at most {target['at_most']}"
            verdict = "met" if target["met"] else "MISSED"
            print(f"{target['what']:<60}{target['value']:8.3f}  {bound:<14} {verdict}")

    def write(self, path: Path) -> None:
        path.write_text(json.dumps({"version": 1, **asdict(self)}, indent=1))

    @property
    def all_met(self) -> bool:
        return all(target["met"] for target in self.targets)


def cells(row: dict[str, Any], *names: str) -> str:
    """Some of a row's numbers, as columns of a table."""
    return "".join(f"{row.get(name, math.nan):12.1f}" for name in names)


def benchmark(
    name: str, draw: Callable[[Results, Path], None] | None = None
) -> Callable[[Callable[[Results], None]], Callable[[Path], bool]]:
    """Turns a function that fills in `Results` into a subcommand.

    That takes a folder, writes the JSON and any plot to it, and returns whether all the targets were met.
    """

    def run(measure: Callable[[Results], None], output: Path) -> bool:
        output.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(0)
        results = Results(torch.cuda.get_device_name(), copy_speed())
        card = f"{results.device}, device copy {results.copy_gb_per_s:.0f} GB/s"
        print(f"{card}. Times are in µs, and means are geometric.")
        measure(results)
        results.print_targets()
        results.write(output / f"{name}.json")
        if draw is not None:
            draw(results, output / f"{name}.png")
        print(f"\nWrote {output / name}.json{' and .png' if draw else ''}.")
        return results.all_met

    return lambda measure: functools.partial(run, measure)
