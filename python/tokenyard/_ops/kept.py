"""What a layer keeps for `gate_up` and `down` while it trains: their FP8 copies, and sums of their gradients.

Operators take handles of these, and not their tensors, which autograd would save and checkpointing would count. If
a handle's object has gone, a call works without it.
"""

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from tokenyard import _bridge
from tokenyard._ops.fp8_weights import Blocks, Transposed, quantize_both_ways
from tokenyard._ops.gradients import Wanted
from tokenyard._ops.operands import ExpertWeights, Operand

_Self = TypeVar("_Self", bound="_Handled")
_by_handle: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_handles = itertools.count(1)


class _Handled:
    def __init__(self) -> None:
        self.handle = next(_handles)
        _by_handle[self.handle] = self

    @classmethod
    def find(cls: type[_Self], handle: int) -> _Self | None:
        return _by_handle.get(handle) if handle else None


class GradientSums(_Handled):
    """`claim(index)` gives the float32 tensor to which a backward pass then adds that weight's gradient, or None."""

    def __init__(self, claim: Callable[[int], Tensor | None]) -> None:
        super().__init__()
        self.claim = claim

    def __reduce__(self) -> Any:
        return GradientSums, (self.claim,)


def _sample(w: Tensor) -> Tensor:
    """A weight from each row and each column of every matrix, as bytes, so that NaN equals itself."""
    return torch.cat([w.detach()[:, 0], w.detach()[:, :, 0]], 1).view(torch.uint8)


@dataclass
class _Copy:
    weights: Operand
    transposed: Blocks
    sample: Tensor

    @classmethod
    def of(cls, w: Tensor, context: Any) -> "_Copy":
        made = quantize_both_ways(w, context)
        return cls(Blocks(*made[:2]).operand(), Blocks(*made[2:]), _sample(w))


class Fp8Copies(_Handled):
    """The first forward pass makes them. Later ones compare a sample of their weights with that pass's."""

    def __init__(self) -> None:
        super().__init__()
        self.copies: list[_Copy] = []
        self._differed: Tensor | None = None  # On the device, so that no call waits for it.

    def for_forward(self, experts: ExpertWeights, context: Any) -> ExpertWeights:
        plain = experts.gate_up.data, experts.down.data
        if not self.copies:
            self.copies = [_Copy.of(w, context) for w in plain]
            return self.in_place_of(experts)
        for w, copy in zip(plain, self.copies, strict=True):
            differs = _sample(w).ne(copy.sample).any()
            self._differed = differs if self._differed is None else self._differed | differs
        return self.in_place_of(experts)

    def in_place_of(self, experts: ExpertWeights) -> ExpertWeights:
        return replace(experts, gate_up=self.copies[0].weights, down=self.copies[1].weights)

    def were_stale(self) -> bool:
        """Whether a call has had other weights since this was last asked. If any has reused them, it waits for that."""
        differed, self._differed = self._differed, None
        return differed is not None and bool(differed)


def for_backward(
    experts: ExpertWeights, transposed: Transposed | None, wanted: Wanted
) -> tuple[ExpertWeights, list[tuple[Any, Any]]]:
    """The weights that a backward pass takes, and the native Kept of `gate_up`, of `up` and of `down`."""
    if (fp8 := Fp8Copies.find(experts.kept.copies)) and fp8.copies:
        experts = fp8.in_place_of(experts)
        transposed = Transposed(fp8.copies[0].transposed, None, fp8.copies[1].transposed)
    stacks = (transposed.gate_up, transposed.up, transposed.down) if transposed else (None,) * 3
    sums = GradientSums.find(experts.kept.sums)
    gate_up, down = (
        _bridge.optional_view("sum", sums.claim(index) if sums and is_wanted else None)
        for index, is_wanted in enumerate((wanted.gate_up, wanted.down))
    )
    pairs = zip(stacks, (gate_up, None, down), strict=True)
    return experts, [(None if w is None else w.operand().native("w"), total) for w, total in pairs]
