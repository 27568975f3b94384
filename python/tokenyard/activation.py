"""What an expert does between its two GEMMs."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from tokenyard._bridge import require_choice

# In the order of the native Activation::Kind.
_NATIVE_KINDS = ("swiglu", "geglu", "geglu_tanh", "situ", "relu", "relu2", "gelu")
_KINDS = (*_NATIVE_KINDS, "gpt_oss")
_UNGATED = ("relu", "relu2", "gelu")


@dataclass(frozen=True)
class Activation:
    """An activation with its constants. docs/reference/interface.md has each kind's formula.

    Gated kinds first take `g = min(gate, limit)` and `u = clamp(up, -limit, limit) + up_offset`.

    Args:
        kind: `"swiglu"`, `"gpt_oss"`, `"geglu"`, `"geglu_tanh"`, `"situ"`, or with no gate
            `"relu"`, `"relu2"`, `"gelu"`.
        alpha: A float that scales the argument of the sigmoid.
        limit, up_offset: Floats, as above.
        interleaved: Whether gate and up rows alternate in `gate_up`.
        bfloat16_inputs: Whether gate and up are first rounded to bfloat16, as an unfused layer stores them.
    """

    kind: str
    alpha: float | None = None
    limit: float | None = None
    up_offset: float | None = None
    interleaved: bool = False
    bfloat16_inputs: bool = False

    def __post_init__(self) -> None:
        require_choice("activation", self.kind, _KINDS)
        if self.alpha is not None and self.kind not in ("swiglu", "situ", "gpt_oss"):
            raise ValueError(f"alpha is {self.alpha}, but {self.kind!r} has no sigmoid to scale.")
        if not self.gated and (self.limit is not None or self.up_offset is not None or self.interleaved):
            raise ValueError(f"{self.kind!r} has no gate, so it takes no limit, up_offset or interleaved.")
        if not self.gated and self.bfloat16_inputs:
            raise ValueError(f"{self.kind!r} has no gate, so it takes no bfloat16_inputs.")

    @property
    def gated(self) -> bool:
        """Whether it takes a gate and an up half."""
        return self.kind not in _UNGATED


class NativeActivation(NamedTuple):
    kind: int
    alpha: float
    limit: float
    up_offset: float
    flags: int  # Two in one argument, since an operator may have only 64.

    @property
    def interleaved(self) -> bool:
        return bool(self.flags & 1)


def _fields(activation: Activation) -> NativeActivation:
    gpt_oss = activation.kind == "gpt_oss"
    alpha, limit, up_offset = (1.702, 7.0, 1.0) if gpt_oss else (1.0, math.inf, 0.0)
    return NativeActivation(
        _NATIVE_KINDS.index("swiglu" if gpt_oss else activation.kind),
        alpha if activation.alpha is None else float(activation.alpha),
        limit if activation.limit is None else float(activation.limit),
        up_offset if activation.up_offset is None else float(activation.up_offset),
        bool(activation.interleaved) + 2 * bool(activation.bfloat16_inputs),
    )


_NAMED = {kind: _fields(Activation(kind)) for kind in _KINDS}


def native_activation(activation: Activation | str) -> NativeActivation:
    if isinstance(activation, Activation):
        return _fields(activation)
    require_choice("activation", activation, _NAMED)
    return _NAMED[activation]
