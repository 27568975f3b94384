"""tokenyard as the experts of a transformers model. Importing this registers `experts_implementation="tokenyard"`.

That option runs a whole model on one device (modules.py). `shard_experts` (sharding.py) and `from_pretrained`
(loading.py) spread the experts over ranks, by making each expert module's `forward` a `Layer` (layer.py).
"""

from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from tokenyard.integrations.transformers.implementation import check_requests
from tokenyard.integrations.transformers.loading import from_pretrained
from tokenyard.integrations.transformers.modules import experts_forward
from tokenyard.integrations.transformers.sharding import check, recover, shard_experts

ALL_EXPERTS_FUNCTIONS.register("tokenyard", experts_forward)
ALL_FP8_EXPERTS_FUNCTIONS.register("tokenyard", experts_forward)
check_requests()

__all__ = ["check", "from_pretrained", "recover", "shard_experts"]
