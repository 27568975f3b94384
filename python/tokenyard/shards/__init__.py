"""Parameters whose experts are spread over ranks, and what makes PyTorch's tools treat them as ordinary ones."""

from tokenyard.shards.clipping import clip_grad_norm_
from tokenyard.shards.tensor import ExpertShard, local

__all__ = ["ExpertShard", "clip_grad_norm_", "local"]
