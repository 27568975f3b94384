"""How FP8 and MXFP4 checkpoints store their weights, and which `quantization_config` says so.

Their experts stay as they are stored, and any other quantised layer is dequantised.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import tokenyard as ty
from tokenyard.integrations.transformers.modules import SCALES, weight_names


class Format(NamedTuple):
    """How a checkpoint stores its experts."""

    name: str  # As `Quantized` has it.
    elements: torch.dtype
    scales: torch.dtype
    per_element: int  # Values in one stored element.
    block: tuple[int, int]
    suffixes: tuple[str, str]  # After a weight's name, for its elements and its scales.


FP8 = Format("fp8_block", torch.float8_e4m3fn, torch.float32, 1, (128, 128), ("", SCALES))
# What transformers' FP8 experts hold if their `expert_dtype` is "fp4".
FP4 = Format("mxfp4", torch.int8, torch.float8_e8m0fnu, 2, (1, 32), ("", SCALES))
MXFP4 = Format("mxfp4", torch.uint8, torch.uint8, 2, (1, 32), ("_blocks", "_scales"))


def _as_dict(settings: Any) -> dict[str, Any]:
    return dict(settings if isinstance(settings, dict) else vars(settings))


def take_settings(name: str, config: Any, asked: Any) -> dict[str, Any]:
    """Removes the checkpoint's `quantization_config` from `config`, so transformers adds no quantiser, and returns it.

    `asked` is the caller's option of that name. As in transformers, only its `dequantize` is followed.
    """
    holders = [config, config.get_text_config(decoder=True)]
    given = [vars(holder).pop("quantization_config", None) for holder in holders]
    settings = _as_dict(given[0] or given[1] or {})
    method, block = settings.get("quant_method"), settings.get("weight_block_size", [128, 128])
    if settings and method != "mxfp4" and (method != "fp8" or list(block or ()) != [128, 128]):
        raise ValueError(
            f"{name} is quantised by {method!r} with weight_block_size={settings.get('weight_block_size')}, "
            "but tokenyard takes 'mxfp4', or 'fp8' in blocks of 128 × 128."
        )
    if asked is not None:
        if _as_dict(asked).get("quant_method") != method:
            raise ValueError(
                f"quantization_config asks for a method that {name} is not stored in, but tokenyard does not "
                "quantise as it loads. Load the model with transformers, then call shard_experts."
            )
        settings["dequantize"] = _as_dict(asked).get("dequantize", False)
    # Quantised embeddings are dequantised.
    settings.pop("modules_to_convert", None)
    return settings


def format_of(settings: dict[str, Any], config: Any) -> Format | None:
    if not settings:
        return None
    if settings["quant_method"] == "mxfp4":
        return MXFP4
    return FP4 if "fp4" in (settings.get("expert_dtype"), getattr(config, "expert_dtype", None)) else FP8


def allocate_parameters(module: Any, format: Format) -> None:
    """Gives an expert module empty parameters of `format`, under the names that transformers' FP8 experts have."""
    down, across = format.block
    if module.is_transposed != (format is MXFP4):
        raise ValueError(f"tokenyard cannot read {type(module).__name__} from a checkpoint in {format.name}.")
    for name in weight_names(module):
        plain = getattr(module, name)
        experts, n, k = plain.mT.shape if module.is_transposed else plain.shape
        if name == "gate_up_proj" and n // 2 % down:
            raise ValueError(
                f"The experts' inner width is {n // 2}, but an FP8 checkpoint's must be a multiple of 128."
            )
        data = plain.new_empty(experts, n, k // format.per_element, dtype=format.elements)
        scales = plain.new_empty(experts, math.ceil(n / down), math.ceil(k / across), dtype=format.scales)
        setattr(module, name, nn.Parameter(data, requires_grad=False))
        setattr(module, name + SCALES, nn.Parameter(scales, requires_grad=False))
    module.is_transposed = False


def as_quantized(key: str, elements: Tensor, scales: Tensor, format: Format) -> ty.Quantized:
    """The weight that a checkpoint has under `key`."""
    if elements.dtype != format.elements:
        raise ValueError(
            f"The checkpoint has scales for {key}, which is {elements.dtype}, not {format.elements}."
        )
    if format is MXFP4:
        elements = elements.flatten(-2)
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    try:
        if format is FP8:
            return ty.Quantized(elements, scales.float(), format.name)
        return ty.Quantized(elements.view(torch.uint8), scales, format.name)
    except (TypeError, ValueError) as error:
        raise ValueError(f"tokenyard cannot read {key} as {format.name}: {error}") from None
