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
from tokenyard._formats import native_format
from tokenyard.activation import Activation
from tokenyard.gemm import Groups
from tokenyard.quantized import Quantized

# In the order of the native DType.
_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.int32, torch.int64, torch.uint8)
_FLOATS = _DTYPES[:3]


def _stacks(name: str, gate_up: Any) -> list[Any]:
    if not isinstance(gate_up, (tuple, list)):
        return [gate_up]
    if len(gate_up) != 2:
        raise TypeError(
            f"{name} has {len(gate_up)} entries, but must be a tensor, a Quantized or a pair of them."
        )
    return list(gate_up)


def tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, (tuple, list)):
        return [tensor for entry in value for tensor in tensors_in(entry)]
    return [value] if isinstance(value, Tensor) else []


def autocast_type(operands: list[Tensor]) -> torch.dtype | None:
    """The type that `torch.autocast` would give a call's operands, if it would change any."""
    cast = [value for value in operands if value.dtype in _FLOATS and torch.is_autocast_enabled(_kind(value))]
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
        _bridge.require_tensor(name, tensor)
        if hasattr(tensor, "to_local"):
            tensor = tensor.to_local()
        if tensor.dtype not in _DTYPES:
            raise TypeError(
                f"{name} is {tensor.dtype}, but values must be bfloat16, float16 or float32, and ids int32 or int64."
            )
        if tensor.ndim > 3:
            raise ValueError(f"{name} has {tensor.ndim} dimensions, but no argument has more than 3.")
        if tensor.layout != torch.strided:
            raise ValueError(f"{name} is {tensor.layout}, but must be dense.")
        if self._gpu is None and not (tensor.is_cpu or tensor.is_cuda):
            raise ValueError(
                f"{name} is on {tensor.device}, so explain needs a device, such as device='H100'."
            )
        gpu = tensor.get_device() if self._gpu is None else self._gpu
        if cast is not None and tensor.dtype in _FLOATS and tensor.dtype != self._autocast:
            tensor = torch.empty_like(tensor, dtype=cast, device="meta")
        return self._address(tensor), _DTYPES.index(tensor.dtype), gpu, tensor.shape, tensor.stride()

    def optional(self, name: str, tensor: Any) -> Any:
        return None if tensor is None else self.tensor(name, tensor)

    def operand(self, name: str, tensor: Any) -> Any:
        return self.tensor(name, tensor, self._autocast)

    def factor(self, name: str, tensor: Any) -> Any:
        """A bias or the top-k weights, which autocast leaves in float32."""
        return None if tensor is None else self.tensor(name, tensor, self._autocast and torch.float32)

    def values(self, name: str, values: Any, as_rows: bool = False) -> Any:
        if not isinstance(values, Quantized):
            return 0, self.operand(name, values), None, None
        scales = values.scales if values.scales.dtype == torch.float32 else values.scales.view(torch.uint8)
        outer_scale = values.outer_scale
        if as_rows and values.format == "nvfp4" and outer_scale is None:
            outer_scale = values.data.new_empty((), dtype=torch.float32).expand(values.shape[:-1])
        return (
            native_format(values.format),
            self.tensor(f"{name}.data", values.data.view(torch.uint8)),
            self.tensor(f"{name}.scales", scales),
            self.optional(f"{name}.outer_scale", outer_scale),
        )

    def groups(self, groups: Any) -> Any:
        if not isinstance(groups, Groups):
            raise TypeError(f"groups is a {type(groups).__name__}, but must be a tokenyard.Groups.")
        expected_rows = _bridge.integer("groups.expected_rows", groups.expected_rows or 0)
        return (
            self.tensor("groups.starts", groups.starts),
            self.tensor("groups.counts", groups.counts),
            expected_rows,
        )

    def experts(self, first: Sequence[Any], down: Any, biases: Sequence[Any], activation: Any) -> Any:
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
        return self.experts(_stacks("gate_up", given["gate_up"]), given["down"], biases, given["activation"])

    def shared_expert(self, shared: Any, activation: Any) -> Any:
        if shared is None:
            return None
        if not isinstance(shared, (tuple, list)) or len(shared) != 2:
            raise TypeError(f"shared is a {type(shared).__name__}, but must be a pair (gate_up, down).")
        *first, down = [_stack_of_one(w) for w in (*_stacks("shared[0]", shared[0]), shared[1])]
        return self.experts(first, down, (None, None), activation)


def _stack_of_one(w: Any) -> Any:
    if not isinstance(w, (Tensor, Quantized)):
        raise TypeError(f"shared has a {type(w).__name__}, but its weights must be tensors or Quantized.")
    if len(w.shape) != 2:
        raise ValueError(f"shared has a weight of shape {list(w.shape)}, but each must be one matrix.")
    if isinstance(w, Tensor):
        return w[None]
    return Quantized(
        w.data[None], w.scales[None], w.format, None if w.outer_scale is None else w.outer_scale[None]
    )
