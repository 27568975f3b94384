"""tokenyard's exchange as a layer's *dispatcher*, in the place of DeepEP's.

SGLang calls the dispatcher's `dispatch`, the method's `apply`, and then `combine`. To overlap two batches, it calls the
first and the last in halves, whose names end in `_a` and `_b`.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from sglang.srt.layers.dp_attention import get_dp_global_num_tokens
from sglang.srt.layers.moe.token_dispatcher import BaseDispatcher, DispatchOutputFormat
from sglang.srt.layers.moe.token_dispatcher.deepep import DeepEPPDispatchHooks
from sglang.srt.layers.moe.utils import is_tbo_enabled
from sglang.srt.runtime_context import get_parallel, get_schedule
from torch import Tensor

import tokenyard as ty
from tokenyard.exchange import Pending
from tokenyard.integrations import serving
from tokenyard.integrations.sglang import EXCHANGES


class Batch:
    """One batch on its way through a layer."""

    format = DispatchOutputFormat.DEEPEP_NORMAL

    def __init__(
        self,
        experts: serving.Experts,
        exchange: ty.Exchange,
        tokens: tuple[Tensor, Tensor, Tensor],
        max_tokens: int,
    ) -> None:
        self._experts, self._exchange, self._tokens, self._max_tokens = experts, exchange, tokens, max_tokens
        self._dispatch: Pending[Any] | None = None

    def send(self) -> None:
        """Starts the tokens on their way, unless they have to go in several pieces. Every rank decides alike."""
        exchange, most = self._exchange, self._max_tokens
        if most <= exchange.max_tokens:
            self._dispatch = self._experts.start_dispatch(exchange, *self._tokens, max_tokens=most)

    def run(self) -> Callable[[], Tensor]:
        """Runs the experts, and gives what waits for the results. Tokens that were not sent take the fused layer."""
        if self._dispatch is None:
            out = self._experts.exchanged(self._exchange, *self._tokens, max_tokens=self._max_tokens)
            return lambda: out
        # SGLang may hold on to this batch, which must not keep its rows alive.
        dispatch, self._dispatch = self._dispatch, None
        out = torch.empty_like(self._tokens[0], memory_format=torch.contiguous_format)
        return self._experts.start_combine(self._exchange, dispatch.finish(), out).finish


class Dispatcher(BaseDispatcher):  # type: ignore[misc]
    """One layer's. Layers of the same shape share an exchange."""

    # Each data-parallel rank's tokens before two-batch overlap split them. SGLang has no counts for the halves.
    unsplit_tokens: ClassVar[list[int] | None] = None
    # The most that a call of any layer allocates.
    scratch_bytes: ClassVar[int] = 0

    def __init__(self, config: Any, state: Any) -> None:
        super().__init__()
        parallel = get_parallel()
        self._config, self._state, self._group = config, state, parallel.moe_ep_group.cpu_group
        self._has_own_tokens, self._attention_ranks = parallel.attn_dp_enabled, parallel.attn_tp_size
        self._exchange: ty.Exchange | None = None
        self._hooks = DeepEPPDispatchHooks()
        self._halves: dict[int | None, Any] = {}

    @property
    def prebuild_pending(self) -> bool:
        return self._exchange is None

    def prebuild(self) -> None:
        """Every rank calls it once the model is loaded, outside the memory that the memory saver releases."""
        config, schedule = self._config, get_schedule()
        chunk = schedule.chunked_prefill_size
        largest = chunk if chunk and chunk > 0 else schedule.max_prefill_tokens
        self._exchange = exchange = EXCHANGES.get(
            self._group,
            num_experts=config.num_experts,
            top_k=config.top_k,
            hidden=config.hidden_size,
            inner=config.intermediate_size_per_partition,
            max_tokens=-(-largest // self._attention_ranks),
            device=next(config.layer.parameters()).device,
            in_flight=2 if is_tbo_enabled() else 1,
            invariant=self._state.invariant,
        )
        rows = exchange.size * exchange.max_tokens * exchange.top_k
        row = config.params_dtype.itemsize * (2 * config.hidden_size + config.intermediate_size_per_partition)
        Dispatcher.scratch_bytes = max(Dispatcher.scratch_bytes, rows * row)

    def _batch(self, x: Tensor, topk_output: Any, counts: list[int] | None) -> Batch:
        if self._exchange is None:
            raise RuntimeError("SGLang ran a layer of a model that it had not loaded with a ModelRunner.")
        most = len(x)  # Without data parallelism, ranks have equal shares of one batch.
        if self._has_own_tokens:
            if counts is None or len(counts) == 1:
                raise RuntimeError(
                    f"tokenyard needs every rank's number of tokens, but SGLang gave {counts}."
                )
            most = -(-max(counts) // self._attention_ranks)
            if len(x) > most:
                raise RuntimeError(
                    f"This rank has {len(x)} tokens, but SGLang said that none has over {most}."
                )
        if len(topk_output.topk_ids) == 0:
            # An idle rank skips its router, even if SGLang has padded its batch with rows.
            ids = topk_output.topk_ids.new_full((len(x), self._exchange.top_k), -1)
            topk_output = topk_output._replace(topk_ids=ids, topk_weights=x.new_zeros(ids.shape).float())
        return Batch(self._state.experts, self._exchange, self._state.tokens(x, topk_output), max(most, 1))

    def dispatch(self, hidden_states: Tensor, topk_output: Any) -> Batch:
        batch = self._batch(hidden_states, topk_output, get_dp_global_num_tokens())
        # A rank with no tokens may have no hook, so hooks must not change which calls the exchange gets.
        self._hooks(self)
        return batch

    def combine(self, combine_input: Callable[[], Tensor]) -> Tensor:
        return combine_input()

    def dispatch_a(
        self, hidden_states: Tensor, topk_output: Any, tbo_subbatch_index: int | None = None
    ) -> None:
        counts = get_dp_global_num_tokens() if tbo_subbatch_index is None else Dispatcher.unsplit_tokens
        self._halves[tbo_subbatch_index] = batch = self._batch(hidden_states, topk_output, counts)
        batch.send()

    def dispatch_b(self, tbo_subbatch_index: int | None = None) -> Any:
        return self._halves.pop(tbo_subbatch_index)

    def combine_a(self, combine_input: Callable[[], Tensor], tbo_subbatch_index: int | None = None) -> None:
        self._halves[tbo_subbatch_index] = combine_input

    def combine_b(self, tbo_subbatch_index: int | None = None) -> Any:
        return self._halves.pop(tbo_subbatch_index)()

    def register_deepep_dispatch_hook(self, hook: Callable[[Any], None]) -> list[Any]:
        """A model may run its shared expert in one."""
        return [self._hooks.register_hook(hook)]
