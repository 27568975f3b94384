"""DeepEP's interface on tokenyard's exchange. docs/reference/deep_ep.md lists what differs."""

import torch

from deep_ep._config import Config
from deep_ep.buffers.elastic import ElasticBuffer, EPHandle, get_logical_domain_size, get_physical_domain_size
from deep_ep.buffers.legacy import Buffer
from deep_ep.utils.event import EventHandle, EventOverlap

EPBuffer = ElasticBuffer
topk_idx_t = torch.int64

__version__ = "2.1.0+tokenyard"
__all__ = [
    "Buffer",
    "Config",
    "EPBuffer",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "get_logical_domain_size",
    "get_physical_domain_size",
    "topk_idx_t",
]
