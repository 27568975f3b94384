"""Which kernels a call would run, and why."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tokenyard import _C, _bridge
from tokenyard._describe import Describer, autocast_type, tensors_in
from tokenyard._formats import CODES, checked_format
from tokenyard.exchange import Exchange
from tokenyard.gemm import grouped_gemm, grouped_gemm_wgrad
from tokenyard.layer import experts, moe
from tokenyard.quantized import Quantized

_CPU = -1  # In place of a GPU's index.


@dataclass(frozen=True)
class KernelChoice:
    """One GEMM of a call. docs/reference/kernels.md describes each field."""

    gemm: str
    kernel: str
    reason: str
    tile: tuple[int, int, int]
    stages: int
    cluster: int
    expected_rows: int
    passes: tuple[str, ...]

    def __str__(self) -> str:
        lines = [f"{self.gemm}: {self.kernel}, because {self.reason}"]
        if self.stages:
            lines.append(
                f"  tile {' × '.join(map(str, self.tile))}, {self.stages} stages, cluster of {self.cluster}, "
                f"expected rows a group: {self.expected_rows}"
            )
        return "\n".join(lines + [f"  pass: {step}" for step in self.passes])


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` returns. `kernels` are in the order in which they would run."""

    call: str
    device: str
    kernels: tuple[KernelChoice, ...]

    def __repr__(self) -> str:
        lines = [line for choice in self.kernels for line in str(choice).splitlines()]
        return "\n  ".join(
            [f"{self.call} on {self.device}", *(lines or ["no GEMM: there is nothing to multiply"])]
        )


def _explain_grouped_gemm(native: _C.Explainer, describe: Describer, given: dict[str, Any]) -> list[Any]:
    return native.grouped_gemm(
        describe.values("rows", given["rows"], as_rows=True),
        describe.values("w", given["w"]),
        describe.groups(given["groups"]),
        describe.factor("bias", given["bias"]),
        CODES[checked_format(given["format"])],
        describe.optional("out", given["out"]),
    )


def _explain_wgrad(native: _C.Explainer, describe: Describer, given: dict[str, Any]) -> list[Any]:
    return native.grouped_gemm_wgrad(
        describe.operand("grad", given["grad"]),
        describe.values("rows", given["rows"], as_rows=True),
        describe.groups(given["groups"]),
        describe.optional("out", given["out"]),
        bool(given["accumulate"]),
        CODES[checked_format(given["format"])],
    )


def _explain_experts(native: _C.Explainer, describe: Describer, given: dict[str, Any]) -> list[Any]:
    return native.experts(
        describe.values("rows", given["rows"], as_rows=True),
        describe.routed_experts(given),
        describe.groups(given["groups"]),
        describe.optional("weights", given["weights"]),
        CODES[checked_format(given["format"])],
        describe.optional("out", given["out"]),
    )


def _explain_moe(native: _C.Explainer, describe: Describer, given: dict[str, Any]) -> list[Any]:
    exchange, slots = given["exchange"], None
    if exchange is not None:
        max_tokens = exchange.max_tokens if given["max_tokens"] is None else given["max_tokens"]
        slots = _bridge.integer("max_tokens", max_tokens, 32) * exchange.top_k
    _bridge.require_tensor("topk_weights", given["topk_weights"])
    inputs = tensors_in([value for name, value in given.items() if name != "out"])
    return native.moe(
        describe.operand("x", given["x"]),
        describe.tensor("topk_ids", given["topk_ids"]),
        describe.factor("topk_weights", given["topk_weights"]),
        describe.routed_experts(given),
        describe.shared_expert(given["shared"], given["activation"]),
        slots,
        _bridge.optional_integer("capacity", given["capacity"]),
        CODES[checked_format(given["format"])],
        torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs),
        bool(given["invariant"]) or (exchange is not None and exchange._endpoint.sizes.invariant),
        bool(given["recompute"]),
    )


# How to explain each call, and the arguments that autocast casts. The first of them says where the call runs.
_CALLS = {
    grouped_gemm: (_explain_grouped_gemm, ("rows", "w")),
    grouped_gemm_wgrad: (_explain_wgrad, ("grad", "rows")),
    experts: (_explain_experts, ("rows", "gate_up", "down")),
    moe: (_explain_moe, ("x", "gate_up", "down", "shared")),
}


def _native_device(device: object, name: str, first: object) -> int | str:
    """A GPU's name or index, or _CPU."""
    if device is None:
        if not isinstance(first, (Tensor, Quantized)):
            raise TypeError(f"{name} is a {type(first).__name__}, but must be a torch.Tensor.")
        if first.device.type not in ("cpu", "cuda"):
            raise ValueError(
                f"{name} is on {first.device}, so explain needs a device, such as device='H100'."
            )
        device = first.device
    if isinstance(device, str) and device.partition(":")[0] not in ("cpu", "cuda"):
        return device
    if not isinstance(device, (str, torch.device)):
        raise TypeError(f"device is {device!r}, but must be a torch.device, or a name such as 'H100'.")
    try:
        device = torch.device(device)
    except RuntimeError:
        raise ValueError(f"device is {device!r}, but an index must be a number, as in 'cuda:0'.") from None
    if device.type == "cpu":
        return _CPU
    if device.type != "cuda":
        raise ValueError(f"device is {device}, but must be the CPU, a CUDA GPU or a name such as 'H100'.")
    if device.index is not None:
        return device.index
    return torch.cuda.current_device() if torch.cuda.is_available() else 0


def _device_in_words(device: int | str, native: _C.Explainer) -> str:
    if device == _CPU:
        return "the CPU"
    name = device.upper() if isinstance(device, str) else f"cuda:{device}"
    return f"{name} (compute capability {native.capability / 10}, {native.sms} SMs)"


def explain(
    function: Callable[..., Tensor], /, *args: Any, device: str | torch.device | None = None, **kwargs: Any
) -> Explanation:
    """Which kernels `function(*args, **kwargs)` would run, with their tiles and the reasons. It runs nothing.

    Args:
        function: `tokenyard.moe`, `experts`, `grouped_gemm` or `grouped_gemm_wgrad`.
        args: Its arguments. No tensor's values are read, so they may be meta tensors.
        device: Where to suppose that the call runs: a device of this machine, or a model of GPU such as `"H100"`,
            which this machine need not have. By default, where the tensors are.
        kwargs: Its keyword arguments.

    Returns:
        An `Explanation`, which prints itself. Its `kernels` have a `KernelChoice` for each GEMM.
    """
    if not callable(function) or function not in _CALLS:
        raise TypeError(
            f"The first argument is {getattr(function, '__name__', 'a ' + type(function).__name__)}, but must be "
            "tokenyard.moe, experts, grouped_gemm or grouped_gemm_wgrad, as in explain(tokenyard.moe, x, ...)."
        )
    explain_call, operand_names = _CALLS[function]
    try:
        bound = inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{function.__name__}: {error}.") from None
    bound.apply_defaults()
    given = bound.arguments

    sms, exchange = given["sms"], given.get("exchange")
    if exchange is not None and not isinstance(exchange, Exchange):
        raise TypeError(f"exchange is a {type(exchange).__name__}, but must be a tokenyard.Exchange or None.")
    if sms is None and exchange is not None:
        sms = exchange.sms
    target = _native_device(device, operand_names[0], given[operand_names[0]])
    native = _C.Explainer(target, _bridge.optional_integer("sms", sms, 32), False)

    operands = tensors_in([given[name] for name in operand_names])
    describe = Describer(
        gpu=None if device is None else 0 if isinstance(target, str) else target,
        autocast=autocast_type(operands) if given["out"] is None else None,
    )
    kernels = tuple(KernelChoice(*fields) for fields in explain_call(native, describe, given))
    return Explanation(function.__name__, _device_in_words(target, native), kernels)
