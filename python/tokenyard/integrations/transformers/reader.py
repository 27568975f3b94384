"""One rank's share of a checkpoint's tensors.

transformers' own conversions say which parameter a tensor is for. A checkpoint either numbers its experts in their
tensors' names, or stacks them along the first dimension.
"""

import copy
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from tokenyard.group import default_experts
from tokenyard.integrations.transformers.formats import FP8, MXFP4, Format, as_quantized
from tokenyard.integrations.transformers.modules import SCALES, find_experts

_LAST_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)(?!.*\.\d+\.)")
# What some FP8 checkpoints, such as DeepSeek-V4's, call `weight_scale_inv`.
_OTHER_SCALES = re.compile(r"\.(scale|qscale_weight)$")


class _Source(NamedTuple):
    """Where a tensor of the checkpoint goes."""

    parameter: str
    converter: Any
    pattern: str | None  # The one of the converter's that it matches.
    experts: int | None  # How many the parameter has, if it is an expert module's.
    expert: int | None  # Which of them it is, unless it has them all.


class Reader:
    """Picks a rank's tensors from a checkpoint. `meta_model` is the whole model, on the meta device.

    Experts that are stored in `format` stay so, unless `dequantize`.
    """

    def __init__(
        self, meta_model: Any, rank: int, size: int, format: Format | None, dequantize: bool, key_mapping: Any
    ) -> None:
        self.experts = {name: len(module.down_proj) for name, module in find_experts(meta_model).items()}
        self._meta_model, self._state = meta_model, meta_model.state_dict()
        self._rank, self._size, self._format, self._dequantize = rank, size, format, dequantize
        self._transforms = transforms = get_model_conversion_mapping(meta_model, key_mapping)
        self._renamings = [one for one in transforms if isinstance(one, WeightRenaming)]
        self._converters = [one for one in transforms if isinstance(one, WeightConverter)]
        # Both are by `_name`. The second has the weights for which the checkpoint has scales.
        self._sources: dict[str, _Source | None] = {}
        self._scaled: set[str] = set()

    def learn(self, keys: Iterable[str]) -> None:
        """Takes note of tensors that the checkpoint has, for any rank."""
        for key in sorted(map(self._canonical, keys), key=dot_natural_key):
            name = self._name(key)
            if name not in self._sources:
                self._sources[name] = self._source(name)
            if self._format and key == name + self._format.suffixes[1]:
                self._scaled.add(name)

    def needs(self, key: str) -> bool:
        source = self._sources[self._name(self._canonical(key))]
        if source is None or source.experts is None or source.expert is None:
            return True
        return source.expert in self._local_experts(source.experts)

    def quantized_modules(self) -> set[str]:
        """The expert modules that stay quantised."""
        sources = [self._sources[name] for name in self._scaled if not self._dequantize]
        return {source.parameter.rpartition(".")[0] for source in sources if source and source.experts}

    def conversions(self) -> list[Any]:
        """Those that any rank's tensors need. Saving reverses them, also on a rank that has no experts."""
        return [one for one in self._transforms if one.was_used()]

    def take(self, stored: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """This rank's part of one file. Its tensors are mapped, so the rest is not read."""
        self.learn(stored)
        for given in filter(self.needs, stored):
            key = self._canonical(given)
            if key != given and key in stored:
                raise ValueError(f"The checkpoint has both {given} and {key}.")
            source, tensor = self._sources[self._name(key)], stored[given]
            if source and source.experts and source.expert is None:
                if tensor.shape[:1] != (source.experts,):
                    raise ValueError(
                        f"The checkpoint's {key} has shape {list(tensor.shape)}, but the model's layer has "
                        f"{source.experts} experts."
                    )
                if not (own := self._local_experts(source.experts)):
                    continue
                tensor = tensor[own.start : own.stop].clone()
            yield key, tensor

    def prepare(self, tensors: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        """Makes `tensors`, in place, what transformers can load. Returns the experts' scales, by parameter."""
        self._require_one_of_each(tensors)
        quantized = self.quantized_modules()
        scales: dict[str, list[tuple[str, _Source, Tensor]]] = defaultdict(list)
        for name in sorted({self._name(key) for key in tensors}, key=dot_natural_key):
            source = self._sources[name]
            if self._format is None or source is None:
                continue
            format = self._format if source.experts or self._format is MXFP4 else FP8
            keys = [name + suffix for suffix in format.suffixes]
            stays = source.parameter.rpartition(".")[0] in quantized and not name.endswith("_bias")
            narrow = name in tensors and tensors[name].itemsize == 1 < self._state[source.parameter].itemsize
            if not (stays or narrow or any(key in tensors for key in keys if key != name)):
                continue
            if absent := [key for key in keys if key not in tensors]:
                raise ValueError(
                    f"{name} is quantised, but the checkpoint has no {absent[0]}. tokenyard reads no other layout."
                )
            weight = as_quantized(name, tensors.pop(keys[0]), tensors.pop(keys[1]), format)
            if stays:
                tensors[name] = weight.data.view(format.elements)
                scales[source.parameter].append((name, source, weight.scales.view(format.scales)))
            else:
                values = weight.dequantize(dtype)
                tensors[name] = values.mT.contiguous() if format is MXFP4 else values
        return {parameter + SCALES: self._merge(parts) for parameter, parts in scales.items()}

    def _local_experts(self, experts: int) -> range:
        return default_experts(experts, self._rank, self._size)

    def _canonical(self, key: str) -> str:
        """`key`, with scales under the name that transformers gives them."""
        if self._format in (None, MXFP4) or not _OTHER_SCALES.search(key):
            return key
        # A model may have a parameter that is called `scale`.
        own = self._source(key)
        is_own = own and _OTHER_SCALES.search(own.parameter)
        return key if is_own else _OTHER_SCALES.sub(".weight" + SCALES, key)

    def _name(self, key: str) -> str:
        """The name of the weight that `key` is, or holds the elements or scales of."""
        for suffix in filter(None, self._format.suffixes if self._format else ()):
            if key.endswith(suffix):
                return key.removesuffix(suffix)
        return key

    def _source(self, name: str) -> _Source | None:
        prefix = self._meta_model.base_model_prefix
        parameter, pattern = rename_source_key(name, self._renamings, self._converters, prefix, self._state)
        if parameter not in self._state:
            if name not in self._state:
                return None
            parameter, pattern = name, None
        converter = next((one for one in self._converters if pattern in one.source_patterns), None)
        experts = self.experts.get(parameter.rpartition(".")[0])
        number = _LAST_NUMBER.search(name) if experts and pattern and "*" in pattern else None
        if experts and number and int(number[0]) >= experts:
            raise ValueError(f"The checkpoint has {name}, but the model's layer has {experts} experts.")
        return _Source(parameter, converter, pattern, experts, int(number[0]) if number else None)

    def _require_one_of_each(self, keys: Iterable[str]) -> None:
        """transformers takes the first of two tensors for one parameter, and stacks whichever experts it finds."""
        found: dict[str, dict[tuple[str | None, int | None], str]] = defaultdict(dict)
        sources = {name: source for name in map(self._name, keys) if (source := self._sources[name])}
        for name, source in sources.items():
            parts = found[source.parameter]
            first = next(iter(parts.values()), name)
            duplicate = parts.setdefault((source.pattern, source.expert), name)
            if sources[first].converter is not source.converter:
                duplicate = first
            elif source.expert is None and "*" in (source.pattern or ""):
                continue
            if duplicate != name:
                raise ValueError(f"The checkpoint has both {duplicate} and {name} for {source.parameter}.")
        for parameter, parts in found.items():
            source = sources[next(iter(parts.values()))]
            if source.experts and source.expert is not None:
                own = self._local_experts(source.experts)
                for part in itertools.product(source.converter.source_patterns, own):
                    if part not in parts:
                        raise ValueError(
                            f"The checkpoint lacks expert {part[1]}'s {part[0]} for {parameter}."
                        )

    def _merge(self, parts: list[tuple[str, _Source, Tensor]]) -> Tensor:
        """The scales of one parameter, stacked and joined as its elements are."""
        name, source, scales = parts[0]
        if source.converter is None:
            return scales
        converter = copy.deepcopy(source.converter)
        if not all(isinstance(step, (MergeModulelist, Concatenate)) for step in converter.operations):
            raise ValueError(
                f"transformers rearranges {name} as it loads, which tokenyard cannot do to scales."
            )
        if len({scales.shape for _, _, scales in parts}) > 1:
            raise ValueError(f"The checkpoint's tensors for {source.parameter} differ in shape.")
        for name, source, scales in parts:
            converter.add_tensor(source.parameter, name, source.pattern, scales)
        (merged,) = converter.convert(source.parameter).values()
        return torch.as_tensor(merged)
