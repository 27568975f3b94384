"""The whole layer as a module: router, routed experts, a shared expert and balancing."""

import itertools
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tokenyard import _bridge
from tokenyard._autocast import FLOATS
from tokenyard.activation import Activation
from tokenyard.group import DEFAULT_TIMEOUT, all_gather, as_rank_group, default_experts, usable_timeout
from tokenyard.layer import moe
from tokenyard.router import route
from tokenyard.shards.data_parallel import follow_fsdp
from tokenyard.training.exchanges import Shape, require_trainable_format
from tokenyard.training.experts import RoutedExperts, draw
from tokenyard.training.router import Router


class _Sharded:
    """The sharded layers of this process, in the order of their making, which is the same on every rank."""

    def __init__(self) -> None:
        self.layers: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self.newest = ""  # The compiler guards on a string's value, but may take an integer for a variable.
        self._numbers = itertools.count()

    def add(self, layer: nn.Module) -> None:
        self.layers[number := next(self._numbers)] = layer
        self.newest = str(number)


_sharded = _Sharded()


def _follow_fsdp_while_compiling(newest: str) -> bool:
    """It runs as a graph is traced. One graph serves all layers that are alike, until there is a `newest` one."""
    for layer in list(_sharded.layers.values()):
        follow_fsdp(layer)
    return True


# What assume_constant_result does, without importing the compiler.
_follow_fsdp_while_compiling._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _check_sizes(activation: Activation, **sizes: int | None) -> None:
    for name, size in sizes.items():
        if size is not None and _bridge.integer(name, size) < 1:
            raise ValueError(f"{name} is {size}, but must be at least 1.")
    # The library knows its own limits. These weights take no memory, and there is no token to multiply.
    one, hidden = torch.zeros((), device="cpu"), sizes["hidden"]
    for inner in filter(None, (sizes["inner"], sizes["shared_inner"])):
        x, slots = one.expand(0, hidden), one.expand(0, sizes["top_k"])  # type: ignore[arg-type]
        gate_up, down = one.expand(1, inner * (1 + activation.gated), hidden), one.expand(1, hidden, inner)  # type: ignore[arg-type]
        moe(x, slots.long(), slots, gate_up, down, activation=activation)


class MoE(nn.Module):
    """A mixture-of-experts layer to train. With a `group`, making it, moving it and calling it are collective.

    Args:
        hidden, inner: A token's values, and an expert's intermediate size.
        num_experts, top_k: The experts over all ranks, and how many of them a token gets.
        group: The `torch.distributed` process group over which the experts are sharded. Without one, all are here.
        max_tokens: With `group`, the most tokens that one rank brings to one call.
        activation: A name or an `Activation`.
        shared_inner: The intermediate size of a shared expert, which takes every token.
        scoring, groups, top_groups, group_top, renormalize, scale: As for `route`.
        balance_loss: The coefficient of the balancing loss, which `forward` returns.
        bias_rate: If given, the router has a bias, which `update_router_biases` moves by this much.
        format: `"fp8"` runs the experts' GEMMs, and those of their gradients, in FP8.
        recompute: As for `moe`.
        capacity: As for `Exchange.dispatch`.
        timeout: The seconds that any one wait for a peer may take.
        device, dtype: Those of the parameters.
    """

    def __init__(
        self,
        hidden: int,
        inner: int,
        num_experts: int,
        top_k: int,
        *,
        group: dist.ProcessGroup | None = None,
        max_tokens: int | None = None,
        activation: str | Activation = "swiglu",
        shared_inner: int | None = None,
        scoring: str = "softmax",
        groups: int | None = None,
        top_groups: int | None = None,
        group_top: int = 2,
        renormalize: bool = False,
        scale: float = 1.0,
        balance_loss: float = 0.0,
        bias_rate: float | None = None,
        format: str | None = None,
        recompute: bool = False,
        capacity: int | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group is {group!r}, but must be a torch.distributed process group or None.")
        sizes = {"hidden": hidden, "inner": inner, "num_experts": num_experts, "top_k": top_k}
        routing: dict[str, Any] = {"scoring": scoring, "groups": groups, "top_groups": top_groups}
        routing |= {"group_top": group_top, "renormalize": renormalize, "scale": scale}
        dtype = dtype or torch.get_default_dtype()

        def parsed() -> Activation:
            return activation if isinstance(activation, Activation) else Activation(activation)

        def check() -> str:
            _check_sizes(
                parsed(), **sizes, shared_inner=shared_inner, max_tokens=max_tokens, capacity=capacity
            )
            route(torch.zeros(1, num_experts, device="cpu"), top_k, **routing)
            require_trainable_format(format)
            if dtype not in FLOATS:
                raise TypeError(f"dtype is {dtype}, but must be float32, bfloat16 or float16.")
            if not 0 <= balance_loss < math.inf:
                raise ValueError(f"balance_loss is {balance_loss}, but must be finite and at least 0.")
            if bias_rate is not None and not 0 < bias_rate < math.inf:
                raise ValueError(f"bias_rate is {bias_rate}, but must be finite and above 0, or None.")
            if group is not None and max_tokens is None:
                raise TypeError("With a group, MoE needs max_tokens: the most that a rank brings to a call.")
            recipe: dict[str, Any] = {
                "activation": activation,
                "shared_inner": shared_inner,
                "format": format,
                "dtype": dtype,
            }
            recipe |= {"balance_loss": balance_loss, "bias_rate": bias_rate}
            return ", ".join(f"{name}={value!r}" for name, value in (sizes | routing | recipe).items())

        self._description = _agreed(group, usable_timeout(timeout), check)
        self.hidden, self._ranks = hidden, []
        shape, held, width = None, num_experts, 1 + parsed().gated
        if group is not None and group.size() > 1:
            self._ranks = dist.get_process_group_ranks(group)
            shape = Shape(group, num_experts, top_k, hidden, max_tokens, timeout)
            held = len(default_experts(num_experts, group.rank(), group.size()))
            _sharded.add(self)

        def empty(*size: int) -> Tensor:
            return torch.empty(size, device=device, dtype=dtype)

        self.router = Router(empty(num_experts, hidden), top_k, balance_loss, bias_rate, **routing)
        options = {"activation": activation, "format": format, "capacity": capacity if shape else None}
        options |= {"recompute": recompute}
        self.experts = RoutedExperts(
            empty(held, width * inner, hidden), empty(held, hidden, inner), shape, **options
        )
        self.shared_gate_up = nn.Parameter(empty(width * shared_inner, hidden)) if shared_inner else None
        self.shared_down = nn.Parameter(empty(hidden, shared_inner)) if shared_inner else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws every weight as `nn.Linear` would, and clears the router's bias and counts."""
        self.router.reset_parameters()
        self.experts.reset_parameters()
        for weight in self.parameters(recurse=False):
            draw(weight)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Runs the layer on this rank's tokens.

        Args:
            x: `[..., hidden]`. The experts compute in autocast's type if that is on, and otherwise in that of `x`.
            mask: `[...]` bool. A token for which it is false goes to no expert, counts for nothing and gives zeros.

        Returns:
            The result, of the shape of `x` and the type that the experts compute in. And this rank's balancing loss,
            a float32 scalar to add to the model's.
        """
        _bridge.require_tensor("x", x)
        if x.ndim == 0 or x.shape[-1] != self.hidden:
            raise ValueError(f"x has shape {list(x.shape)}, but must be [..., {self.hidden}].")
        tokens = x.reshape(-1, self.hidden)
        if mask is not None:
            if mask.dtype != torch.bool or mask.shape != x.shape[:-1]:
                raise ValueError(
                    f"mask is {mask.dtype} {list(mask.shape)}, but must be bool {list(x.shape[:-1])}."
                )
            mask = mask.reshape(-1)
            tokens = tokens.where(mask[:, None], 0)
        if self._ranks and getattr(self, "_is_fsdp_managed_module", False):
            if torch.compiler.is_compiling():
                _follow_fsdp_while_compiling(_sharded.newest)
            else:
                follow_fsdp(self)
        ids, weights, loss = self.router(tokens, mask)
        device = x.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        shared = None
        if self.shared_gate_up is not None and self.shared_down is not None:
            shared = self.shared_gate_up.to(dtype), self.shared_down.to(dtype)
        return self.experts(tokens.to(dtype), ids, weights, shared).view(x.shape), loss

    def extra_repr(self) -> str:
        """The sizes and the recipe."""
        return self._description

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if self._ranks:
            _sharded.add(self)


def _agreed(group: dist.ProcessGroup | None, timeout: float, describe: Callable[[], str]) -> str:
    """Every rank raises if `describe` does on any, or if their descriptions differ."""
    if group is None:
        return describe()
    first, *others = all_gather(as_rank_group(group, timeout), timeout, describe)
    for rank, other in enumerate(others, 1):
        if other != first:
            raise ValueError(f"Rank 0 made MoE({first}), but rank {rank} made MoE({other}).")
    return first
