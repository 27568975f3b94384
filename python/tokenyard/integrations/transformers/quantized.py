"""A live model with quantised weights: casting it, loading into it and saving it.

A quantised weight is two parameters, the elements and their scales, which mean nothing apart or in another type.
What is installed here is a hook or a `functools.partial` of a plain function, so `deepcopy` binds it to the copy.
"""

import copy
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

import tokenyard as ty
from tokenyard.integrations.transformers.formats import FP8, MXFP4, as_quantized
from tokenyard.integrations.transformers.modules import (
    SCALES,
    UNQUANTIZED_TYPES,
    configured_type,
    expert_modules,
    format_name,
    is_quantized,
    refuse_adapter,
)
from tokenyard.shards import ExpertShard, local


def _quantized_names(module: nn.Module) -> list[str]:
    return [name for name in module._parameters if name + SCALES in module._parameters]


def _quantized_weights(model: nn.Module) -> Iterator[tuple[str, Tensor, Tensor]]:
    """The name, the elements and the scales of every quantised weight."""
    for path, module in model.named_modules():
        for name in _quantized_names(module):
            yield f"{path}.{name}" if path else name, getattr(module, name), getattr(module, name + SCALES)


def _apply(module: Any, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
    """`nn.Module._apply`, through which every cast and move goes. Elements and scales only move."""
    stored = [getattr(module, name + suffix) for name in _quantized_names(module) for suffix in ("", SCALES)]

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


def _quantize_like(
    key: str, plain: Tensor, elements: Tensor, scales: Tensor, round_scale: bool, whole: bool
) -> tuple[Tensor, Tensor]:
    """The elements and scales of `plain`, which is laid out as in the model that is not quantised."""
    format = format_name(elements, scales)
    is_transposed, packed = elements.dtype == torch.uint8, 2 if format == "mxfp4" else 1
    *others, n, k = elements.shape
    shape = [*others, k * packed, n] if is_transposed else [*others, n, k * packed]
    if list(plain.shape) != shape:
        raise ValueError(f"{key} has shape {list(plain.shape)} in the state dict, but must have {shape}.")
    if isinstance(elements, ExpertShard) and not isinstance(plain, ExpertShard) and not whole:
        plain = elements._wrap(elements._part_of(plain.detach()))
    values = local(plain.detach())
    values = (values.mT if is_transposed else values).contiguous()
    blocks = format == "fp8_block"
    stored = ty.quantize(values, format, round_scale=blocks and (round_scale or scales.itemsize == 1))
    if stored.scales.shape[-2:] != scales.shape[-2:]:
        raise ValueError(
            f"tokenyard cannot quantise {key} in this model's blocks. Give its elements and scales."
        )
    new_scales = stored.scales.to(scales.dtype) if blocks else stored.scales.view(scales.dtype)
    data = stored.data.view(elements.dtype)
    if isinstance(plain, ExpertShard):
        return plain._wrap(data), plain._wrap(new_scales)
    return data, new_scales


def _dequantize_state(module: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """For layers that are quantised in a checkpoint and not in the model."""
    for name, parameter in module.named_parameters():
        key = prefix + name
        is_unquantized = parameter.dtype in UNQUANTIZED_TYPES and not name.endswith(SCALES)
        if is_unquantized and key in state and state[key].itemsize == 1:
            if key + SCALES not in state:
                raise ValueError(f"{key} is quantised in the state dict, which has no {key + SCALES}.")
            weight = as_quantized(key, state[key], state.pop(key + SCALES), FP8)
            state[key] = weight.dequantize(parameter.dtype)


def _convert_state(
    round_scale: bool, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any, whole: bool = False
) -> None:
    """Before `load_state_dict` copies anything, as it would round unquantised weights to elements under the old scales.

    Unless `whole`, it quantises only this rank's experts.
    """
    _dequantize_state(module, state, prefix)
    for name, elements, scales in _quantized_weights(module):
        key = prefix + name
        if all(key + suffix in state for suffix in MXFP4.suffixes):
            blocks, state[key + SCALES] = (state.pop(key + suffix) for suffix in MXFP4.suffixes)
            state[key] = blocks.flatten(-2)
        types = [getattr(state.get(own), "dtype", "missing") for own in (key, key + SCALES)]
        if types[0] in UNQUANTIZED_TYPES and types[1] == "missing":
            stored = _quantize_like(key, state[key], elements, scales, round_scale, whole)
            state[key], state[key + SCALES] = stored
        elif types not in (["missing"] * 2, [elements.dtype, scales.dtype]):
            raise ValueError(
                f"{key} is quantised, and takes either {elements.dtype} elements together with {scales.dtype} "
                f"scales in {key + SCALES}, or unquantised weights alone. The state dict's are "
                f"{types[0]} and {types[1]}."
            )


def _current_config(model: Any) -> dict[str, Any]:
    return quantization_config_of(model, getattr(model.config, "quantization_config", None))


def _rounds_scales(model: Any) -> bool:
    """Whether the checkpoint promises that its scales are powers of two."""
    return _current_config(model).get("scale_fmt") == "ue8m0"


def quantization_config_of(model: Any, given: Any) -> dict[str, Any]:
    """The `quantization_config` of the model as it is now, with whatever else `given` said of it."""
    settings: dict[str, Any] = dict(given.to_dict() if hasattr(given, "to_dict") else given or {})
    experts = dict(expert_modules(model))
    plain = [
        name
        for name, module in model.named_modules()
        if (isinstance(module, nn.Linear) or name in experts) and not _quantized_names(module)
    ]
    declared = settings.get("modules_to_not_convert") or settings.get("ignored_layers") or []
    settings["modules_to_not_convert"] = list(dict.fromkeys([*declared, *plain]))
    module = next(filter(is_quantized, experts.values()))
    if module.down_proj.dtype == torch.uint8:
        return settings | {"quant_method": "mxfp4"}
    derived = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": list(getattr(module, "block_size", None) or (128, 128)),
        "scale_fmt": "ue8m0" if getattr(module, "down_proj" + SCALES).itemsize == 1 else "float",
        "expert_dtype": "fp4" if module.down_proj.dtype == torch.int8 else "fp8",
    }
    return derived | settings


def _as_stored(model: Any, state: dict[str, Tensor], original_format: bool) -> dict[str, Tensor]:
    """`state` under a checkpoint's names. Scales go through the conversions of their weights."""
    for key in model._keys_to_ignore_on_save or ():
        state.pop(key, None)
    state = remove_tied_weights_from_state_dict(state, model)
    scales = {}
    for name, elements, _ in _quantized_weights(model):
        if name not in state:
            continue
        if elements.dtype == torch.uint8:
            state[name + "_blocks"] = state.pop(name).unflatten(-1, (-1, 16))
            state[name + "_scales"] = state.pop(name + SCALES)
        elif original_format:
            # Splitting a stack copies it, which a GPU may have no room for.
            state[name], scales[name] = state[name].cpu(), state.pop(name + SCALES).cpu()
    if not original_format:
        return state
    state = revert_weight_conversion(model, state)
    for key, tensor in revert_weight_conversion(model, scales).items():
        # As it splits a stack, transformers 5.17 drops every dimension of size 1.
        rows = math.ceil(len(state[key]) / 128)
        state[key + SCALES] = tensor.reshape(rows, -1) if tensor.ndim < state[key].ndim else tensor
    return state


def _save_pretrained(model: Any, *args: Any, **options: Any) -> Any:
    """transformers changes the configuration as it saves, so it is given a shallow copy of the model."""
    saved = object.__new__(type(model))
    vars(saved).update(vars(model), config=copy.deepcopy(model.config))
    # A quantiser would replace `state_dict`.
    vars(saved).pop("hf_quantizer", None)
    call = inspect.signature(type(model).save_pretrained).bind(saved, *args, **options)
    # With an adapter, transformers saves nothing else.
    if not getattr(model, "_hf_peft_config_loaded", False):
        saved.config.quantization_config = _current_config(model)
        state = call.arguments.get("state_dict")
        state = dict(model.state_dict() if state is None else state)
        _convert_state(_rounds_scales(model), model, state, "", whole=True)
        state = _as_stored(model, state, call.arguments.get("save_original_format", True))
        call.arguments.update(state_dict=state, save_original_format=False)
    return type(model).save_pretrained(*call.args, **call.kwargs)


def _refuse_adapter(wrapper: nn.Module, name: str, module: nn.Module | None) -> None:
    """A hook that sees peft wrap an expert module, and raises if the adapter is for a quantised weight."""
    if name == "base_layer" and module and "tokenyard_dtype" in vars(module):
        parameter = vars(wrapper).get("parameter_name")
        if parameter in _quantized_names(module):
            refuse_adapter(str(parameter))


@functools.cache
def _install_hook() -> None:
    register_module_module_registration_hook(_refuse_adapter)


def protect_quantized(model: Any) -> None:
    """Makes casts, `load_state_dict` and `save_pretrained` right for a model with quantised experts."""
    if not any(is_quantized(module) for _, module in expert_modules(model)):
        return
    _install_hook()
    convert_state = functools.partial(_convert_state, _rounds_scales(model))
    for module in model.modules():
        if "tokenyard_dtype" in vars(module) or next(_quantized_weights(module), None) is None:
            continue
        module.tokenyard_dtype = configured_type(model.config)
        module.register_load_state_dict_pre_hook(convert_state)
        if _quantized_names(module):
            module._apply = functools.partial(_apply, module)
    vars(model).setdefault("save_pretrained", functools.partial(_save_pretrained, model))
