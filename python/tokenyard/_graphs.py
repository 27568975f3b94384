"""Gives each of PyTorch's CUDA graphs a launcher, so that keeping it safe costs no time on the GPU.

PyTorch 2.11 has no hooks for captures and replays, so three methods of `CUDAGraph` are wrapped. A graph that is
captured some other way is just as safe: see include/tokenyard/graph_launcher.h.
"""

import functools
import threading
from typing import Any

import torch

from tokenyard import _C

_LAUNCHER = "_tokenyard_launcher"
_wrapping = threading.Lock()


def follow_graphs() -> None:
    """From now on, in this process."""
    # Never released, so only the first caller gets it.
    if not _wrapping.acquire(blocking=False):
        return
    kind: Any = torch.cuda.CUDAGraph
    plain_begin, plain_replay, plain_reset = kind.capture_begin, kind.replay, kind.reset

    @functools.wraps(plain_begin)
    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> Any:
        result = plain_begin(graph, *args, **kwargs)
        stream = torch.cuda.current_stream()
        vars(graph)[_LAUNCHER] = (
            _C.GraphLauncher(stream.device_index, stream.cuda_stream),
            stream.device_index,
        )
        return result

    @functools.wraps(plain_replay)
    def replay(graph: Any, *args: Any, **kwargs: Any) -> Any:
        launcher, device = vars(graph).get(_LAUNCHER, (None, None))
        if launcher is None or launcher.empty:
            return plain_replay(graph, *args, **kwargs)
        launch = functools.partial(plain_replay, graph, *args, **kwargs)
        return launcher.run(launch, torch._C._cuda_getCurrentRawStream(device))

    @functools.wraps(plain_reset)
    def reset(graph: Any, *args: Any, **kwargs: Any) -> Any:
        result = plain_reset(graph, *args, **kwargs)
        vars(graph).pop(_LAUNCHER, None)
        return result

    # Captures last, so that no graph has a launcher that its replay does not use.
    kind.replay, kind.reset, kind.capture_begin = replay, reset, capture_begin
