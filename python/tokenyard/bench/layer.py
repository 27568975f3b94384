"""`tokenyard bench layer`: `moe` from tokens to tokens, on 8 ranks and on one. Results are checked row by row."""

import math
from pathlib import Path
from typing import Any

from tokenyard.bench import local_layer, router, sharded_layer
from tokenyard.bench.ranks import SHARED_GPU
from tokenyard.bench.results import Results, report

_SHARDED_TARGETS = {(4096, "fp8_block"): 1.25, (128, "fp8_block"): 1.1, (128, "mxfp4"): 1.7}
_LOCAL_TARGETS = {1: 2.5, 64: 1.2, 4096: 2.6, 16384: 2.6}


def _cells(row: dict[str, Any], *names: str) -> str:
    return "".join(f"{row.get(name, math.nan):12.1f}" for name in names)


def _sharded(results: Results) -> None:
    print(
        "\nDeepSeek-V3, 8 ranks     tokens         moe       peers    dispatch     experts     combine    moe once"
    )
    for row in sharded_layer.measure():
        results.times.append(row)
        tokens, format = row["tokens"], row["format"]
        cells = _cells(row, "us", "peer_us", "dispatch_us", "experts_us", "combine_us", "single_us")
        print(f"{format:<24}{tokens:7}{cells}")
        results.judge(
            f"{format}, {tokens} tokens: × DeepEP plus DeepGEMM, as recorded",
            row["peer_us"] / row["us"],
            at_least=_SHARDED_TARGETS[tokens, format],
        )


def _local(results: Results) -> None:
    print("\nQwen3-30B, one rank      tokens         moe  grouped_mm scratch MiB       eager  grouped_mm")
    rows = {}
    for row in local_layer.measure():
        results.times.append(row)
        rows[tokens := row["tokens"]] = row
        print(
            f"{'bfloat16':<24}{tokens:7}{_cells(row, 'us', 'peer_us', 'scratch_mib', 'eager_us', 'eager_peer_us')}"
        )
        if "peer_us" in row:
            results.judge(
                f"one rank, {tokens} tokens: × transformers",
                row["peer_us"] / row["us"],
                at_least=_LOCAL_TARGETS[tokens],
            )
    if "peer_us" not in rows[1]:
        print("\ntransformers is not installed, so the targets against it were not checked.")
    results.judge("one rank, 1 token, eager: µs", rows[1]["eager_us"], at_most=60)
    large = rows[16384]
    results.judge(
        "scratch, 8 times the experts: ×", large["scratch_mib"] / large["few_experts_mib"], at_most=1.02
    )
    results.judge(
        "scratch, 4 times the tokens: ×", large["scratch_mib"] / rows[4096]["scratch_mib"], at_most=4.08
    )


def _router(results: Results) -> None:
    print("\nDeepSeek-V3's router     tokens       route     PyTorch")
    for row in router.measure():
        results.times.append(row)
        print(f"{'float32':<24}{row['tokens']:7}{_cells(row, 'us', 'peer_us')}")


def _measure(results: Results) -> None:
    print(SHARED_GPU)
    _sharded(results)
    _local(results)
    _router(results)


def run(output: Path) -> bool:
    from tokenyard.bench.plot import draw_layer

    return report("layer", output, _measure, draw_layer)
