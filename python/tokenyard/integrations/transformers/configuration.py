"""What a checkpoint's configuration says: the model's class, and how it is quantised. No weights are read."""

import contextlib
import copy
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter, WeightRenaming, rename_source_key
from transformers.utils.hub import cached_file

from tokenyard.integrations.transformers.families import adapt
from tokenyard.integrations.transformers.modules import find_experts, weight_names
from tokenyard.integrations.transformers.schemes import GPTQ_FILE, MODELOPT_FILE, Scheme, scheme_of

# Model types that transformers runs under another's name.
_SAME_AS = {"kimi_k2": "deepseek_v3"}
# For a configuration that names no class. The first that has one for it is taken.
_AUTO_MAPPINGS = (
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "MODEL_FOR_CAUSAL_LM_MAPPING",
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "MODEL_MAPPING",
)


class Configuration(NamedTuple):
    config: Any  # With no `quantization_config`, so that transformers adds no quantiser.
    meta_model: Any  # The whole model, on the meta device.
    scheme: Scheme
    settings: dict[str, Any] | None  # The `quantization_config` that it had.
    dequantize: bool
    options: dict[str, Any]  # The caller's, less those that the configuration has taken.


def _as_dict(settings: Any) -> dict[str, Any]:
    return dict(settings if isinstance(settings, dict) else vars(settings))


@contextlib.contextmanager
def _blaming(file: str) -> Iterator[None]:
    """transformers' errors for a bad field do not name the file, and some name only the value."""
    try:
        yield
    except (ArithmeticError, LookupError, StrictDataclassError, TypeError) as error:
        raise ValueError(
            f"transformers cannot make a model from {file}: {type(error).__name__}: {error}"
        ) from error


def _load_config(name: str, options: dict[str, Any], hub: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The configuration with the options that override it, and the other options."""
    given = options.pop("config", None)
    if isinstance(given, PreTrainedConfig):
        return copy.deepcopy(given), options
    # These are fields of a configuration too, but mean more to a model.
    shared = ("dtype", "torch_dtype", "quantization_config")
    kept = {key: options.pop(key) for key in shared if key in options}
    fields, _ = PreTrainedConfig.get_config_dict(given or name, **hub)
    if not isinstance(fields.get("quantization_config") or {}, dict):
        raise ValueError(f"The quantization_config in {given or name}/config.json is not a JSON object.")
    if same := _SAME_AS.get(fields.get("model_type", "")):
        options.pop("trust_remote_code", None)
        config, rest = transformers.CONFIG_MAPPING[same].from_dict(
            fields | {"model_type": same}, return_unused_kwargs=True, **options
        )
    else:
        config, rest = AutoConfig.from_pretrained(given or name, return_unused_kwargs=True, **hub, **options)
    return config, rest | kept


def _side_files(name: str, hub: dict[str, Any], method: str | None) -> dict[str, Any]:
    found = {}
    for file, writer in {MODELOPT_FILE: "modelopt", GPTQ_FILE: "gptq"}.items():
        if method in (None, writer) and (
            path := cached_file(
                name,
                file,
                **hub,
                _raise_exceptions_for_missing_entries=False,
                _raise_exceptions_for_connection_errors=False,
            )
        ):
            try:
                found[file] = json.loads(Path(path).read_bytes())
            except ValueError as error:
                raise ValueError(f"{path} is not JSON: {error}") from None
    return found


def _meta_model(config: Any, trust_remote_code: bool | None) -> Any:
    """Of the class that saved the checkpoint, except that a language model always gets its head."""
    config = copy.deepcopy(config)
    named = getattr(transformers, (config.architectures or [""])[0], None)
    mappings = [getattr(transformers, name) for name in _AUTO_MAPPINGS]
    known = [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    if getattr(named, "config_class", None) is type(config) and known[-1:] != [named]:
        known.insert(0, named)
    with torch.device("meta"):
        if not known or (trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", ())):
            return AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)
        return known[0]._from_config(config)


def read_configuration(name: str, options: dict[str, Any], hub: dict[str, Any]) -> Configuration:
    """`options` are those of `from_pretrained`, less the ones in `hub`, which say where its files are."""
    file = "/".join(filter(None, (name, hub.get("subfolder"), "config.json")))
    with _blaming(file):
        config, options = _load_config(name, dict(options), hub)
    holders = [config, config.get_text_config(decoder=True)]
    given = [vars(holder).pop("quantization_config", None) for holder in holders]
    settings = _as_dict(given[0] or given[1] or {})
    declared = dict(settings)
    if settings and (experts := getattr(holders[1], "expert_dtype", None)):
        declared.setdefault("expert_dtype", experts)
    scheme = scheme_of(file, declared, _side_files(name, hub, settings.get("quant_method")))
    # As in transformers, only `dequantize` is followed.
    asked = _as_dict(options.pop("quantization_config", None) or {"quant_method": scheme.method})
    if asked.get("quant_method") != scheme.method:
        raise ValueError(
            f"quantization_config asks for a method that {name} is not stored in, but tokenyard does not "
            "quantise as it loads. Load the model with transformers, then call shard_experts."
        )
    if scheme.method and config.dtype is None:
        config.dtype = holders[1].dtype or torch.bfloat16
    with _blaming(file):
        meta_model = _meta_model(config, options.get("trust_remote_code"))
    adapt(meta_model)
    if not isinstance(config, type(meta_model.config)):
        config = config.get_text_config()
    return Configuration(config, meta_model, scheme, settings or None, bool(asked.get("dequantize")), options)


def expert_layouts(given: Configuration) -> dict[str, str]:
    """The layout that the configuration declares for each expert weight. It raises if one has none."""
    transforms = (
        get_model_conversion_mapping(given.meta_model, add_legacy=False)[::-1] if given.scheme.method else []
    )
    reverse = [one.reverse_transform() for one in transforms if not isinstance(one, PrefixChange)]
    renamings = [one for one in reverse if isinstance(one, WeightRenaming)]
    converters = [one for one in reverse if isinstance(one, WeightConverter)]
    layouts = {}
    for path, module in find_experts(given.meta_model).items():
        for weight in weight_names(module):
            name, own = f"{path}.{weight}", weight.replace("gate_up", "up")
            # Rules name modules as the model does, or as the checkpoint does.
            stored = rename_source_key(name, renamings, converters, reverse=True)[0].replace("*", "0")
            names = f"{path}.0.{own}", stored.removesuffix(".weight")
            rule = given.scheme.declared(*names)
            if not rule.layouts:
                raise ValueError(
                    f"tokenyard cannot load {name} as {given.scheme.file} declares it, because {rule.problem}."
                )
            layouts[name] = rule.layouts[0]
    return layouts
