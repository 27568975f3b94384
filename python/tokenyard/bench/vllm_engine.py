"""`tokenyard bench vllm`: the whole engine with tokenyard, beside the same engine with each of its own back ends.

As many engines as fit share the GPU. They start and are checked side by side, and are then timed in turns.
"""

import importlib.metadata
import importlib.util
import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from tokenyard.bench import vllm_accuracy, vllm_process
from tokenyard.bench.measure import copy_speed
from tokenyard.bench.peers import PEERS, Peer, why_not
from tokenyard.bench.results import Results, Row, print_table
from tokenyard.bench.vllm_accuracy import OURS, Outputs
from tokenyard.bench.vllm_models import CASES, Case
from tokenyard.bench.vllm_process import PREFILL, SEQUENCES, UNTIMED_BACKEND, WORKING_BYTES, Engine

_ROUNDS = 7
_TITLES = {
    "layers": "Each layer's relative error against float64, in a CUDA graph",
    "tokens": "Root-mean-square difference of forced tokens' log-probabilities and of a layer, and greedy partings",
    "back ends": "Each back end. Its time is that of its fastest round",
    "graphs": "The GPU's time for a decoding step's layers. Where a whole step takes much longer, the host limits it",
    "engine": "The whole engine, beside its best back end",
}


class _Run(NamedTuple):
    case: Case
    name: str
    peer: Peer | None


def _runs(case: Case, peers: Sequence[str]) -> list[_Run]:
    runs = [_Run(case, OURS, None)]
    for name in peers:
        if (case.format, case.rows) not in PEERS[name].formats or case.shape.activation.kind in PEERS[
            name
        ].lacks:
            continue
        if problem := why_not(PEERS[name], case.format, case.rows):
            print(f"{case.name} is not run with {name}: {problem}.")
        else:
            runs.append(_Run(case, name, PEERS[name]))
    if len(runs) == 2 and case.format == "bf16":
        runs.append(_Run(case, UNTIMED_BACKEND, Peer(UNTIMED_BACKEND, [])))
    return runs


def _fit(runs: list[_Run], free: int) -> bool:
    # An engine may need a layer's size again as it loads, but only one loads at a time.
    spare = max(run.case.weight_bytes // run.case.layers for run in runs)
    return sum(run.case.weight_bytes + WORKING_BYTES for run in runs) + spare <= free


def _groups(runs: list[_Run], free: int) -> Iterator[list[_Run]]:
    """The runs, in groups that fit in `free` bytes. A case stays in one if it can, since only those take turns."""
    group: list[_Run] = []
    for _, of_case in itertools.groupby(runs, lambda run: run.case):
        whole = list(of_case)
        for part in [whole] if _fit(whole, free) else ([run] for run in whole):
            if group and not _fit(group + part, free):
                yield group
                group = []
            group += part
    yield group


def _beside_best(section: str, case: Case, step: str, times: dict[str, float]) -> list[Row]:
    peers = {name: us for name, us in times.items() if name != OURS}
    if not peers or OURS not in times:
        return []
    best = min(peers, key=peers.__getitem__)
    return [
        {
            "section": section,
            "case": case.name,
            "step": step,
            "us": times[OURS],
            "peer": best,
            "peer_us": peers[best],
        }
    ]


class _Measurements:
    def __init__(self) -> None:
        self.outputs: dict[Case, dict[str, Outputs]] = defaultdict(dict)
        self.times: dict[tuple[Case, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self.graphs: dict[tuple[Case, str], dict[str, float]] = defaultdict(dict)
        self.failed: list[str] = []

    def _check(self, engines: list[Engine]) -> list[Engine]:
        """Returns those that ran."""
        asked = []
        for engine in engines:
            batches = [*SEQUENCES, PREFILL if engine.case.timed else vllm_process.UNTIMED_BATCH]
            errors = engine.call(vllm_process.layer_errors, batches) if engine.in_graphs else None
            forced, greedy = engine.call(vllm_process.forced_logprobs), engine.call(vllm_process.greedy)
            warm = (
                engine.call(vllm_process.prepare_timing) if engine.in_graphs and engine.case.timed else None
            )
            asked.append((errors, warm, forced, greedy))
        working = []
        for engine, (errors, warm, forced, greedy) in zip(engines, asked, strict=True):
            try:
                kernels = ", ".join(engine.kernels.result())
                if warm:
                    warm.result()
                outputs = Outputs(
                    *(errors.result() if errors else ([], [])), forced.result(), greedy.result()
                )
            except Exception as error:
                self.failed.append(f"{engine.case.name} with {engine.name}")
                print(f"{self.failed[-1]} failed: {error!r}. See {engine.log}.", flush=True)
                continue
            print(f"{engine.case.name} with {engine.name} runs {kernels}.", flush=True)
            self.outputs[engine.case][engine.name] = outputs
            working.append(engine)
        return working

    def take(self, engines: list[Engine]) -> None:
        timed = [engine for engine in self._check(engines) if engine.in_graphs and engine.case.timed]
        # The host's speed drifts within seconds, so the engines of one cell follow each other closely.
        for seed, step, engine in itertools.product(range(1, _ROUNDS + 1), vllm_process.STEPS, timed):
            us = engine.call(vllm_process.step_time, step, seed).result()
            self.times[engine.case, step][engine.name].append(us)
        for engine in timed:
            for step, us in engine.call(vllm_process.graph_times).result().items():
                self.graphs[engine.case, step][engine.name] = us

    def report(self, results: Results) -> None:
        for case, outputs in self.outputs.items():
            if OURS in outputs:
                vllm_accuracy.compare(results, case.name, outputs)
        for (case, step), rounds in self.times.items():
            cell = {"case": case.name, "step": step}
            # Other work on the host slows whole rounds by up to 70%, and that would decide a median.
            least = {name: min(times) for name, times in rounds.items()}
            for name, times in rounds.items():
                row = {
                    "back_end": name,
                    "us": least[name],
                    "median_us": statistics.median(times),
                    "most_us": max(times),
                }
                results.times.append({"section": "back ends", **cell, **row})
            results.times += _beside_best("engine", case, step, least)
        for (case, step), times_of in self.graphs.items():
            results.times += _beside_best("graphs", case, step, times_of)
        speedups = {
            f"{row['case']}, {row['step']}": row["peer_us"] / row["us"] for row in results.section("engine")
        }
        if speedups:
            worst, mean = (
                min(speedups, key=speedups.__getitem__),
                statistics.geometric_mean(speedups.values()),
            )
            results.judge(
                "times as fast as the best back end, worst cell", speedups[worst], at_least=1, where=worst
            )
            results.judge(
                f"times as fast as the best back end, mean of {len(speedups)} cells", mean, at_least=1.1
            )
        results.judge("engines that failed", len(self.failed), at_most=0, where=", ".join(self.failed))


def run(output: Path, cases: Sequence[str] | None = None, peers: Sequence[str] | None = None) -> bool:
    """Writes the JSON and the engines' logs to `output`, and returns whether the targets are met."""
    if importlib.util.find_spec("vllm") is None:
        raise RuntimeError("it needs vLLM. Run `pip install 'tokenyard[vllm]'`.")
    if not torch.cuda.is_available():
        raise RuntimeError("it needs a GPU, and PyTorch sees none.")
    names = list(PEERS) if peers is None else peers
    runs = [run for case in cases or CASES for run in _runs(CASES[case], names)]
    logs = output / "vllm-logs"
    logs.mkdir(parents=True, exist_ok=True)
    results = Results(
        torch.cuda.get_device_name(), copy_speed(), versions={"vllm": importlib.metadata.version("vllm")}
    )
    torch.cuda.empty_cache()
    print(f"{results.device}, vLLM {results.versions['vllm']}. Times are in µs, and means are geometric.")
    measurements = _Measurements()
    for group in _groups(runs, torch.cuda.mem_get_info()[0]):
        # vLLM finds what it has compiled by the model's path, so a second run starts sooner.
        engines = [
            Engine(*run, output / "vllm-models", logs / f"{run.case.name}-{run.name}.log") for run in group
        ]
        try:
            measurements.take(engines)
        finally:
            Engine.close(engines)
    measurements.report(results)
    for section, title in _TITLES.items():
        if rows := results.section(section):
            print_table(title, rows)
    results.print_targets()
    results.write(output / "vllm.json")
    print(f"\nWrote {output / 'vllm.json'}.")
    return results.all_met
