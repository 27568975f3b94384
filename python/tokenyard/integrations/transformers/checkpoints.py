"""FP8 and MXFP4 checkpoints. Their experts stay as they are stored, and any other quantised layer is widened."""

import math
from typing import Any

import torch
from torch import Tensor, nn

import tokenyard as ty
from tokenyard.integrations.transformers.modules import SCALES, weight_names

# For each format: the types of its elements and scales, values to an element, and the rows and columns of a block.
_STORAGE = {
    "fp8_block": (torch.float8_e4m3fn, torch.float32, 1, (128, 128)),
    "mxfp4": (torch.uint8, torch.uint8, 2, (1, 32)),
}


def take_format(name: str, config: Any) -> str | None:
    """The format of the checkpoint's experts. It leaves `config` without, so that transformers loads it as it is."""
    given = getattr(config, "quantization_config", None)
    if not given:
        return None
    settings = given if isinstance(given, dict) else given.to_dict()
    method, block = settings.get("quant_method"), settings.get("weight_block_size")
    if method != "mxfp4" and (method != "fp8" or list(block or ()) != [128, 128]):
        raise ValueError(
            f"{name} is quantised by {method!r} with weight_block_size={block}, "
            "but tokenyard takes 'mxfp4', or 'fp8' in blocks of 128 × 128."
        )
    del config.quantization_config
    return "mxfp4" if method == "mxfp4" else "fp8_block"


def make_room(module: Any, format: str) -> None:
    """Gives an expert module empty parameters of `format`, under the names that transformers' FP8 experts have."""
    data_type, scale_type, packed, (down, across) = _STORAGE[format]
    for name in weight_names(module):
        plain = getattr(module, name)
        experts, n, k = plain.mT.shape if module.is_transposed else plain.shape
        if name == "gate_up_proj" and n // 2 % down:
            raise ValueError(
                f"The experts' inner width is {n // 2}, but an FP8 checkpoint's must be a multiple of 128."
            )
        data = plain.new_empty(experts, n, k // packed, dtype=data_type)
        scales = plain.new_empty(experts, math.ceil(n / down), math.ceil(k / across), dtype=scale_type)
        setattr(module, name, nn.Parameter(data, requires_grad=False))
        setattr(module, name + SCALES, nn.Parameter(scales, requires_grad=False))
    module.is_transposed = False


def fit_tensors(tensors: dict[str, Tensor], dtype: torch.dtype) -> None:
    """Makes a quantised checkpoint's tensors, in place, those of a model whose experts have had `make_room`."""
    for key in list(tensors):
        if key.endswith("_proj_blocks"):
            stem = key.removesuffix("_blocks")
            tensors[stem] = tensors.pop(key).flatten(-2)
            tensors[stem + SCALES] = tensors.pop(stem + "_scales")
        elif key in tensors and tensors[key].dtype == torch.float8_e4m3fn and ".experts." not in key:
            if key + SCALES not in tensors:
                raise ValueError(f"The checkpoint has {key} in FP8, but no {key + SCALES}.")
            scales = tensors.pop(key + SCALES).float()
            tensors[key] = ty.Quantized(tensors[key], scales, "fp8_block").dequantize(dtype)
