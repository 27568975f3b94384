"""Which of a model's parameters each key of a checkpoint is for.

transformers' own conversions say so for the keys that it knows. Quantisers also store experts one by one where the
family does not, and add tensors beside each weight, which are named after it.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from tokenyard.integrations.layouts import LAYOUTS
from tokenyard.integrations.transformers.modules import find_experts, weight_names
from tokenyard.integrations.transformers.places import Place
from tokenyard.integrations.transformers.stacked import StackedExperts
from tokenyard.integrations.transformers.storage import ACTIVATION_SCALES

_NUMBER = re.compile(r"(?:(?<=experts\.)|(?<=experts\.expert_))\d+(?=\.)")
# What checkpoints of the method "fp8" call a weight's scales.
_FP8_SCALES = dict.fromkeys(("weight_scale_inv", "scale", "qscale_weight"), "weight_scale")
_LAYOUTS_NAMES = {name for layout in LAYOUTS.values() for name in layout.names.values()} - {"weight"}
_OTHER_NAMES = {"weight_shape", "g_idx", "weight_g_idx", "input_zero_point", *ACTIVATION_SCALES}
_NAMES = sorted(_LAYOUTS_NAMES | _OTHER_NAMES | _FP8_SCALES.keys(), key=len, reverse=True)
# The steps of a conversion that a `Place` can stand for.
_STACKING = {"MergeModulelist", "Concatenate", "Transpose", "ErnieFuseAndSplitTextVisionExperts"}
# The names of one expert's projections, by the parameter that they are stacked in.
_PROJECTIONS: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("gate_proj", "up_proj"), ("w1", "w3")],
    "up_proj": [("up_proj",)],
    "down_proj": [("down_proj",), ("w2",)],
}


class Source(NamedTuple):
    """Where a weight of the checkpoint goes."""

    parameter: str
    experts: int | None = None  # How many the parameter has, if it is an expert module's.
    expert: int | None = None  # Which of them it is, unless it has them all.
    place: Place | None = None  # None for the tensors that transformers has to rearrange.
    converter: Any = None
    pattern: str | None = None  # The one of the converter's that it matches.
    is_foreign: bool = False  # Whether transformers would not know it for this parameter's.


class Sources:
    """`meta_model` is the whole model, and `method` the checkpoint's `quant_method`."""

    def __init__(self, meta_model: Any, method: str | None, key_mapping: Any = None) -> None:
        self.modules = find_experts(meta_model)
        self.experts = {path: len(module.down_proj) for path, module in self.modules.items()}
        self.state, self._prefix = meta_model.state_dict(), meta_model.base_model_prefix
        self._method = method
        self._transforms = transforms = get_model_conversion_mapping(meta_model, key_mapping)
        self._renamings = [one for one in transforms if isinstance(one, WeightRenaming)]
        self._converters = [one for one in transforms if isinstance(one, WeightConverter)]
        self._foreign = {
            place.name: (f"{path}.{own}", place._replace(name=""))
            for path, module in self.modules.items()
            for own, place in _other_places(path, module)
        }
        # By name, with `{}` for an expert's number. Renaming is slow, and all experts are renamed alike.
        self._found: dict[str, list[Source]] = {}

    def conversions(self) -> list[Any]:
        """Those that the keys seen so far need, for any rank. Saving reverses them."""
        return [one for one in self._transforms if one.was_used()]

    def renamed(self, key: str) -> str:
        """As transformers reports a key that it has no use for."""
        return rename_source_key(key, self._renamings, self._converters, self._prefix, self.state)[0]

    def split(self, key: str) -> tuple[str, str]:
        """The name of the weight that `key` belongs to, and the name that a layout has for such a tensor."""
        if self._method is None or key.endswith(".weight") or self._resolve_all(key):
            return key, "weight"
        for own in _NAMES:
            endings = {"." + own: ".weight", "_" + own: "", own.removeprefix("weight"): ""}
            for ending, added in endings.items():
                name = key.removesuffix(ending) + added
                if ending[0] in "._" and key.endswith(ending) and self._resolve_all(name):
                    return name, _FP8_SCALES.get(own, own) if self._method.endswith("fp8") else own
        return key, "weight"

    def of(self, name: str, where: object) -> Source | None:
        """`where` is for an error."""
        found = self._resolve_all(name)
        if not found or not (number := _NUMBER.search(name)) or found[0].expert is None:
            return found[0] if found else None
        for source in found:
            assert source.experts is not None
            if (expert := int(number[0]) - (source.place.first if source.place else 0)) < source.experts:
                return source._replace(expert=expert)
        # No rank has such an expert, so none reads it.
        if expert < len(self.state[source.parameter]) + getattr(self._module_of(source), "unused_experts", 0):
            return source._replace(expert=expert)
        raise ValueError(f"The checkpoint has {where}, but the model's layer has {found[0].experts} experts.")

    def _module_of(self, source: Source) -> Any:
        return self.modules[source.parameter.rpartition(".")[0]]

    def _resolve_all(self, name: str) -> list[Source]:
        """One source, or one for each of the modules that share a layer's numbered experts."""
        template = _NUMBER.sub("{}", name, 1)
        if template not in self._found:
            self._found[template] = list(self._resolve(template))
        found = self._found[template]
        if template != name and found and found[0].expert is None:
            return list(self._resolve(name))
        return found

    def _resolve(self, template: str) -> Iterator[Source]:
        name, expert = template.replace("{}", "0"), 0 if "{}" in template else None
        parameter, pattern = rename_source_key(
            name, self._renamings, self._converters, self._prefix, self.state
        )
        if parameter not in self.state and name in self.state:
            parameter, pattern = name, None
        if parameter not in self.state:
            renamed = _NUMBER.sub("{}", rename_source_key(name, self._renamings, [])[0], 1)
            for key in (renamed, f"{self._prefix}.{renamed}", renamed.removeprefix(self._prefix + ".")):
                if key in self._foreign:
                    parameter, place = self._foreign[key]
                    experts = self.experts[parameter.rpartition(".")[0]]
                    yield Source(parameter, experts, expert, place._replace(name=template), is_foreign=True)
                    return
            return
        converter = next((one for one in self._converters if pattern in one.source_patterns), None)
        path = parameter.rpartition(".")[0]
        if path not in self.modules:
            yield Source(parameter, converter=converter, pattern=pattern)
            return
        steps = [type(step).__name__ for step in converter.operations] if converter else []
        if not _STACKING.issuperset(steps):
            yield Source(parameter, self.experts[path], expert, None, converter, pattern)
            return
        module = self.modules[path]
        patterns: list[str | None] = [*converter.source_patterns] if converter else [None]
        transposed = module.is_transposed != ("Transpose" in steps)
        place = Place(template, patterns.index(pattern), len(patterns), transposed=transposed)
        targets = converter.target_patterns if converter else [""]
        for target in targets:
            own = parameter.replace(targets[0], target)
            experts = self.experts[own.rpartition(".")[0]]
            yield Source(own, experts, expert, place, converter, pattern)
            place = place._replace(first=place.first + experts)


def _other_places(path: str, module: Any) -> Iterator[tuple[str, Place]]:
    """A module's parameters, each with a place that checkpoints may have for it, under the model's names."""
    if isinstance(module, StackedExperts):
        for own, places in module.places.items():
            yield from (
                (own, place._replace(name=path.removesuffix("experts") + place.name)) for place in places
            )
    for weight in weight_names(module):
        for names in _PROJECTIONS[weight]:
            interleaved = len(names) > 1 and not module.is_concatenated
            for index, name in enumerate(names):
                yield weight, Place(f"{path}.{{}}.{name}.weight", index, len(names), interleaved)
                if module.has_bias:
                    yield weight + "_bias", Place(f"{path}.{{}}.{name}.bias", index, len(names), interleaved)
