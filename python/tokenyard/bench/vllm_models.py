"""The models that `tokenyard bench vllm` serves, and their random weights, which every back end gets alike."""

import math
import zlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenyard.models import MODELS, Model
from tokenyard.quantized import Quantized

VOCABULARY = 151936
_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")


class Case(NamedTuple):
    """Qwen3-30B's embeddings and attention in BF16, around some model's experts."""

    model: str
    format: str
    layers: int
    timed: bool = True

    @property
    def name(self) -> str:
        return f"{self.model}-{self.format}"

    @property
    def shape(self) -> Model:
        return MODELS[self.model]

    @property
    def rows(self) -> str:
        return "fp8" if self.format == "fp8_block" else "bf16"

    @property
    def weight_bytes(self) -> int:
        shape, each = self.shape, {"bf16": 2, "fp8_block": 1, "mxfp4": 17 / 32}[self.format]
        experts = 3 * shape.experts * shape.hidden * shape.inner * each
        return int(self.layers * experts) + 4 * VOCABULARY * shape.hidden

    def config(self) -> dict[str, Any]:
        """Its config.json."""
        shape = self.shape
        config: dict[str, Any] = {
            "architectures": ["Qwen3MoeForCausalLM"],
            "model_type": "qwen3_moe",
            "dtype": "bfloat16",
            "vocab_size": VOCABULARY,
            "max_position_embeddings": 40960,
            "num_hidden_layers": self.layers,
            "num_attention_heads": 32,
            "num_key_value_heads": 4,
            "head_dim": 128,
            "hidden_size": shape.hidden,
            "moe_intermediate_size": shape.inner,
            "num_experts": shape.experts,
            "num_experts_per_tok": shape.top_k,
            "norm_topk_prob": True,
        }
        if self.format == "mxfp4":
            config["quantization_config"] = {"quant_method": "mxfp4"}
        elif self.format == "fp8_block":
            dense = [*(f"self_attn.{name}" for name in _ATTENTION), "mlp.gate"]
            config["quantization_config"] = {
                "quant_method": "fp8",
                "activation_scheme": "dynamic",
                "weight_block_size": [128, 128],
                "ignored_layers": [f"model.layers.{i}.{name}" for i in range(self.layers) for name in dense],
            }
        return config


CASES = {
    case.name: case
    for case in (
        Case("qwen3-30b", "bf16", 12),
        Case("qwen3-30b", "fp8_block", 12),
        Case("qwen3-30b", "mxfp4", 12),
        Case("kimi-k3", "mxfp4", 1, timed=False),
    )
}


def generator(name: str, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(zlib.crc32(name.encode()))


def matrix(name: str, n: int, k: int, format: str, device: torch.device) -> Tensor | Quantized:
    """`[n, k]` values whose variance is about 1 / k, and which depend only on `name`."""
    options: dict[str, Any] = {"generator": generator(name, device), "device": device}
    if format == "mxfp4":
        # Random elements have a root mean square of 2.9.
        exponent = 127 + math.floor(math.log2(k**-0.5 / 2.9))
        data = torch.randint(256, (n, k // 2), dtype=torch.uint8, **options)
        return Quantized(
            data, torch.randint(exponent, exponent + 2, (n, k // 32), dtype=torch.uint8, **options), format
        )
    values = torch.randn(n, k, dtype=torch.float32, **options)
    if format == "bf16":
        return values.mul_(k**-0.5).bfloat16()
    scales = (torch.rand(n // 128, k // 128, dtype=torch.float32, **options) + 0.5) * k**-0.5 / 64
    return Quantized((values * 64).clamp(-448, 448).to(torch.float8_e4m3fn), scales, format)


def expert(case: Case, layer: str, index: int, device: torch.device) -> list[Tensor | Quantized]:
    """Its `gate_up` and `down`."""
    hidden, inner = case.shape.hidden, case.shape.inner
    return [
        matrix(f"{layer}.{index}.{name}", n, k, case.format, device)
        for name, n, k in (("gate_up", 2 * inner, hidden), ("down", hidden, inner))
    ]
