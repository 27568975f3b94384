"""One matrix product per group of rows, in one call."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tokenyard import _C, _bridge
from tokenyard.quantized import Quantized, native_rows, native_weights


@dataclass(frozen=True, eq=False)
class Groups:
    """Group `g` has rows `starts[g] : starts[g] + counts[g]`. Both are int32, on the rows' device.

    `expected_rows`, the rows in a typical group, is a hint for choosing tiles. It never changes the bits.
    """

    starts: Tensor
    counts: Tensor
    expected_rows: int | None = None


def native_groups(groups: Groups) -> tuple[Any, Any, int]:
    if not isinstance(groups, Groups):
        raise TypeError(f"groups is a {type(groups).__name__}, but must be a tokenyard.Groups.")
    return (
        _bridge.view("groups.starts", groups.starts),
        _bridge.view("groups.counts", groups.counts),
        _bridge.integer("groups.expected_rows", groups.expected_rows or 0),
    )


def grouped_gemm(
    rows: Tensor | Quantized,
    w: Tensor | Quantized,
    groups: Groups,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    sms: int | None = None,
) -> Tensor:
    """`w[g] @ row + bias[g]` for each row of each group `g`.

    `rows` is `[capacity, k]`, `w` is `[groups, n, k]` and the result is `[capacity, n]`. Rows of `out` that are in
    no group stay untouched. Rows meet `"fp8_block"` weights as `"fp8"`, and quantised rows give bfloat16.
    """
    result = _C.grouped_gemm(
        native_rows("rows", rows),
        native_weights("w", w),
        native_groups(groups),
        _bridge.optional_view("bias", bias),
        _bridge.optional_view("out", out),
        _bridge.context(rows.device, sms),
    )
    return _bridge.forward_only(result if out is None else out, rows, w, bias)
