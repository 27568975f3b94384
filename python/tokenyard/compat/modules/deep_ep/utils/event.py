"""Points in a stream that other streams wait for. CPU calls are done when they return, so nothing waits for them."""

from collections.abc import Callable
from typing import Any

import torch


class EventHandle:
    """Marks the work queued so far on the current stream."""

    def __init__(self) -> None:
        self._mark = torch.cuda.current_stream().record_event() if torch.cuda.is_initialized() else None

    def current_stream_wait(self) -> None:
        if self._mark is not None:
            torch.cuda.current_stream().wait_event(self._mark)


class EventOverlap:
    """The end of a call. `event` is `None` unless the call was asynchronous. Leaving a `with` block waits for it."""

    def __init__(self, event: EventHandle | None = None, extra_tensors: object = None) -> None:
        self.event = event
        self.extra_tensors = extra_tensors
        self.hook_after_wait: Callable[[], object] | None = None
        self._release_on_exit = False

    def current_stream_wait(self, release_handle: bool = False) -> Any:
        """Returns what the hook does, such as a call's deferred results."""
        if self.event is not None:
            self.event.current_stream_wait()
        hook, self.hook_after_wait = self.hook_after_wait, None
        result = None if hook is None else hook()
        if release_handle:
            self.event = None
        return result

    def wait(self) -> Any:
        return self.current_stream_wait()

    def register_hook_after_wait(self, hook_after_wait: Callable[[], object]) -> None:
        """It runs once, after the next wait."""
        if self.hook_after_wait is not None:
            raise ValueError("This event has a hook that has not run yet, and can hold only one.")
        self.hook_after_wait = hook_after_wait

    def __call__(self, release_handle: bool = False) -> "EventOverlap":
        self._release_on_exit = release_handle
        return self

    def __enter__(self) -> "EventOverlap":
        return self

    def __exit__(self, *exception: object) -> None:
        release, self._release_on_exit = self._release_on_exit, False
        self.current_stream_wait(release)
