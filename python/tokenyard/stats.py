"""The counters of `Exchange.stats`, and the JSON file that `tokenyard report` reads them from."""

import dataclasses
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FORMAT = "tokenyard-stats"
VERSION = 1


@dataclass(frozen=True)
class Stats:
    """What one rank has counted.

    Args:
        rank: int, the rank that counted.
        rows: `[experts]` ints, the rows routed to each expert on this rank.
        bytes_read: `[ranks]` ints, the bytes of each peer's tokens that this rank read in dispatches.
        bytes_written: `[ranks]` ints, the bytes of sums that this rank wrote for each peer in combines.
        seconds_waited: `[ranks]` floats, the time spent waiting for each peer. A wait for several counts for each.
    """

    rank: int
    rows: list[int]
    bytes_read: list[int]
    bytes_written: list[int]
    seconds_waited: list[float]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the counters as JSON, for `tokenyard report`.

        Args:
            path: str or path, the file to write.
        """
        saved = {"format": FORMAT, "version": VERSION} | dataclasses.asdict(self)
        Path(path).write_text(json.dumps(saved) + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Stats":
        """Reads what `save` wrote, and raises `ValueError` for any other file.

        Args:
            path: str or path, the file to read.

        Returns:
            The `Stats`.
        """
        try:
            return cls._from_json(json.loads(Path(path).read_bytes()))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} does not hold saved stats: {error}") from error

    @classmethod
    def _from_json(cls, saved: Any) -> "Stats":
        if not isinstance(saved, dict) or saved.get("format") != FORMAT:
            raise ValueError(f"its format is not {FORMAT!r}.")
        if saved.get("version") != VERSION:
            raise ValueError(
                f"its version is {saved.get('version')!r}, but this tokenyard reads only {VERSION}."
            )
        stats = cls(*(saved.get(field.name) for field in dataclasses.fields(cls)))  # type: ignore[arg-type]
        for name in ("rows", "bytes_read", "bytes_written", "seconds_waited"):
            values = getattr(stats, name)
            if not isinstance(values, list) or not values or not all(map(_is_count, values)):
                raise ValueError(f"{name} must be a list of numbers, from 0 to 2⁶³.")
            if name != "rows" and len(values) != len(stats.bytes_read):
                raise ValueError(
                    f"{name} has {len(values)} entries, but bytes_read has {len(stats.bytes_read)}."
                )
        if type(stats.rank) is not int or not 0 <= stats.rank < len(stats.bytes_read):
            raise ValueError(f"rank is {stats.rank!r}, but must be from 0 to {len(stats.bytes_read) - 1}.")
        return stats


def _is_count(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= 2**63
