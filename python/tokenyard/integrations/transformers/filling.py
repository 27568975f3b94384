"""Reads a rank's experts into their parameters, a matrix at a time."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from tqdm import tqdm
from transformers.utils.logging import is_progress_bar_enabled

from tokenyard.integrations.layouts import Parts
from tokenyard.integrations.transformers import matrices, stacks
from tokenyard.integrations.transformers.files import Files
from tokenyard.integrations.transformers.modules import weight_names
from tokenyard.integrations.transformers.storage import Read, Storage


def read_stack(
    storage: Storage, stack: Parts, experts: range, read: Read, where: Callable[[str], object] = str
) -> None:
    """Fills `stack`, which holds these `experts`. If it is only `[experts, n, k]` values, they are dequantised."""
    for place in storage.places:
        for index, matrix in enumerate(storage.read(place, experts, read, where)):
            if storage.layout.format and "scales" not in stack:
                matrix = {"data": matrices.dequantize(storage.layout, matrix, stack["data"].dtype)}
            stacks.put(stack, place, index, matrix)


def as_matrices(module: Any, plain: torch.Tensor) -> torch.Tensor:
    """An `[experts, n, k]` view of a plain weight or a bias."""
    return plain[..., None] if plain.ndim == 2 else plain.mT if module.is_transposed else plain


class Filler:
    """Gives the expert modules of a loaded model their parameters, in place of the empty ones that they have."""

    def __init__(self, model: Any, share: Callable[[int], range], dequantize: bool) -> None:
        self._model, self._share, self._dequantize = model, share, dequantize
        self.storages: dict[str, Storage] = {}

    def fill(self, storages: Mapping[str, Storage], files: Files, show_progress: bool) -> None:
        headers = files.headers
        total = sum(len(self._share(one.matrices)) * len(one.places) for one in storages.values())
        # With `disable=None`, tqdm draws only on a terminal.
        hidden = None if total and show_progress and is_progress_bar_enabled() else True
        with tqdm(total=total, desc="Loading experts", unit=" matrices", disable=hidden) as bar:
            for parameter, storage in storages.items():
                experts = self._share(storage.matrices)
                read_stack(storage, self._allocate(parameter, storage), experts, files.read, headers.get)
                bar.update(len(experts) * len(storage.places))

    def summary(self) -> str:
        return json.dumps({parameter: storage.to_json() for parameter, storage in self.storages.items()})

    def agree(self, summaries: Iterable[str]) -> None:
        """Checks that all ranks' experts are stored alike. A rank that has none gets empty parameters to match."""
        known: dict[str, tuple[int, Storage]] = {}
        for rank, summary in enumerate(summaries):
            for parameter, fields in json.loads(summary).items():
                first, other = known.setdefault(parameter, (rank, storage := Storage.from_json(fields)))
                if other != storage:
                    raise ValueError(
                        f"The checkpoint's {storage.places[0].name.format('*')} are stored in one way for rank "
                        f"{first}'s experts and in another for rank {rank}'s: {other.tensors} and {storage.tensors}."
                    )
        for parameter, (_, storage) in known.items():
            if parameter not in self.storages:
                self._allocate(parameter, storage)

    def repack(self) -> None:
        for path in dict.fromkeys(parameter.rpartition(".")[0] for parameter in self.storages):
            module = self._model.get_submodule(path)
            stacks.repack(module, weight_names(module))

    def _allocate(self, parameter: str, storage: Storage) -> Parts:
        path, _, name = parameter.rpartition(".")
        module, experts = self._model.get_submodule(path), len(self._share(storage.matrices))
        empty = getattr(module, name)
        self.storages[parameter] = storage
        if self._dequantize or not storage.layout.format:
            plain = empty.new_empty(experts, *empty.shape[1:])
            setattr(module, name, nn.Parameter(plain))
            return {"data": as_matrices(module, plain)}
        stack = stacks.allocate(storage, experts, empty.dtype, empty.device)
        stacks.hold(module, name, stack)
        vars(module).setdefault("tokenyard_storage", {})[name] = storage
        return stack
