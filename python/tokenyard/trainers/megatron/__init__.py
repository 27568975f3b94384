"""Megatron-Core's routed experts on the native layer. Call `enable` before the model is built."""

import dataclasses
import functools
import inspect
import logging
from collections.abc import Callable
from typing import Any

from tokenyard.integrations.serving import Engine
from tokenyard.trainers.layer import Options

_ENGINE = Engine(
    "Megatron-Core",
    "megatron-core",
    ["0.21"],
    "tokenyard's enable()",
    logging.getLogger("megatron.tokenyard"),
)
_MOE = "megatron.core.transformer.moe"
_STEPS = (
    *("dispatch_preprocess", "token_dispatch", "dispatch_postprocess"),
    *("combine_preprocess", "token_combine", "combine_postprocess"),
)
_HOOKS = {
    f"{_MOE}.moe_layer:MoELayer": ["config", "submodules"],
    f"{_MOE}.moe_layer:MoESubmodules": ["experts"],
    f"{_MOE}.token_dispatcher:MoETokenDispatcher": ["config", "pg_collection"],
    **{f"{_MOE}.token_dispatcher:MoETokenDispatcher.{step}": [] for step in _STEPS},
    "megatron.core.dist_checkpointing.mapping:ShardedTensorFactory": ["build_fn", "merge_fn", "replica_id"],
    "megatron.core.tensor_parallel.random:get_expert_parallel_rng_tracker_name": [],
    "megatron.core.transformer.utils:make_sharded_object_for_checkpoint": ["sharded_offsets", "replica_id"],
}
_options: list[Options] = []  # Those of the latest `enable`.


def enable(
    *, format: str | None = None, max_tokens: int | None = None, timeout: float = Options.timeout
) -> None:
    """Every `MoELayer` that is built from now on runs its routed experts in tokenyard.

    Args:
        format: `"fp8"` runs the experts' GEMMs, and those of their gradients, in FP8.
        max_tokens: The most tokens that a rank brings to a layer. By default, the most that any has in its first call.
        timeout: The seconds that any one wait for a peer may take.
    """
    options = Options(format, max_tokens, timeout)
    if not _options:
        _ENGINE.require(_HOOKS)
        from megatron.core.transformer.moe.moe_layer import MoELayer

        _ENGINE.wrap(MoELayer, "__init__", _build)
    _options[:] = [options]


def _build(initialise: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
    """The router, the shared experts and any latent projections stay Megatron's."""
    from tokenyard.trainers.megatron.experts import NativeExperts, PassThrough
    from tokenyard.trainers.megatron.support import require_supported

    call = inspect.signature(initialise).bind(layer, *args, **kwargs)
    config, options = call.arguments["config"], _options[0]
    require_supported(config, options)
    experts = functools.partial(NativeExperts, options=options)
    call.arguments["submodules"] = dataclasses.replace(call.arguments["submodules"], experts=experts)
    initialise(*call.args, **call.kwargs)
    layer.token_dispatcher = PassThrough(config, layer.experts.groups)
    _ENGINE.log_once(logging.INFO, f"tokenyard runs the routed experts, with {options}.")
