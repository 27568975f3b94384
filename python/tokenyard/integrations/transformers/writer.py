"""Saves a model with quantised weights, or one that families.py has changed, in the format that it came in."""

import copy
import functools
import inspect
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from tokenyard.integrations.transformers import stacks
from tokenyard.integrations.transformers.dense import Dense
from tokenyard.integrations.transformers.families import under_own_names
from tokenyard.integrations.transformers.filling import as_matrices
from tokenyard.integrations.transformers.modules import expert_modules, is_quantized
from tokenyard.integrations.transformers.new_weights import convert_state, quantized_names, quantized_weights
from tokenyard.integrations.transformers.schemes import Scheme, leave_out
from tokenyard.integrations.transformers.stacks import SCALES, SUFFIXES, storage_of
from tokenyard.integrations.transformers.storage import Storage

State = dict[str, Tensor]


class Checkpoint(NamedTuple):
    """A model's `tokenyard_checkpoint`: what `from_pretrained` knows of the quantised checkpoint that it read."""

    scheme: Scheme
    plain: dict[str, Storage]  # By parameter, for those of the experts that are not quantised.
    dense: dict[str, Dense]  # By their names in the checkpoint.
    unused: State

    def storages(self, model: nn.Module) -> dict[str, Storage]:
        found = {key: storage_of(module, name) for key, module, name in quantized_weights(model)}
        return self.plain | {key: storage for key, storage in found.items() if storage}


def _plain_modules(model: Any) -> list[str]:
    experts = dict(expert_modules(model))
    return [
        name
        for name, module in model.named_modules()
        if (isinstance(module, nn.Linear) or name in experts) and not quantized_names(module)
    ]


def _settings(model: Any) -> dict[str, Any]:
    given = getattr(model.config, "quantization_config", None)
    return dict(given.to_dict() if given and hasattr(given, "to_dict") else given or {})


def rounds_scales(model: Any) -> bool:
    """Whether the checkpoint promises that its scales are powers of two."""
    return _settings(model).get("scale_fmt") == "ue8m0"


def _fp8_settings(model: Any) -> dict[str, Any]:
    """The `quantization_config` for a model's parameters as they are, if transformers' FP8 modules can hold them."""
    settings = _settings(model)
    declared = settings.get("modules_to_not_convert") or settings.get("ignored_layers") or []
    settings["modules_to_not_convert"] = list(dict.fromkeys([*declared, *_plain_modules(model)]))
    settings.pop("modules_to_convert", None)
    module = next(module for _, module in expert_modules(model) if is_quantized(module))
    derived = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": list(getattr(module, "block_size", None) or (128, 128)),
        "scale_fmt": "ue8m0" if getattr(module, "down_proj" + SCALES).itemsize == 1 else "float",
        "expert_dtype": "fp4" if module.down_proj.dtype == torch.int8 else "fp8",
    }
    return derived | settings


def _from_fp8_modules(model: Any, state: State) -> State:
    """`state` under a checkpoint's names. Scales go through the conversions of their weights."""
    scales = {}
    for name, _, _ in quantized_weights(model):
        if name in state:
            # Splitting a stack copies it, which a GPU may have no room for.
            state[name], scales[name] = state[name].cpu(), state.pop(name + SCALES).cpu()
    state = revert_weight_conversion(model, state)
    for key, tensor in revert_weight_conversion(model, scales).items():
        # As it splits a stack, transformers 5.17 drops every dimension of size 1.
        rows = math.ceil(len(state[key]) / 128)
        state[key + SCALES] = tensor.reshape(rows, -1) if tensor.ndim < state[key].ndim else tensor
    return state


def _experts_as_stored(model: Any, checkpoint: Checkpoint, state: State) -> State:
    """Takes the experts out of `state`."""
    stored: State = {}
    for key, storage in checkpoint.storages(model).items():
        if key in state:
            parts = {part: state.pop(key + SUFFIXES[part]).cpu() for part in stacks.parts_in(state, key)}
            if not storage.layout.format:
                # The type follows the model's.
                parts["data"] = as_matrices(model.get_submodule(key.rpartition(".")[0]), parts["data"])
                weight = storage.tensors["weight"]._replace(dtype=parts["data"].dtype)
                storage = storage._replace(tensors={"weight": weight})
            for place in storage.places:
                stored.update(storage.write(place, functools.partial(stacks.take, parts, place)))
    return stored


def _quantize_dense(checkpoint: Checkpoint, state: State) -> list[str]:
    """Puts back the stored tensors of the weights that are unchanged. Returns the other modules' names.

    Engines fuse neighbours, such as attention's projections, so those are quantised either all or not at all.
    """
    written = {name: weight.write(state[name]) for name, weight in checkpoint.dense.items() if name in state}
    changed = {name.rsplit(".", 2)[0] for name, tensors in written.items() if tensors is None}
    for name, tensors in written.items():
        if tensors is not None and name.rsplit(".", 2)[0] not in changed:
            del state[name]
            state.update(tensors)
    return [name.removesuffix(".weight") for name in written if name.rsplit(".", 2)[0] in changed]


def _as_it_came(model: Any, checkpoint: Checkpoint, state: State) -> tuple[State, Any, dict[str, Any]]:
    """The tensors, the `quantization_config` and the files beside it."""
    experts = _experts_as_stored(model, checkpoint, state)
    under_own_names(model, state)
    stored = revert_weight_conversion(model, dict(state))
    left_out = _quantize_dense(checkpoint, stored)
    # What compressed-tensors has dequantised cannot be quantised again.
    if left_out or checkpoint.scheme.method == "fp8" or any(rule.group for rule in checkpoint.scheme.rules):
        # transformers goes by the model's names, and by its own defaults only while there is no list.
        plain = _plain_modules(model)
        sources = [f"{name}.weight" for name in plain if f"{name}.weight" in state]
        names = {name: revert_weight_conversion(model, {name: state[name].to("meta")}) for name in sources}
        quantized = checkpoint.dense.keys() - {f"{name}.weight" for name in left_out}
        plain = [name for name in plain if quantized.isdisjoint(names.get(f"{name}.weight", ()))]
        left_out += [name for name in plain if checkpoint.scheme.declared(name).layouts != ("plain",)]
    settings, side_files = leave_out(checkpoint.scheme, _settings(model), list(dict.fromkeys(left_out)))
    return stored | experts | checkpoint.unused, settings, side_files


def save_as_it_came(model: Any, *args: Any, **options: Any) -> Any:
    """`save_pretrained`. transformers changes the configuration as it saves, so it gets a shallow copy of the model."""
    saved = object.__new__(type(model))
    vars(saved).update(vars(model), config=copy.deepcopy(model.config))
    # A quantiser would replace `state_dict`.
    vars(saved).pop("hf_quantizer", None)
    call = inspect.signature(type(model).save_pretrained).bind(saved, *args, **options)
    # With an adapter, transformers saves nothing else.
    if getattr(model, "_hf_peft_config_loaded", False):
        return type(model).save_pretrained(*call.args, **call.kwargs)
    state = call.arguments.get("state_dict")
    state = dict(model.state_dict() if state is None else state)
    for key in model._keys_to_ignore_on_save or ():
        state.pop(key, None)
    state = remove_tied_weights_from_state_dict(state, model)
    # Unpacking copies the weights, which a GPU may have no room for.
    state = {key: tensor.cpu() for key, tensor in state.items()}
    convert_state(rounds_scales(model), model, state, "", whole=True)

    checkpoint: Checkpoint | None = vars(model).get("tokenyard_checkpoint")
    original_format = call.arguments.get("save_original_format", True)
    side_files: dict[str, Any] = {}
    if checkpoint and (original_format or checkpoint.scheme.method == "mxfp4"):
        state, settings, side_files = _as_it_came(model, checkpoint, state)
    elif not checkpoint and not any(quantized_weights(model)):
        under_own_names(model, state)
        state, settings = revert_weight_conversion(model, state) if original_format else state, None
    elif checkpoint and not _fits_fp8_modules(model, checkpoint):
        raise ValueError(
            "save_original_format is False, but no reader takes this model's quantised experts under its own names."
        )
    else:
        state, settings = _from_fp8_modules(model, state) if original_format else state, _fp8_settings(model)
    if settings:
        saved.config.quantization_config = settings
    if model.should_save_on_this_rank(call.arguments.get("is_main_process", True)):
        for name, contents in side_files.items():
            (folder := Path(call.arguments["save_directory"])).mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(json.dumps(contents, indent=2))
    call.arguments.update(state_dict=state, save_original_format=False)
    return type(model).save_pretrained(*call.args, **call.kwargs)


def _fits_fp8_modules(model: Any, checkpoint: Checkpoint) -> bool:
    storages = [one for one in checkpoint.storages(model).values() if one.layout.format]
    whole_blocks = all(one.layout.format == "fp8_block" and one.n % 128 == 0 for one in storages)
    return bool(storages) and checkpoint.scheme.method == "fp8" and whole_blocks
