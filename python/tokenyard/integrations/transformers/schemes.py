"""Reads a checkpoint's `quantization_config`: which layouts it declares, and for which modules.

Each `quant_method` has one function here, which gives its rules. A module follows the first rule that matches its name.
"""

import copy
import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from tokenyard.integrations.layouts import Unsupported, int4_layout

# Files beside config.json, in which ModelOpt and AutoGPTQ declare the same or more.
MODELOPT_FILE, GPTQ_FILE = "hf_quant_config.json", "quantize_config.json"


class Rule(NamedTuple):
    pattern: str  # A regular expression for the start of a module's name.
    layouts: tuple[str, ...]  # Keys of `LAYOUTS`, with the usual one first.
    # If there are none: why not, and the group that compressed-tensors could dequantise.
    problem: str = ""
    group: dict[str, Any] | None = None


_PLAIN = ("plain",)


def _pattern(name: str) -> str:
    """Matches the modules within one whose name ends so. `*` stands for any text."""
    return r"(.*\.)?" + re.escape(name.rstrip(".")).replace(r"\*", ".*") + r"(\.|$)"


def _skipping(names: Iterable[str] | None) -> list[Rule]:
    return [Rule(_pattern(name), _PLAIN) for name in _names(names)]


def _names(names: Any) -> list[str]:
    if names is not None and not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise TypeError(f"{names!r} is not a list of modules' names")
    return names or []


def _fp8(settings: dict[str, Any]) -> Iterator[Rule]:
    block = settings.get("weight_block_size", [1, 32] if settings["quant_method"] == "mxfp8" else [])
    layouts = {
        (): ("fp8_block_compressed", "fp8_tensor"),
        None: ("fp8_tensor",),
        (128, 128): ("fp8_block_compressed",),
        (1, 32): ("mxfp8",),
    }.get(None if block is None else tuple(block))
    if layouts is None:
        raise Unsupported(
            f"its weight_block_size is {block}, and tokenyard takes [128, 128], [1, 32] or none"
        )
    yield from _skipping(settings.get("modules_to_not_convert") or settings.get("ignored_layers"))
    if settings.get("expert_dtype") == "fp4":
        yield Rule(_pattern("experts"), ("mxfp4", *layouts))
    yield Rule("", layouts)


def _mxfp4(settings: dict[str, Any]) -> Iterator[Rule]:
    yield from _skipping(settings.get("modules_to_not_convert"))
    yield Rule(_pattern("experts"), ("mxfp4_blocks",))


def _compressed_layout(weights: dict[str, Any], format: str | None) -> str:
    bits, group, symmetric = (
        weights.get("num_bits", 8),
        weights.get("group_size"),
        weights.get("symmetric", True),
    )
    kind = weights.get("type", "int")
    strategy = weights.get("strategy") or {None: "tensor", -1: "channel"}.get(group, "group")
    if kind == "int" and bits == 4 and format != "pack-quantized":
        raise Unsupported(
            f"its 4-bit integers have the format {format!r}, and tokenyard takes 'pack-quantized'"
        )
    if kind == "int":
        return int4_layout("compressed" if symmetric else "compressed_asymmetric", bits, group or -1)
    size = tuple(weights.get("block_structure") or ()) if strategy == "block" else group
    layout = {
        (8, "tensor", None): "fp8_tensor",
        (8, "channel", None): "fp8_channel",
        (8, "block", (128, 128)): "fp8_block_compressed",
        (8, "group", 32): "mxfp8",
        (4, "group", 32): "mxfp4_compressed",
        (4, "tensor_group", 16): "nvfp4_compressed",
    }.get((bits, strategy, None if size == -1 else size))
    if layout is None or kind != "float" or not symmetric:
        raise Unsupported(
            f"its weights have {bits} bits of type {kind!r}, scaled by {strategy!r} of size {size}"
        )
    return layout


def _compressed(settings: dict[str, Any]) -> Iterator[Rule]:
    if settings.get("transform_config"):
        raise Unsupported("its transform_config rotates activations")
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise Unsupported(f"its sparsity_config has the format {sparsity!r}")
    if settings.get("format") == "dense":
        raise Unsupported("its format is 'dense', so the weights have yet to be compressed")

    def pattern(target: str) -> str:
        return target.removeprefix("re:") if target.startswith("re:") else _pattern(target)

    yield from (Rule(pattern(name), _PLAIN) for name in _names(settings.get("ignore")))
    by_name, by_class = [], []
    for name, group in (settings.get("config_groups") or {}).items():
        if not (weights := group.get("weights")):
            continue
        if weights.get("actorder") in (True, "group", "dynamic"):
            raise Unsupported(
                f"{name} has actorder={weights['actorder']!r}, which reorders columns by weight_g_idx"
            )
        group = group | {"format": group.get("format") or settings.get("format")}
        try:
            rule = Rule("", (_compressed_layout(weights, group["format"]),))
        except Unsupported as problem:
            rule = Rule("", (), f"in {name}, {problem}", group)
        for target in _names(group["targets"]):
            if target == "Linear":
                by_class.append(rule)
            else:
                by_name.append(rule._replace(pattern=pattern(target)))
    yield from by_name + by_class


_MODELOPT = {
    "FP8": "fp8_tensor",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8_channel",
    "FP8_PB_WO": "fp8_block_compressed",
    "MXFP8": "mxfp8",
    **dict.fromkeys(("MXFP4", "W4A8_MXFP4_FP8"), "mxfp4"),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), "nvfp4_modelopt"),
}


def _modelopt(settings: dict[str, Any]) -> Iterator[Rule]:
    yield from _skipping(settings.get("ignore") or settings.get("exclude_modules"))
    algorithms = {"": settings.get("quant_algo")}
    if algorithms[""] == "MIXED_PRECISION":
        algorithms = {_pattern(name): one["quant_algo"] for name, one in settings["quantized_layers"].items()}
    for pattern, algorithm in algorithms.items():
        if algorithm is not None and algorithm not in _MODELOPT:
            raise Unsupported(f"its quant_algo is {algorithm!r}, and tokenyard takes {', '.join(_MODELOPT)}")
        yield Rule(pattern, (_MODELOPT.get(algorithm or "", "plain"),))


def _gptq(settings: dict[str, Any]) -> Iterator[Rule]:
    format = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    if format not in ("gptq", "gptq_v2") or settings.get("is_marlin_format"):
        raise Unsupported(f"its checkpoint_format is {format!r}, and tokenyard takes 'gptq' or 'gptq_v2'")
    for pattern, changes in {**(settings.get("dynamic") or {}), "": {}}.items():
        own = settings | (changes or {})
        if pattern.startswith("-:"):
            yield Rule(pattern.removeprefix("-:"), _PLAIN)
        elif own.get("desc_act") and not own.get("static_groups"):
            raise Unsupported("it has desc_act, which reorders columns by g_idx")
        else:
            writer = format if own.get("sym", True) else format + "_asymmetric"
            layout = int4_layout(writer, own["bits"], own.get("group_size", 128))
            yield Rule(pattern.removeprefix("+:"), (layout,))


def _awq(settings: dict[str, Any]) -> Iterator[Rule]:
    if (version := str(settings.get("version") or settings.get("format") or "gemm").lower()) != "gemm":
        raise Unsupported(f"its version is {version!r}, and tokenyard takes 'gemm'")
    yield from _skipping(settings.get("modules_to_not_convert"))
    yield Rule("", (int4_layout("awq", settings.get("bits", 4), settings.get("group_size", 128)),))


_METHODS: dict[str, Callable[[dict[str, Any]], Iterable[Rule]]] = {
    "awq": _awq,
    "compressed-tensors": _compressed,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
    "mxfp8": _fp8,
}


@dataclasses.dataclass
class Scheme:
    """How a checkpoint is quantised. With no `method`, it is not."""

    file: str = "config.json"  # The one that declares it.
    method: str | None = None
    rules: list[Rule] = dataclasses.field(default_factory=list)
    side_files: dict[str, Any] = dataclasses.field(default_factory=dict)  # Their contents, by name.

    def declared(self, *names: str) -> Rule:
        """The rule for a module that has these names, in the checkpoint and in the model."""
        found = (rule for rule in self.rules if any(re.match(rule.pattern, name) for name in names))
        return next(found, Rule("", _PLAIN))

    def for_quantized(self, *names: str) -> Rule:
        """The same for a module whose tensors show that it is quantised, whatever the rules leave out."""
        rules = [rule for rule in self.rules if rule.layouts != _PLAIN]
        found = (rule for rule in rules if any(re.match(rule.pattern, name) for name in names))
        layouts = dict.fromkeys(layout for rule in rules for layout in rule.layouts)
        return next(found, Rule("", tuple(layouts), "it declares no quantised weights"))


def scheme_of(file: str, settings: Mapping[str, Any], side_files: dict[str, Any]) -> Scheme:
    """`settings` is the `quantization_config` in `file`. `side_files` has the contents of the others that exist."""
    try:
        given = dict(settings)
        if MODELOPT_FILE in side_files and given.get("quant_method", "modelopt") == "modelopt":
            file = file.removesuffix("config.json") + MODELOPT_FILE
            given = side_files[MODELOPT_FILE].get("quantization", side_files[MODELOPT_FILE]) | {
                "quant_method": "modelopt"
            }
        elif GPTQ_FILE in side_files and not given:
            file = file.removesuffix("config.json") + GPTQ_FILE
            given = {"quant_method": "gptq"} | side_files[GPTQ_FILE]
        if not given:
            return Scheme(file)
        if (method := given.get("quant_method")) not in _METHODS:
            raise Unsupported(f"its quant_method is {method!r}, and tokenyard takes {', '.join(_METHODS)}")
        rules = list(_METHODS[method](given))
        for rule in rules:
            re.compile(rule.pattern)
    except Unsupported as problem:
        raise ValueError(
            f"tokenyard cannot load the weights that {file} declares, because {problem}."
        ) from None
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        raise ValueError(f"{file} declares its quantisation in a way that is not valid: {error!r}.") from None
    return Scheme(file, method, rules, side_files)


def leave_out(scheme: Scheme, settings: Any, names: list[str]) -> tuple[Any, dict[str, Any]]:
    """Copies of the `quantization_config` and of the side files, which say that these modules are not quantised."""
    settings, side_files = copy.deepcopy((settings, scheme.side_files))
    for file, own in {"config.json": settings, **side_files}.items():
        if not (own and names):
            continue
        if scheme.method == "gptq":
            own["dynamic"] = {f"-:{re.escape(name)}$": {} for name in names} | (own.get("dynamic") or {})
            continue
        key = "ignore" if scheme.method in ("compressed-tensors", "modelopt") else "modules_to_not_convert"
        if file == MODELOPT_FILE and "quantization" in own:
            own, key = own["quantization"], "exclude_modules"
        own[key] = [*(own.get(key) or own.get("ignored_layers") or ()), *names]
    return settings, side_files
