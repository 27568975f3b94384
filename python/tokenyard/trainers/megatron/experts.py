"""The two parts of an `MoELayer` that tokenyard replaces: its experts, and its token dispatcher."""

import contextlib
import functools
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.tensor_parallel import get_cuda_rng_tracker, set_tensor_model_parallel_attributes
from megatron.core.tensor_parallel.random import get_expert_parallel_rng_tracker_name
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe.token_dispatcher import MoETokenDispatcher
from megatron.core.transformer.utils import make_sharded_object_for_checkpoint
from torch import Tensor, nn

from tokenyard._ops.kept import GradientSums
from tokenyard.trainers.layer import Layer, Options
from tokenyard.trainers.megatron.support import activation_of

_EXTRA = "._extra_state"


class PassThrough(MoETokenDispatcher):  # type: ignore[misc]
    """It moves no token, since the native layer does. The experts get each token's ids in place of their counts."""

    def dispatch_preprocess(
        self, tokens: Tensor, routing_map: Tensor, probs: Tensor
    ) -> tuple[Tensor, Tensor]:
        # A token that was dropped from an expert has fewer slots.
        chosen, ids = routing_map.to(torch.int8).topk(self.config.moe_router_topk)
        self._shape, self._ids = tokens.shape, ids.where(chosen > 0, -1)
        return tokens.reshape(-1, tokens.shape[-1]), probs.gather(1, ids)

    def token_dispatch(self, tokens: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        return tokens, weights

    def dispatch_postprocess(self, tokens: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return tokens, self._ids, weights

    def combine_preprocess(self, out: Tensor) -> Tensor:
        return out

    def token_combine(self, out: Tensor) -> Tensor:
        return out

    def combine_postprocess(self, out: Tensor) -> Tensor:
        return out.view(self._shape)


class NativeExperts(MegatronModule):  # type: ignore[misc]
    """Megatron has a parameter for each expert. These are stacked, so that a call copies no weights."""

    def __init__(
        self,
        num_local_experts: int,
        config: Any,
        pg_collection: Any,
        name: str | None = None,
        *,
        options: Options,
    ) -> None:
        super().__init__(config=config)
        self.groups, self._activation = pg_collection, activation_of(config)
        self._layer = Layer(config.num_moe_experts, options)
        hidden, inner = config.moe_latent_size or config.hidden_size, config.moe_ffn_hidden_size
        self.gate_up = self._parameter(num_local_experts, inner * (1 + self._activation.gated), hidden)
        self.down = self._parameter(num_local_experts, hidden, inner)
        self._sums = GradientSums(functools.partial(_claim_main_grad, (self.gate_up, self.down)))
        if config.perform_initialization:
            self._initialise()

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        fused = self.config.gradient_accumulation_fusion and not torch.compiler.is_compiling()
        inputs, sums = (x, ids, weights, self.gate_up, self.down), self._sums.handle if fused else 0
        return self._layer(self, self.groups.ep, *inputs, sums=sums, activation=self._activation), None

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple[Any, ...] = (), metadata: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        """With the keys and shapes of Megatron's own experts, so that either opens the other's checkpoint."""
        if (metadata or {}).get("singleton_local_shards"):
            raise ValueError("tokenyard's experts have no checkpoint format with singleton_local_shards.")
        first, axis = self.groups.ep.rank() * len(self.down), len(sharded_offsets)
        own = range(first, first + len(self.down))
        places = [(*sharded_offsets, (axis, expert, self.config.num_moe_experts)) for expert in own]
        replica, state = (0, 0, self.groups.expt_dp.rank()), {}
        parts = ("gate_up", "linear_fc1", 1 + self._activation.gated), ("down", "linear_fc2", 1)
        for name, linear, halves in parts:
            key, stack = f"{prefix}experts.{linear}", getattr(self, name)
            split, merge = functools.partial(_split, places, halves), functools.partial(_merge, stack.shape)
            state[prefix + name] = ShardedTensorFactory(f"{key}.weight", stack, split, merge, replica)
            # Megatron's own linears do not load without this, although they keep nothing in it.
            for expert, place in enumerate(places):
                empty = make_sharded_object_for_checkpoint(None, key + _EXTRA, place, replica)
                state[f"{prefix}{name}{expert}{_EXTRA}"] = empty
        return state

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        for key in [key for key in state if key.startswith(prefix) and key.endswith(_EXTRA)]:
            del state[key]
        super()._load_from_state_dict(state, prefix, *args)

    def _parameter(self, *shape: int) -> nn.Parameter:
        config = self.config
        device = "cpu" if config.use_cpu_initialization else torch.cuda.current_device()
        parameter: Any = nn.Parameter(torch.empty(shape, dtype=config.params_dtype, device=device))
        # Without `allreduce` its gradient is reduced among the experts' replicas, and not with the other weights'.
        sizes = (
            config.expert_model_parallel_size,
            config.tensor_model_parallel_size,
            config.gtp_weight_remat_size,
        )
        parameter.allreduce = max(sizes) == 1
        set_tensor_model_parallel_attributes(parameter, True, 1, 1)
        return parameter  # type: ignore[no-any-return]

    @torch.no_grad()
    def _initialise(self) -> None:
        """In the order of Megatron's own experts, and from the same generator."""
        config, on_cpu = self.config, self.config.use_cpu_initialization
        methods = config.init_method, config.output_layer_init_method
        own = get_cuda_rng_tracker().fork(get_expert_parallel_rng_tracker_name())
        with contextlib.nullcontext() if on_cpu else own:
            for matrices in zip(self.gate_up, self.down, strict=True):
                for matrix, method in zip(matrices, methods, strict=True):
                    drawn = torch.empty_like(matrix, dtype=torch.float32 if on_cpu else None)
                    method(drawn)
                    matrix.copy_(drawn)


def _claim_main_grad(parameters: tuple[Any, ...], index: int) -> Tensor | None:
    """The buffer in which Megatron's DDP sums a parameter's gradient. DDP then ignores what autograd gives it."""
    parameter = parameters[index]
    under_ddp = hasattr(parameter, "grad_added_to_main_grad") and not hasattr(parameter, "__fsdp_param__")
    if not under_ddp or getattr(parameter, "zero_out_wgrad", False):
        return None
    buffer: Tensor = parameter.main_grad
    # Hopper's kernel adds to no other.
    if buffer.dtype != torch.float32 or buffer.data_ptr() % 16:
        return None
    parameter.grad_added_to_main_grad = True
    return buffer


def _split(
    places: list[Any], halves: int, key: str, stack: Tensor, replica_id: Any, flattened_range: slice | None
) -> list[Any]:
    """A shard for each expert, or for each of its `halves`. The optimiser's state comes through here too."""
    if flattened_range is not None:
        raise ValueError("tokenyard's experts have no checkpoint format with flattened shards.")
    return [
        ShardedTensor.from_rank_offsets(
            key, part, *place, (len(place), half, halves), replica_id=replica_id, prepend_axis_num=len(place)
        )
        for place, matrix in zip(places, stack.detach(), strict=True)
        for half, part in enumerate(matrix.chunk(halves))
    ]


def _merge(shape: torch.Size, parts: list[Tensor]) -> Tensor:
    return torch.cat(parts).view(shape)
