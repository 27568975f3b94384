"""The operators that take DeepGEMM's layouts as they are. Neither has a derivative."""

import torch

from tokenyard import _C, _bridge
from tokenyard._ops.operands import native_values
from tokenyard._ops.operator import Arguments, Operator, Results


class GemmByLayout(Operator):
    """From `kind` to `expected_rows`, the arguments are those of the native RowLayout."""

    schema = (
        "grouped_gemm_by_layout_into(Tensor?[] rows, int rows_format, Tensor?[] w, int w_format, int kind, "
        "Tensor? values, SymInt block, bool zero_padding, SymInt expected_rows, SymInt? sms, Tensor(a!) d) -> ()"
    )
    inputs = ()

    def run(self, a: Arguments) -> Results:
        values = _bridge.optional_view("grouped_layout", a.values)
        _C.grouped_gemm_by_layout(
            native_values("a", a.rows, a.rows_format),
            native_values("b", a.w, a.w_format),
            (a.kind, values, a.block, a.zero_padding, _bridge.integer("expected_m", a.expected_rows)),
            _bridge.view("d", a.d),
            _bridge.context(a.d.device, a.sms),
        )
        torch.autograd.graph.increment_version(a.d)
        return ()

    def shapes(self, a: Arguments) -> Results:
        return ()


class ListGroups(Operator):
    """Starts and counts, from each group's end, or with no `block` from its count."""

    schema = "list_groups(Tensor values, int? block, SymInt rows) -> (Tensor, Tensor)"
    inputs = ()

    def run(self, a: Arguments) -> Results:
        values = _bridge.view("grouped_layout", a.values)
        block = _bridge.optional_integer("the alignment", a.block)
        found: Results = _C.list_groups(values, block, a.rows, _bridge.context(a.values.device, None))
        return found

    def shapes(self, a: Arguments) -> Results:
        return a.values.new_empty(a.values.shape), a.values.new_empty(a.values.shape)


gemm_by_layout = GemmByLayout()
list_groups = ListGroups()
