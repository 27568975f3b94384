"""What a benchmark measured, and how that compares with its targets."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

Row = dict[str, Any]  # One case and its measurements, as the JSON has them.


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1000 else f"{value:.0f}"
    return "" if value is None else str(value)


def print_table(title: str, rows: Iterable[Row]) -> None:
    """A column for each key of `rows` but their section, and one for the speedup if they have a baseline."""
    rows = [row | {"speedup": row["peer_us"] / row["us"]} if row.get("peer_us") else row for row in rows]
    names = list(dict.fromkeys(name for row in rows for name in row if name != "section"))
    lines = [names, *([_cell(row.get(name)) for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print(f"\n{title}")
    for line in lines:
        print(*map(str.rjust, line, widths), sep="  ", flush=True)


@dataclass
class Results:
    device: str
    copy_gb_per_s: float
    times: list[Row] = field(default_factory=list)
    targets: list[dict[str, Any]] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)  # Of the peers' packages.

    def section(self, name: str) -> list[Row]:
        return [row for row in self.times if row["section"] == name]

    def judge(
        self,
        what: str,
        value: float,
        *,
        at_least: float | None = None,
        at_most: float | None = None,
        where: object = "",
    ) -> None:
        met = (at_least is None or value >= at_least) and (at_most is None or value <= at_most)
        self.targets.append(
            {
                "what": what,
                "value": value,
                "at_least": at_least,
                "at_most": at_most,
                "met": met,
                "where": where,
            }
        )

    def print_targets(self) -> None:
        print()
        for target in self.targets:
            bound = f"at least {target['at_least']}" if target["at_least"] else f"at most {target['at_most']}"
            verdict = "met" if target["met"] else "MISSED"
            print(
                f"{target['what']:<60}{target['value']:8.3f}  {bound:<14} {verdict:<7}{target['where']}".rstrip()
            )

    def write(self, path: Path) -> None:
        path.write_text(json.dumps({"version": 1, **asdict(self)}, indent=1))

    @property
    def all_met(self) -> bool:
        return all(target["met"] for target in self.targets)
