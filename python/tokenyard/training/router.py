"""The router of an `MoE`, with the two ways to balance its experts' loads."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tokenyard._ops.router import scores_of
from tokenyard.router import route
from tokenyard.training.experts import draw


class _CountInBackward(torch.autograd.Function):
    """The identity of `weights`, which gives `counter` the gradient `counts`.

    Checkpointing repeats a forward pass, but never a backward pass. And since nothing is written in place, a compiler
    is free to repeat or move any of this.
    """

    @staticmethod
    def forward(ctx: Any, weights: Tensor, counter: Tensor, counts: Tensor) -> Tensor:
        ctx.save_for_backward(counts)
        return weights.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, ctx.saved_tensors[0].double(), None


class Router(nn.Module):
    """`options` are for `route`. The other arguments are those of `MoE`."""

    bias: Tensor | None

    def __init__(
        self, weight: Tensor, top_k: int, balance_loss: float, bias_rate: float | None, **options: Any
    ) -> None:
        super().__init__()
        self.top_k, self.balance_loss, self.bias_rate, self._options = top_k, balance_loss, bias_rate, options
        self.weight = nn.Parameter(weight)
        zeros = weight.new_zeros(len(weight), dtype=torch.float32)
        self.register_buffer("bias", None if bias_rate is None else zeros)
        self._start_counting()
        self.register_load_state_dict_post_hook(Router._after_load)  # type: ignore[no-untyped-call]

    def reset_parameters(self) -> None:
        draw(self.weight)
        if self.bias is not None:
            self.bias.zero_()
        self._counter.grad = None

    def forward(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The top-k ids and weights, and the balancing loss."""
        with torch.autocast(x.device.type, enabled=False):
            logits = functional.linear(x.float(), self.weight.float())
        ids, weights = route(logits, self.top_k, bias=self.bias, **self._options)
        if mask is not None:
            ids = ids.where(mask[:, None], -1)
        counting = self.bias is not None and self.training and torch.is_grad_enabled()
        if not (counting or self.balance_loss):
            return ids, weights, logits.new_zeros(())
        slots = ids.flatten().long()
        counts = slots.new_zeros(logits.shape[1]).scatter_add(0, slots.clamp(min=0), (slots >= 0).long())
        if counting:
            weights = _CountInBackward.apply(weights, self._counter, counts)  # type: ignore[no-untyped-call]
        return ids, weights, self._loss(logits, counts, mask) if self.balance_loss else logits.new_zeros(())

    def take_counts(self) -> Tensor:
        """The slots that each expert got from this rank, in the backward passes since the last call."""
        counts, self._counter.grad = self._counter.grad, None
        return torch.zeros_like(self._counter) if counts is None else counts

    def _loss(self, logits: Tensor, counts: Tensor, mask: Tensor | None) -> Tensor:
        scores = functional.normalize(scores_of(self._options["scoring"], logits), p=1, dim=1)
        if mask is not None:
            scores = scores * mask[:, None]
        slots = counts.sum().clamp(min=1)
        # There are slots / top_k tokens.
        return self.balance_loss * len(counts) * self.top_k * (counts / slots * scores.sum(0)).sum() / slots

    def _start_counting(self) -> None:
        """The counter is no buffer, because DDP would overwrite each rank's with the first one's."""
        device = self.weight.device if self.bias is None else self.bias.device
        self._counter = torch.zeros(len(self.weight), dtype=torch.float64, device=device, requires_grad=True)

    def _after_load(self, keys: object) -> None:
        if self.bias is not None:
            self.bias = self.bias.float()
            if self.bias.device != self._counter.device:
                self._start_counting()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Router":
        """The bias stays in float32. In bfloat16, a step of 0.001 would no longer change one of 0.5."""
        bias = self.bias
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if bias is not None and self.bias is not None and self.bias.dtype != torch.float32:
            self.bias = bias.to(self.bias.device)
        self._after_load(None)
        return self
