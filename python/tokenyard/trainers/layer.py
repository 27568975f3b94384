"""What the trainers' back ends share. A trainer owns the weights, the router and the reduction of gradients."""

from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from tokenyard._ops.operands import Kept
from tokenyard.layer import moe
from tokenyard.training.copies import CopyKeeper
from tokenyard.training.exchanges import Shape, SharedExchange, require_trainable_format


@dataclass(frozen=True)
class Options:
    """What a user may set.

    Args:
        format: `"fp8"` runs the experts' GEMMs, and those of their gradients, in FP8.
        max_tokens: The most tokens that a rank brings to a layer. By default, the most that any has in its first call.
        timeout: The seconds that any one wait for a peer may take. A peer may be compiling or loading data.
    """

    format: str | None = None
    max_tokens: int | None = None
    timeout: float = 600.0

    def __post_init__(self) -> None:
        require_trainable_format(self.format)
        if self.max_tokens is not None and self.max_tokens < 1:
            raise ValueError(f"max_tokens is {self.max_tokens}, but must be at least 1.")
        if not self.timeout > 0:
            raise ValueError(f"timeout is {self.timeout}, but must be above 0.")


class Layer:
    """`moe` over an expert-parallel group, whose exchange is made in the first call."""

    def __init__(self, num_experts: int, options: Options) -> None:
        self._num_experts, self._options = num_experts, options
        self._shared: SharedExchange | None = None
        self._keeper = CopyKeeper(options.format)

    def __call__(
        self,
        owner: nn.Module,
        group: dist.ProcessGroup | None,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        *experts: Tensor,
        sums: int = 0,
        **more: Any,
    ) -> Tensor:
        """`experts` are this rank's `gate_up` and `down`, whose gradients sum over the group's tokens.

        They come from the parameters of `owner`. `sums` is the handle of a `GradientSums`.
        """
        options = self._options
        if self._shared is None and group is not None and group.size() > 1:
            sizes = self._num_experts, ids.shape[1], x.shape[1], options.max_tokens
            self._shared = SharedExchange.get(Shape(group, *sizes, options.timeout), x.device, len(x))
        exchange = self._shared.exchange if self._shared else None
        kept = Kept(self._keeper.handle(owner, experts), sums)
        return moe(
            x, ids, weights.float(), *experts, exchange=exchange, format=options.format, _kept=kept, **more
        )
