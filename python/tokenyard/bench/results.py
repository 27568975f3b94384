"""What a benchmark measured, and how that compares with its targets."""

import json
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
            print(
                f"{target['what']:<60}{target['value']:8.3f}  {bound:<14} {'met' if target['met'] else 'MISSED'}"
            )

    def write(self, path: Path) -> None:
        path.write_text(json.dumps({"version": 1, **asdict(self)}, indent=1))

    @property
    def all_met(self) -> bool:
        return all(target["met"] for target in self.targets)


def report(
    name: str,
    output: Path,
    measure: Callable[[Results], None],
    draw: Callable[[Results, Path], None] | None = None,
) -> bool:
    """Runs a benchmark, writes its JSON and any plot to `output`, and returns whether it met all its targets."""
    output.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    results = Results(torch.cuda.get_device_name(), copy_speed())
    print(
        f"{results.device}, device copy {results.copy_gb_per_s:.0f} GB/s. Times are in µs, and means are geometric."
    )
    measure(results)
    results.print_targets()
    results.write(output / f"{name}.json")
    if draw is not None:
        draw(results, output / f"{name}.png")
    print(f"\nWrote {output / name}.json{' and .png' if draw else ''}.")
    return results.all_met
