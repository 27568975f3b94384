"""Parameters whose experts are spread over ranks, and what makes PyTorch's tools treat them as ordinary ones.

`ExpertShard` (tensor.py) is a tensor subclass. torch_function.py and torch_dispatch.py give it PyTorch's operators,
and data_parallel.py and optimizers.py fit it to DDP, FSDP and `torch.optim`. Whatever needs other ranks, such as
gathering.py, first gets them to agree to it (coordinator.py), which idle ranks do from a thread (server.py).
"""

from tokenyard.shards.clipping import clip_grad_norm_
from tokenyard.shards.tensor import ExpertShard, local

__all__ = ["ExpertShard", "clip_grad_norm_", "local"]
