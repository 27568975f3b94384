"""The BF16 grouped GEMM beside DeepGEMM, if that is installed, and `torch._grouped_mm`.

The shapes are one rank's share of real models at 8 ranks. The counts are multinomial around the mean.
"""

import importlib.util
import statistics
import sys

import torch
from torch import Tensor

import tokenyard as ty
from tokenyard._reference import worst_row_error
from tokenyard.bench.measure import Work, meets, require_close, time_on_gpu

# Groups, n, k, and the mean rows of each case.
SHAPES = [
    ("DeepSeek-V3", 32, 4096, 7168, (4, 32, 128, 1024)),
    ("DeepSeek-V3", 32, 7168, 2048, (4, 32, 128, 1024)),
    ("Qwen3-30B", 16, 1536, 2048, (8, 64, 2048)),
    ("Qwen3-30B", 16, 2048, 768, (8, 64, 2048)),
    ("Kimi-K3", 112, 6144, 3584, (18, 585)),
    ("Kimi-K3", 112, 3584, 3072, (18, 585)),
]


def deep_gemm_layouts(w: Tensor, counts: Tensor, mean: int) -> dict[str, Work]:
    """DeepGEMM on the same counts, in its prefix-sum layout and its masked one. The faster is its time."""
    if importlib.util.find_spec("deep_gemm") is None:
        return {}
    import deep_gemm

    groups, n, k = w.shape
    align = deep_gemm.get_mk_alignment_for_contiguous_layout()
    padded = (counts + align - 1) // align * align
    ends = (padded.cumsum(0) - padded + counts).int()
    rows = torch.randn(int(padded.sum()), k, dtype=w.dtype, device=w.device)
    out = rows.new_empty(len(rows), n)
    blocks = torch.randn(groups, int(padded.max()), k, dtype=w.dtype, device=w.device)
    out_blocks = blocks.new_empty(*blocks.shape[:2], n)
    return {
        "DeepGEMM prefix sums": lambda: deep_gemm.m_grouped_bf16_gemm_nt_contiguous(
            rows,
            w,
            out,
            ends,
            use_psum_layout=True,
            ensure_zero_padding=False,
            expected_m_for_psum_layout=mean,
        ),
        "DeepGEMM masked": lambda: deep_gemm.m_grouped_bf16_gemm_nt_masked(
            blocks, w, out_blocks, counts, mean
        ),
    }


def run(w: Tensor, mean: int) -> dict[str, float]:
    groups, n, k = w.shape
    counts = torch.randint(groups, (groups * mean,), device="cuda").bincount(minlength=groups).int()
    ends = counts.cumsum(0).int()
    layout = ty.Groups(ends - counts, counts, expected_rows=mean)
    rows = torch.randn(groups * mean, k, dtype=w.dtype, device="cuda")
    out = rows.new_full((len(rows), n), torch.nan)
    times = time_on_gpu(
        {
            "tokenyard": lambda: ty.grouped_gemm(rows, w, layout, out=out),
            "torch": lambda: torch._grouped_mm(rows, w.mT, ends),
            **deep_gemm_layouts(w, counts, mean),
        }
    )
    sizes = counts.tolist()
    for weight, inputs, found in zip(w, rows.split(sizes), out.split(sizes), strict=True):
        require_close("The product", worst_row_error(found, inputs.double() @ weight.double().T), 2**-8)
    return times


def main() -> bool:
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}. Times in µs.")
    print("model       groups     n     k  rows tokenyard  DeepGEMM     torch  TFLOP/s")
    over_deep_gemm, over_torch = [], []
    for model, groups, n, k, means in SHAPES:
        w = torch.randn(groups, n, k, dtype=torch.bfloat16, device="cuda")
        for mean in means:
            times = run(w, mean)
            ours = times["tokenyard"]
            peer = min((time for name, time in times.items() if name.startswith("DeepGEMM")), default=None)
            over_torch.append(times["torch"] / ours)
            if peer is not None:
                over_deep_gemm.append(peer / ours)
            print(
                f"{model:<12}{groups:6}{n:6}{k:6}{mean:6}{ours:10.1f}{peer or torch.nan:10.1f}{times['torch']:10.1f}"
                f"{2e-6 * groups * mean * n * k / ours:9.0f}"
            )
    met = meets("Geometric mean against torch._grouped_mm", statistics.geometric_mean(over_torch), 1.0)
    if not over_deep_gemm:
        print("DeepGEMM is not installed, so its target was not checked.")
        return met
    return meets("Geometric mean against DeepGEMM", statistics.geometric_mean(over_deep_gemm), 0.95) and met


if __name__ == "__main__":
    sys.exit(not main())
