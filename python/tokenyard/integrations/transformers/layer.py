"""The forward pass of a sharded expert module.

A call asks the coordinator to run this layer, and runs `moe` once the ranks agree. A rank that is doing something else
serves the request: it runs the same `moe` with no tokens of its own, so that the others' tokens reach its experts.
"""

import copy
import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from tokenyard.integrations.transformers import adapters
from tokenyard.integrations.transformers.exchanges import Exchanges
from tokenyard.integrations.transformers.modules import (
    UNQUANTIZED_TYPES,
    hidden_size,
    moe_inputs,
    parameter_names,
    run_moe,
    value_type,
    with_any_norm,
)
from tokenyard.shards import ExpertShard, local
from tokenyard.shards.coordinator import NotServed
from tokenyard.shards.data_parallel import follow_fsdp
from tokenyard.shards.gathering import Registered, version_of
from tokenyard.shards.optimizers import watch_adapters
from tokenyard.shards.requests import Request, Step, key_of

# A request's mode has grad mode in bit 0, the tokens' type in bits 1 and 2, and top-k from bit 3. From this bit up it
# has a hash of the adapters. A serving rank, which has no tokens, builds its empty inputs from the low bits.
_MODE_BITS = 20


class _NoBackward(torch.autograd.Function):
    """Marks the result of a pass that other ranks only served, so that backward raises and does not wait for them."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, *inputs: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        raise RuntimeError(
            "Other ranks did not make this forward pass, so it has no backward pass. For gradients, every rank of "
            "the expert group runs the model."
        )


class Layer:
    """A module's `forward`, and a task of the coordinator. It holds the module weakly, so dropping a model frees it."""

    def __init__(
        self, exchanges: Exchanges, module: Any, block: nn.Module, name: str, experts: int, order: int
    ) -> None:
        self.exchanges, self.experts = exchanges, experts
        self.parameters: dict[str, ExpertShard] = {}  # There are none on one rank.
        self._module: Any = weakref.ref(module)
        self._block: Any = weakref.ref(block)
        self._class, self._name, self._order = type(module), name, order
        self._key = key_of("layer", order)
        self._agreed_versions: list[int] = []  # The weights' versions when all ranks last ran this layer.
        self._serving: Any = None  # The copies of the adapters that can_serve checked, for serve to use.
        self._apply = vars(module).get("_apply")
        exchanges.coordinator.tasks[self._key] = self

    def shard_parameter(self, name: str, parameter: Tensor) -> Any:
        """The sharded parameter `name`, from a shard, from all the experts or from this rank's."""
        coordinator = self.exchanges.coordinator
        if coordinator.size == 1 or parameter is self.parameters.get(name):
            return parameter
        held: Any = parameter
        ours = isinstance(held, ExpertShard) and held._coordinator is coordinator
        if not ours or isinstance(held._origin, Registered):
            shard = ExpertShard._of(name, parameter.detach(), self.experts, coordinator)
            held = nn.Parameter(shard, parameter.requires_grad)
        with coordinator.changing(held.device, values=name in self.parameters):
            held._register(key_of(self._key, name))
            self.parameters[name] = held
            self._agreed_versions = []
        return held

    def apply(self, *args: Any, **kwargs: Any) -> Any:
        """The module's `_apply`, which makes new parameters on the way to the meta device and back."""
        module = self._module()
        (self._apply or functools.partial(self._class._apply, module))(*args, **kwargs)
        for name in self.parameters:
            setattr(module, name, self.shard_parameter(name, module._parameters[name]))
        return module

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return with_any_norm(self._module(), self._experts, hidden_states, top_k_index, top_k_weights)

    def _experts(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        module = self._module()
        dtype = _compute_type(module, hidden_states)
        x, ids, weights = moe_inputs(hidden_states, top_k_index, top_k_weights, self.experts, dtype)
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            # A replay cannot agree on anything, so a graph has one `moe` a layer, and every rank replays it.
            self.exchanges.coordinator.captured = True
            return self._moe(module, x, ids, weights).to(hidden_states.dtype)
        return self._request(module, x, ids, weights).to(hidden_states.dtype)

    def can_serve(self, request: Request) -> bool:
        module = self._module()
        if module is None:
            return False
        wrappers = self._wrappers(module)
        if wrappers:
            wrappers, module = adapters.private_copies(wrappers, module, self._class, self.parameters)
        self._serving = (wrappers, module) if wrappers else None
        if request.mode >> _MODE_BITS != self._adapter_key(module, wrappers):
            return False
        return self._is_registered(module) and request.version == self._version(self._versions(wrappers))

    def serve(self, step: Step) -> None:
        (wrappers, module), self._serving = self._serving or ([], self._module()), None
        low = step.request.mode % (1 << _MODE_BITS)
        dtype, top_k = UNQUANTIZED_TYPES[low >> 1 & 3], low >> 3
        x = torch.empty(0, hidden_size(module), dtype=dtype, device=local(module.down_proj).device)
        slots = x.new_empty(0, top_k)
        run = functools.partial(self._run, weakref.proxy(module), step.request.size)
        if wrappers:
            module.forward, run = run, wrappers[0].forward
        run(x, slots.long(), slots)

    def _request(self, module: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        coordinator, wrappers = self.exchanges.coordinator, self._wrappers(module)
        recording = torch.is_grad_enabled()
        parameters = (getattr(module, name) for name in parameter_names(module))
        tracked = [one for one in (x, weights, *parameters) if one.requires_grad] if recording else []
        low = ids.shape[1] << 3 | UNQUANTIZED_TYPES.index(x.dtype) << 1 | recording
        if tracked and self.parameters and (block := self._block()):
            _refuse_norm_under_fsdp(module, block)
            follow_fsdp(block)
            watch_adapters(adapters.parameters(wrappers), coordinator)
        with coordinator.calling():
            versions = self._versions(wrappers)
            request = Request(
                key=self._key,
                mode=self._adapter_key(module, wrappers) << _MODE_BITS | low,
                size=len(x),
                gradients=bool(tracked),
                version=self._version(versions),
                servable=self._is_registered(module),
                order=self._order,
            )
            with _disable_current_modes():
                step = self._agree(request, module.training)
            if step.by_all:
                self._agreed_versions = versions
            if not (step.request.gradients and step.by_all):
                with torch.no_grad():
                    result = self._run(module, step.request.size, x, ids, weights)
                return _NoBackward.apply(result, *tracked) if tracked else result  # type: ignore[no-untyped-call]
            self.exchanges.evaluates_alone = False
            # The other ranks' backward passes need this one's.
            x = x if tracked else x.detach().requires_grad_()
            result = self._run(module, step.request.size, x, ids, weights)
        if coordinator.size > 1:
            result.register_hook(self._before_backward)
        return result

    def _agree(self, request: Request, training: bool) -> Step:
        """A backward pass needs every rank. Grad mode alone, as in `model.eval()(x)`, does not say that one follows."""
        coordinator = self.exchanges.coordinator
        if request.gradients and (training or not self.exchanges.evaluates_alone):
            what = "to run this layer in grad mode too. To run the model on some ranks, use torch.no_grad()."
            try:
                return coordinator.agree(request._replace(servable=False), what)
            except NotServed:
                if training:
                    raise
                self.exchanges.evaluates_alone = True
        what = (
            "to run this layer. They hold other weights or adapters than this rank, or are in a backward pass, "
            "or have captured the model in a graph."
        )
        return coordinator.agree(request, what)

    def _before_backward(self, grad: Tensor) -> None:
        with _disable_current_modes():
            self.exchanges.coordinator.barrier((self._key, "backward"), "to run this backward pass too.")

    def _run(self, module: Any, tokens: int, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Runs `moe` in parts of at most `max_tokens`. `tokens` is the most that any rank has, so all run as many."""
        most, parts = self.exchanges.max_tokens, []
        for first in range(0, max(tokens, 1), most):
            bound = min(most, tokens - first)
            part = slice(first, first + bound)
            parts.append(self._moe(module, x[part], ids[part], weights[part], max_tokens=bound))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _moe(self, module: Any, x: Tensor, ids: Tensor, weights: Tensor, **options: Any) -> Tensor:
        exchange = self.exchanges.get(self.experts, ids.shape[1], x.shape[1], x.device)
        narrowed = x.dtype != value_type(module)
        with torch.autocast(x.device.type, x.dtype if narrowed else None, enabled=narrowed):
            return run_moe(module, x, ids, weights, exchange=exchange, **options)

    def _wrappers(self, module: Any) -> list[Any]:
        block = self._block()
        return adapters.wrappers_around(block._modules.get(self._name), module) if block else []

    def _adapter_key(self, module: Any, wrappers: list[Any]) -> int:
        """A hash of what is applied to the weights. A wrapper's parametrizations exist only while it runs."""
        parametrized = sorted(module._modules.get("parametrizations", ()))
        applied = adapters.state(wrappers) if wrappers else parametrized
        return key_of(applied) >> _MODE_BITS if applied else 0

    def _is_registered(self, module: Any) -> bool:
        """False while other tensors stand in for the parameters, as under `functional_call`."""
        return all(
            module._parameters.get(name, shard) is shard and isinstance(shard._origin, Registered)
            for name, shard in self.parameters.items()
        )

    def _versions(self, wrappers: list[Any]) -> list[int]:
        """Version counters, which see the writes that bypass `changing`: to adapters, or through `to_local()`."""
        shards = [shard._local for shard in self.parameters.values()]
        return [version_of(tensor) for tensor in (*shards, *adapters.parameters(wrappers))]

    def _version(self, versions: list[int]) -> int:
        changed = [new != old for new, old in zip(versions, self._agreed_versions, strict=False)]
        changes = self.exchanges.coordinator.changes
        return key_of(changes, changed) if any(changed) else changes

    def __deepcopy__(self, memo: dict[int, Any]) -> "Layer":
        other, coordinator = copy.copy(self), self.exchanges.coordinator
        memo[id(self)] = other
        block = memo.get(id(self._block()))
        other._module = weakref.ref(copy.deepcopy(self._module(), memo))
        other._block = weakref.ref(block) if block is not None else lambda: None
        other.parameters, other._apply = copy.deepcopy((self.parameters, self._apply), memo)
        other._agreed_versions = []
        with coordinator.calling():
            other._key = coordinator.key_of_copy(self._key)
            coordinator.tasks[other._key] = other
        return other


def _refuse_norm_under_fsdp(module: Any, block: nn.Module) -> None:
    """FSDP2 passes over the whole module, so nothing would average the norm's gradient."""
    if getattr(module, "has_post_expert_norm", False) and getattr(block, "_is_fsdp_managed_module", False):
        norms = [
            one
            for child in module.children()
            for one in child.parameters()
            if not isinstance(one, ExpertShard)
        ]
        if any(one.requires_grad for one in norms):
            raise ValueError(
                f"FSDP cannot train the norm within {type(module).__name__}. Freeze it, or use DDP."
            )


def _compute_type(module: Any, hidden_states: Tensor) -> torch.dtype:
    """Float32 experts follow autocast, and on a GPU the 16-bit tokens that FSDP's mixed precision gives them."""
    dtype, device = value_type(module), hidden_states.device.type
    if dtype != torch.float32:
        return dtype
    if torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return hidden_states.dtype if device == "cuda" and hidden_states.dtype in UNQUANTIZED_TYPES else dtype
