"""One rank's experts of one layer, and the ways to run them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

import tokenyard as ty
from tokenyard.exchange import Pending
from tokenyard.integrations.layouts import Weight


def local_ids(local_experts: Sequence[int], num_experts: int, device: torch.device) -> Tensor:
    """A table for top-k ids to index: each expert's place in `local_experts`. Other experts, and -1, give -1."""
    table = torch.full((num_experts + 1,), -1, dtype=torch.int32, device="cpu")
    table[list(local_experts)] = torch.arange(len(local_experts), dtype=torch.int32, device="cpu")
    return table.to(device)


@dataclass(frozen=True)
class Experts:
    """The fields are `tokenyard.moe`'s arguments."""

    gate_up: Weight
    down: Weight
    activation: ty.Activation
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    format: str | None = None
    invariant: bool = False

    @property
    def row_format(self) -> str | None:
        """That of the tokens as they travel."""
        weights = self.gate_up.format if isinstance(self.gate_up, ty.Quantized) else ""
        return self.format or {"fp8_block": "fp8", "fp8_row": "fp8_row"}.get(weights)

    def _activation(self, dtype: torch.dtype) -> ty.Activation:
        return self._bfloat16_activation if dtype == torch.bfloat16 else self.activation

    @cached_property
    def _bfloat16_activation(self) -> ty.Activation:
        """The engines' own kernels store gate and up in bfloat16, so the same rounding keeps results near theirs."""
        if self.row_format is not None or not self.activation.gated:
            return self.activation
        return replace(self.activation, bfloat16_inputs=True)

    def require_layouts_of(self, gate_up: Weight, down: Weight) -> None:
        """For weights that an engine has loaded over these. Captured graphs would read them in the old layout."""
        old, new = (
            [w.layout if isinstance(w, ty.Repacked) else None for w in pair]
            for pair in ((self.gate_up, self.down), (gate_up, down))
        )
        if old != new:
            raise ValueError(f"The new weights repack to {new}, but the first had {old}. Restart the engine.")

    def local(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """The layer with no exchange. The ids count this rank's experts, and -1 is an unused slot."""
        return self._moe(x, topk_ids, topk_weights)

    def exchanged(
        self,
        exchange: ty.Exchange,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        *,
        max_tokens: int,
        meanwhile: Callable[[], None] | None = None,
    ) -> Tensor:
        """The layer over all the ranks. It never waits for the GPU, and no routing can overflow or take more memory.

        A batch that is larger than the exchange's `max_tokens` goes through it in equal pieces.

        Args:
            max_tokens: The most tokens that any rank brings to this call. Every rank gives the same number.
            meanwhile: Runs while the tokens travel, and again while the results do. It may let another thread run
                another batch, up to the exchange's `in_flight`.
        """
        if len(x) > max_tokens:
            raise ValueError(
                f"x has {len(x)} tokens, but the engine said that no rank has over {max_tokens}."
            )
        out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
        if max_tokens == 0:
            return out
        pieces = -(-max_tokens // exchange.max_tokens)
        most = -(-max_tokens // pieces)
        capacity = exchange.size * most * exchange.top_k
        for start in range(0, max_tokens, most):
            piece = slice(start, start + most)
            tokens = x[piece], topk_ids[piece], topk_weights[piece]
            if meanwhile is None:
                self._moe(*tokens, exchange, most, capacity, out[piece])
                continue
            dispatch = self.start_dispatch(exchange, *tokens, max_tokens=most)
            meanwhile()
            combine = self.start_combine(exchange, dispatch.finish(), out[piece])
            meanwhile()
            combine.finish()
        return out

    def _moe(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        exchange: ty.Exchange | None = None,
        max_tokens: int | None = None,
        capacity: int | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        return ty.moe(
            x,
            topk_ids,
            topk_weights,
            self.gate_up,
            self.down,
            exchange=exchange,
            activation=self._activation(x.dtype),
            gate_up_bias=self.gate_up_bias,
            down_bias=self.down_bias,
            max_tokens=max_tokens,
            capacity=capacity,
            format=self.format,
            out=out,
            invariant=self.invariant,
        )

    def start_dispatch(
        self, exchange: ty.Exchange, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, *, max_tokens: int
    ) -> "Pending[ty.Dispatched[Any]]":
        """The first step of `exchanged`, for a batch that needs one piece."""
        capacity = exchange.size * max_tokens * exchange.top_k
        return exchange.start_dispatch(
            x, topk_ids, topk_weights, format=self.row_format, max_tokens=max_tokens, capacity=capacity
        )

    def start_combine(self, exchange: ty.Exchange, got: "ty.Dispatched[Any]", out: Tensor) -> Pending[Tensor]:
        """The rows and their results are freed on return, so batches that take turns do not both hold them."""
        y = ty.experts(
            got.rows,
            self.gate_up,
            self.down,
            got.route.groups,
            activation=self._activation(out.dtype),
            gate_up_bias=self.gate_up_bias,
            down_bias=self.down_bias,
            weights=got.weights,
            format=self.format,
            out=out.new_empty(got.rows.shape),
        )
        return exchange.start_combine(y, got.route, out=out)
