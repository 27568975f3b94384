"""Loads one rank's share of a checkpoint.

transformers' own `from_pretrained` does the work, so it picks the files and follows the options. It has no public
hook for reading part of a checkpoint, so this steps in twice: where it fetches the files that an index lists, and
where it reads them.
"""

import copy
import json
import re
import tempfile
import threading
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel, modeling_utils
from transformers.utils.peft_utils import find_adapter_config_file

from tokenyard.group import AnyGroup, all_gather, as_rank_group, default_experts
from tokenyard.integrations.transformers.exchanges import Exchanges
from tokenyard.integrations.transformers.formats import Format, allocate_parameters, format_of, take_settings
from tokenyard.integrations.transformers.modules import (
    find_experts,
    is_quantized,
    parameter_names,
    weight_names,
)
from tokenyard.integrations.transformers.quantized import protect_quantized, quantization_config_of
from tokenyard.integrations.transformers.reader import Reader
from tokenyard.integrations.transformers.sharding import install_shards

_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)

_LOAD_WHOLE = "Load the model with transformers, then call shard_experts."
_LOAD_ADAPTER = "Load the base model, then add the adapter with peft."
_REFUSED = {
    **dict.fromkeys(("gguf_file", "ignore_mismatched_sizes", "state_dict"), _LOAD_WHOLE),
    **dict.fromkeys(
        ("device_mesh", "distributed_config", "tp_plan", "tp_size"), "`group` spreads the model."
    ),
    **dict.fromkeys(("adapter_kwargs", "adapter_name"), _LOAD_ADAPTER),
}

# transformers changes global state as it loads, such as the default dtype, and ranks may be threads.
_LOADING = threading.Lock()


def _refuse_options(name: str, options: dict[str, Any], hub: dict[str, Any]) -> None:
    for option, advice in _REFUSED.items():
        if options.get(option):
            raise ValueError(f"tokenyard's from_pretrained does not take {option}. {advice}")
    if (asked := options.pop("experts_implementation", None)) not in (None, "tokenyard"):
        raise ValueError(f"experts_implementation is {asked!r}, but a sharded model runs only 'tokenyard'.")
    if adapter := find_adapter_config_file(name, **hub):
        raise ValueError(f"{adapter} describes an adapter, which tokenyard does not load. {_LOAD_ADAPTER}")


def _load_config(name: str, options: dict[str, Any], hub: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The configuration with the options that override it, and the other options."""
    given = options.pop("config", None)
    if isinstance(given, PreTrainedConfig):
        return copy.deepcopy(given), options
    # These are fields of a configuration too, but mean more to a model.
    shared = ("dtype", "torch_dtype", "quantization_config")
    kept = {key: options.pop(key) for key in shared if key in options}
    config, rest = AutoConfig.from_pretrained(given or name, return_unused_kwargs=True, **hub, **options)
    return config, rest | kept


def _only_needed_files(reader: Reader) -> AbstractContextManager[object]:
    """Hides from this thread the files of an index that hold only other ranks' experts, so none is downloaded."""
    fetch, thread = vars(modeling_utils)["get_checkpoint_shard_files"], threading.get_ident()

    def fetch_needed(name: str, index_file: str, **hub: Any) -> Any:
        if threading.get_ident() != thread:
            return fetch(name, index_file, **hub)
        try:
            index = json.loads(Path(index_file).read_bytes())
            files = dict(index["weight_map"])
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{index_file} is not JSON with a weight_map: {error}") from None
        reader.learn(files)
        needed = {key: file for key, file in files.items() if reader.needs(key)}
        with tempfile.NamedTemporaryFile("w", suffix=Path(index_file).name) as own:
            json.dump({"metadata": index.get("metadata") or {}, "weight_map": needed}, own)
            own.flush()
            return fetch(name, own.name, **hub)

    return mock.patch.object(modeling_utils, "get_checkpoint_shard_files", fetch_needed)


def _keep_local_experts(module: Any, rank: int, size: int) -> None:
    own = default_experts(len(module.down_proj), rank, size)
    for name in parameter_names(module):
        whole = getattr(module, name)
        part = whole.detach()[own.start : own.stop].clone()
        setattr(module, name, torch.nn.Parameter(part, whole.requires_grad))


def _require_none(name: str, problem: str, keys: Iterable[str]) -> None:
    if keys := sorted(keys):
        more = f" and {len(keys) - 4} more" if keys[4:] else ""
        raise ValueError(f"The checkpoint of {name} {problem}: {', '.join(keys[:4])}{more}.")


def _read_into(model: Any, reader: Reader, format: Format | None, files: list[str], load_config: Any) -> Any:
    """Loads the share with transformers' `LoadStateDictConfig`. Returns its report, and the experts' scales."""
    places = {str(place) for place in (load_config.device_map or {}).values()}
    if "disk" in places or ("cpu" in places and len(places) > 1):
        raise ValueError(
            "device_map offloads layers, which a sharded model cannot do. Name this rank's device."
        )
    tensors: dict[str, torch.Tensor] = {}
    for file in files:
        try:
            stored = modeling_utils.load_state_dict(
                file, "cpu", load_config.weights_only, load_config.disable_mmap
            )
        except SafetensorError as error:
            raise ValueError(f"{file} is damaged: {error}") from None
        tensors.update(reader.take(stored))
    modules = find_experts(model)
    for name in reader.quantized_modules():
        assert format is not None
        allocate_parameters(modules[name], format)
    scales = reader.prepare(tensors, load_config.dtype)
    empty = [
        f"{name}.{own}" for name, m in modules.items() if not len(m.down_proj) for own in parameter_names(m)
    ]
    model._keys_to_ignore_on_load_missing |= {re.escape(key) + "$" for key in (*scales, *empty)}
    for module in modules.values():
        # transformers cannot initialise quantised types, and anything that is missing is an error.
        module._is_hf_initialized = True
    return PreTrainedModel._load_pretrained_model(model, tensors, files, load_config), scales


def _load_share(name: str, rank: int, size: int, options: dict[str, Any]) -> tuple[Any, Any, dict[str, int]]:
    """The model with this rank's experts alone, transformers' report, and each module's whole number of experts."""
    hub = {key: value for key in _HUB_OPTIONS if (value := options.pop(key, None)) is not None}
    _refuse_options(name, options, hub)
    config, options = _load_config(name, options, hub)
    settings = take_settings(name, config, options.pop("quantization_config", None))
    remote = {key: options[key] for key in ("trust_remote_code",) if key in options}
    with torch.device("meta"):
        meta_model = AutoModelForCausalLM.from_config(copy.deepcopy(config), **remote)
    whole: Any = type(meta_model)
    if not isinstance(config, type(meta_model.config)):
        config = config.get_text_config()
    format = format_of(settings, config)
    if format and config.dtype is None:
        config.dtype = torch.bfloat16
    dequantize = settings.pop("dequantize", False)
    reader = Reader(meta_model, rank, size, format, dequantize, options.get("key_mapping"))
    loaded_scales: list[dict[str, torch.Tensor]] = []

    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        whole.__init__(self, *args, **kwargs)
        for module in find_experts(self).values():
            _keep_local_experts(module, rank, size)

    def load(model: Any, _: None, files: list[str], load_config: Any) -> Any:
        (report, offloaded), scales = _read_into(model, reader, format, files, load_config)
        _require_none(name, "has tensors that do not fit together for", report.conversion_errors)
        mismatches = [f"{key} is {list(got)}, not {list(want)}" for key, got, want in report.mismatched_keys]
        _require_none(name, "has tensors of the wrong shape", mismatches)
        loaded_scales.append(scales)
        return report, offloaded

    def refuse(*_: Any) -> None:
        raise ValueError(f"{name} is a distributed checkpoint, which cannot be read in part. {_LOAD_WHOLE}")

    # transformers builds the model that it loads into, so a subclass under the same name steps in.
    methods = {
        "__init__": initialise,
        "_load_pretrained_model": staticmethod(load),
        "_load_and_finalize_distributed_pretrained_model": refuse,
    }
    loader: Any = type(whole.__name__, (whole,), {**methods, "__module__": whole.__module__})
    with _only_needed_files(reader):
        model, report = loader.from_pretrained(
            name, config=config, output_loading_info=True, **hub, **options
        )
    model.__class__, model._weight_conversions = whole, reader.conversions()
    if not loaded_scales:
        raise ValueError(f"transformers read {name} in a way that tokenyard cannot follow. {_LOAD_WHOLE}")
    _require_none(name, "has tensors that the model would not use", report["unexpected_keys"])
    _require_none(name, "lacks", report["missing_keys"])
    for key, scales in loaded_scales.pop().items():
        model.get_parameter(key).detach().copy_(scales)
    if quantized := list(filter(is_quantized, find_experts(model).values())):
        for module in quantized:
            for weight in weight_names(module):
                getattr(module, weight).requires_grad_(False)
        model.config.quantization_config = quantization_config_of(model, settings)
        protect_quantized(model)
    return model, report, reader.experts


def from_pretrained(
    name: str | Path,
    group: AnyGroup,
    *,
    max_tokens: int,
    device: torch.device | str | None = None,
    timeout: float = 60.0,
    invariant: bool = False,
    sms: int | None = None,
    **options: Any,
) -> Any:
    """Loads a causal language model as `shard_experts` would leave it, reading only this rank's experts.

    It is collective, and if one rank fails to load, every rank raises. The experts of an FP8 or MXFP4 checkpoint stay
    as they are stored, and its other layers are dequantised.

    Args:
        name: str or path, a model on the Hugging Face Hub or a folder.
        group: a `torch.distributed` process group, one member of `local_group(n)`, or None for a single rank.
        max_tokens: int, as for `shard_experts`.
        device: a `torch.device` or str to move the model to. None leaves it where transformers loads it.
        timeout: float, as for `shard_experts`. It also bounds how much longer one rank may load than another.
        invariant: bool, as for `shard_experts`.
        sms: int or None, as for `shard_experts`.
        **options: those of transformers' `from_pretrained`, such as `dtype`.

    Returns:
        The `PreTrainedModel`, or with `output_loading_info=True` a pair of it and transformers' report.
    """
    members = as_rank_group(group, timeout)
    with_report = options.pop("output_loading_info", False)
    loaded: list[Any] = []

    def load() -> str:
        with _LOADING:
            loaded.extend(_load_share(str(name), members.rank, members.size, options))
        if device is not None:
            loaded[0].to(device)
        return ""

    all_gather(members, timeout, load)
    model, report, experts = loaded
    exchanges = Exchanges(group, max_tokens=max_tokens, timeout=timeout, invariant=invariant, sms=sms)
    install_shards(model, experts, exchanges)
    return (model, report) if with_report else model
