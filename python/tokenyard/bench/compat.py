"""`tokenyard bench compat`: the stand-ins for DeepEP and DeepGEMM, against the native calls under them."""

from pathlib import Path

from tokenyard.bench import deep_ep_adapters, deep_gemm_adapters
from tokenyard.bench.results import Results, report


def _measure(results: Results) -> None:
    deep_gemm_adapters.measure(results)
    deep_ep_adapters.measure(results)


def run(output: Path) -> bool:
    return report("compat", output, _measure)
