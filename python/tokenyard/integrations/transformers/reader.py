"""One rank's share of a checkpoint's tensors.

All headers are checked before any tensor is read. Experts that are quantised, or stored one by one, are read here,
a matrix at a time and straight into their parameters. The other tensors go to transformers, which converts them.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import dot_natural_key

from tokenyard.group import default_experts
from tokenyard.integrations.transformers import dense
from tokenyard.integrations.transformers.files import Files, Header
from tokenyard.integrations.transformers.places import Place
from tokenyard.integrations.transformers.schemes import Rule, Scheme
from tokenyard.integrations.transformers.sources import Source, Sources
from tokenyard.integrations.transformers.storage import ACTIVATION_SCALES, Storage, fit, stored_of

# Scales for a cache of keys and values in FP8, which transformers does not have.
_CACHE_SCALES = re.compile(r"\.([qkv]|kv|prob)_(scale|zero_point)$")

Found = dict[str, Header]  # A weight's tensors, by the names that layouts have for them.


class Reader:
    """Sorts a checkpoint's tensors for one rank of `size`."""

    def __init__(self, sources: Sources, scheme: Scheme, rank: int, size: int) -> None:
        self.sources, self._scheme, self._rank, self._size = sources, scheme, rank, size
        self.listed: dict[str, str] = {}  # The file of each key that the index has for this rank.
        self.storages: dict[str, Storage] = {}  # By parameter, for the experts that are read here.
        self.dense: dict[str, dense.Dense] = {}  # By the weight's name in the checkpoint.
        self.unused: dict[str, Tensor] = {}  # What is only kept, for saving.
        self.origins: dict[str, Header] = {}  # A tensor of each parameter, and of each unknown key.
        # The parameters that some rank reads here. One that has no experts learns their storage from the others.
        self.claimed: dict[str, dict[int, Place]] = {}

    def local_experts(self, experts: int) -> range:
        return default_experts(experts, self._rank, self._size)

    def needs(self, key: str, where: object) -> bool:
        source = self.sources.of(self.sources.split(key)[0], where)
        if source is None or source.experts is None or source.expert is None:
            return True
        if source.place:
            self.claimed.setdefault(source.parameter, {})[source.place.projection] = source.place
        return source.expert in self.local_experts(source.experts)

    def sort(self, files: Files, dtype: torch.dtype) -> dict[str, dense.Lazy]:
        """Checks this rank's tensors, and returns the ones for transformers."""
        for key, file in self.listed.items():
            if key not in files.headers:
                raise ValueError(f"The checkpoint's index lists {key} in {file}, which lacks it.")
        weights: dict[str, Found] = defaultdict(dict)
        for key, header in files.headers.items():
            if self.needs(key, header):
                name, own = self.sources.split(key)
                if (other := weights[name].setdefault(own, header)) is not header:
                    raise ValueError(f"The checkpoint has both {other} and {header}.")
        lazy: dict[str, dense.Lazy] = {}
        parameters: dict[str, dict[str, Source]] = defaultdict(dict)
        for name in sorted(weights, key=dot_natural_key):
            header = next(iter(weights[name].values()))
            if source := self.sources.of(name, header):
                parameters[source.parameter][name] = source
                self.origins.setdefault(source.parameter, header)
            elif self._scheme.method and _CACHE_SCALES.search(name):
                self.unused[name] = files.read(name)
            elif not self._is_idle_bias(name, weights, files):
                self.origins[self.sources.renamed(name)] = header
                lazy[name] = dense.Lazy(functools.partial(files.read, name))
        for parameter, sources in parameters.items():
            _require_one_of_each(parameter, sources, weights)
            name, first = next(iter(sources.items()))
            quantized = any(self._is_quantized(parameter, weights[name]) for name in sources)
            if first.place and (quantized or first.is_foreign or first.expert is not None):
                self.claimed.setdefault(parameter, {})
                self.storages[parameter] = self._storage(sources, weights)
            elif first.experts and quantized:
                raise ValueError(
                    f"transformers rearranges {self.origins[parameter]} as it loads, which tokenyard cannot do to "
                    "quantised experts."
                )
            else:
                lazy |= {
                    name: self._lazy(name, one, weights[name], files, dtype) for name, one in sources.items()
                }
        return lazy

    def unread(self) -> set[str]:
        """This rank's weights, of the parameters for which the checkpoint has only other ranks' experts."""
        return {
            place.name_of(expert)
            for parameter in self.claimed.keys() - self.storages.keys()
            for place in self.claimed[parameter].values()
            for expert in self.local_experts(self.sources.experts[parameter.rpartition(".")[0]])
        }

    def _is_quantized(self, parameter: str, found: Found) -> bool:
        if "weight" not in found or found.keys() - {"weight", *ACTIVATION_SCALES}:
            return True
        stored, own = found["weight"].dtype, self.sources.state[parameter]
        return (
            own.is_floating_point()
            and own.ndim > 1
            and (stored.itemsize == 1 or not stored.is_floating_point)
        )

    def _is_idle_bias(self, name: str, weights: Mapping[str, Found], files: Files) -> bool:
        """AutoGPTQ gives a bias of zeros to layers that have none."""
        weight = name.removesuffix("bias") + "weight"
        if self._scheme.method != "gptq" or not name.endswith(".bias"):
            return False
        source = self.sources.of(weight, name)
        return (weight in weights or bool(source and source.experts)) and not files.read(name).any()

    def _rule(self, name: str, source: Source, found: Found) -> Rule:
        """For a weight that is quantised."""
        path = source.parameter.rpartition(".")[0]
        if source.experts:
            path += ".0." + source.parameter.rpartition(".")[2].replace("gate_up", "up")
        rule = self._scheme.for_quantized(name.removesuffix(".weight"), path)
        if not rule.layouts and (source.experts or rule.group is None):
            header = found.get("weight") or next(iter(found.values()))
            raise ValueError(
                f"{header} is {header.dtype}, but tokenyard cannot read that from {self._scheme.file}: "
                f"{rule.problem}."
            )
        return rule

    def _lazy(self, name: str, source: Source, found: Found, files: Files, dtype: torch.dtype) -> dense.Lazy:
        if not self._is_quantized(source.parameter, found):
            header, rows = found["weight"], None
            self.unused |= {one.key: files.read(one.key) for one in found.values() if one is not header}
            if source.experts and source.expert is None:
                if header.shape[:1] != (source.experts,):
                    raise ValueError(
                        f"{header} has shape {list(header.shape)}, but the model's layer has {source.experts} experts."
                    )
                own = self.local_experts(source.experts)
                rows = slice(own.start, own.stop)
            return dense.Lazy(functools.partial(files.read, header.key, rows))
        rule = self._rule(name, source, found)
        if not rule.layouts:
            return dense.read_with_compressed_tensors(found, rule, files, dtype)
        self.dense[name] = weight = dense.describe(name, found, rule, dtype)

        def read() -> Tensor:
            values, weight.kept[:] = weight.read(files.read, files.headers.get)
            return values

        return dense.Lazy(read)

    def _storage(self, sources: Mapping[str, Source], weights: Mapping[str, Found]) -> Storage:
        """Of an expert parameter, all of whose matrices have to be stored alike."""
        name, first = next(iter(sources.items()))
        assert first.place is not None
        assert first.experts is not None
        # Other ranks' keys show the name of a projection that this rank lacks.
        by_projection = self.claimed[first.parameter] | {
            one.place.projection: one.place for one in sources.values() if one.place
        }
        beside = self.origins[first.parameter]
        if len(by_projection) < first.place.projections:
            raise ValueError(f"The checkpoint has {beside}, but not both projections of {first.parameter}.")
        places = tuple(by_projection[index] for index in sorted(by_projection))
        for place in places:
            for expert in self.local_experts(first.experts) if place.is_numbered else (0,):
                if place.name_of(expert) not in sources:
                    raise ValueError(f"The checkpoint has {beside}, but lacks {place.name_of(expert)}.")

        def describe(name: str) -> Storage:
            quantized = self._is_quantized(first.parameter, weights[name])
            layouts = self._rule(name, first, weights[name]).layouts if quantized else ("plain",)
            return fit(self._candidates(first, places, layouts), name, weights[name])

        storage = describe(name)
        for other in sources:
            if stored_of(other, weights[other]) != storage.tensors:
                if absent := [
                    one.key(other) for own, one in storage.tensors.items() if own not in weights[other]
                ]:
                    header = next(iter(weights[other].values()))
                    raise ValueError(
                        f"The checkpoint has {header}, but no {absent[0]}, as it does beside {beside}."
                    )
                describe(other)
                raise ValueError(
                    f"{next(iter(weights[other].values()))} is stored in another way than {beside}, but a layer's "
                    "experts, and their gate and up projections, have to be stored alike."
                )
        if storage.layout.format == "fp8_block" and places[0].interleaved:
            raise ValueError(f"{beside} has blocks of its own, but the model interleaves gate and up.")
        return storage

    def _candidates(
        self, source: Source, places: tuple[Place, ...], layouts: tuple[str, ...]
    ) -> list[Storage]:
        module: Any = self.sources.modules[source.parameter.rpartition(".")[0]]
        whole = self.sources.state[source.parameter]
        experts, n, k = (
            (*whole.shape, 1) if whole.ndim == 2 else (whole.mT if module.is_transposed else whole).shape
        )
        orientations = [places[0].transposed]
        if any(getattr(step, "check_dims", False) for step in getattr(source.converter, "operations", ())):
            # As in transformers, the shape decides.
            orientations = [module.is_transposed, not module.is_transposed]
        return [
            Storage(
                layout,
                experts,
                n // len(places),
                k,
                tuple(one._replace(transposed=way) for one in places),
                {},
            )
            for layout in layouts
            for way in ([False] if layout == "mxfp4_blocks" else orientations)
        ]


def _require_one_of_each(parameter: str, sources: Mapping[str, Source], weights: Mapping[str, Found]) -> None:
    """transformers would take the first of two tensors for one parameter."""
    parts: dict[object, str] = {}
    first_name, first = next(iter(sources.items()))
    for name, source in sources.items():
        duplicate = parts.setdefault(
            (source.place.projection if source.place else source.pattern, source.expert), name
        )
        if (first.converter, first.is_foreign) != (source.converter, source.is_foreign):
            duplicate = first_name
        elif source.expert is None and "*" in (source.pattern or ""):
            continue
        if duplicate != name:
            one, other = (next(iter(weights[own].values())) for own in (duplicate, name))
            raise ValueError(f"The checkpoint has both {one} and {other} for {parameter}.")
