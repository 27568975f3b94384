"""`tokenyard bench compat`: the stand-ins for DeepEP and DeepGEMM, against the native calls under them."""

from tokenyard.bench import compat_deep_ep, compat_deep_gemm
from tokenyard.bench.results import Results, benchmark


@benchmark("compat")
def run(results: Results) -> None:
    compat_deep_gemm.measure(results)
    compat_deep_ep.measure(results)
