"""Random experts as each kind of checkpoint stores them, and the values that those tensors stand for.

The integers are packed by compressed-tensors, and the values come from each format's definition.
"""

import functools
from typing import NamedTuple
from unittest import mock

import torch
from compressed_tensors.compressors import pack_to_int32

import tokenyard as ty
from tokenyard import _reference

TOP_K = 2
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _sizes(*shape):
    """Unlike each other, so that a misplaced scale shows."""
    return 0.4 + 1.2 * torch.rand(shape)


def _spread(scales, n, k):
    scales = scales.reshape(1, 1) if scales.ndim < 2 else scales
    return scales.double().repeat_interleave(n // len(scales), 0).repeat_interleave(k // scales.shape[1], 1)


def plain(n, k):
    weight = (torch.randn(n, k) * k**-0.5).bfloat16()
    return {"weight": weight}, weight.double()


def fp8(n, k, *, block, name="weight_scale", static=False):
    data = (torch.randn(n, k) * 64).to(torch.float8_e4m3fn)
    shape = {"tensor": (), "channel": (n, 1), "block": (n // 128, k // 128)}[block]
    scales = _sizes(*shape) * k**-0.5 / 64
    rows = {"input_scale": torch.tensor(0.01)} if static else {}
    return {"weight": data, name: scales, **rows}, data.double() * _spread(scales, n, k)


def _e2m1(n, k):
    codes = torch.randint(16, (n, k))
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8), E2M1[codes].double()


def mxfp4(n, k, *, name="weight"):
    data, elements = _e2m1(n, k)
    exponents = torch.randint(-7, -4, (n, k // 32))
    tensors = {name: data, "weight_scale": (exponents + 127).to(torch.uint8)}
    return tensors, elements * _spread(2.0**exponents, n, k)


def nvfp4(n, k, *, modelopt):
    data, elements = _e2m1(n, k)
    scales, outer, one = (_sizes(n, k // 16) * 64).to(torch.float8_e4m3fn), _sizes() / 3000, torch.tensor(1.0)
    if modelopt:
        tensors = {"weight": data, "weight_scale_2": outer, "input_scale": one}
    else:
        tensors = {"weight_packed": data, "weight_global_scale": 1 / outer, "input_global_scale": one}
    return tensors | {"weight_scale": scales}, elements * _spread(scales, n, k) * outer


def _pack(codes):
    """Eight to an int32 along each row, lowest first."""
    return pack_to_int32((codes - 8).to(torch.int8), 4)


def _awq_pack(codes):
    return _pack(codes.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1))


def int4(n, k, *, writer, group, symmetric):
    codes, scales = torch.randint(16, (n, k)), (_sizes(n, k // group) * k**-0.5 / 5).bfloat16()
    zeros = torch.full_like(scales, 8, dtype=torch.int64) if symmetric else torch.randint(5, 11, scales.shape)
    if writer == "awq":
        tensors = {"qweight": _awq_pack(codes.T), "qzeros": _awq_pack(zeros.T)}
        tensors["scales"] = scales.T
    elif writer == "gptq":
        tensors = {"qweight": _pack(codes).T, "scales": scales.T}
    else:
        tensors = {"weight_packed": _pack(codes), "weight_scale": scales}
        if not symmetric:
            tensors["weight_zero_point"] = pack_to_int32((zeros - 8).to(torch.int8), 4, packed_dim=0)
    return tensors, (codes - _spread(zeros, n, k)) * _spread(scales, n, k)


class Kind(NamedTuple):
    write: object  # From n and k to one matrix's tensors, and its values.
    config: dict | None = None  # The quantization_config.
    fp8_rows: bool = False


def compressed(format, weights, rows=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": rows}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"all": group}}


def _compressed_fp8(block, weights, rows):
    e4m3 = {"type": "float", "num_bits": 8}
    config = compressed("float-quantized", e4m3 | {"strategy": block} | weights, e4m3 | rows)
    return Kind(functools.partial(fp8, block=block, static=not rows.get("dynamic")), config, True)


def _compressed_int4(group, symmetric):
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": group, "symmetric": symmetric}
    write = functools.partial(int4, writer="compressed", group=group, symmetric=symmetric)
    return Kind(write, compressed("pack-quantized", weights))


_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
_FP4 = {"type": "float", "num_bits": 4}
_MXFP4 = _FP4 | {"strategy": "group", "group_size": 32}
_FP8_GROUPS = {"type": "float", "num_bits": 8, "strategy": "group", "group_size": 128, "dynamic": True}

KINDS = {
    "bf16": Kind(plain),
    "fp8_block": Kind(
        functools.partial(fp8, block="block", name="weight_scale_inv"),
        _FP8 | {"weight_block_size": [128, 128]},
        True,
    ),
    "fp8_tensor": Kind(functools.partial(fp8, block="tensor"), _FP8, True),
    "fp8_modelopt": Kind(
        functools.partial(fp8, block="tensor", static=True),
        {"quant_method": "modelopt", "quant_algo": "FP8"},
        True,
    ),
    "fp8_block_compressed": _compressed_fp8("block", {"block_structure": [128, 128]}, _FP8_GROUPS),
    "fp8_channel_compressed": _compressed_fp8("channel", {}, {"strategy": "token", "dynamic": True}),
    "fp8_tensor_compressed": _compressed_fp8("tensor", {}, {"strategy": "tensor"}),
    "mxfp4": Kind(mxfp4, {"quant_method": "mxfp4"}),
    "mxfp4_compressed": Kind(
        functools.partial(mxfp4, name="weight_packed"), compressed("mxfp4-pack-quantized", _MXFP4)
    ),
    "mxfp4_fp8_rows": Kind(
        functools.partial(mxfp4, name="weight_packed"),
        compressed("mxfp4-pack-quantized", _MXFP4, _FP8_GROUPS),
        True,
    ),
    "nvfp4_modelopt": Kind(
        functools.partial(nvfp4, modelopt=True), {"quant_method": "modelopt_fp4", "quant_algo": "NVFP4"}
    ),
    "nvfp4_compressed": Kind(
        functools.partial(nvfp4, modelopt=False),
        compressed("nvfp4-pack-quantized", _FP4 | {"strategy": "tensor_group", "group_size": 16}),
    ),
    "int4_compressed": _compressed_int4(32, symmetric=True),
    "int4_asymmetric_compressed": _compressed_int4(64, symmetric=False),
    "int4_gptq": Kind(
        functools.partial(int4, writer="gptq", group=128, symmetric=True),
        {"quant_method": "auto_gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True},
    ),
    "int4_awq": Kind(
        functools.partial(int4, writer="awq", group=128, symmetric=False),
        {"quant_method": "auto_awq", "bits": 4, "group_size": 128, "zero_point": True},
    ),
}


class Checkpoint:
    """One layer's experts. The same `seed` gives the same ones on every rank."""

    def __init__(self, kind="bf16", *, experts=4, hidden=128, inner=256, gated=True, bias=False, seed=0):
        self.kind, self.experts, self.hidden, self.inner = KINDS[kind], experts, hidden, inner
        self.tensors, stacks, biases = {}, {}, {}
        shapes = {"gate_proj": (inner, hidden), "up_proj": (inner, hidden), "down_proj": (hidden, inner)}
        if not gated:
            del shapes["gate_proj"]
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            for name, (n, k) in shapes.items():
                written = [self.kind.write(n, k) for _ in range(experts)]
                stacks[name] = torch.stack([values for _, values in written])
                biases[name] = torch.randn(experts, n).bfloat16()
                for index, (tensors, _) in enumerate(written):
                    tensors |= {"bias": biases[name][index]} if bias else {}
                    self.tensors |= {f"{index}.{name}.{part}": tensor for part, tensor in tensors.items()}
        self.down, self.down_bias = stacks.pop("down_proj"), biases.pop("down_proj")
        self.gate_up, self.gate_up_bias = (
            torch.cat(list(stacks.values()), 1),
            torch.cat(list(biases.values()), 1),
        )
        if not bias:
            self.gate_up_bias = self.down_bias = None


def batch(checkpoint, tokens, seed=0):
    """Tokens, and the router's logits."""
    draw = torch.Generator().manual_seed(seed)
    x = torch.randn(tokens, checkpoint.hidden, generator=draw).bfloat16()
    return x.to(DEVICE), torch.randn(tokens, checkpoint.experts, generator=draw).to(DEVICE)


def expected(checkpoint, x, logits, activation="swiglu", top_k=TOP_K):
    scores, ids = logits.cpu().double().topk(top_k)
    return _reference.moe(
        x.cpu().double(),
        ids,
        scores.softmax(1),
        checkpoint.gate_up,
        checkpoint.down,
        activation=ty.Activation(activation) if isinstance(activation, str) else activation,
        gate_up_bias=checkpoint.gate_up_bias,
        down_bias=checkpoint.down_bias,
    )


def assert_close(found, wanted, checkpoint):
    assert found.shape == wanted.shape
    assert _reference.worst_row_error(found, wanted) < (0.09 if checkpoint.kind.fp8_rows else 0.015)


def repack_on_any_device():
    """So that the CPU runs what a GPU does with 4-bit weights."""
    return mock.patch("tokenyard.integrations.serving.weights._is_worth_repacking", return_value=True)
