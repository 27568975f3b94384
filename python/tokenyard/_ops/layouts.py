"""The operators that take DeepGEMM's layouts of rows as they are. Neither has a derivative."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenyard import _C, _bridge
from tokenyard._ops.operands import Operand
from tokenyard._ops.operator import Operator, Results, register
from tokenyard._ops.schema import Mutated

INDICES, ENDS, MASK, WHOLE = range(4)


@dataclass
class RowLayout:
    """As the native RowLayout. By default, one group has every row."""

    kind: int = WHOLE
    values: Tensor | None = None
    block: int = 1
    zero_padding: bool = False
    expected_rows: int = 0


@register("grouped_gemm_by_layout_into", results=0)
@dataclass
class GemmByLayout(Operator):
    rows: Operand
    w: Operand
    layout: RowLayout
    sms: int | None
    out: Mutated

    def run(self) -> Results:
        layout, values = self.layout, _bridge.optional_view("grouped_layout", self.layout.values)
        expected_rows = _bridge.integer("expected_m", layout.expected_rows)
        _C.grouped_gemm_by_layout(
            self.rows.native("a"),
            self.w.native("b"),
            (layout.kind, values, layout.block, layout.zero_padding, expected_rows),
            _bridge.view("d", self.out),
            _bridge.context(self.out.device, self.sms),
        )
        if self.recorded:
            torch.autograd.graph.increment_version(self.out)
        return ()


@register("list_groups", results=2)
@dataclass
class ListGroups(Operator):
    """Starts and counts, from each group's end, or with no `block` from its count."""

    values: Tensor
    block: int | None
    rows: int

    def run(self) -> Results:
        values = _bridge.view("grouped_layout", self.values)
        block = _bridge.optional_integer("the alignment", self.block)
        return _C.list_groups(values, block, self.rows, _bridge.context(self.values.device, None))

    def fake(self) -> Results:
        return self.values.new_empty(self.values.shape), self.values.new_empty(self.values.shape)
