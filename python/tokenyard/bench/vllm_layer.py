"""A peer's layer, which vLLM builds, loads and runs as it does in a model. It needs `vllm` to be installed.

So vLLM itself repacks the weights, picks the tuned configurations, and supplies the kernels around the two GEMMs.
The calls are those of vLLM 0.36.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.utils.flashinfer import autotune
from vllm.v1.worker import workspace

from tokenyard.bench.layer_inputs import ZERO_POINTS, Experts, Tokens, stored_tensors
from tokenyard.bench.peers import Peer, environment_of
from tokenyard.layer import Weight

ACTIVATIONS: dict[str, dict[str, Any]] = {
    "swiglu": {"activation": "silu"},
    "gpt_oss": {"activation": "swigluoai"},
    "situ": {"activation": "situ", "activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0},
}


def _compressed_tensors(format: str, weights: dict[str, Any], rows: dict[str, Any] | None = None) -> Any:
    group = {"targets": ["Linear"], "weights": weights, "input_activations": rows}
    config = {"format": format, "config_groups": {"all": group}}
    return get_quantization_config("compressed-tensors").from_config(config)


def _quantization(experts: Experts) -> Any:
    """From what a checkpoint's config.json would say."""
    if experts.format == "bf16":
        return None
    if experts.format == "fp8_block":
        config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
        return get_quantization_config("fp8").from_config(config)
    if experts.format == "mxfp4":
        name = "gpt_oss_mxfp4" if experts.model.activation.kind == "gpt_oss" else "mxfp4"
        return get_quantization_config(name).from_config({})
    if experts.format == "fp8_row":
        fp8 = {"type": "float", "num_bits": 8}
        rows = fp8 | {"strategy": "token", "dynamic": True}
        return _compressed_tensors("float-quantized", fp8 | {"strategy": "channel"}, rows)
    size = experts.down.shape[-1] // stored_tensors(experts.down)["scales"].shape[-1]
    if experts.format.endswith(ZERO_POINTS):
        return get_quantization_config("auto_awq").from_config(
            {"bits": 4, "group_size": size, "zero_point": True}
        )
    int4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": size}
    return _compressed_tensors("pack-quantized", int4)


def _awq_packed(nibbles: Tensor) -> Tensor:
    """From `[experts, n, width]` to `[experts, width, n / 8]` int32. Each holds four even rows, then four odd ones."""
    ordered: Tensor = nibbles.mT.unflatten(-1, (-1, 4, 2)).transpose(-1, -2).flatten(-3)
    return (ordered[..., 0::2] | ordered[..., 1::2] << 4).contiguous().view(torch.int32)


def _checkpoint(stack: Weight, format: str) -> dict[str, Tensor]:
    """A stack's tensors, as the checkpoints that `_quantization` describes name and pack them."""
    parts = stored_tensors(stack)
    data = parts["data"]
    if format == "bf16":
        return {"weight": data}
    if format.endswith(ZERO_POINTS):
        nibbles = torch.stack([data & 15, data >> 4], -1).flatten(-2)
        return {
            "qweight": _awq_packed(nibbles),
            "qzeros": _awq_packed(parts["zero_points"]),
            "scales": parts["scales"].mT,
        }
    return {
        "weight_packed" if format.startswith("int4") else "weight": data,
        "weight_scale_inv" if format == "fp8_block" else "weight_scale": parts["scales"],
    }


def _fill(parameter: Tensor, values: Tensor) -> None:
    """Some kernels pad the widths, with zeros."""
    if values.dtype != parameter.dtype:
        values = values.view(parameter.dtype)
    parameter.data[tuple(map(slice, values.shape))] = values


def _load(layer: Any, experts: Experts) -> None:
    stacks = {"w13": (experts.gate_up, experts.gate_up_bias), "w2": (experts.down, experts.down_bias)}
    for prefix, (stack, bias) in stacks.items():
        for name, values in {**_checkpoint(stack, experts.format), "bias": bias}.items():
            if values is not None:
                _fill(getattr(layer, f"{prefix}_{name}"), values)
    layer.quant_method.process_weights_after_loading(layer)


@functools.cache
def _config(backend: str) -> Any:
    if not workspace.is_workspace_manager_initialized():
        workspace.init_workspace_manager(torch.device("cuda", torch.cuda.current_device()))
    config = VllmConfig()
    config.kernel_config.moe_backend = backend
    return config


class Layer:
    """`experts`, loaded for `peer`, which is to multiply them by rows in the format `rows`."""

    def __init__(self, peer: Peer, experts: Experts, rows: str) -> None:
        self.peer, self.hidden = peer, experts.model.hidden
        self.environment = environment_of(peer, rows)
        with self._engine() as config, torch.device("cuda"):
            self.layer = self._empty(experts)
            # vLLM lists a model's layers by name, which would keep these weights alive.
            config.compilation_config.static_forward_context.clear()
        with self._engine():
            _load(self.layer, experts)
        quantized = self.layer.quant_method.moe_kernel.fused_experts.quant_config.quant_dtype is not None
        if quantized != (rows != "bf16"):
            raise ValueError(f"vLLM would not run it with {rows} rows")

    @staticmethod
    def _empty(experts: Experts) -> Any:
        model = experts.model
        return FusedMoEFactory(
            num_experts=model.experts,
            top_k=model.top_k,
            hidden_size=model.hidden,
            intermediate_size=model.inner,
            params_dtype=torch.bfloat16,
            quant_config=_quantization(experts),
            has_bias=experts.down_bias is not None,
            prefix="model.layers.0.mlp.experts",
            tp_size=1,
            dp_size=1,
            pcp_size=1,
            **ACTIVATIONS[model.activation.kind],
        ).routed_experts

    @contextlib.contextmanager
    def _engine(self) -> Iterator[Any]:
        # With one rank, vLLM needs its process group only for its size.
        one_rank = SimpleNamespace(world_size=1, rank_in_group=0)
        with (
            mock.patch.dict(os.environ, self.environment),
            mock.patch("vllm.distributed.parallel_state.get_tp_group", return_value=one_rank),
        ):
            config = _config(self.peer.backend)
            with set_current_vllm_config(config), set_forward_context(None, config):
                yield config

    def bind(self, tokens: Tokens) -> Callable[[], Tensor]:
        """The call to time. Any padding of the tokens is left out of it, since an engine can fuse that."""
        if len(tokens.x) < self.peer.min_tokens:
            raise ValueError(f"vLLM runs Triton's kernels for fewer than {self.peer.min_tokens} tokens")
        x = functional.pad(tokens.x, (0, self.layer.hidden_size - self.hidden))
        ids, weights = tokens.ids.clone(), tokens.weights.clone()

        def call() -> Tensor:
            with self._engine():
                out: Tensor = self.layer.forward_modular(x, weights, ids)
            return out[:, : self.hidden]

        if self.peer.package == "flashinfer":  # vLLM tunes it as it starts.
            with autotune():
                call()
        return call
