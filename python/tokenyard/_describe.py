"""A call's arguments as `explain` hands them to the native library.

The library chooses kernels from shapes, strides, types and addresses alone. So a tensor crosses as a tuple of
those, and it may be a meta tensor, or on another device than the one that is asked about.
python/binding/explain.cc lists each tuple's fields.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tokenyard import _bridge
from tokenyard._autocast import FLOATS
from tokenyard._ops.operands import native_groups
from tokenyard.activation import Activation
from tokenyard.gemm import checked_groups
from tokenyard.layer import _shared_stacks, _stacks
from tokenyard.quantized import to_operand


def tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, (tuple, list)):
        return [tensor for entry in value for tensor in tensors_in(entry)]
    return [value] if isinstance(value, Tensor) else []


def autocast_type(operands: list[Tensor]) -> torch.dtype | None:
    """The type that `torch.autocast` would give a call's operands, if it would change any."""
    cast = [value for value in operands if value.dtype in FLOATS and torch.is_autocast_enabled(_kind(value))]
    if all(value.dtype == cast[0].dtype != torch.float32 for value in cast):
        return None
    return torch.get_autocast_dtype(_kind(cast[0]))


def _kind(tensor: Tensor) -> str:
    return "cpu" if tensor.is_cpu else "cuda"


class Describer:
    """Describes one call's arguments. With a `gpu`, every tensor counts as being there."""

    def __init__(self, gpu: int | None, autocast: torch.dtype | None) -> None:
        self._gpu = gpu
        self._autocast = autocast
        self._storages: list[torch.UntypedStorage] = []

    def _address(self, tensor: Tensor) -> int:
        """A tensor with no memory is placed as if its storage had just been allocated."""
        if not tensor.is_meta and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
            return tensor.data_ptr()
        storage = tensor.untyped_storage()
        if storage not in self._storages:
            self._storages.append(storage)
        return (self._storages.index(storage) + 1 << 36) + int(tensor.storage_offset()) * tensor.itemsize

    def tensor(self, name: str, tensor: Any, cast: torch.dtype | None = None) -> Any:
        _bridge.require_native_type(name, tensor)
        if hasattr(tensor, "to_local"):
            tensor = tensor.to_local()
        if tensor.ndim > 3:
            raise ValueError(f"{name} has {tensor.ndim} dimensions, but no argument has more than 3.")
        if tensor.layout != torch.strided:
            raise ValueError(f"{name} is {tensor.layout}, but must be dense.")
        if self._gpu is None and not (tensor.is_cpu or tensor.is_cuda):
            raise ValueError(
                f"{name} is on {tensor.device}, so explain needs a device, such as device='H100'."
            )
        gpu = tensor.get_device() if self._gpu is None else self._gpu
        if cast is not None and tensor.dtype in FLOATS and tensor.dtype != self._autocast:
            tensor = torch.empty_like(tensor, dtype=cast, device="meta")
        return self._address(tensor), _bridge.DTYPES.index(tensor.dtype), gpu, tensor.shape, tensor.stride()

    def optional(self, name: str, tensor: Any) -> Any:
        return None if tensor is None else self.tensor(name, tensor)

    def operand(self, name: str, tensor: Any) -> Any:
        return self.tensor(name, tensor, self._autocast)

    def factor(self, name: str, tensor: Any) -> Any:
        """A bias or the top-k weights, which autocast leaves in float32."""
        return None if tensor is None else self.tensor(name, tensor, self._autocast and torch.float32)

    def values(self, name: str, values: Any, as_rows: bool = False) -> Any:
        operand = to_operand(values, as_rows)
        return operand.native(name, self.tensor if operand.format else self.operand)

    def groups(self, groups: Any) -> Any:
        return native_groups(checked_groups(groups), self.tensor)

    def experts(self, stacks: Sequence[Any], biases: Sequence[Any], activation: Any) -> Any:
        *first, down = stacks
        custom = callable(activation)
        if not isinstance(activation, Activation):
            activation = Activation("swiglu" if custom else activation)
        return (
            self.values("gate_up", first[0]),
            self.values("gate_up[1]", first[1]) if len(first) == 2 else None,
            self.values("down", down),
            self.factor("gate_up_bias", biases[0]),
            self.factor("down_bias", biases[1]),
            activation.gated,
            bool(activation.interleaved),
            custom,
        )

    def routed_experts(self, given: dict[str, Any]) -> Any:
        biases = given["gate_up_bias"], given["down_bias"]
        return self.experts(_stacks(given["gate_up"], given["down"]), biases, given["activation"])

    def shared_expert(self, shared: Any, activation: Any) -> Any:
        return None if shared is None else self.experts(_shared_stacks(shared), (None, None), activation)
