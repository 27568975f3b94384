"""Inputs for the tests, and what the exchange should make of them, in plain PyTorch."""

from typing import NamedTuple

import torch

import tokenyard as ty
from tokenyard import _reference

# For a row of the whole layer, which rounds to its type up to five times.
TOLERANCE = {torch.bfloat16: 1.5e-2, torch.float16: 2e-3, torch.float32: 2e-5}


ACTIVATIONS = [
    *map(ty.Activation, ("swiglu", "geglu", "geglu_tanh", "situ", "gpt_oss", "relu", "relu2", "gelu")),
    ty.Activation("gpt_oss", interleaved=True),
    ty.Activation("swiglu", alpha=0.5, limit=1.5, up_offset=-2),
]

# A format of weights, and of the rows that they are repacked for.
REPACKINGS = [
    *((format, None) for format in ("mxfp4", "nvfp4", "int4_g32", "int4_g64", "int4_g128")),
    ("mxfp4", "fp8_row"),
    ("mxfp4", "fp8"),
    ("int4_g128", "fp8_row"),
]


class Batch(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor


def value_types(device):
    return [torch.bfloat16, torch.float16] + ([torch.float32] if device == "cpu" else [])


def exact_batch(tokens, experts, top_k, hidden, device, dtype=torch.bfloat16, unused=0.1):
    """Small integers, so that every sum of up to 64 weighted slots is exact, even in bfloat16."""
    ids = torch.randint(experts, (tokens, top_k)).masked_fill(torch.rand(tokens, top_k) < unused, -1)
    largest = 128 // top_k
    x = torch.randint(-largest, largest + 1, (tokens, hidden), device=device).to(dtype)
    return Batch(x, ids.to(device), torch.randint(1, 3, (tokens, top_k), device=device).float())


def random_batch(tokens, experts, top_k, hidden, device, dtype=torch.bfloat16):
    scores, ids = torch.randn(tokens, experts, device=device).topk(top_k)
    return Batch(torch.randn(tokens, hidden, device=device).to(dtype), ids, scores.softmax(-1))


def random_weight(experts, n, k, device, dtype=torch.bfloat16):
    return (torch.randn(experts, n, k, device=device) * k**-0.5).to(dtype)


def owned(experts, rank, size):
    return torch.arange(experts).tensor_split(size)[rank].tolist()


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def assert_rows_close(found, expected):
    assert found.shape == expected.shape
    assert _reference.worst_row_error(found, expected) < TOLERANCE[found.dtype]


def assert_dispatched(got, batches, local_experts, align=1):
    """`got` has exactly the rows and weights of these experts, by source rank, token and slot."""
    x, ids, weights = (torch.cat(parts).cpu() for parts in zip(*batches, strict=True))
    starts, counts, end = [], [], 0
    rows = got.rows.cpu()
    row_weights = got.weights.cpu()
    for expert in local_experts:
        tokens, slots = torch.where(ids == expert)
        start = -(-end // align) * align
        starts.append(start)
        counts.append(len(tokens))
        if len(tokens):
            end = start + len(tokens)
            gap = slice(end, -(-end // align) * align)
            assert_same(rows[start:end], x[tokens])
            assert_same(row_weights[start:end], weights[tokens, slots].float())
            assert not rows[gap].any()
            assert not row_weights[gap].any()
    assert got.route.groups.starts.tolist() == starts
    assert got.route.groups.counts.tolist() == counts
    assert got.route.rows_needed.item() == end


def echoed(batch, weighted=True):
    """What combine gives for an exact batch, if every expert returns its rows as they came."""
    weights = batch.weights if weighted else torch.ones_like(batch.weights)
    total = weights.double().masked_fill(batch.ids < 0, 0).sum(1, keepdim=True)
    return (batch.x.double() * total).to(batch.x.dtype)


def round_trip(exchange, batch, **options):
    got = exchange.dispatch(*batch, **options)
    return got, exchange.combine(got.rows, got.route, weights=got.weights)


def scaled_round_trip(exchange, batch, **options):
    """Each expert multiplies by one of 1, -1 and 0.5, so that a row that reaches the wrong one shows."""
    got = exchange.dispatch(*batch, **options)
    groups, scales = got.route.groups, expert_scales(exchange.local_experts)
    weights = got.weights.cpu()
    for span, scale in zip(spans(groups), scales, strict=True):
        weights[span] *= scale
    return exchange.combine(got.rows, got.route, weights=weights.to(exchange.device))


def expert_scales(ids):
    return torch.tensor([1, -1, 0.5])[torch.as_tensor(ids, dtype=torch.int64) % 3]


def scaled(batch, placement):
    """What that gives for an exact batch of top-3 at most. An expert that no rank holds counts as unused."""
    x, ids, weights = (tensor.cpu() for tensor in batch)
    held = torch.isin(ids, torch.tensor([expert for own in placement for expert in own], dtype=ids.dtype))
    return echoed(Batch(x, ids.masked_fill(~held, -1), weights * expert_scales(ids)))


def small_batch(tokens, experts, top_k, hidden, device):
    """An exact batch whose sums stay exact with expert_scales."""
    x, ids, weights = exact_batch(tokens, experts, top_k, hidden, device)
    return Batch(x.clamp(-8, 8), ids, weights)


def planes_of(values):
    """A Quantized's tensors, as bytes on the CPU."""
    outer = [] if values.outer_scale is None else [values.outer_scale[..., None]]
    zero_points = [] if values.zero_points is None else [values.zero_points]
    return [
        plane.cpu()
        .contiguous()
        .flatten()
        .view(torch.uint8)
        .view(*plane.shape[:-1], plane.shape[-1] * plane.itemsize)
        for plane in (values.data, values.scales, *outer, *zero_points)
    ]


def assert_same_quantized(found, expected):
    assert found.format == expected.format
    for ours, theirs in zip(planes_of(found), planes_of(expected), strict=True):
        assert_same(ours, theirs)


def make_groups(counts, device, gap=0, expected_rows=None):
    counts = torch.tensor(counts, dtype=torch.int32, device=device)
    return ty.Groups(((counts + gap).cumsum(0) - counts).int(), counts, expected_rows)


def spans(groups):
    return [
        slice(start, start + count)
        for start, count in zip(groups.starts.tolist(), groups.counts.tolist(), strict=True)
    ]


def uneven(values):
    """Gives neighbouring blocks of every format unlike sizes, so that a misplaced scale shows."""
    n, k = values.shape[-2:]
    sizes = [
        (0.4 + 1.2 * torch.rand(*values.shape[:-2], -(-n // down), -(-k // across), device=values.device))
        .repeat_interleave(down, -2)
        .repeat_interleave(across, -1)[..., :n, :k]
        for down, across in ((128, 128), (1, 16))
    ]
    return (values * sizes[0] * sizes[1]).to(values.dtype)


def quantize_weights(w, format):
    """Blocks of 128 get zero points, as GPTQ's and AWQ's have."""
    return ty.quantize(w, format, zero_points=format == "int4_g128")


def mxfp4_with(exponents, device):
    """Every code occurs in every row."""
    n, blocks = exponents.shape
    data = (torch.arange(n)[:, None] * 7 + torch.arange(16 * blocks) * 5).to(torch.uint8)
    return ty.Quantized(data[None].to(device), exponents.to(device, torch.uint8)[None], "mxfp4")


def default_row_format(weight_format):
    return {"fp8_block": "fp8", "fp8_row": "fp8_row"}.get(weight_format)


def widened(values):
    return values.dequantize(torch.float64) if isinstance(values, ty.Quantized) else values.double()


def make_weights(format, device, experts=3, hidden=384, inner=256, gated=True, dtype=torch.bfloat16):
    shapes = ((2 * inner if gated else inner, hidden), (hidden, inner))
    plain = [uneven(random_weight(experts, n, k, device, dtype)) for n, k in shapes]
    return [quantize_weights(w, format) for w in plain] if format else plain


def rounded(values, format):
    return widened(ty.quantize(values.float(), format)) if format else values


def padded_rows(groups, k, dtype, format):
    """Those in no group are NaN."""
    rows = torch.full((spans(groups)[-1].stop + 3, k), torch.nan, dtype=dtype, device=groups.counts.device)
    for span in spans(groups):
        rows[span] = uneven(torch.randn_like(rows[span]))
    return ty.quantize(rows, format) if format else rows


def plain_layer(batch, gate_up, down, activation, format, gate_up_bias=None, down_bias=None):
    """In float64, but that the rows entering each GEMM are rounded to `format`."""
    x = rounded(batch.x.double(), format)
    preactivations = torch.einsum("tk,enk->etn", x, widened(gate_up))
    if gate_up_bias is not None:
        preactivations += gate_up_bias[:, None]
    results = rounded(_reference.activate(preactivations, activation), format) @ widened(down).mT
    if down_bias is not None:
        results += down_bias[:, None]
    chosen = results[batch.ids.clamp(min=0), torch.arange(len(x), device=x.device)[:, None]]
    return (chosen * (batch.weights * (batch.ids >= 0))[..., None]).sum(1)


def assert_layer(found, batch, gate_up, down, activation, format, **biases):
    # An intermediate that lies between two FP8 values may round to either.
    limit = 0.06 if format else 0.03 if found.dtype == torch.bfloat16 else 0.004
    exact = plain_layer(batch, gate_up, down, activation, format, **biases)
    assert _reference.worst_gradient_error(found, exact) < limit
