"""DeepEP's interface on tokenyard's exchange. docs/reference/deep_ep.md lists what differs."""

import torch

from deep_ep import comm
from deep_ep._config import Config
from deep_ep.buffers.allocator import (
    BufferAllocator,
    get_num_allocation_alignment,
    get_num_rdma_alignment,
    get_num_tma_alignment,
)
from deep_ep.buffers.base import BufferBase
from deep_ep.buffers.elastic import ElasticBuffer, EPHandle
from deep_ep.buffers.ep import EPBuffer
from deep_ep.buffers.hybrid import HybridEPBuffer
from deep_ep.buffers.legacy import Buffer
from deep_ep.comm import destroy_all_managed_nccl_comm, get_logical_domain_size, get_physical_domain_size
from deep_ep.utils.event import EventHandle, EventOverlap

topk_idx_t = torch.int64

__version__ = "2.5.0+tokenyard"
__all__ = [
    "Buffer",
    "BufferAllocator",
    "BufferBase",
    "Config",
    "EPBuffer",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "HybridEPBuffer",
    "comm",
    "destroy_all_managed_nccl_comm",
    "get_logical_domain_size",
    "get_num_allocation_alignment",
    "get_num_rdma_alignment",
    "get_num_tma_alignment",
    "get_physical_domain_size",
    "topk_idx_t",
]
