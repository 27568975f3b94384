"""Threads whose results are futures. Unlike an executor's, they do not hold up the exit if they never return."""

import contextlib
import functools
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

_T = TypeVar("_T")


def _fulfil(result: Future[_T], work: Callable[[], _T]) -> None:
    try:
        result.set_result(work())
    except BaseException as error:
        result.set_exception(error)


def in_background(work: Callable[[], _T]) -> Future[_T]:
    """Runs `work` on a daemon thread of its own."""
    result: Future[_T] = Future()
    threading.Thread(target=_fulfil, args=(result, work), daemon=True).start()
    return result


def on_threads(call: Callable[..., _T], *arguments: Iterable[Any]) -> list[_T]:
    """As `map`, but every call has a thread of its own, as the ranks of a collective call need."""
    running = [in_background(functools.partial(call, *own)) for own in zip(*arguments, strict=True)]
    return [one.result() for one in running]


def own_stream(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Makes `device` current, and gives a new stream on it, so that no rank's kernels queue behind another's."""
    if device.type != "cuda":
        return contextlib.nullcontext()
    torch.cuda.set_device(device)
    return torch.cuda.stream(torch.cuda.Stream(device))


def _serve(requests: queue.SimpleQueue[Any]) -> None:
    while request := requests.get():
        _fulfil(*request)
        del request


class Worker:
    """One daemon thread for work that may never return. It ends when this is collected."""

    def __init__(self) -> None:
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._overdue: tuple[Future[Any], float] | None = None
        threading.Thread(target=_serve, args=(self._requests,), daemon=True).start()
        weakref.finalize(self, self._requests.put, None).atexit = False

    def run(self, work: Callable[[], _T], seconds: float) -> _T:
        """Raises the futures' TimeoutError after `seconds`, which count from the start of any work that is stuck."""
        start, overdue = time.monotonic(), self._overdue
        if overdue and not overdue[0].done():
            overdue[0].exception(max(overdue[1] + seconds - start, 0))
        result: Future[_T] = Future()
        self._requests.put((result, work))
        try:
            return result.result(seconds)
        finally:
            self._overdue = None if result.done() else (result, start)
