"""Which stream a call runs on, and what keeps its tensors alive there.

Only an asynchronous call goes to the communication stream. Others stay on the caller's, so they need no
`record_stream`, which in a CUDA graph would hold every layer's rows until the capture ends.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import TypeAlias

import torch
from torch import Tensor

from deep_ep.utils.event import EventHandle, EventOverlap

AnyEvent: TypeAlias = EventHandle | EventOverlap | None


def _tensors(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, tuple | list):
            yield from _tensors(value)
        elif isinstance(value, Tensor) and value.is_cuda:
            yield value


def _handle_of(event: AnyEvent) -> EventHandle | None:
    handle = event.event if isinstance(event, EventOverlap) else event
    if handle is not None and not isinstance(handle, EventHandle):
        raise TypeError(
            f"previous_event is a {type(handle).__name__}, but must come from capture() or a call."
        )
    return handle


def _is_capturing(stream: torch.cuda.Stream) -> bool:
    with torch.cuda.stream(stream):
        return torch.cuda.is_current_stream_capturing()


class Call:
    """`event` is set when the call ends."""

    def __init__(self, tensors: Iterable[object]) -> None:
        self.event = EventOverlap()
        self.tensors = list(tensors)

    def share(self, *tensors: object) -> None:
        """Names tensors, or tuples of them, that both the call and its caller use."""
        self.tensors += tensors


class Streams:
    def __init__(self) -> None:
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    def communication(self, device: torch.device | None = None) -> torch.cuda.Stream:
        if device is None:
            if not torch.cuda.is_available():
                raise RuntimeError("There is no communication stream, because PyTorch sees no GPU.")
            device = torch.device("cuda", torch.cuda.current_device())
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device, priority=-1)
        return self._streams[device]

    @contextlib.contextmanager
    def call(
        self,
        device: torch.device,
        asynchronous: bool,
        inputs: Iterable[object] = (),
        previous: AnyEvent = None,
        also_after: AnyEvent = None,
    ) -> Iterator[Call]:
        """Runs the block outside autograd. If `asynchronous`, `previous` stands in for the caller's stream."""
        call, first, second = Call(inputs), _handle_of(previous), _handle_of(also_after)
        if device.type != "cuda":
            with torch.no_grad():
                yield call
            call.event.event = EventHandle() if asynchronous else None
            return

        caller = stream = torch.cuda.current_stream(device)
        if asynchronous:
            stream = self.communication(device)
            if first is None:
                stream.wait_stream(caller)
        else:
            # A graph cannot wait for a stream that is outside its capture.
            side = self._streams.get(device)
            if side is not None and _is_capturing(side) == _is_capturing(caller):
                caller.wait_stream(side)
        with torch.no_grad(), torch.cuda.stream(stream):
            for event in filter(None, (first, second)):
                event.current_stream_wait()
            yield call
            if asynchronous:
                call.event.event = EventHandle()
                for tensor in _tensors(call.tensors):
                    tensor.record_stream(stream)
                    tensor.record_stream(caller)
