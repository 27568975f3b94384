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


def keep_for_current_stream(values: Iterable[object]) -> None:
    """For tensors, or tuples of them, that another stream may have allocated."""
    for tensor in _tensors(values):
        tensor.record_stream(torch.cuda.current_stream(tensor.device))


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


def wait_for(other: torch.cuda.Stream | None) -> None:
    """The current stream of its GPU waits for what `other` has been given so far."""
    if other is not None:
        current = torch.cuda.current_stream(other.device)
        # A graph cannot wait for a stream that is outside its capture.
        if _is_capturing(other) == _is_capturing(current):
            current.wait_stream(other)


class Call:
    """`event` is set when the call ends. `caller` is the stream that was current before it, or None on the CPU."""

    def __init__(self, tensors: Iterable[object]) -> None:
        self.event = EventOverlap()
        self.caller: torch.cuda.Stream | None = None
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

        call.caller = caller = stream = torch.cuda.current_stream(device)
        if asynchronous:
            stream = self.communication(device)
            if first is None:
                stream.wait_stream(caller)
        else:
            wait_for(self._streams.get(device))
        with torch.no_grad(), torch.cuda.stream(stream):
            for event in filter(None, (first, second)):
                event.current_stream_wait()
            yield call
            if asynchronous:
                call.event.event = EventHandle()
                for tensor in _tensors(call.tensors):
                    tensor.record_stream(stream)
                    tensor.record_stream(caller)
