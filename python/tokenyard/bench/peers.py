"""The *peers* of the table of whole layers: the kernels that vLLM can be told to run a layer with."""

import importlib.util
import json
from collections.abc import Mapping
from typing import NamedTuple

from tokenyard import compat

_BF16, _FP8_BLOCK, _FP8_ROW = ("bf16", "bf16"), ("fp8_block", "fp8"), ("fp8_row", "fp8_row")
_INT4 = ("int4_g32", "int4_g64", "int4_g128", "int4_g128_zp")
_INT4_BF16 = [(weights, "bf16") for weights in _INT4]
_HUMMING = [
    _FP8_BLOCK,
    _FP8_ROW,
    *((weights, rows) for weights in ("mxfp4", *_INT4) for rows in ("bf16", "fp8", "fp8_row")),
]
_HUMMING_ROWS = {"fp8": {"dtype": "float8e4m3", "group_size": 128}, "fp8_row": {"dtype": "float8e4m3"}}


class Peer(NamedTuple):
    backend: str  # For vLLM's --moe-backend.
    formats: list[tuple[str, str]]  # Of the weights and the rows. With others, vLLM would change one of them.
    package: str = "vllm"  # What has its kernels.
    environment: Mapping[str, str] = {}
    min_tokens: int = 1  # With fewer, vLLM runs Triton's kernels in its place.
    lacks: tuple[str, ...] = ()  # Kinds of activation.


# `bench vllm` takes a format's first for the stock engine. For BF16 and MXFP4, that is vLLM's default on Hopper.
PEERS = {
    "flashinfer": Peer("flashinfer_cutedsl", [_BF16], "flashinfer"),
    "triton": Peer("triton", [_BF16, _FP8_BLOCK, _FP8_ROW, *_INT4_BF16]),
    "deep_gemm": Peer("deep_gemm", [_FP8_BLOCK], min_tokens=128),
    # vLLM gathers rows in Humming's first GEMM, but behind an exchange it sorts them first. Either can be faster.
    "humming": Peer("humming", _HUMMING, "humming", {"VLLM_HUMMING_MOE_GEMM_TYPE": "indexed"}),
    "humming_grouped": Peer("humming", _HUMMING, "humming", {"VLLM_HUMMING_MOE_GEMM_TYPE": "grouped"}),
    "marlin": Peer("marlin", [("mxfp4", "bf16"), *_INT4_BF16]),
    # Triton's matmul_ogs. vLLM fuses the activation into it only for gpt-oss.
    "triton_unfused": Peer("triton_unfused", [("mxfp4", "bf16")], lacks=("situ",)),
    "cutlass": Peer("cutlass", [_FP8_ROW]),
    "flashinfer_cutlass": Peer("flashinfer_cutlass", [_BF16, _FP8_BLOCK, ("mxfp4", "bf16")], "flashinfer"),
}


def environment_of(peer: Peer, rows: str) -> dict[str, str]:
    """The variables with which vLLM runs `peer` on rows of this format."""
    # By default vLLM rounds block FP8 weights again, to scales that are powers of two. That makes them other
    # weights, and on Hopper it only costs Triton's path a fused kernel.
    environment = {"VLLM_USE_DEEP_GEMM_E8M0": "0", **peer.environment}
    if peer.backend == "humming" and rows != "bf16":
        environment["VLLM_HUMMING_INPUT_QUANT_CONFIG"] = json.dumps(_HUMMING_ROWS[rows])
    return environment


def why_not(peer: Peer, weights: str, rows: str) -> str | None:
    """Why `peer` cannot run these formats here, if that is known without trying."""
    if (weights, rows) not in peer.formats:
        return "not set up for these formats"
    for package in ("vllm", peer.package):
        if importlib.util.find_spec(package) is None:
            return f"{package} is not installed"
    if peer.backend == "deep_gemm" and compat.is_stand_in("deep_gemm"):
        return "vLLM would import tokenyard's stand-in in its place. Take that off PYTHONPATH"
    return None
