"""Expert-parallel mixture-of-experts layers: dispatch, grouped GEMMs and combine."""

from importlib.metadata import version

from tokenyard._check import check
from tokenyard._groups import Groups
from tokenyard.activation import Activation
from tokenyard.errors import CapacityError, MismatchError, PeerTimeout, RoutingError
from tokenyard.exchange import Exchange, Pending
from tokenyard.explain import explain
from tokenyard.gemm import grouped_gemm, grouped_gemm_wgrad
from tokenyard.group import RankGroup, local_group
from tokenyard.layer import experts, moe
from tokenyard.placement import balance
from tokenyard.quantized import Quantized, quantize
from tokenyard.repacked import Repacked, repack
from tokenyard.route import Dispatched, Route
from tokenyard.router import route
from tokenyard.shards import ExpertShard, clip_grad_norm_
from tokenyard.stats import Stats
from tokenyard.training import MoE, update_router_biases

__version__ = version("tokenyard")

__all__ = [
    "Activation",
    "CapacityError",
    "Dispatched",
    "Exchange",
    "ExpertShard",
    "Groups",
    "MismatchError",
    "MoE",
    "PeerTimeout",
    "Pending",
    "Quantized",
    "RankGroup",
    "Repacked",
    "Route",
    "RoutingError",
    "Stats",
    "balance",
    "check",
    "clip_grad_norm_",
    "experts",
    "explain",
    "grouped_gemm",
    "grouped_gemm_wgrad",
    "local_group",
    "moe",
    "quantize",
    "repack",
    "route",
    "update_router_biases",
]
