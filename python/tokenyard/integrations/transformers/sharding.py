"""Spreads a model's experts over ranks, and runs them there."""

import functools
from typing import Any, TypeVar

from torch import Tensor, nn
from transformers import PreTrainedModel

from tokenyard.group import AnyGroup, as_rank_group, default_experts
from tokenyard.integrations.transformers.modules import (
    find_experts,
    parameter_names,
    require_supported,
    run_moe,
    value_type,
)
from tokenyard.integrations.transformers.steps import ShardedLayers

_Model = TypeVar("_Model", bound=PreTrainedModel)


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The forward pass of an expert module, sharded or whole."""
    sharded = getattr(module, "tokenyard_forward", None)
    if sharded is None:
        require_supported("these experts", module)
    experts = module.tokenyard_experts if sharded else len(module.down_proj)
    # To transformers, an id past the last expert is an unused slot.
    ids = top_k_index.masked_fill(top_k_index >= experts, -1)
    x = hidden_states.to(value_type(module))
    weights = top_k_weights if top_k_weights.dtype == x.dtype else top_k_weights.float()
    result: Tensor = sharded(x, ids, weights) if sharded else run_moe(module, x, ids, weights)
    return result.to(hidden_states.dtype)


def keep_share(module: Any, rank: int, size: int) -> None:
    """Drops the experts that other ranks own."""
    module.tokenyard_experts = len(module.down_proj)
    share = default_experts(module.tokenyard_experts, rank, size)
    for name in parameter_names(module):
        whole = getattr(module, name)
        setattr(
            module, name, nn.Parameter(whole.detach()[share.start : share.stop].clone(), whole.requires_grad)
        )


def connect(model: Any, layers: ShardedLayers) -> None:
    """Routes the model's expert modules through `layers`, and makes `generate` wait for the other ranks."""
    model.set_experts_implementation("tokenyard")
    for index, module in enumerate(find_experts(model).values()):
        module.tokenyard_forward = functools.partial(layers.forward, index)
        # A share is wrong under any other implementation, so the configuration no longer chooses.
        module.forward = functools.partial(experts_forward, module)
    model.tokenyard_layers = layers
    if not model.can_generate():
        return
    generate_alone = model.generate

    @functools.wraps(generate_alone)
    def generate(*args: Any, **kwargs: Any) -> Any:
        try:
            result = generate_alone(*args, **kwargs)
        except (ValueError, TypeError):
            # One rank's bad request does not strand the others.
            layers.serve_until_all_finish()
            raise
        layers.serve_until_all_finish()
        layers.check()
        return result

    model.generate = generate


def shard_experts(
    model: _Model,
    group: AnyGroup,
    *,
    max_tokens: int,
    timeout: float = 60.0,
    invariant: bool = False,
    sms: int | None = None,
) -> _Model:
    """Leaves this rank its share of every layer's experts, in place. It is collective, and returns `model`.

    Afterwards all ranks call `generate()` together, each with its own prompts. A layer with more than
    `max_tokens` tokens runs in several rounds.
    """
    modules = list(find_experts(model).values())
    if any(hasattr(module, "tokenyard_experts") for module in modules):
        raise ValueError("model is already sharded, but must hold all of its experts.")
    members = as_rank_group(group, timeout)
    layers = ShardedLayers(
        modules, members, max_tokens=max_tokens, timeout=timeout, invariant=invariant, sms=sms
    )
    for module in modules:
        keep_share(module, members.rank, members.size)
    connect(model, layers)
    return model


def check(model: Any) -> None:
    """`Exchange.check` for a sharded model. `generate()` calls it, but a plain forward pass does not."""
    model.tokenyard_layers.check()
