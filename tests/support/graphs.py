"""What the tests of CUDA graphs share."""

import collections
import ctypes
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


def nodes_so_far():
    """How many kernels, and how many batches of waits for a flag, the current stream's capture has."""
    driver, graph, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_size_t()
    stream, number = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream), ctypes.c_int()
    assert not driver.cuStreamGetCaptureInfo_v2(
        stream, ctypes.byref(number), None, ctypes.byref(graph), None, None
    )
    assert not driver.cuGraphGetNodes(graph, None, ctypes.byref(count))
    nodes, found = (ctypes.c_void_p * count.value)(), collections.Counter()
    assert not nodes or not driver.cuGraphGetNodes(graph, nodes, ctypes.byref(count))
    for node in nodes:
        assert not driver.cuGraphNodeGetType(ctypes.c_void_p(node), ctypes.byref(number))
        found[number.value] += 1
    return collections.Counter(kernels=found[0], waits=found[12])  # By CUgraphNodeType.


def captured_trip(ex, batch, kind=torch.cuda.CUDAGraph):
    # Autograd would keep the exchange alive.
    with torch.no_grad():
        return captured(lambda: round_trip(ex, batch)[1], kind)


def new_batch():
    return exact_batch(8, 8, 3, 64, "cuda")


def renew(batch):
    torch._foreach_copy_(list(batch), list(new_batch()))
