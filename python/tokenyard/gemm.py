"""One matrix product per group of rows, in one call, and its weights' gradient."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tokenyard import _pytrees
from tokenyard._autocast import autocast
from tokenyard._formats import native_format
from tokenyard._ops import gemm
from tokenyard._ops.operator import tracked
from tokenyard._rebalance.tracking import use_weights
from tokenyard._transforms import traced_without_guards
from tokenyard.quantized import Quantized, to_operand


@dataclass(frozen=True, eq=False)
class Groups:
    """Group `g` has rows `starts[g] : starts[g] + counts[g]`. Both are int32, on the rows' device.

    `expected_rows`, the rows in a typical group, is a hint for choosing tiles. It never changes the bits.
    """

    starts: Tensor
    counts: Tensor
    expected_rows: int | None = None


@dataclass(frozen=True, eq=False)
class DispatchedGroups(Groups):
    """A route's. The exchange never reads the rows outside them, so autograd need not have zeros there."""

    handle: int = 0  # Of that exchange.


_pytrees.register(Groups, ("starts", "counts"), ("expected_rows",))
_pytrees.register(DispatchedGroups, ("starts", "counts"), ("expected_rows", "handle"))


def groups_arguments(groups: Groups) -> dict[str, Any]:
    if not isinstance(groups, Groups):
        raise TypeError(f"groups is a {type(groups).__name__}, but must be a tokenyard.Groups.")
    expected_rows = 0 if groups.expected_rows is None else groups.expected_rows
    return {"starts": groups.starts, "counts": groups.counts, "expected_rows": expected_rows}


def rows_arguments(rows: Tensor | Quantized, groups: Groups) -> dict[str, Any]:
    operand, format = to_operand(rows, as_rows=True)
    return {"rows": operand, "rows_format": format, **groups_arguments(groups)}


def needs_clearing(groups: Groups, *inputs: Any) -> bool:
    """Whether autograd may read the rows in no group, in a product of these inputs or in its gradient."""
    return not isinstance(groups, DispatchedGroups) and (tracked(*inputs) or traced_without_guards())


def multiply(
    rows: Tensor | Quantized,
    w: Tensor | Quantized,
    groups: Groups,
    bias: Tensor | None,
    format: str | None,
    sms: int | None,
    *,
    out: Tensor | None = None,
    dtype: torch.dtype | None = None,
    clear: bool = False,
    weights: Tensor | None = None,
) -> Tensor:
    """`grouped_gemm`, with the operator's `dtype`, `clear` and `weights`."""
    named = rows_arguments(rows, groups)
    named["w"], named["w_format"] = to_operand(w)
    clear = clear or needs_clearing(groups, named["rows"], named["w"], bias)
    result: Tensor = gemm.grouped_gemm(
        **named,
        bias=bias,
        format=native_format(format),
        out=out,
        dtype=dtype,
        clear=clear,
        sms=sms,
        weights=weights,
    )[0]
    return result


def grouped_gemm(
    rows: Tensor | Quantized,
    w: Tensor | Quantized,
    groups: Groups,
    *,
    bias: Tensor | None = None,
    format: str | None = None,
    out: Tensor | None = None,
    sms: int | None = None,
) -> Tensor:
    """`w[g] @ row + bias[g]` for each row of each group `g`.

    `rows` is `[capacity, k]`, `w` is `[groups, n, k]` and the result is `[capacity, n]`. Rows of `out` that are in
    no group stay untouched. Rows meet `"fp8_block"` weights as `"fp8"`, and quantised rows give bfloat16. `format` is
    as for `experts`.
    """
    if isinstance(groups, DispatchedGroups):
        use_weights(groups.handle, (w, bias))
    rows, w, bias = autocast([rows, w], [bias], out)
    return multiply(rows, w, groups, bias, format, sms, out=out)


def grouped_gemm_wgrad(
    grad: Tensor,
    rows: Tensor | Quantized,
    groups: Groups,
    *,
    out: Tensor | None = None,
    accumulate: bool = False,
    format: str | None = None,
    sms: int | None = None,
) -> Tensor:
    """The gradient of `grouped_gemm`'s weights: `grad[span].T @ rows[span]` for each group, as `[groups, n, k]`.

    Sums are in float32 and in a fixed order. `out` has the type of `grad`, or float32, and `accumulate` adds to it.
    With `format="fp8"` both operands are quantised, in blocks of 128 rows of one column.
    """
    grad, rows = autocast([grad, rows], [], out)
    named = {"grad": grad, **rows_arguments(rows, groups)}
    named.update(accumulate=bool(accumulate), format=native_format(format), sms=sms)
    if out is not None and torch.compiler.is_compiling() and not tracked(grad, named["rows"], out):
        gemm.grouped_gemm_wgrad_into(**named, total=out)
        return out
    result: Tensor = gemm.grouped_gemm_wgrad(**named, out=out)[0]
    return result
