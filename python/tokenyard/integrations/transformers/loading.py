"""Loads one rank's share of a checkpoint.

transformers' own `from_pretrained` picks the files, follows the options and loads all but the experts. It has no
public hook for reading part of a checkpoint, so this steps in twice: where it fetches the files that an index lists,
and where it reads them. The experts are read once it has returned.
"""

import itertools
import json
import re
import tempfile
import threading
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from transformers import PreTrainedModel, modeling_utils
from transformers.utils.peft_utils import find_adapter_config_file

from tokenyard.group import AnyGroup, all_gather, as_rank_group
from tokenyard.integrations.transformers.configuration import (
    Configuration,
    expert_layouts,
    read_configuration,
)
from tokenyard.integrations.transformers.exchanges import Exchanges
from tokenyard.integrations.transformers.families import adapt
from tokenyard.integrations.transformers.files import Files
from tokenyard.integrations.transformers.filling import Filler
from tokenyard.integrations.transformers.modules import find_experts, parameter_names
from tokenyard.integrations.transformers.new_weights import accept_stored_state
from tokenyard.integrations.transformers.quantized import protect_quantized
from tokenyard.integrations.transformers.reader import Reader
from tokenyard.integrations.transformers.sharding import install_shards
from tokenyard.integrations.transformers.sources import Sources
from tokenyard.integrations.transformers.writer import Checkpoint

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
        reader.listed = {key: file for key, file in files.items() if reader.needs(key, f"{key} in {file}")}
        with tempfile.NamedTemporaryFile("w", suffix=Path(index_file).name) as own:
            json.dump({"metadata": index.get("metadata") or {}, "weight_map": reader.listed}, own)
            own.flush()
            return fetch(name, own.name, **hub)

    return mock.patch.object(modeling_utils, "get_checkpoint_shard_files", fetch_needed)


def _keep_experts(module: Any, name: str, experts: int) -> None:
    """Gives the module an empty parameter with that many experts."""
    whole = getattr(module, name)
    part = whole.new_empty(experts, *whole.shape[1:])
    setattr(module, name, torch.nn.Parameter(part, whole.requires_grad))


def _require_none(name: str, problem: str, keys: Iterable[str]) -> None:
    if keys := sorted(keys):
        more = f" and {len(keys) - 4} more" if keys[4:] else ""
        raise ValueError(f"The checkpoint of {name} {problem}: {', '.join(keys[:4])}{more}.")


def _load_all_but_experts(name: str, model: Any, reader: Reader, files: Files, load_config: Any) -> Any:
    """`_load_pretrained_model`, which leaves the parameters that the reader has claimed with no experts."""
    places = {str(place) for place in (load_config.device_map or {}).values()}
    if "disk" in places or ("cpu" in places and len(places) > 1):
        raise ValueError(
            "device_map offloads layers, which a sharded model cannot do. Name this rank's device."
        )
    tensors = reader.sort(files, load_config.dtype)
    for parameter in reader.claimed:
        if parameter in itertools.chain(*model.all_tied_weights_keys.items()):
            raise ValueError(
                f"{parameter} is tied to another layer's experts, so tokenyard can load it only from one tensor "
                "that is not quantised."
            )
        path, _, own = parameter.rpartition(".")
        _keep_experts(model.get_submodule(path), own, 0)
    model._keys_to_ignore_on_load_missing |= {re.escape(key) + "$" for key in reader.claimed}
    for module in find_experts(model).values():
        # Anything that is missing is an error.
        module._is_hf_initialized = True
    report, offloaded = PreTrainedModel._load_pretrained_model(model, tensors, [], load_config)
    unfit = [f"{key}, from {reader.origins.get(key)}" for key in report.conversion_errors]
    _require_none(name, "has tensors that do not fit together for", unfit)
    mismatches = [
        f"{reader.origins.get(key, key)} is {list(got)}, not {list(want)}"
        for key, got, want in report.mismatched_keys
    ]
    _require_none(name, "has tensors of the wrong shape", mismatches)
    return report, offloaded


class _Share(NamedTuple):
    """The model with this rank's experts alone."""

    model: Any
    report: Any  # transformers'.
    reader: Reader
    filler: Filler
    configuration: Configuration


def _load_share(name: str, rank: int, size: int, device: Any, options: dict[str, Any]) -> _Share:
    hub = {key: value for key in _HUB_OPTIONS if (value := options.pop(key, None)) is not None}
    _refuse_options(name, options, hub)
    with _LOADING:
        given = read_configuration(name, options, hub)
    # What the configuration rules out is refused before anything is downloaded.
    expert_layouts(given)
    whole: Any = type(given.meta_model)
    sources = Sources(given.meta_model, given.scheme.method, options.get("key_mapping"))
    reader, opened = Reader(sources, given.scheme, rank, size), []

    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        whole.__init__(self, *args, **kwargs)
        adapt(self)
        for path, module in find_experts(self).items():
            for own in parameter_names(module):
                _keep_experts(module, own, len(reader.local_experts(sources.experts[path])))

    def load(model: Any, _: None, paths: list[str], load_config: Any) -> Any:
        opened.append(Files(paths, load_config.weights_only, load_config.disable_mmap))
        return _load_all_but_experts(name, model, reader, opened[0], load_config)

    def refuse(*_: Any) -> None:
        raise ValueError(f"{name} is a distributed checkpoint, which cannot be read in part. {_LOAD_WHOLE}")

    # transformers builds the model that it loads into, so a subclass under the same name steps in.
    methods = {
        "__init__": initialise,
        "_load_pretrained_model": staticmethod(load),
        "_load_and_finalize_distributed_pretrained_model": refuse,
    }
    loader: Any = type(whole.__name__, (whole,), {**methods, "__module__": whole.__module__})
    with _LOADING, _only_needed_files(reader):
        model, report = loader.from_pretrained(
            name, config=given.config, output_loading_info=True, **hub, **given.options
        )
    model.__class__, model._weight_conversions = whole, sources.conversions()
    if not opened:
        raise ValueError(f"transformers read {name} in a way that tokenyard cannot follow. {_LOAD_WHOLE}")
    unused = [str(reader.origins.get(key, key)) for key in report["unexpected_keys"]]
    _require_none(name, "has tensors that the model would not use", unused)
    _require_none(name, "lacks", report["missing_keys"] | reader.unread())
    if device is not None:
        model.to(device)
    filler = Filler(model, reader.local_experts, given.dequantize)
    filler.fill(reader.storages, opened[0], show_progress=rank == 0)
    return _Share(model, report, reader, filler, given)


def _finish(share: _Share, summaries: list[str]) -> None:
    """Once all ranks have their experts."""
    model, _, reader, filler, given = share
    filler.agree(summaries)
    if given.scheme.method and not given.dequantize:
        filler.repack()
        plain = {parameter: one for parameter, one in filler.storages.items() if not one.layout.format}
        model.tokenyard_checkpoint = Checkpoint(given.scheme, plain, reader.dense, reader.unused)
        if given.settings:
            model.config.quantization_config = given.settings
        model.register_load_state_dict_pre_hook(accept_stored_state)
        protect_quantized(model)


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
    """Loads a model as `shard_experts` would leave it, reading only this rank's experts.

    It is collective, and if one rank fails to load, every rank raises. The experts of a quantised checkpoint stay as
    narrow as they are stored, and its other layers are dequantised.

    Args:
        name: str or path, a model on the Hugging Face Hub or a folder.
        group: a `torch.distributed` process group, one member of `local_group(n)`, or None for a single rank.
        max_tokens: int, as for `shard_experts`.
        device: a `torch.device` or str for the model. None leaves it where transformers loads it.
        timeout: float, as for `shard_experts`. It also bounds how much longer one rank may load than another.
        invariant: bool, as for `shard_experts`.
        sms: int or None, as for `shard_experts`.
        **options: those of transformers' `from_pretrained`, such as `dtype`.

    Returns:
        The `PreTrainedModel`, or with `output_loading_info=True` a pair of it and transformers' report.
    """
    members = as_rank_group(group, timeout)
    with_report = options.pop("output_loading_info", False)
    loaded: list[_Share] = []

    def load() -> str:
        loaded.append(_load_share(str(name), members.rank, members.size, device, options))
        return loaded[0].filler.summary()

    summaries = all_gather(members, timeout, load)
    [share] = loaded

    def finish() -> str:
        _finish(share, summaries)
        return ""

    all_gather(members, timeout, finish)
    exchanges = Exchanges(group, max_tokens=max_tokens, timeout=timeout, invariant=invariant, sms=sms)
    install_shards(share.model, share.reader.sources.experts, exchanges)
    return (share.model, share.report) if with_report else share.model
