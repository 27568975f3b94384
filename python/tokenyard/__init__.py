"""Expert-parallel mixture-of-experts layers: dispatch, grouped GEMMs and combine."""

from importlib.metadata import version

from tokenyard.activation import Activation
from tokenyard.errors import CapacityError, PeerTimeout, RoutingError
from tokenyard.exchange import Dispatched, Exchange, Route
from tokenyard.gemm import Groups, grouped_gemm
from tokenyard.group import RankGroup, local_group
from tokenyard.layer import experts, moe

__version__ = version("tokenyard")

__all__ = [
    "Activation",
    "CapacityError",
    "Dispatched",
    "Exchange",
    "Groups",
    "PeerTimeout",
    "RankGroup",
    "Route",
    "RoutingError",
    "experts",
    "grouped_gemm",
    "local_group",
    "moe",
]
