"""Gives transformers' experts interface to the families that lack it, by putting `StackedExperts` in their blocks.

The parameters then have the usual names, such as `experts.down_proj`. Checkpoints keep the family's own.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.activations import ACT2FN

from tokenyard.integrations.transformers import blocks
from tokenyard.integrations.transformers.blocks import with_own_forward
from tokenyard.integrations.transformers.modules import UNQUANTIZED_TYPES, has_interface
from tokenyard.integrations.transformers.places import Place, join, split
from tokenyard.integrations.transformers.stacked import ClampedExperts, StackedExperts


class Family(NamedTuple):
    places: Mapping[str, tuple[Place, ...]]  # By the new parameters' names. Their own are within the block.
    act_fn: Callable[[Any], Any]  # From the block.
    forward: blocks.Forward | None  # For the block, unless its own will do.


def _stacks(gate_up: str, down: str, transposed: bool = False) -> dict[str, tuple[Place, ...]]:
    return {
        "gate_up_proj": (Place(gate_up, transposed=transposed),),
        "down_proj": (Place(down, transposed=transposed),),
    }


def _one_by_one(up: str, down: str, has_bias: bool = False) -> dict[str, tuple[Place, ...]]:
    kinds = {"": "weight", "_bias": "bias"} if has_bias else {"": "weight"}
    return {
        name + suffix: (Place(f"experts.expert_{{}}.{own}.{kind}"),)
        for suffix, kind in kinds.items()
        for name, own in (("up_proj", up), ("down_proj", down))
    }


_USUAL = ("experts.gate_up_proj", "experts.down_proj")
_DBRX = {
    "gate_up_proj": (Place("experts.mlp.w1", 0, 2, flat=True), Place("experts.mlp.v1", 1, 2, flat=True)),
    "down_proj": (Place("experts.mlp.w2", transposed=True, flat=True),),
}
# By the class of the block. Later versions of transformers give some of them the interface, and those are left alone.
_FAMILIES = {
    "AriaTextMoELayer": Family(
        _stacks("experts.fc1.weight", "experts.fc2.weight", transposed=True),
        lambda block: ACT2FN["silu"],
        with_own_forward(blocks.aria),
    ),
    "DbrxFFN": Family(_DBRX, lambda block: block.experts.mlp.activation_fn, with_own_forward(blocks.dbrx)),
    "JetMoeMoE": Family(
        _stacks("input_linear.weight", "output_linear.weight"),
        lambda block: block.activation,
        blocks.jetmoe_forward,
    ),
    "Llama4TextMoe": Family(
        _stacks(*_USUAL, transposed=True), lambda block: block.experts.act_fn, blocks.llama4_forward
    ),
    "LongcatFlashMoE": Family(
        _stacks(*_USUAL), lambda block: block.experts.act_fn, with_own_forward(blocks.longcat)
    ),
    "NllbMoeSparseMLP": Family(
        _one_by_one("fc1", "fc2", has_bias=True),
        lambda block: block.experts.expert_0.act,
        with_own_forward(blocks.nllb),
    ),
    "Step3p7SparseMoeBlock": Family(_stacks(*_USUAL), lambda block: block.experts.act_fn, None),
    "SwitchTransformersSparseMLP": Family(
        _one_by_one("wi", "wo"), lambda block: block.experts.expert_0.act, with_own_forward(blocks.switch)
    ),
}


def _names(places: tuple[Place, ...], experts: int) -> list[str]:
    return list(dict.fromkeys(place.name_of(expert) for place in places for expert in range(experts)))


def _count(block: Any) -> int:
    """Its number of experts, which each family keeps under another name, or 0."""
    fields = ("num_routed_experts", "num_experts", "groups")
    inner = [
        module for module in block.modules() if module is not block and "Expert" in type(module).__name__
    ]
    return next((int(getattr(one, field)) for one in inner for field in fields if hasattr(one, field)), 0)


def _old_modules(family: Family) -> set[str]:
    return {place.name.partition(".")[0] for places in family.places.values() for place in places}


def adaptable(model: nn.Module) -> Iterator[tuple[str, Any, Family]]:
    """The blocks that `adapt` would change. A quantiser or an adapter may have left one with other parameters."""
    for path, block in model.named_modules():
        family = _FAMILIES.get(type(block).__name__)
        if family and not any(has_interface(module) for module in block.modules()):
            own = {
                name: one
                for name, one in block.named_parameters()
                if name.partition(".")[0] in _old_modules(family)
            }
            wanted = {name for places in family.places.values() for name in _names(places, _count(block))}
            if (
                wanted
                and own.keys() == wanted
                and all(one.dtype in UNQUANTIZED_TYPES for one in own.values())
            ):
                yield path, block, family


def _stacked(places: tuple[Place, ...], experts: int, get: Callable[[str], Tensor]) -> Tensor:
    """One of the new parameters. A stack that the family already has stays as it is."""
    place, first = places[0], get(places[0].name_of(0))
    if not place.is_numbered and not place.flat:
        return first if len(first) == experts else first[:experts].detach().clone()
    matrix = place.oriented(first[None] if place.is_numbered else first.unflatten(0, (experts, -1)))
    stack = first.new_empty(experts, matrix.shape[1] * len(places), *matrix.shape[2:])
    with torch.no_grad():
        join(places, stack, get)
    return stack


def _accept_own_names(block: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook for `load_state_dict`."""
    module = next(one for one in block.modules() if isinstance(one, StackedExperts))
    for name, places in module.places.items():
        keys = [prefix + own for own in _names(places, module.num_experts)]
        key = f"{prefix}experts.{name}"
        if all(own in state for own in keys) and (keys != [key] or module.unused_experts):
            given = {own.removeprefix(prefix): state.pop(own) for own in keys}
            state[key] = _stacked(places, module.num_experts, given.__getitem__)


def _adapt(block: Any, family: Family, config: Any) -> None:
    old = block._modules.get("experts")
    parameters: dict[str, Any] = {}
    for name, places in family.places.items():
        stack, first = (
            _stacked(places, _count(block), block.get_parameter),
            block.get_parameter(places[0].name_of(0)),
        )
        parameters[name] = first if stack is first else nn.Parameter(stack, first.requires_grad)
    limit = getattr(old, "limit", math.inf)
    module: Any = (StackedExperts if limit == math.inf else ClampedExperts)(
        config, parameters, family.places, family.act_fn(block)
    )
    module.has_gate, module.has_bias = "gate_up_proj" in parameters, "down_proj_bias" in parameters
    module.is_transposed = all(places[0].transposed for places in family.places.values())
    module.limit, module.unused_experts = limit, getattr(old, "zero_expert_num", 0)
    module.dropout = old.expert_0.dropout.p if isinstance(old, nn.ModuleDict) else 0.0  # type: ignore[union-attr]
    for name in _old_modules(family) - {"experts"}:
        delattr(block, name)
    # The family's way to initialise the block looks for its old modules.
    block.experts, block._is_hf_initialized = module.train(block.training), True
    block.register_load_state_dict_pre_hook(_accept_own_names)
    if family.forward:
        block.forward = functools.partial(family.forward, block)


def owner_of(model: Any, path: str) -> Any:
    """The innermost `PreTrainedModel` around a module."""
    steps = path.split(".")
    outer = [model.get_submodule(".".join(steps[:count])) for count in range(len(steps))]
    return [module for module in outer if isinstance(module, PreTrainedModel)][-1]


def adapt(model: Any) -> None:
    """Changes the model in place. It computes the same afterwards, with any `experts_implementation`."""
    for path, block, family in list(adaptable(model)):
        _adapt(block, family, owner_of(model, path).config)


def adapted(model: nn.Module) -> Iterator[tuple[str, StackedExperts]]:
    return ((path, module) for path, module in model.named_modules() if isinstance(module, StackedExperts))


def under_own_names(model: nn.Module, state: dict[str, Tensor]) -> None:
    """Gives the plain experts in a state dict the names and shapes that their family has for them."""
    for path, module in adapted(model):
        for name, places in module.places.items():
            if (stack := state.pop(f"{path}.{name}", None)) is not None:
                if name == "gate_up_proj" and module.unused_experts:
                    stack = torch.cat([stack, stack.new_zeros(module.unused_experts, *stack.shape[1:])])
                for own, part in split(places, stack.mT if module.is_transposed else stack):
                    state[path.removesuffix("experts") + own] = part.clone(
                        memory_format=torch.contiguous_format
                    )
