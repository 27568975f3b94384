"""Spreads a model's experts over ranks, in place.

Each expert module gets `ExpertShard` parameters and a `Layer` as its `forward`. The model's methods that assume one
process, such as `generate` and `save_pretrained`, are wrapped on the instance.
"""

import copy
import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parallel import DistributedDataParallel
from transformers import ContinuousBatchingConfig, PreTrainedModel

from tokenyard.group import AnyGroup
from tokenyard.integrations.transformers.checkpoint_names import accept_checkpoint_names
from tokenyard.integrations.transformers.exchanges import Exchanges
from tokenyard.integrations.transformers.families import adapt
from tokenyard.integrations.transformers.layer import Layer
from tokenyard.integrations.transformers.modules import find_experts, parameter_names
from tokenyard.integrations.transformers.quantized import protect_quantized
from tokenyard.integrations.transformers.saving import save_pretrained
from tokenyard.shards.data_parallel import hide_from_fsdp, install_hooks
from tokenyard.shards.optimizers import note_replaced

_Model = TypeVar("_Model", bound=PreTrainedModel)


class _Sharding:
    """A model's `tokenyard_sharding`. When it is collected, the server keeps its blocks until no rank needs them."""

    def __init__(self, exchanges: Exchanges, blocks: list[nn.Module], key: int = 1) -> None:
        self.exchanges, self._blocks, self._key = exchanges, blocks, key
        exchanges.server.keep(key, self, blocks)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Sharding":
        with self.exchanges.coordinator.calling():
            key = self.exchanges.coordinator.key_of_copy(self._key)
        return _Sharding(self.exchanges, copy.deepcopy(self._blocks, memo), key)


def _on_parameter(module: nn.Module, name: str, parameter: nn.Parameter | None) -> Any:
    """Shards what is assigned to a sharded module, as by `load_state_dict(assign=True)`."""
    layer = vars(module).get("tokenyard_layer")
    if layer and parameter is not None and name in layer.parameters:
        return layer.shard_parameter(name, parameter)
    return None


@functools.cache
def _install_hooks() -> None:
    install_hooks()
    register_module_parameter_registration_hook(_on_parameter)


def _generate(model: Any, generate_alone: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A rank that has finished goes on serving, which is quicker here than from the background thread."""
    exchanges = model.tokenyard_sharding.exchanges
    with exchanges.coordinator.generation():
        result = generate_alone(*args, **kwargs)
    exchanges.coordinator.serve_until(lambda messages: not any(message.generating for message in messages))
    exchanges.check()
    return result


def _init_continuous_batching(
    model: Any,
    plain: Callable[..., Any],
    generation_config: Any = None,
    continuous_batching_config: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Each rank has its own batches, so ranks could not replay the same graphs."""
    generation = generation_config or model.generation_config
    config = continuous_batching_config or getattr(generation, "continuous_batching_config", None)
    config = config or ContinuousBatchingConfig()
    if any(config.cuda_graph_booleans):
        raise ValueError("Continuous batching cannot capture a sharded model. Leave use_cuda_graph unset.")
    return plain(generation_config, dataclasses.replace(config, use_cuda_graph=False), *args, **kwargs)


def _end_load(model: Any, keys: object) -> None:
    model.tokenyard_sharding.exchanges.coordinator.end_change()


def _wrap_method(model: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replaces a method by `wrapper(model, method, ...)`, as a partial, which `deepcopy` binds to the copy."""
    plain = getattr(model, name)
    setattr(model, name, functools.update_wrapper(functools.partial(wrapper, model, plain), plain))


def install_shards(model: Any, experts: Mapping[str, int], exchanges: Exchanges) -> None:
    """Shards the modules named in `experts`, which gives their numbers of experts. Each holds all, or this rank's."""
    _install_hooks()
    protect_quantized(model)
    blocks = []
    uses = Counter(id(one) for _, one in model.named_parameters(remove_duplicate=False))
    tied = {key for key, count in uses.items() if count > 1}
    # By id. Tied modules, such as DiffusionGemma's encoder and decoder, go on sharing their parameters.
    replaced: dict[int, tuple[Any, Any]] = {}
    for order, (path, count) in enumerate(experts.items()):
        module = model.get_submodule(path)
        parent, _, name = path.replace(".base_layer", "").rpartition(".")
        blocks.append(model.get_submodule(parent))
        layer = Layer(exchanges, module, blocks[-1], name, count, order)
        for own in parameter_names(module):
            if id(before := getattr(module, own)) in replaced:
                layer.parameters[own] = replaced[id(before)][1]
                setattr(module, own, layer.parameters[own])
            elif (held := layer.shard_parameter(own, before)) is not before:
                note_replaced(before)
                if id(before) in tied:
                    replaced[id(before)] = before, held
                setattr(module, own, held)
        # No other implementation can run a shard, so the configuration no longer chooses one.
        module.forward = module.tokenyard_layer = layer
        if exchanges.coordinator.size > 1:
            module._apply = layer.apply
            hide_from_fsdp(module)
    model.set_experts_implementation("tokenyard")
    model.tokenyard_sharding = _Sharding(exchanges, blocks)
    # A local group gets no barrier before its first change: one thread may prepare its ranks' models in turn.
    if exchanges.coordinator.process_group is not None:
        exchanges.coordinator.end_change()
    model.register_load_state_dict_pre_hook(accept_checkpoint_names)
    model.register_load_state_dict_post_hook(_end_load)
    if model.can_generate():
        _wrap_method(model, "generate", _generate)
    if exchanges.coordinator.size > 1:
        _wrap_method(model, "save_pretrained", save_pretrained)
        if hasattr(model, "init_continuous_batching"):
            _wrap_method(model, "init_continuous_batching", _init_continuous_batching)


def shard_experts(
    model: _Model,
    group: AnyGroup,
    *,
    max_tokens: int,
    timeout: float = 60.0,
    invariant: bool = False,
    sms: int | None = None,
) -> _Model:
    """Leaves this rank its share of every layer's experts, in place. It is collective.

    Afterwards each rank runs the model on its own inputs.

    Args:
        model: a `PreTrainedModel` that holds all its experts, and is not yet under DDP or FSDP.
        group: a `torch.distributed` process group, one member of `local_group(n)`, or None for a single rank.
        max_tokens: int, the most tokens that a rank sends at once. A layer with more runs in several parts.
        timeout: float, the seconds that any one wait for a peer may take.
        invariant: bool, whether a token's bits must depend neither on the batch nor on the number of ranks.
        sms: int, the most SMs, or CPU threads, that dispatch and combine use. None leaves it to the exchange.

    Returns:
        `model`. On several ranks, its expert parameters are now `ExpertShard`s.
    """
    if any(hasattr(module, "tokenyard_layer") for module in model.modules()):
        raise ValueError("model is already sharded, but must hold all of its experts.")
    for name, module in model.named_modules():
        if isinstance(module, DistributedDataParallel) or getattr(module, "_is_fsdp_managed_module", False):
            raise ValueError(
                f"{name or 'model'} is under DDP or FSDP. Shard the experts first, then wrap the model."
            )
    adapt(model)
    find_experts(model)
    exchanges = Exchanges(group, max_tokens=max_tokens, timeout=timeout, invariant=invariant, sms=sms)
    whole = next(module for module in model.modules() if isinstance(module, PreTrainedModel))
    experts = {name: len(module.down_proj) for name, module in find_experts(whole).items()}
    install_shards(whole, experts, exchanges)
    return model


def _exchanges_of(model: nn.Module) -> Exchanges:
    for module in model.modules():
        if layer := vars(module).get("tokenyard_layer"):
            exchanges: Exchanges = layer.exchanges
            return exchanges
    raise ValueError(f"model is a {type(model).__name__} that is not sharded. Call shard_experts first.")


def check(model: nn.Module) -> None:
    """`Exchange.check` for a sharded model. `generate()` calls it, but a plain forward pass does not.

    Args:
        model: an `nn.Module` from `shard_experts` or `from_pretrained`, or one that contains it.
    """
    _exchanges_of(model).check()


def recover(model: nn.Module) -> list[int]:
    """`Exchange.recover` for a sharded model and its copies. Ranks that are idle take part by themselves.

    Args:
        model: an `nn.Module` from `shard_experts` or `from_pretrained`, or one that contains it.

    Returns:
        The ranks that are excluded, as a list of ints.
    """
    return _exchanges_of(model).coordinator.recover()
