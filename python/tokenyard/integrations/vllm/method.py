"""tokenyard as a layer's *quantisation method*, which is vLLM's name for what loads and runs its experts.

vLLM's loaders look at the method's class and attributes. So tokenyard's is a copy of the one that vLLM chose, in a
subclass of the same name, which overrides all that comes after loading.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.distributed import get_ep_group
from vllm.forward_context import get_forward_context
from vllm.v1.worker import ubatching

import tokenyard as ty
from tokenyard.integrations import serving
from tokenyard.integrations.vllm import EXCHANGES, VLLM, support

_STACKS = ("w13", "w2")
OVERLAP = "dispatch-combine-overlap"


class Tokenyard:
    """What vLLM and its models ask of a method's `moe_kernel`. Its log of back ends shows this name."""

    prepare_finalize = impl = None
    fused_experts = SimpleNamespace(consumes_expert_mask=False)

    def __init__(self, exchanges: bool) -> None:
        self.exchanges = exchanges

    def output_is_reduced(self) -> bool:
        """Otherwise vLLM sums the ranks' results itself."""
        return self.exchanges

    def supports_precomputed_routing(self) -> bool:
        return False


def _run_other_batch() -> None:
    # A layer on vLLM's own kernel may have left the other batch's receive to this thread.
    ubatching.dbo_maybe_run_recv_hook()
    ubatching.dbo_yield()


class _Layer:
    """The state of one layer."""

    def __init__(self, method: Any, config: Any) -> None:
        self.moe = method.moe
        self.layout_name = support.layout_of(method)
        self.layout = serving.LAYOUTS[self.layout_name]
        self.activation = support.activation_of(self.moe)
        self.rows = support.row_format_of(method)
        parallel = config.parallel_config
        self.batches = (
            parallel.num_ubatches if parallel.use_ubatching and parallel.dbo_schedule == OVERLAP else 1
        )
        self.exchanges: bool = self.moe.moe_parallel_config.use_all2all_kernels
        self.experts: serving.Experts | None = None
        self.exchange: ty.Exchange | None = None
        self.local_ids: Tensor | None = None

    def load(self, layer: Any) -> None:
        moe, inner = self.moe, self.moe.intermediate_size_per_partition
        # The load balancer moves bytes between ranks, and the layout for FP8 rows depends on a rank's own scales.
        rows = None if moe.moe_parallel_config.enable_eplb else self.rows
        gate_up, down = (
            serving.convert(layer, name, self.layout, inner=inner, rows=rows) for name in _STACKS
        )
        if self.experts is not None:
            # vLLM has loaded new weights. They are where the first were, or it is about to copy them there.
            self.experts.require_layouts_of(gate_up, down)
            return
        biases = [getattr(layer, f"{name}_bias", None) for name in _STACKS]
        self.experts = serving.Experts(
            gate_up,
            down,
            self.activation,
            gate_up_bias=None if biases[0] is None else biases[0].data,
            down_bias=None if biases[1] is None else biases[1].data,
            format=self.rows,
            invariant=envs.VLLM_BATCH_INVARIANT,
        )
        how = "no exchange"
        if self.exchanges:
            how = f"an exchange of {moe.ep_size} ranks"
            self.exchange = EXCHANGES.get(
                get_ep_group().cpu_group,
                num_experts=moe.num_experts,
                top_k=moe.experts_per_token,
                hidden=moe.hidden_dim,
                inner=inner,
                max_tokens=-(-moe.max_num_tokens // moe.sp_size),
                device=down.device,
                in_flight=self.batches,
                invariant=envs.VLLM_BATCH_INVARIANT,
            )
        elif moe.use_ep:
            own = (layer.expert_map >= 0).nonzero().flatten().tolist()
            self.local_ids = serving.local_ids(own, moe.num_experts, down.device)
        VLLM.accept(layer.layer_name, self.layout_name, how)

    def run(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        if self.experts is None:
            raise RuntimeError("vLLM ran a layer before it had finished loading the layer's weights.")
        if self.exchange is None:
            ids = topk_ids if self.local_ids is None else self.local_ids[topk_ids]
            return self.experts.local(x, ids, topk_weights)
        # Without data parallelism, ranks have equal shares of one batch.
        ranks = get_forward_context().dp_metadata
        max_tokens = len(x) if ranks is None else max(ranks.get_chunk_sizes_across_dp_rank())
        # With overlap on, a single batch takes the same steps, so that the profile of memory sees them.
        meanwhile = _run_other_batch if self.batches > 1 else None
        return self.experts.exchanged(
            self.exchange, x, topk_ids, topk_weights, max_tokens=max_tokens, meanwhile=meanwhile
        )


class Method:
    """It comes before the class of vLLM's method."""

    tokenyard: _Layer

    supports_eplb = True
    topk_indices_dtype = torch.int32
    # vLLM runs shared experts itself, and for small batches on a stream of their own.
    mk_can_overlap_shared_experts = False
    is_monolithic = skip_forward_padding = has_unpadded_output = accepts_quantized_input = False

    @property
    def supports_internal_mk(self) -> bool:
        """Otherwise, with data parallelism, vLLM gathers all the ranks' tokens first."""
        return self.tokenyard.exchanges

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *args: Any, **kwargs: Any
    ) -> tuple[int, int]:
        """Tensor parallelism can leave MXFP4 weights with a width that is no whole number of tiles."""
        multiple = 64 if self.tokenyard.layout.format == "mxfp4" else 1
        return hidden_size, -(-intermediate_size_per_partition // multiple) * multiple

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        super().create_weights(layer, *args, **kwargs)  # type: ignore[misc]
        for name in _STACKS:
            serving.reserve(layer, name, self.tokenyard.layout)

    def process_weights_after_loading(self, layer: Any) -> None:
        self.tokenyard.load(layer)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any) -> Tensor:
        if layer.apply_router_weight_on_input:
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        return self.tokenyard.run(x, topk_ids, topk_weights)


def taken_over(method: Any, config: Any) -> Method:
    """A method that loads as `method` does, and runs tokenyard. It raises `Unsupported` if there can be none."""
    layer = _Layer(method, config)
    return serving.overridden(
        method,
        Method,
        tokenyard=layer,
        moe_kernel=Tokenyard(layer.exchanges),
        experts_cls=Tokenyard,
        supports_pre_processed_weights=False,
    )
