"""Loads one rank's share of a checkpoint."""

import contextlib
import copy
import json
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file

from tokenyard.group import AnyGroup, as_rank_group, default_experts
from tokenyard.integrations.transformers.checkpoints import fit_tensors, make_room, take_format
from tokenyard.integrations.transformers.modules import find_experts
from tokenyard.integrations.transformers.sharding import connect, keep_share
from tokenyard.integrations.transformers.steps import ShardedLayers

_HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")

# A checkpoint either numbers its experts in their tensors' names, or stacks them along the first dimension.
_NUMBER = re.compile(r"(?<=\.experts\.)\d+(?=\.)")


def _weight_files(name: str, share: range, hub: dict[str, Any]) -> list[str]:
    """The checkpoint's files that hold anything for this rank. No other is downloaded."""
    index = cached_file(name, SAFE_WEIGHTS_INDEX_NAME, _raise_exceptions_for_missing_entries=False, **hub)
    files = {SAFE_WEIGHTS_NAME}
    if index is not None:
        keys = json.loads(Path(index).read_bytes())["weight_map"]
        files = {
            file for key, file in keys.items() if not (found := _NUMBER.search(key)) or int(found[0]) in share
        }
    return [str(cached_file(name, file, **hub)) for file in sorted(files)]


def _read_share(files: list[str], experts: int, share: range) -> dict[str, Tensor]:
    """The checkpoint as if the model had only this rank's experts."""
    tensors = {}
    for file in files:
        with safe_open(file, framework="pt") as stored:
            for key in stored.keys():  # noqa: SIM118 (it is not iterable)
                part = stored.get_slice(key)
                shape = part.get_shape()
                if found := _NUMBER.search(key):
                    if int(found[0]) >= experts:
                        raise ValueError(
                            f"The checkpoint has {key}, but the model's layers have {experts} experts."
                        )
                    if int(found[0]) in share:
                        tensors[_NUMBER.sub(str(int(found[0]) - share.start), key)] = stored.get_tensor(key)
                elif shape[:1] == [experts] and (len(shape) == 3 or ".experts." in key):
                    if share:
                        tensors[key] = part[share.start : share.stop].clone()
                else:
                    tensors[key] = stored.get_tensor(key)
    return tensors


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
) -> PreTrainedModel:
    """A causal language model, as after `shard_experts`, having read only this rank's experts. It is collective.

    `name` is a model on the Hugging Face Hub or a folder, with safetensors weights. Other options, such as `dtype`,
    go to transformers. `timeout` also bounds how much longer one rank may take to load than another. The experts
    of an FP8 or MXFP4 checkpoint stay as they are stored, and its other layers are widened.
    """
    name = str(name)
    hub = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    config = copy.deepcopy(options.pop("config", None)) or AutoConfig.from_pretrained(name, **hub)
    format = take_format(name, config)
    members = as_rank_group(group, timeout)
    with torch.device("meta"):
        outline = AutoModelForCausalLM.from_config(config)
    counts = {len(module.down_proj) for module in find_experts(outline).values()}
    if len(counts) > 1:
        raise ValueError(
            f"{name} has layers of {sorted(counts)} experts. Load it whole, then call shard_experts."
        )
    experts = counts.pop()
    share = default_experts(experts, members.rank, members.size)

    # transformers builds the model that it loads into, so a subclass under the same name shrinks the experts.
    whole: Any = type(outline)

    def initialise(self: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
        whole.__init__(self, *args, **kwargs)
        for module in find_experts(self).values():
            keep_share(module, members.rank, members.size)
            # transformers initialises what a checkpoint lacks, which it cannot do for quantised types.
            if format and share:
                make_room(module, format)

    shrunk: Any = type(whole.__name__, (whole,), {"__init__": initialise, "__module__": whole.__module__})
    tensors = _read_share(_weight_files(name, share, hub), experts, share)
    if format:
        asked = options.get("dtype", "auto")
        dtype = (config.dtype or torch.bfloat16) if asked == "auto" else asked
        options["dtype"] = getattr(torch, dtype) if isinstance(dtype, str) else dtype
        fit_tensors(tensors, options["dtype"])
    model, report = shrunk.from_pretrained(
        None, config=outline.config, state_dict=tensors, output_loading_info=True, **options
    )
    model.__class__ = whole
    modules = find_experts(model)
    if share and (
        missing := sorted(key for key in report["missing_keys"] if key.rpartition(".")[0] in modules)
    ):
        raise ValueError(f"The checkpoint of {name} has nothing that tokenyard can read for {missing[0]}.")
    if format and not share:
        for module in modules.values():
            make_room(module, format)
    model.name_or_path = model.config.name_or_path = name
    with contextlib.suppress(OSError):  # Not every checkpoint has one.
        model.generation_config = GenerationConfig.from_pretrained(name, **hub)
    if device is not None:
        model.to(device)
    connect(
        model,
        ShardedLayers(
            list(modules.values()),
            members,
            max_tokens=max_tokens,
            timeout=timeout,
            invariant=invariant,
            sms=sms,
        ),
    )
    loaded: PreTrainedModel = model
    return loaded
