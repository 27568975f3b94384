"""The routed experts of an `MoE`. On several ranks their parameters are shards, which DDP and FSDP leave alone."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tokenyard._ops.operands import Kept
from tokenyard.layer import moe
from tokenyard.shards.coordinator import Coordinator
from tokenyard.shards.data_parallel import hide_from_fsdp, install_hooks
from tokenyard.shards.requests import key_of
from tokenyard.shards.server import Server
from tokenyard.shards.tensor import ExpertShard, local
from tokenyard.shards.traceable import TraceableShard, allow_tracing, traced_local
from tokenyard.training.copies import CopyKeeper
from tokenyard.training.exchanges import Shape, SharedExchange, reused


class Ranks:
    """What the layers on one process group share. Making it is collective."""

    def __init__(self, group: dist.ProcessGroup, timeout: float) -> None:
        install_hooks()
        allow_tracing()
        self.coordinator = Coordinator(group, timeout)
        self.server = Server(self.coordinator)
        self.keys = itertools.count(1)


class Sharding:
    """One layer's place among its ranks. Through it, one rank can gather the parameters while the others go on."""

    def __init__(self, shape: Shape) -> None:
        members = shape.group, shape.timeout
        self.shape, self.ranks = shape, reused(members, shape, lambda: Ranks(*members))
        self._key = next(self.ranks.keys)
        self._served: dict[str, object] = {}
        self.ranks.server.keep(self._key, self, self._served)

    def parameter(self, name: str, values: Tensor, requires_grad: bool) -> nn.Parameter:
        """From a shard, from all the experts or from this rank's."""
        shard = TraceableShard._of(name, values.detach(), self.shape.num_experts, self.ranks.coordinator)
        parameter: Any = nn.Parameter(shard, requires_grad)
        with self.ranks.coordinator.changing(shard.device, values=False):
            parameter._register(key_of("MoE", self._key, name))
        self._served[name] = parameter._origin
        return parameter  # type: ignore[no-any-return]

    def __deepcopy__(self, memo: object) -> "Sharding":
        return Sharding(self.shape)

    __reduce__ = SharedExchange.__reduce__


class RoutedExperts(nn.Module):
    """`gate_up` and `down` have the shapes of all the experts. `options` are for `moe`."""

    gate_up: nn.Parameter
    down: nn.Parameter

    def __init__(self, gate_up: Tensor, down: Tensor, shape: Shape | None, **options: Any) -> None:
        super().__init__()
        self._options, self._keeper = options, CopyKeeper(options["format"])
        self._sharding = None if shape is None else Sharding(shape)
        self._shared: SharedExchange | None = None
        self.gate_up, self.down = nn.Parameter(gate_up), nn.Parameter(down)
        if self._sharding:
            hide_from_fsdp(self)
            self.register_load_state_dict_post_hook(RoutedExperts._after_load)  # type: ignore[no-untyped-call]
            self._connect()

    def reset_parameters(self) -> None:
        """Each expert has a seed of its own, so its values do not depend on the number of ranks."""
        for parameter in (self.gate_up, self.down):
            if not isinstance(parameter, ExpertShard) and type(parameter) is not nn.Parameter:
                draw(parameter)  # FSDP has sharded it.
                continue
            seed = int(torch.randint(2**62, (), device="cpu"))
            first = parameter.local_experts.start if isinstance(parameter, ExpertShard) else 0
            for expert, matrix in enumerate(() if parameter.is_meta else local(parameter.detach()), first):
                draw(matrix, torch.Generator(matrix.device).manual_seed(seed + expert))

    def forward(
        self, x: Tensor, ids: Tensor, weights: Tensor, shared: tuple[Tensor, Tensor] | None
    ) -> Tensor:
        part = traced_local if self._sharding else local
        gate_up, down = part(self.gate_up).to(x.dtype), part(self.down).to(x.dtype)
        exchange = self._shared.exchange if self._shared else None
        kept = Kept(self._keeper.handle(self, (gate_up, down), (self.gate_up, self.down)))
        return moe(
            x, ids, weights, gate_up, down, exchange=exchange, shared=shared, _kept=kept, **self._options
        )

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Shards what is assigned, as by `load_state_dict(assign=True)`."""
        if self._sharding and param is not None and param is not self._parameters.get(name):
            param = self._sharding.parameter(name, param, param.requires_grad)
        super().register_parameter(name, param)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "RoutedExperts":
        """A shard stays the same object, with its hooks, except on the way to or from the meta device."""
        if not self._sharding:
            return super()._apply(fn, recurse)  # type: ignore[no-any-return, no-untyped-call]
        for name, shard in list(self._parameters.items()):
            assert isinstance(shard, ExpertShard)
            with torch.no_grad():
                values = fn(shard._local)
                if values.is_meta != shard.is_meta:
                    self._parameters[name] = self._sharding.parameter(name, values, shard.requires_grad)
                elif values is not shard._local:
                    grad, shard.grad, shard.data = shard.grad, None, shard._wrap(values)
                    shard.grad = None if grad is None else shard._wrap(fn(local(grad)))
        self._connect()
        return self

    def _connect(self) -> None:
        """It does not wait for the first call, which a compiler may be tracing."""
        connected = self._shared and self._shared.exchange.device == self.down.device
        if self._sharding and not (connected or self.down.is_meta):
            self._shared = SharedExchange.get(self._sharding.shape, self.down.device)

    def _after_load(self, keys: object) -> None:
        assert self._sharding
        self._sharding.ranks.coordinator.end_change()
        self._connect()


def draw(weight: Tensor, generator: torch.Generator | None = None) -> None:
    """As `nn.Linear` draws its weight."""
    bound = weight.shape[-1] ** -0.5
    nn.init.uniform_(weight, -bound, bound, generator)
