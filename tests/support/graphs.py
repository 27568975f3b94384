"""What the tests of CUDA graphs share."""

import inspect

import pytest
import torch

from support.plain import exact_batch, round_trip

SHAPE = {"num_experts": 8, "top_k": 3, "hidden": 64, "max_tokens": 8, "device": "cuda"}
STALE = "used a graph or a route from before"


class BareGraph(torch.cuda.CUDAGraph):
    """It has no launcher, like a graph that a C program captures."""

    def capture_begin(self, *args, **kwargs):
        inspect.unwrap(torch.cuda.CUDAGraph.capture_begin)(self, *args, **kwargs)


both_kinds = pytest.mark.parametrize("kind", [torch.cuda.CUDAGraph, BareGraph])


def captured(work, kind=torch.cuda.CUDAGraph):
    with torch.cuda.graph(graph := kind()):
        result = work()
    return graph, result


def captured_trip(ex, batch, kind=torch.cuda.CUDAGraph):
    # Autograd would keep the exchange alive.
    with torch.no_grad():
        return captured(lambda: round_trip(ex, batch)[1], kind)


def new_batch():
    return exact_batch(8, 8, 3, 64, "cuda")


def renew(batch):
    torch._foreach_copy_(list(batch), list(new_batch()))
