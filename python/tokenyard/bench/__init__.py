"""The benchmarks that ship with the package: `tokenyard bench`.

A benchmark is one or more modules with a `measure`. Those check what they time (measure.py), print it, and judge it
against targets (results.py). A *baseline* is another library doing the same work. Its time is `peer_us` in the JSON and
the tables, and `speedup` is that time over tokenyard's.
"""

import functools
from collections.abc import Callable
from pathlib import Path

import torch

from tokenyard.bench import (
    compat_deep_ep,
    compat_deep_gemm,
    exchange,
    gemm,
    hosts,
    layer_table,
    local_layer,
    pipeline,
    router,
    sharded_layer,
    train,
)
from tokenyard.bench.layer_cells import Selection
from tokenyard.bench.measure import copy_speed
from tokenyard.bench.plot import draw_exchange, draw_layer
from tokenyard.bench.results import Results

_PARTS: dict[str, list[Callable[[Results], None]]] = {
    "compat": [compat_deep_gemm.measure, compat_deep_ep.measure],
    "exchange": [exchange.measure],
    "gemm": [gemm.measure],
    "layer": [
        sharded_layer.measure,
        local_layer.measure,
        router.measure,
        functools.partial(layer_table.measure, selection=Selection()),
    ],
    "pipeline": [pipeline.measure],
    "train": [train.measure],
}
NAMES = sorted([*_PARTS, "hosts"])
PLOTS = {"exchange": draw_exchange, "layer": draw_layer}


def run(name: str, output: Path, selection: Selection | None = None) -> bool:
    """Runs a benchmark on the GPU, writes its JSON and any plot to `output`, and returns whether it met its targets.

    With a `selection`, `layer` measures that part of its table and nothing else.
    """
    if name == "hosts":  # It has several processes.
        return hosts.run(output)
    output.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    results = Results(torch.cuda.get_device_name(), copy_speed())
    card = f"{results.device}, device copy {results.copy_gb_per_s:.0f} GB/s"
    print(f"{card}. Times are in µs, and means are geometric.")
    parts = (
        _PARTS[name] if selection is None else [functools.partial(layer_table.measure, selection=selection)]
    )
    for measure in parts:
        measure(results)
    results.print_targets()
    results.write(output / f"{name}.json")
    if name in PLOTS:
        PLOTS[name](results, output / f"{name}.png")
    print(f"\nWrote {output / name}.json{' and .png' if name in PLOTS else ''}.")
    return results.all_met
