"""Keeps a live model's quantised weights valid as it is cast, loaded into and saved.

A quantised weight is several parameters, which mean nothing apart or in another type. What is installed here is a hook
or a `functools.partial` of a plain function, so `deepcopy` binds it to the copy.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from tokenyard.integrations.transformers.families import adapted
from tokenyard.integrations.transformers.modules import (
    configured_type,
    expert_modules,
    is_quantized,
    refuse_adapter,
)
from tokenyard.integrations.transformers.new_weights import (
    convert_state,
    quantized_names,
    quantized_weights,
)
from tokenyard.integrations.transformers.stacks import parts_in
from tokenyard.integrations.transformers.writer import rounds_scales, save_as_it_came


def _apply(module: Any, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
    """`nn.Module._apply`, through which every cast and move goes. Elements and scales only move."""
    stored = [
        part for name in quantized_names(module) for part in parts_in(module._parameters, name).values()
    ]

    def probe(dtype: torch.dtype) -> Tensor:
        return convert(torch.empty(0, dtype=dtype, device=stored[0].device))

    def convert_or_move(tensor: Tensor) -> Tensor:
        if any(tensor is own for own in stored) and (cast := probe(tensor.dtype)).dtype != tensor.dtype:
            return tensor.to(cast.device)
        return convert(tensor)

    dtype = probe(module.tokenyard_dtype).dtype
    result = type(module)._apply(module, convert_or_move, *args, **kwargs)
    module.tokenyard_dtype = dtype
    return result


def _refuse_adapter(wrapper: nn.Module, name: str, module: nn.Module | None) -> None:
    """A hook that sees peft wrap an expert module, and raises if the adapter is for a quantised weight."""
    if name == "base_layer" and module and "tokenyard_dtype" in vars(module):
        parameter = vars(wrapper).get("parameter_name")
        if parameter in quantized_names(module):
            refuse_adapter(str(parameter))


@functools.cache
def _install_hook() -> None:
    register_module_module_registration_hook(_refuse_adapter)


def protect_quantized(model: Any) -> None:
    """Makes casts, `load_state_dict` and `save_pretrained` right for a model with quantised or adapted experts."""
    quantized = "tokenyard_checkpoint" in vars(model) or any(
        is_quantized(module) for _, module in expert_modules(model)
    )
    if quantized or any(adapted(model)):
        vars(model).setdefault("save_pretrained", functools.partial(save_as_it_came, model))
    if not quantized:
        return
    _install_hook()
    convert = functools.partial(convert_state, rounds_scales(model))
    for module in model.modules():
        if "tokenyard_dtype" in vars(module) or next(quantized_weights(module), None) is None:
            continue
        module.tokenyard_dtype = configured_type(model.config)
        module.register_load_state_dict_pre_hook(convert)
        if quantized_names(module):
            module._apply = functools.partial(_apply, module)
