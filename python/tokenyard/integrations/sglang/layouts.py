"""How the parameters that each of SGLang's quantisation methods creates hold their weights."""

from collections.abc import Callable
from typing import Any

import torch

from tokenyard.integrations import serving
from tokenyard.integrations.layouts import Parts, fp8_block_layout, modelopt_nvfp4_layout
from tokenyard.integrations.serving import Layout, Unsupported, int4_layout

_GPTQ = {name: layout for name, layout in serving.LAYOUTS.items() if name.endswith("_gptq")}


def _exponents(parts: Parts) -> Parts:
    return {"scales": parts["scales"].view(torch.uint8)}


LAYOUTS = serving.LAYOUTS | {
    "mxfp4_deepseek": Layout("mxfp4", serving.LAYOUTS["fp8_block"].names, _exponents),
    # SGLang transposes compressed-tensors' integers as it loads them, which makes them GPTQ's under other names.
    **{
        name.replace("gptq", "compressed"): layout._replace(names=serving.LAYOUTS["mxfp4_compressed"].names)
        for name, layout in _GPTQ.items()
    },
}


def is_converted(layout: Layout) -> bool:
    """Whether the parameters end up in another form than the one that SGLang's loader writes."""
    return layout.has_4_bits or layout.rewrite is not LAYOUTS["plain"].rewrite


def _require_serialized(is_serialized: bool) -> None:
    if not is_serialized:
        raise Unsupported("SGLang quantises its weights as it loads them")


def _fp8(method: Any, layer: Any) -> str:
    _require_serialized(method.quant_config.is_checkpoint_fp8_serialized)
    if method.is_fp4_expert:
        _require_serialized(not method.dequant_fp4_to_fp8)
        return "mxfp4_deepseek"
    if method.block_quant:
        return fp8_block_layout("fp8_block", method.weight_block_size, layer.intermediate_size_per_partition)
    return "fp8_tensor"


def _modelopt_fp8(method: Any, layer: Any) -> str:
    _require_serialized(method.quant_config.is_checkpoint_fp8_serialized)
    return "fp8_tensor"


def _modelopt_nvfp4(method: Any, layer: Any) -> str:
    _require_serialized(method.quant_config.is_checkpoint_nvfp4_serialized)
    return modelopt_nvfp4_layout(method.quant_config.group_size)


def _compressed_fp8(scheme: Any, layer: Any) -> str:
    if scheme.block_quant:
        inner = layer.intermediate_size_per_partition
        return fp8_block_layout("fp8_block_compressed", scheme.weight_block_size, inner)
    return "fp8_channel" if scheme.weight_quant.strategy == "channel" else "fp8_tensor"


def _integers(writer: str, bits: int, group: int, layer: Any) -> str:
    layout, inner = int4_layout(writer, bits, group), layer.intermediate_size_per_partition
    if inner % group:
        raise Unsupported(f"its intermediate size of {inner} on each rank cuts its groups of {group} weights")
    return layout


def _compressed_int(scheme: Any, layer: Any) -> str:
    if scheme.actorder not in (None, "static") or not scheme.sym:
        raise Unsupported("its compressed-tensors integers are reordered or asymmetric")
    return _integers("compressed", scheme.num_bits, scheme.group_size, layer)


def _gptq(method: Any, layer: Any) -> str:
    config = method.quant_config
    if config.desc_act or not config.is_sym:
        raise Unsupported("its GPTQ weights are reordered or asymmetric")
    return _integers("gptq", config.weight_bits, config.group_size, layer)


def _awq(scheme: Any, layer: Any) -> str:
    config = scheme.quant_config
    if not config.zero_point:
        raise Unsupported("its AWQ weights have no zero points")
    return _integers("awq", config.weight_bits, config.group_size, layer)


# By the name of the class that creates the parameters. A subclass may store them otherwise, so it does not count.
_CREATORS: dict[str, str | Callable[[Any, Any], str]] = {
    "UnquantizedFusedMoEMethod": "plain",
    "Fp8MoEMethod": _fp8,
    "ModelOptFp8MoEMethod": _modelopt_fp8,
    "CompressedTensorsW8A8Fp8MoE": _compressed_fp8,
    "Mxfp4MoEMethod": "mxfp4",
    "CompressedTensorsW4A16Mxfp4MoE": "mxfp4_compressed",
    "ModelOptNvFp4FusedMoEMethod": _modelopt_nvfp4,
    "CompressedTensorsW4A16Nvfp4MoE": "nvfp4_compressed",
    "CompressedTensorsW4A4Nvfp4MoE": "nvfp4_compressed",
    "CompressedTensorsWNA16MoE": _compressed_int,
    "CompressedTensorsWNA16TritonMoE": _compressed_int,
    "GPTQMarlinMoEMethod": _gptq,
    "AWQMoEScheme": _awq,
}


def layout_of(method: Any, layer: Any) -> str:
    """The key in `LAYOUTS` of the parameters that `method` is about to create. Some leave that to a *scheme*."""
    creator = method if layer.scheme is None else layer.scheme
    name = type(creator).__name__
    if name not in _CREATORS:
        raise Unsupported(f"tokenyard does not read the weights of {name}")
    entry = _CREATORS[name]
    return entry if isinstance(entry, str) else entry(creator, layer)
