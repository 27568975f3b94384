"""How a checkpoint stores one weight: it checks the weight's tensors against a layout, reads them and writes them."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenyard.integrations.layouts import LAYOUTS, Layout, Parts
from tokenyard.integrations.transformers.files import Header
from tokenyard.integrations.transformers.matrices import is_int4, stored_parts
from tokenyard.integrations.transformers.places import Place

# Calibrated scales of a layer's input or output. Rows get their own scales as they come, so these are only kept.
ACTIVATION_SCALES = ("input_scale", "input_global_scale", "activation_scale", "output_scale")

_E8M0 = torch.float8_e8m0fnu
_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_MEANING = {
    "g_idx": "reorders the weight's columns, which tokenyard does not support. Quantise without desc_act",
    "qzeros": "has zero points other than 8, but the configuration says that the weights are symmetric",
    "weight_shape": "gives another shape than the weight's tensors have",
}

Read = Callable[[str, slice | None], Tensor]


class Stored(NamedTuple):
    """One of the tensors that each of a weight's matrices, or each stack of them, has in the checkpoint."""

    suffix: str  # Its key is the weight's, with this in place of any last "weight".
    dtype: torch.dtype
    shape: tuple[int, ...]

    def key(self, name: str) -> str:
        return _stem(name) + self.suffix


def _stem(name: str) -> str:
    return name.removesuffix("weight") if name.endswith(".weight") else name


def stored_of(name: str, found: Mapping[str, Header]) -> dict[str, Stored]:
    return {
        own: Stored(one.key.removeprefix(_stem(name)), one.dtype, one.shape) for own, one in found.items()
    }


@functools.cache
def _implied(layout_name: str, n: int, k: int) -> Parts:
    return LAYOUTS[layout_name].implied(n, k)


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _types(layout: Layout, part: str, usual: torch.dtype) -> tuple[torch.dtype, ...]:
    if usual == torch.uint8:
        return (torch.uint8, torch.int8) if part == "data" else (torch.uint8, _E8M0)
    if usual in _FLOATS:
        return (*_FLOATS, _E8M0, torch.uint8) if (layout.format, part) == ("fp8_block", "scales") else _FLOATS
    return (usual,)


class Storage(NamedTuple):
    layout_name: str
    matrices: int  # How many each place has: the layer's experts, or 1 for most other weights.
    n: int  # The shape of one place's matrix.
    k: int
    places: tuple[Place, ...]
    tensors: dict[str, Stored]  # By the names that the layout has for them.
    repacked: str | None = None  # The `Repacked.layout` that the model has it in.

    @property
    def layout(self) -> Layout:
        return LAYOUTS[self.layout_name]

    @property
    def activation_scales(self) -> list[str]:
        return [name for name in ACTIVATION_SCALES if name in self.tensors]

    def by_key(self, experts: range) -> dict[str, Stored]:
        names = dict.fromkeys(place.name_of(expert) for place in self.places for expert in experts)
        return {stored.key(name): stored for name in names for stored in self.tensors.values()}

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        """Of one matrix's tensors, by name, before any transposing."""
        parts = stored_parts(self.layout_name, self.n, self.k)
        shapes = {name: parts[part].shape[1:] for part, name in self.layout.names.items()}
        shapes |= {name: one.shape for name, one in _implied(self.layout_name, self.n, self.k).items()}
        scales = dict.fromkeys(ACTIVATION_SCALES if self.layout.format else (), (1,))
        return {**shapes, **scales}

    def _as_stored(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[::-1] if self.places[0].transposed and len(shape) == 2 else tuple(shape)

    def is_shared(self, name: str) -> bool:
        """Whether one number stands for all the matrices of a stack."""
        return not self.places[0].is_numbered and self.matrices > 1 == math.prod(self.tensors[name].shape)

    def misfit(self, name: str, found: Mapping[str, Header]) -> str | None:
        """What keeps the tensors that were `found` for the weight `name` from being in this layout."""
        layout, place, beside = self.layout, self.places[0], next(iter(found.values()))
        kind = f"{layout.format} weights" if layout.format else "weights that are not quantised"
        if layout.has_4_bits and self.k % (32 if self.layout_name == "mxfp4_blocks" else 8):
            return f"{beside} is for rows of {self.k} values, which {kind} cannot have."
        parts, shapes = stored_parts(self.layout_name, self.n, self.k), self._shapes()
        for part, own in layout.names.items():
            if own not in found:
                key = _stem(name) + own if name.endswith(".weight") else f"{own} for {name}"
                return f"The checkpoint has {beside}, but no {key}, which {kind} need."
            if found[own].dtype not in _types(layout, part, parts[part].dtype):
                return f"{found[own]} is {found[own].dtype}, which does not suit {kind}."
        for own, header in found.items():
            if own not in shapes:
                return f"{header} would not be used, since {kind} have no such tensor."
            shape = self._as_stored(shapes[own])
            if place.flat:
                shape = (self.matrices * shape[0], *shape[1:])
            elif not place.is_numbered and (self.matrices > 1 < math.prod(shape) * math.prod(header.shape)):
                shape = (self.matrices, *shape)
            if _squeezed(header.shape) != _squeezed(shape):
                return f"{header} has shape {list(header.shape)}, but the model's {kind} need {list(shape)}."
        return None

    def read(
        self, place: Place, experts: range, read: Read, where: Callable[[str], object] = str
    ) -> Iterator[Parts]:
        """The parts of each of these experts' matrices in turn, and its activation scales under their names."""
        shapes, stacks = self._shapes(), {}
        if not place.is_numbered:
            for name, stored in self.tensors.items():
                if self.matrices == 1 or self.is_shared(name):
                    stacks[name] = read(stored.key(place.name), None)[None].expand(
                        len(experts), *stored.shape
                    )
                else:
                    step = stored.shape[0] // self.matrices
                    rows = read(stored.key(place.name), slice(experts.start * step, experts.stop * step))
                    stacks[name] = rows.unflatten(0, (len(experts), step))
        for index, expert in enumerate(experts):
            keys = {name: stored.key(place.name_of(expert)) for name, stored in self.tensors.items()}
            tensors = {name: stacks[name][index] if stacks else read(key, None) for name, key in keys.items()}
            for name, tensor in tensors.items():
                tensors[name] = place.oriented(tensor.reshape(1, *self._as_stored(shapes[name])))
            for name, implied in _implied(self.layout_name, self.n, self.k).items():
                if name in tensors and not torch.equal(tensors[name][0].to(implied), implied):
                    raise ValueError(f"{where(keys[name])} {_MEANING[name]}.")
            yield self._parts(tensors) | {name: tensors[name] for name in self.activation_scales}

    def _parts(self, tensors: Mapping[str, Tensor]) -> Parts:
        layout = self.layout
        parts = {part: tensors[name] for part, name in layout.names.items()}
        if layout.format is None:
            return parts
        for part, usual in stored_parts(self.layout_name, self.n, self.k).items():
            if usual.dtype == torch.float32:
                parts[part] = (parts[part].view(_E8M0) if parts[part].itemsize == 1 else parts[part]).float()
            elif usual.dtype == torch.uint8:
                parts[part] = parts[part].view(torch.uint8)
        parts |= layout.rewrite(parts)
        if is_int4(layout):
            parts["data"] = parts["data"].view(torch.uint8)
        if "zero_points" in parts:
            parts["zero_points"] = parts["zero_points"][:, : self.n]
        return parts

    def write(self, place: Place, get: Callable[[int], Parts]) -> Iterator[tuple[str, Tensor]]:
        """The reverse of `read`, for all the experts. Each tensor has its own memory."""
        stacks: dict[str, list[Tensor]] = {name: [] for name in self.tensors}
        for expert in range(self.matrices):
            parts = get(expert)
            restored = parts | self.layout.restore(parts)
            tensors = {name: one[None] for name, one in _implied(self.layout_name, self.n, self.k).items()}
            tensors |= {self.layout.names.get(part, part): tensor for part, tensor in restored.items()}
            for name, stored in self.tensors.items():
                tensor = place.oriented(tensors[name]).contiguous()
                if stored.dtype.itemsize == 1:
                    tensor = (tensor if tensor.itemsize == 1 else tensor.to(_E8M0)).view(stored.dtype)
                if place.is_numbered:
                    yield (
                        stored.key(place.name_of(expert)),
                        tensor.to(stored.dtype, copy=True).view(stored.shape),
                    )
                else:
                    stacks[name].append(tensor.to(stored.dtype))
        for name, stored in self.tensors.items() if not place.is_numbered else ():
            stack = torch.cat(stacks.pop(name))
            if self.is_shared(name) and len(stack.unique()) > 1:
                raise ValueError(
                    f"{stored.key(place.name)} is one number for all experts, but theirs now differ."
                )
            yield (
                stored.key(place.name),
                (stack[0].clone() if self.is_shared(name) else stack).view(stored.shape),
            )

    def to_json(self) -> list[Any]:
        tensors = {name: [one.suffix, str(one.dtype), one.shape] for name, one in self.tensors.items()}
        return [*self[:5], tensors]

    @staticmethod
    def from_json(fields: list[Any]) -> "Storage":
        layout_name, matrices, n, k, places, tensors = fields
        stored = {
            name: Stored(suffix, getattr(torch, dtype.removeprefix("torch.")), tuple(shape))
            for name, (suffix, dtype, shape) in tensors.items()
        }
        return Storage(layout_name, matrices, n, k, tuple(Place(*place) for place in places), stored)


def fit(candidates: Sequence[Storage], name: str, found: Mapping[str, Header]) -> Storage:
    """The first candidate that the tensors are in. Otherwise it raises for the first whose elements they have."""
    problems = []
    for storage in candidates:
        if not (problem := storage.misfit(name, found)):
            return storage._replace(tensors=stored_of(name, found))
        data = found.get(storage.layout.names["data"])
        usual = torch.uint8 if storage.layout.has_4_bits else torch.float8_e4m3fn
        problems.append((data is None or data.dtype.is_floating_point != usual.is_floating_point, problem))
    raise ValueError(min(problems, key=lambda problem: problem[0])[1])
