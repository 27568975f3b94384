"""One dispatch or combine, whole or in halves: its arguments for the native module, and its result from it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tokenyard import _C, _bridge
from tokenyard.quantized import Quantized, from_native, native_format, native_rows
from tokenyard.route import Dispatched, Route


def keep_for_current_stream(*tensors: Tensor | None) -> None:
    """Stops PyTorch's allocator from reusing memory that another stream made while this one still needs it."""
    for tensor in tensors:
        if tensor is not None and tensor.is_cuda:
            tensor.record_stream(torch.cuda.current_stream(tensor.device))


def _use(route: Route) -> _C.Route:
    if not isinstance(route, Route):
        raise TypeError(f"route is a {type(route).__name__}, but must be the route of a dispatch.")
    keep_for_current_stream(route._native.plan)
    return route._native


def _if_tracked(tensor: object) -> Tensor | None:
    """A pending call holds on to an input only if its result must be tied to it."""
    return tensor if isinstance(tensor, Tensor) and tensor.requires_grad else None


@dataclass
class DispatchCall:
    x: Any
    topk_ids: Tensor | None
    topk_weights: Tensor | None
    route: Route | None
    format: str | None
    round_scale: bool
    column_scales: bool
    align: int
    max_tokens: int | None
    capacity: int | None

    @property
    def plan(self) -> Tensor | None:
        return self.route._native.plan if self.route else None

    def arguments(self) -> tuple[Any, Any, Any, Any]:
        if self.route is None and self.topk_ids is None:
            raise TypeError("topk_ids is None, but dispatch needs it or a route.")
        if self.route is not None and self.topk_ids is not None:
            raise ValueError("route fixes topk_ids, so give only one of them.")
        options = (
            _bridge.integer("align", self.align),
            _bridge.optional_integer("max_tokens", self.max_tokens),
            _bridge.optional_integer("capacity", self.capacity),
            native_format(self.format),
            bool(self.round_scale),
            bool(self.column_scales),
        )
        if isinstance(self.x, Quantized):
            self.format = self.x.format
        return (
            native_rows("x", self.x),
            _bridge.optional_view("topk_ids", self.topk_ids) if self.route is None else _use(self.route),
            _bridge.optional_view("topk_weights", self.topk_weights),
            options,
        )

    def drop_inputs(self) -> None:
        self.x, self.topk_ids, self.topk_weights = _if_tracked(self.x), None, _if_tracked(self.topk_weights)

    def result(self, native: Any) -> Dispatched[Any]:
        values, weights, route = native
        return Dispatched(
            from_native(self.format, *values) if self.format else _bridge.forward_only(values[0], self.x),
            None if weights is None else _bridge.forward_only(weights, self.topk_weights),
            self.route or Route(route),
        )


@dataclass
class CombineCall:
    y: Any
    route: Route
    weights: Tensor | None
    format: str | None
    out: Tensor | None

    @property
    def plan(self) -> Tensor:
        return self.route._native.plan

    def arguments(self) -> tuple[Any, Any, Any, Any, int]:
        return (
            _bridge.view("y", self.y),
            _use(self.route),
            _bridge.optional_view("weights", self.weights),
            _bridge.optional_view("out", self.out),
            native_format(self.format),
        )

    def drop_inputs(self) -> None:
        self.y, self.weights = _if_tracked(self.y), _if_tracked(self.weights)

    def result(self, native: Tensor) -> Tensor:
        return _bridge.forward_only(native if self.out is None else self.out, self.y, self.weights)
