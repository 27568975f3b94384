"""peft's wrappers around an expert module. Each joins its adapter to a weight for the length of one call."""

import copy
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn


def wrappers_around(outer: nn.Module | None, module: nn.Module) -> list[Any]:
    """The wrappers from `outer` down to `module`."""
    wrappers = []
    while outer is not None and outer is not module:
        wrappers.append(outer)
        outer = outer._modules.get("base_layer")
    return wrappers if outer is module else []


def state(wrappers: list[Any]) -> list[object]:
    """Which adapters apply, and with what scaling. Ranks serve each other only if these agree."""
    return [
        (wrapper.parameter_name, name, wrapper.scaling[name])
        for wrapper in wrappers
        if not (wrapper.disable_adapters or wrapper.merged)
        for name in wrapper.active_adapters
        if name in wrapper.scaling
    ]


def parameters(wrappers: list[Any]) -> Iterator[Tensor]:
    for wrapper in wrappers:
        for name in wrapper.adapter_layer_names:
            yield from getattr(wrapper, name).parameters()


def private_copies(
    wrappers: list[Any], module: nn.Module, kind: type[nn.Module], weights: Mapping[str, Any]
) -> tuple[list[Any], Any]:
    """Copies of the wrappers and of `module`, whose class is `kind`, with the same tensors and the unadapted `weights`.

    A wrapper changes its module while it runs, so the background thread cannot run the one that the program uses.
    """
    base: Any = object.__new__(kind)
    nn.Module.__init__(base)
    vars(base).update(dict(vars(module)) | vars(base))
    base._parameters.update(weights)
    base._modules.update(module._modules)
    base._modules.pop("parametrizations", None)
    copies: list[Any] = [copy.copy(wrapper) for wrapper in wrappers]
    for outer, inner in itertools.pairwise([*copies, base]):
        outer._modules = outer._modules | {"base_layer": inner}
        outer.scaling = dict(outer.scaling)
    return copies, base
