"""`tokenyard plan`: whether a model loads, each rank's memory and each layer's kernels, from its configuration."""

import dataclasses
import itertools
import re
from collections import defaultdict
from typing import Any, NamedTuple

import torch

import tokenyard as ty
from tokenyard.explain import KernelChoice
from tokenyard.group import default_experts
from tokenyard.integrations.layouts import LAYOUTS
from tokenyard.integrations.transformers import stacks
from tokenyard.integrations.transformers.configuration import (
    Configuration,
    expert_layouts,
    read_configuration,
)
from tokenyard.integrations.transformers.families import owner_of
from tokenyard.integrations.transformers.filling import as_matrices
from tokenyard.integrations.transformers.modules import (
    activation_of,
    configured_type,
    find_experts,
    hidden_size,
    weight_names,
)
from tokenyard.integrations.transformers.places import Place
from tokenyard.integrations.transformers.storage import Storage, Stored

_TOP_K_FIELDS = (
    "num_experts_per_tok",
    "top_k_experts",
    "moe_topk",
    "moe_top_k",
    "moe_k",
    "num_experts_per_token",
)
_FIXED_TOP_K = {"nllb-moe": 2, "switch_transformers": 1}
_MOST_RANKS = 1024
_WORST_CASE_BYTES = (
    256 << 20
)  # Below this, dispatch allocates the worst case rather than wait for the counts.


class Layer(NamedTuple):
    path: str
    experts: int
    top_k: int  # As its exchange has it.
    hidden: int
    inner: int
    expert_bytes: int  # Of one expert.
    row_bytes: int  # The scratch memory of one row.
    sent_bytes: int  # Of those, the elements that dispatch writes.
    formats: str
    kernels: tuple[KernelChoice, ...]


class Memory(NamedTuple):
    """One rank's bytes."""

    experts: int
    other_weights: int
    windows: int
    scratch: int  # If the tokens are spread evenly over the experts.
    most_scratch: int  # If they all come to this rank.


@dataclasses.dataclass(frozen=True)
class Plan:
    about: str
    device: str
    max_tokens: int
    layers: list[Layer]
    memory: list[Memory]  # By rank.

    def __str__(self) -> str:
        groups = [
            list(ranks) for _, ranks in itertools.groupby(range(len(self.memory)), self.memory.__getitem__)
        ]
        columns = [self.memory[ranks[0]] for ranks in groups]
        rows = {
            "experts": [one.experts for one in columns],
            "other weights": [one.other_weights for one in columns],
            "windows": [one.windows for one in columns],
            "scratch": [one.scratch for one in columns],
            "total": [sum(one[:4]) for one in columns],
            "total, if all tokens come here": [sum(one) - one.scratch for one in columns],
        }
        heads = "".join(f"{'rank' + 's' * (len(ranks) > 1) + ' ' + _ranges(ranks):>16}" for ranks in groups)
        lines = [self.about, "", f"{f'Memory, with max_tokens={self.max_tokens}':34}{heads}"]
        lines += [
            f"  {name:32}" + "".join(f"{_size(one):>16}" for one in sizes) for name, sizes in rows.items()
        ]
        lines += ["  The cache of keys and values, and the other layers' activations, come on top.", ""]
        lines.append(f"Kernels on {self.device}, for a full batch")
        alike = defaultdict(list)
        for layer in self.layers:
            number = re.search(r"(?<=\.)\d+(?=\.)", layer.path)
            path = layer.path.replace(f".{number[0]}.", ".{}.", 1) if number else layer.path
            alike[layer._replace(path=path)].append(int(number[0]) if number else 0)
        for layer, numbers in alike.items():
            shape = f"{layer.experts} experts of {layer.hidden} × {layer.inner}"
            lines.append(f"  {layer.path.format(f'[{_ranges(numbers)}]')}: {shape}, {layer.formats}")
            lines += [f"    {one.gemm}: {one.kernel}, because {one.reason}" for one in layer.kernels]
        return "\n".join(lines)


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def _ranges(numbers: list[int]) -> str:
    runs = [
        [number for _, number in run]
        for _, run in itertools.groupby(enumerate(numbers), lambda one: one[1] - one[0])
    ]
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def _top_k(model: Any, path: str, module: Any) -> int:
    config = owner_of(model, path).config
    if config.model_type == "llama4_text" or getattr(module, "has_post_expert_norm", False):
        return 1  # Each slot travels as a token of its own.
    holders = [module.config, config, getattr(config, "ffn_config", None)]
    found = (getattr(holder, field, None) for holder in holders for field in _TOP_K_FIELDS)
    top_k = _FIXED_TOP_K.get(config.model_type) or next(filter(None, found), None)
    if top_k is None:
        raise ValueError(f"The configuration does not say how many of {path} a token takes.")
    return int(max(top_k) if isinstance(top_k, list) else top_k)


def _storage(given: Configuration, module: Any, name: str, layout: str, dtype: torch.dtype) -> Storage:
    """As such a checkpoint usually is."""
    experts, n, k = as_matrices(module, getattr(module, name)).shape
    count = 2 if name == "gate_up_proj" and module.is_concatenated else 1
    scales = Stored("", torch.float16 if given.scheme.method in ("awq", "gptq") else dtype, ())
    places = tuple(Place("", index, count) for index in range(count))
    return Storage(layout, experts, n // count, k, places, {LAYOUTS[layout].names.get("scales", ""): scales})


def _meta_weight(
    module: Any, name: str, storage: Storage, experts: int, dtype: torch.dtype, repacks: bool
) -> tuple[Any, int]:
    """That many experts of a weight, as they would be after loading, and their bytes."""
    if not storage.layout.format:
        plain = torch.empty(experts, *getattr(module, name).shape[1:], dtype=dtype, device="meta")
        return as_matrices(module, plain), plain.nbytes
    parts = stacks.allocate(storage, experts, dtype, "meta")
    if repacks:
        layout, parts = stacks.repacked(storage, stacks.allocate(storage, 0, dtype, "cpu"))
        parts = {part: one.new_empty(experts, *one.shape[1:], device="meta") for part, one in parts.items()}
        storage = storage._replace(repacked=layout)
    return stacks.wrap(storage, parts), sum(one.nbytes for one in parts.values())


def _layer(
    given: Configuration, path: str, layouts: dict[str, str], ranks: int, max_tokens: int, device: str
) -> Layer:
    module, dtype = given.meta_model.get_submodule(path), configured_type(given.config)
    storages = {
        name: _storage(given, module, name, layouts[f"{path}.{name}"], dtype) for name in weight_names(module)
    }
    experts, top_k, hidden = (
        len(module.down_proj),
        _top_k(given.meta_model, path, module),
        hidden_size(module),
    )
    local = len(default_experts(experts, 0, ranks))
    repacks = device.upper().startswith("H") and stacks.can_repack(storages.values())
    weights = [_meta_weight(module, name, one, local, dtype, repacks) for name, one in storages.items()]
    biases = {
        name: getattr(module, f"{own}_bias")[:local].to(dtype)
        for name, own in zip(("gate_up_bias", "down_bias"), storages, strict=True)
        if module.has_bias
    }
    # A GPU runs float32 models under autocast.
    row_type = torch.bfloat16 if dtype == torch.float32 and device != "cpu" else dtype
    gate_up, down = (one.to(row_type) if isinstance(one, torch.Tensor) else one for one, _ in weights)
    rows = torch.empty(max_tokens * top_k, hidden, dtype=row_type, device="meta")
    counts, activation = torch.empty(local, dtype=torch.int32, device="meta"), activation_of(module.eval())
    with torch.no_grad():
        found = ty.explain(
            ty.experts,
            rows,
            gate_up,
            down,
            ty.Groups(counts, counts),
            activation=activation,
            device=device,
            **{name: one.to(row_type) for name, one in biases.items()},
        )
    inner = storages["down_proj"].k
    # The rows that arrive, the intermediate and the results. An unfused activation also needs its input.
    widths = 2 * hidden + inner * (1 + callable(activation) * (1 + module.has_gate))
    formats = " and ".join(
        dict.fromkeys(one.layout.format or str(dtype).removeprefix("torch.") for one in storages.values())
    )
    stored = sum(size for _, size in weights) + sum(one.nbytes for one in biases.values())
    return Layer(
        path,
        experts,
        top_k,
        hidden,
        inner,
        stored // local,
        widths * row_type.itemsize,
        hidden * (1 if formats.startswith(("fp8_block", "fp8_row")) else row_type.itemsize),
        formats,
        found.kernels,
    )


def _memory(
    layers: list[Layer], held: list[Layer], other: int, rank: int, ranks: int, max_tokens: int, device: str
) -> Memory:
    def share(layer: Layer) -> int:
        return len(default_experts(layer.experts, rank, ranks))

    def most_rows(layer: Layer) -> int:
        return tokens * layer.top_k

    def usual_rows(layer: Layer) -> int:
        if most_rows(layer) * layer.sent_bytes < _WORST_CASE_BYTES:
            return most_rows(layer)
        return tokens * layer.top_k * share(layer) // layer.experts

    exchanges = {(layer.experts, layer.top_k, layer.hidden) for layer in layers}
    rows = sum((1 + min(ranks, top_k)) * max_tokens * hidden for _, top_k, hidden in exchanges)
    tokens = ranks * max_tokens
    return Memory(
        experts=sum(share(layer) * layer.expert_bytes for layer in held),
        other_weights=other,
        windows=rows * (4 if device == "cpu" else 2),
        scratch=max(usual_rows(one) * one.row_bytes for one in layers),
        most_scratch=max(most_rows(one) * one.row_bytes for one in layers),
    )


def make_plan(
    name: str, ranks: int, max_tokens: int, device: str, dtype: str | None = None, revision: str | None = None
) -> Plan:
    """Raises what `from_pretrained` would for this configuration. `device` is `"cpu"` or a GPU that `explain` knows."""
    if not 1 <= ranks <= _MOST_RANKS:
        raise ValueError(f"ranks is {ranks}, but must be from 1 to {_MOST_RANKS}.")
    given = read_configuration(name, {}, {"revision": revision} if revision else {})
    given.config.dtype = dtype or given.config.dtype
    model, layouts, own_type = given.meta_model, expert_layouts(given), configured_type(given.config)
    modules = find_experts(model)
    layers = [_layer(given, path, layouts, ranks, max_tokens, device) for path in modules]
    # Tied modules hold their experts once.
    held = {id(module.down_proj): layer for module, layer in zip(modules.values(), layers, strict=True)}
    sharded = {id(one) for module in modules.values() for one in module.parameters(recurse=False)}
    others = [one for one in itertools.chain(model.parameters(), model.buffers()) if id(one) not in sharded]
    other = sum(one.numel() * own_type.itemsize if one.is_floating_point() else one.nbytes for one in others)
    method = f", quantised by {given.scheme.method}" if given.scheme.method else ""
    about = f"{name} loads on {ranks} rank{'s' * (ranks > 1)}: {type(model).__name__} in {str(own_type)[6:]}{method}."
    memory = [
        _memory(layers, list(held.values()), other, rank, ranks, max_tokens, device) for rank in range(ranks)
    ]
    return Plan(about, device, max_tokens, layers, memory)
