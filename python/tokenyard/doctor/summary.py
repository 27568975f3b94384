"""The ranks' findings as text. Ranks that found the same share a line."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from tokenyard.doctor.checks import HIDDEN, ROUNDS, TOP_K, Findings

ALL_IS_WELL = "\nNo problem found."


def _name(ranks: list[int]) -> str:
    runs = [
        [rank for _, rank in run] for _, run in itertools.groupby(enumerate(ranks), lambda at: at[1] - at[0])
    ]
    spans = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs)
    return f"ranks {spans}" if len(ranks) > 1 else f"rank {spans}"


def _section(title: str, said: Iterable[tuple[int, str]]) -> Iterator[str]:
    ranks = defaultdict(list)
    for rank, text in said:
        ranks[text].append(rank)
    if ranks:
        yield f"\n{title}"
    for text, these in ranks.items():
        yield f"  {_name(these)}: {text}"


def _cell(findings: Mapping[int, Findings], path: str, case: tuple[int, str, bool]) -> str:
    timings = [found.paths[path].microseconds for found in findings.values() if path in found.paths]
    times = [of_rank[case] for of_rank in timings if case in of_rank]
    if None in times:
        return "WRONG"
    return f"{max(filter(None, times)):.1f}" if len(times) == len(findings) else "-"


def _paths(findings: Mapping[int, Findings]) -> Iterator[str]:
    first = next(iter(findings.values()))
    if not first.paths:
        return
    yield "\nPaths"
    yield from (f"  {path}: {timings.about or 'It did not start.'}" for path, timings in first.paths.items())
    ran = {path: timings.microseconds for path, timings in first.paths.items() if timings.microseconds}
    table = [["tokens", "step", "mode", *ran]]
    for case in dict.fromkeys(itertools.chain(*ran.values())):
        tokens, step, captured = case
        times = (_cell(findings, path, case) for path in ran)
        table.append([str(tokens), step, "graph" if captured else "eager", *times])
    yield f"\nMicroseconds a call, on the slowest rank: {first.workload}"
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    yield from ("  " + "  ".join(map(str.rjust, row, widths)) for row in table)
    yield "  A time means that every rank's result was exact. Of DeepEP's steps, only the round trip is checked."


def lines(findings: Mapping[int, Findings]) -> Iterator[str]:
    each = findings.items()
    yield from _section("Devices", ((rank, f"{found.device}, on {found.machine}") for rank, found in each))
    yield from _section("Variables", ((rank, found.variables) for rank, found in each if found.variables))
    yield from _section("Kernels", ((rank, found.kernels) for rank, found in each if found.kernels))
    choices = ((rank, line) for rank, found in each for line in found.choices)
    yield from _section("GEMM kernels, by the weights' format", choices)
    errors = {rank: found.layer_error for rank, found in each if found.layer_error is not None}
    worst = ((rank, f"worst row {error:.1e}") for rank, error in errors.items())
    yield from _section("The layer on one rank, against plain PyTorch", worst)
    if connected := next((found for found in findings.values() if found.hosts), None):
        hosts = ((rank, f"host {host}") for rank, host in enumerate(connected.hosts))
        yield from _section("Hosts, whose ranks map each other's memory", hosts)
        yield f"  {connected.links}"
    times = [found.seconds for found in findings.values() if found.seconds is not None]
    if connected and len(times) == len(connected.hosts):
        moved = sum(found.remote_bytes for found in findings.values())
        yield f"\nRound trip: {connected.tokens} tokens a rank, hidden {HIDDEN}, top-{TOP_K}, bfloat16"
        yield f"  Every row is exact. {moved / 1e6:,.1f} MB went between ranks each way."
        yield (
            f"  {max(times) * 1e3:.2f} ms, or {2 * moved / max(times) / 1e9:.2f} GB/s over all ranks "
            f"(the slowest rank's median of {ROUNDS}, Python included)"
        )
    yield from _paths(findings)
    problems = [
        (rank, f"{what}\n    What to do: {remedy}") for rank, found in each for what, remedy in found.problems
    ]
    yield from _section("Problems", problems)
    if not problems:
        yield ALL_IS_WELL
