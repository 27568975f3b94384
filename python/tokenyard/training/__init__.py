"""`MoE`, the whole layer as an `nn.Module`."""

from tokenyard.training.balancing import update_router_biases
from tokenyard.training.module import MoE

__all__ = ["MoE", "update_router_biases"]
