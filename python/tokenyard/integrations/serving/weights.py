"""Turns the parameters that an engine has loaded into tokenyard's weights, in the memory that they already have.

The engine keeps the same `Parameter` objects, each contiguous and with the experts first, and the weights are views of
them. So an engine may move experts between ranks, offload and restore them, or load and convert them again, all
under its captured graphs.
"""

import torch
from torch import Tensor, nn

import tokenyard as ty
from tokenyard.integrations.layouts import REPACK_MULTIPLE, Layout, Weight

# The parts that `repack` merges into one tensor, and how many times its stored size each one needs there.
_MERGED = {"data": 1, "scales": 1, "zero_points": 2}
_ALIGNMENT = 256


def _parameters(module: nn.Module, prefix: str, layout: Layout) -> dict[str, Tensor]:
    return {part: getattr(module, f"{prefix}_{name}") for part, name in layout.names.items()}


def _is_worth_repacking(device: torch.device) -> bool:
    """The CPU would unpack the weights again in every call."""
    return device.type == "cuda"


def _store(parameter: Tensor, values: Tensor) -> None:
    """Gives `parameter` the shape, type and contents of `values`, at its own address if they fit there."""
    storage, start = parameter.untyped_storage(), int(parameter.storage_offset()) * parameter.itemsize
    if values.untyped_storage().data_ptr() == storage.data_ptr():
        values = values.clone(memory_format=torch.contiguous_format)
    if start + values.nbytes > storage.nbytes():
        parameter.data = values.contiguous()
    else:
        place = values.new_empty(0, dtype=torch.uint8).set_(storage)[start : start + values.nbytes]
        parameter.data = place.view(values.dtype).view(values.shape).copy_(values)


def reserve(module: nn.Module, prefix: str, layout: Layout) -> None:
    """Puts a 4-bit weight's parameters end to end in one allocation, which the repacked weight can later fill.

    Args:
        module: It has the parameters, which are named `{prefix}_{name}` for each of the layout's names.
    """
    if not layout.has_4_bits:
        return
    merged = {part: p for part, p in _parameters(module, prefix, layout).items() if part in _MERGED}
    sizes = [-(-p.nbytes * _MERGED[part] // _ALIGNMENT) * _ALIGNMENT for part, p in merged.items()]
    memory = torch.empty(sum(sizes), dtype=torch.uint8, device=merged["data"].device)
    for parameter, place in zip(merged.values(), memory.split(sizes), strict=True):
        view = place[: parameter.nbytes].view(parameter.dtype).view(parameter.shape)
        parameter.data = view.copy_(parameter.data)


@torch.no_grad()
def convert(module: nn.Module, prefix: str, layout: Layout, *, inner: int, rows: str | None = None) -> Weight:
    """The weight that the loaded parameters hold, in its fastest layout. While it runs, it needs room for a copy.

    Args:
        module, prefix: As for `reserve`. Parameters whose contents were merged into another's are left empty.
        inner: The experts' intermediate size on this rank.
        rows: The format of the rows that the weight will meet, as for `tokenyard.repack`.
    """
    parameters = _parameters(module, prefix, layout)

    def parts() -> dict[str, Tensor]:
        return {part: parameter.data.as_subclass(Tensor) for part, parameter in parameters.items()}

    rewritten = layout.rewrite(parts())
    for part in list(rewritten):
        _store(parameters[part], rewritten.pop(part))
    weight = layout.wrap(parts())
    if inner % REPACK_MULTIPLE or not _is_worth_repacking(weight.device):
        return weight
    repacked = ty.repack(weight, rows)
    if not isinstance(repacked, ty.Repacked):
        return weight
    _store(parameters["data"], repacked.data)
    for part in parameters.keys() & _MERGED.keys() - {"data"}:
        parameters[part].data = parameters[part].data[:0]
    return ty.Repacked(parts()["data"], repacked.layout, repacked.outer_scale)
