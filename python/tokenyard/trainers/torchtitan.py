"""torchtitan's routed experts on the native layer: `--override tokenyard.trainers.torchtitan.experts`.

The weights stay in torchtitan's own modules, so its FSDP, optimisers and checkpoints see no difference.
"""

import logging
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from tokenyard.activation import Activation
from tokenyard.integrations.serving import Engine
from tokenyard.layer import AnyActivation
from tokenyard.trainers.layer import Layer, Options

_logger = logging.getLogger("torchtitan.tokenyard")
_ROUTED = "torchtitan.models.common.moe:RoutedExperts"
Engine("torchtitan", "torchtitan", ["0.4"], "the override", _logger).require(
    {
        "torch_remat:region": ["recompute"],
        "torch_remat:recompute_needs_tensor": [],
        "torchtitan.config.override:derive": [],
        "torchtitan.config.override:override": ["target", "description"],
        "torchtitan.models.common.activation:ClampedSwiGLU.Config": ["swiglu_alpha", "swiglu_limit"],
        "torchtitan.models.common.activation:SwiGLU": [],
        "torchtitan.models.common.linear:GroupedLinear.Config": ["group_size", "num_linears"],
        "torchtitan.models.common.moe.token_dispatcher:AllToAllTokenDispatcher.ep_mesh": [],
        "torchtitan.models.gpt_oss.moe:GptOssGroupedLinear": [],
        f"{_ROUTED}.Config": ["w13", "w2", "token_dispatcher", "activation_fn", "output_postprocess"],
        f"{_ROUTED}.forward": ["x_TD", "topk_scores_TK", "topk_expert_ids_TK", "padding_mask_T"],
        f"{_ROUTED}.remat_region_name": [],
        f"{_ROUTED}.remat_should_recompute": [],
    }
)

import torch_remat  # noqa: E402
from torchtitan.config.override import derive, override  # noqa: E402
from torchtitan.models.common.activation import ClampedSwiGLU, SwiGLU  # noqa: E402
from torchtitan.models.common.linear import GroupedLinear  # noqa: E402
from torchtitan.models.common.moe import RoutedExperts  # noqa: E402
from torchtitan.models.common.moe.token_dispatcher import AllToAllTokenDispatcher  # noqa: E402
from torchtitan.models.gpt_oss.moe import GptOssGroupedLinear  # noqa: E402


class NativeExperts(RoutedExperts):  # type: ignore[misc]
    """Dispatch, experts and combine are one region of activation checkpointing, named `moe`."""

    @dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):  # type: ignore[misc]
        options: Options = field(default_factory=Options)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._layer = Layer(config.w13.group_size, config.options)

    def forward(
        self,
        x_TD: Tensor,
        topk_scores_TK: Tensor,
        topk_expert_ids_TK: Tensor,
        num_local_tokens_per_expert_E: Tensor,
        *,
        padding_mask_T: Tensor | None = None,
    ) -> Tensor:
        """As in torchtitan's own, padding is computed like any token, and the GEMMs are in bfloat16."""
        region = torch_remat.region(
            self._run, self.remat_region_name("moe"), recompute=self.remat_should_recompute("moe")
        )
        out: Tensor = region(x_TD, topk_expert_ids_TK, topk_scores_TK)
        torch_remat.recompute_needs_tensor(out)
        return out

    def _run(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        mesh, biases = self.token_dispatcher.ep_mesh, {}
        for name, linear in (("gate_up_bias", self.w13), ("down_bias", self.w2)):
            if isinstance(linear, GptOssGroupedLinear):
                biases[name] = linear.bias.flatten(1)
        experts = self.w13.weight.flatten(1, 2).bfloat16(), self.w2.weight.bfloat16()
        group = None if mesh is None else mesh.get_group()
        out = self._layer(
            self, group, x.bfloat16(), ids, weights, *experts, activation=self._activation(), **biases
        )
        return out.to(x.dtype)

    def _activation(self) -> AnyActivation:
        own = self.activation_fn
        if type(own) is SwiGLU:
            return "swiglu"
        if type(own) is ClampedSwiGLU:
            return Activation("swiglu", alpha=own.alpha, limit=own.limit, up_offset=1.0)
        return lambda preactivation: own(preactivation.unflatten(1, (2, -1)))


def _why_unsupported(config: Any) -> str | None:
    if type(config) is not RoutedExperts.Config:
        return f"they are a {type(config).__qualname__}"
    for linear in (config.w13, config.w2):
        if type(linear) not in (GroupedLinear.Config, GptOssGroupedLinear.Config):
            return f"their weights are in a {type(linear).__qualname__}. For FP8, give the override a format"
    if config.output_postprocess is not None:
        return "they have an output_postprocess"
    return None


@override(target=RoutedExperts.Config, description="tokenyard's dispatch, experts and combine")  # type: ignore[untyped-decorator]
def experts(config: Any, **options: Any) -> Any:
    """Replaces one layer's `config`. `options` are those of `Options`."""
    if why := _why_unsupported(config):
        raise ValueError(f"tokenyard cannot train these routed experts, because {why}.")
    # It only names the mesh now. Any other would allocate buffers.
    dispatcher = derive(config.token_dispatcher, AllToAllTokenDispatcher.Config)
    return derive(config, NativeExperts.Config, token_dispatcher=dispatcher, options=Options(**options))
