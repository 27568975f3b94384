"""The GEMMs whose groups are runs of rows: `d[rows of g] = a[rows of g] @ b[g].T`.

`compiled_dims`, `disable_ue8m0_cast` and `max_block_n` choose among DeepGEMM's kernels, and have no effect here.
"""

import torch
from torch import Tensor

from deep_gemm import _groups
from deep_gemm._checks import require, require_layout, require_shape
from deep_gemm._operands import Operand, Pair, Recipe, native, plain, scaled, transposing
from deep_gemm.utils.math import ceil_div

# The rows that share a signal. SGLang makes room for blocks as small as this.
_SIGNAL_ROWS = 64


@torch.no_grad()
def _contiguous(
    a: Operand, b: Operand, d: Tensor, layout: Tensor, psum: bool, zero_padding: bool, expected_m: int | None
) -> None:
    require_shape("a", a.shape, m=None, k=None)
    m, k = a.shape
    require_shape("b", b.shape, groups=None, n=None, k=k)
    count, n, _ = b.shape
    require("d", d, [torch.bfloat16], m=m, n=n)
    require_layout("grouped_layout", layout, d, **({"groups": count} if psum else {"m": m}))
    if expected_m is not None and not psum:
        raise ValueError("expected_m_for_psum_layout is given, but use_psum_layout is not set.")
    if m == 0 or count == 0:
        return
    rows = _groups.by_ends(layout, m, zero_padding, expected_m) if psum else _groups.by_indices(layout, count)
    _groups.multiply(*native(a, b), rows, d)


@torch.no_grad()
def _masked(a: Operand, b: Operand, d: Tensor, masked_m: Tensor, expected_m: int) -> None:
    require_shape("a", a.shape, groups=None, m=None, k=None)
    count, m, k = a.shape
    require_shape("b", b.shape, groups=count, n=None, k=k)
    require("d", d, [torch.bfloat16], groups=count, m=m, n=b.shape[1])
    require_layout("masked_m", masked_m, d, groups=count)
    if d.numel() == 0:
        return
    if count > 1 and m > 1 and d.stride(0) != m * d.stride(1):
        raise ValueError(
            f"d has strides {list(d.stride())}, but its groups must follow one another without gaps."
        )
    if not isinstance(a, Tensor) and a.packed_dim == -2:
        raise ValueError("a is 4-bit and transposed, but the masked layout needs it contiguous along k.")
    _groups.multiply(*native(a, b), _groups.by_mask(masked_m, m, expected_m), d.flatten(0, 1))


def m_grouped_fp8_gemm_nt_contiguous(
    a: Pair,
    b: Pair,
    d: Tensor,
    grouped_layout: Tensor,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
) -> None:
    """Groups follow one another in the rows, each starting at a multiple of the alignment.

    Args:
        a, b, recipe, recipe_a, recipe_b: as for `fp8_gemm_nt`, with `[m, k]` and `[groups, n, k]` data.
        d: `[m, n]` bfloat16, the result.
        grouped_layout: int32 `[m]`, each row's group or -1. With `use_psum_layout`, `[groups]`: each group's end.
        ensure_zero_padding: bool. With prefix sums, whether to zero the rows from a group's end to the alignment.
        expected_m_for_psum_layout: int or None. With prefix sums, the typical rows of a group, for choosing tiles.
    """
    left, right = scaled(a, b, recipe, recipe_a, recipe_b)
    _contiguous(
        left, right, d, grouped_layout, use_psum_layout, ensure_zero_padding, expected_m_for_psum_layout
    )


def m_grouped_bf16_gemm_nt_contiguous(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    grouped_layout: Tensor,
    compiled_dims: str = "nk",
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
) -> None:
    """As the FP8 function, but `a` is a bfloat16 `[m, k]` tensor and `b` a bfloat16 `[groups, n, k]` one."""
    left, right = plain(a, b)
    _contiguous(
        left, right, d, grouped_layout, use_psum_layout, ensure_zero_padding, expected_m_for_psum_layout
    )


m_grouped_fp8_gemm_nn_contiguous = transposing(m_grouped_fp8_gemm_nt_contiguous, "nn")
m_grouped_bf16_gemm_nn_contiguous = transposing(m_grouped_bf16_gemm_nt_contiguous, "nn")


def _signals_for(signal: Tensor, d: Tensor) -> Tensor:
    require("d", d, [torch.bfloat16], groups=None, m=None, n=None)
    require_layout("signal", signal, d, blocks=None)
    needed = len(d) * ceil_div(d.shape[1], _SIGNAL_ROWS)
    if len(signal) < needed:
        raise ValueError(
            f"signal has {len(signal)} entries, but blocks of {_SIGNAL_ROWS} rows need {needed}."
        )
    return signal[:needed]


def m_grouped_fp8_gemm_nt_masked(
    a: Pair,
    b: Pair,
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    *,
    enable_overlap: bool = False,
    max_block_n: int = 256,
    signal: Tensor | None = None,
) -> tuple[int, int] | None:
    """Group `g` is the first `masked_m[g]` rows of `a[g]`.

    Args:
        a, b, recipe, recipe_a, recipe_b: as for `fp8_gemm_nt`, with `[groups, m, k]` and `[groups, n, k]` data.
        d: `[groups, m, n]` bfloat16, the result.
        masked_m: int32 `[groups]`.
        expected_m: int, the typical rows of a group, for choosing tiles.
        enable_overlap, signal: from SGLang's DeepGEMM. `signal` is int32, with an entry for each block of each
            group's `m` rows. All of them are raised together, after the GEMM.

    Returns:
        With `enable_overlap`, the rows in a block, and the value of a finished block's signal.
    """
    if bool(enable_overlap) != (signal is not None):
        raise ValueError("enable_overlap and signal go together, but only one of them is given.")
    signals = None if signal is None else _signals_for(signal, d)
    _masked(*scaled(a, b, recipe, recipe_a, recipe_b), d, masked_m, expected_m)
    if signals is None:
        return None
    signals.fill_(1)
    return _SIGNAL_ROWS, 1


def m_grouped_bf16_gemm_nt_masked(
    a: Tensor, b: Tensor, d: Tensor, masked_m: Tensor, expected_m: int, compiled_dims: str = "nk"
) -> None:
    """As the FP8 function, but `a` is a bfloat16 `[groups, m, k]` tensor and `b` a bfloat16 `[groups, n, k]` one."""
    _masked(*plain(a, b), d, masked_m, expected_m)
