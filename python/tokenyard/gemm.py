"""One GEMM for each group of rows, in one call, and its weights' gradient."""

import torch
from torch import Tensor

from tokenyard._autocast import autocast
from tokenyard._formats import checked_format
from tokenyard._groups import DispatchedGroups, Groups
from tokenyard._ops.autograd import tracked
from tokenyard._ops.gemm import GroupedGemm, GroupedGemmWgrad, GroupedGemmWgradInto
from tokenyard._rebalance.tracking import use_weights
from tokenyard._transforms import traced_without_guards
from tokenyard.quantized import Quantized, to_operand


def checked_groups(groups: Groups) -> Groups:
    if not isinstance(groups, Groups):
        raise TypeError(f"groups is a {type(groups).__name__}, but must be a tokenyard.Groups.")
    return groups


def needs_clearing(groups: Groups, *inputs: Tensor | None) -> bool:
    """Whether autograd may read the rows in no group, in a GEMM of these inputs or in its gradient."""
    return not isinstance(groups, DispatchedGroups) and (tracked(*inputs) or traced_without_guards())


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

    Args:
        rows: `[capacity, k]` bfloat16 or float16, float32 on the CPU, or `Quantized`. They meet `"fp8_block"`
            weights as `"fp8"`, and `"fp8_row"` weights as `"fp8_row"`.
        w: `[groups, n, k]`, of the type of plain rows or `Quantized`.
        groups: The rows of each group.
        bias: `[groups, n]`, float32 or of the result's type.
        format: As for `experts`.
        out: `[capacity, n]`. Its rows in no group stay untouched.
        sms: The most SMs, or CPU threads, to use.

    Returns:
        `out`, or `[capacity, n]` of the type of `rows`. Quantised rows give bfloat16.
    """
    if isinstance(groups, DispatchedGroups):
        use_weights(groups.handle, (w, bias))
    rows, w, bias = autocast([rows, w], [bias], out)
    left, right = to_operand(rows, as_rows=True), to_operand(w)
    clear = needs_clearing(checked_groups(groups), left.differentiable, right.differentiable, bias)
    call = GroupedGemm(left, right, groups, bias, checked_format(format), sms, out, clear)
    result: Tensor = call.apply()[0]
    return result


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
    """The gradient of `grouped_gemm`'s weights: `grad[span].T @ rows[span]` for each group's span of rows.

    Sums are in float32 and in a fixed order.

    Args:
        grad: `[capacity, n]` bfloat16 or float16, or float32 on the CPU.
        rows: `[capacity, k]`, of the type of `grad` or `Quantized`.
        groups: The rows of each group.
        out: `[groups, n, k]`, of the type of `grad` or float32.
        accumulate: Whether to add to `out`.
        format: With `"fp8"` both operands are quantised, in blocks of 128 rows of one column.
        sms: The most SMs, or CPU threads, to use.

    Returns:
        `out`, or `[groups, n, k]` of the type of `grad`.
    """
    grad, rows = autocast([grad, rows], [], out)
    operand = to_operand(rows, as_rows=True)
    arguments = grad, operand, checked_groups(groups), bool(accumulate), checked_format(format), sms
    if out is not None and torch.compiler.is_compiling() and not tracked(grad, operand.differentiable, out):
        GroupedGemmWgradInto(*arguments, out).apply()
        return out
    result: Tensor = GroupedGemmWgrad(*arguments, out).apply()[0]
    return result
