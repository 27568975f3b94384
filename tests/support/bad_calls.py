"""Random calls that must be refused: a good call, with one or two of its arguments spoiled."""

import math
from typing import NamedTuple

import numpy as np
import torch

import tokenyard as ty

TOKENS, EXPERTS, TOP_K, HIDDEN, INNER = 6, 6, 2, 32, 16
SHAPE = {"num_experts": EXPERTS, "top_k": TOP_K, "hidden": HIDDEN, "max_tokens": 8}

JUNK = ["many", b"1", [1, 2, 3], {"a": 1}, object(), 1j, np.zeros((2, 3))]
NEVER = [torch.float64, torch.int16, torch.bool, torch.complex64, torch.float8_e5m2]


class Argument(NamedTuple):
    good: object
    spoil: object  # Takes a random.Random.


def one_of(good, *bad):
    return Argument(good, lambda random: random.choice([*bad, *JUNK]))


def number(good, least, most=2**63 - 1):
    def spoil(random):
        far = 2 ** random.randrange(70) - 1
        return random.choice([least - 1 - far, most + 1 + far, 1.5, math.nan, random.choice(JUNK)])

    return Argument(good, spoil)


def tensor(good, free=(), optional=False):
    """No other argument fixes the `free` dimensions. A bad tensor has one element of memory, whatever its shape."""

    def spoil(random):
        shape, dtype, device = list(good.shape), good.dtype, good.device
        fixed = [dim for dim in range(good.ndim) if dim not in free]
        how = random.choice(
            ["junk", "type", "dimensions", "device", "layout", "freed", *["size"] * len(fixed)]
        )
        if how == "junk":
            return random.choice([*JUNK, 3, *([] if optional else [None])])
        if how == "layout":
            return torch.empty(shape, dtype=dtype, layout=torch.sparse_coo)
        if how == "freed":
            freed = torch.empty(shape, dtype=dtype, device=device)
            freed.untyped_storage().resize_(0)
            return freed
        if how == "type":
            others = (
                [torch.int32, torch.int64] if good.is_floating_point() else [torch.float32, torch.bfloat16]
            )
            dtype = random.choice(NEVER + others)
        elif how == "dimensions":
            shape = random.choice([[], shape[1:], [1, *shape], [*shape, 1, 1]])
        elif how == "device":
            device = random.choice(["meta", "cpu"] if good.is_cuda else ["meta"])
        else:
            dim = random.choice(fixed)
            shape[dim] = random.choice([0, shape[dim] - 1, shape[dim] + 1, 2 ** random.randrange(8, 45)])
        return torch.empty([], dtype=dtype, device=device).expand(shape)

    return Argument(good, spoil)


def groups_like(good):
    def spoil(random):
        if random.random() < 0.2:
            return random.choice([*JUNK, None])
        parts = {
            "starts": tensor(good.starts),
            "counts": tensor(good.counts),
            "expected_rows": number(4, 1 - 2**63),
        }
        name = random.choice(list(parts))
        return lambda: ty.Groups(
            **{key: part.spoil(random) if key == name else part.good for key, part in parts.items()}
        )

    return Argument(good, spoil)


def quantized_like(good):
    """`good` is plain, and what replaces it is a Quantized whose parts do not fit."""

    def spoil(random):
        format = random.choice(["fp8", "fp8_block", "mxfp8", "mxfp4", "nvfp4", "int4_g32"])
        right = ty.quantize(good.detach(), format)
        parts = {
            "data": tensor(right.data, free=[good.ndim - 1]),
            "scales": tensor(right.scales),
            "format": one_of(format, "logfmt", None),
        }
        name = random.choice(list(parts))
        given = {key: part.spoil(random) if key == name else part.good for key, part in parts.items()}
        return lambda: ty.Quantized(**given, outer_scale=right.outer_scale)

    plain = tensor(good)
    return Argument(good, lambda random: spoil(random) if random.random() < 0.3 else plain.spoil(random))


def good_calls(ex, batch, got, foreign_route, training):
    """Each call's function and arguments."""

    def values(*shape):
        return torch.zeros(shape, dtype=batch.x.dtype, device=batch.x.device, requires_grad=training)

    def optional(good):
        return Argument(None, tensor(good, optional=True).spoil)

    local, capacity = len(ex.local_experts), len(got.rows)
    sms, route = number(None, 1, 2**31 - 1), one_of(got.route, foreign_route, got, 3)
    format = one_of(None, "fp4", "logfmt", "FP8", "", 8)
    tokens = {
        "x": tensor(values(TOKENS, HIDDEN)),
        "topk_ids": tensor(batch.ids),
        "topk_weights": tensor(batch.weights, optional=True),
    }
    bounds = {"max_tokens": number(None, TOKENS, 8), "capacity": number(None, 0, 2**31 - 1)}
    dispatch = {
        **tokens,
        **bounds,
        "x": quantized_like(values(TOKENS, HIDDEN)),
        "format": format,
        "align": number(1, 1, 2**31 - 1),
        "group_stride": number(None, 1, 2**31 - 1),
        "sms": sms,
    }
    combine = {
        "y": tensor(values(capacity, HIDDEN)),
        "route": route,
        "weights": optional(got.weights),
        "format": one_of(None, "mxfp4", "fp8_block", "fp16", 8),
        "out": optional(batch.x),
        "sms": sms,
    }

    def weights(experts):
        return {
            "gate_up": quantized_like(values(experts, 2 * INNER, HIDDEN)),
            "down": quantized_like(values(experts, HIDDEN, INNER)),
            "activation": one_of("swiglu", "swish", "", None, 3),
            "gate_up_bias": optional(values(experts, 2 * INNER)),
            "down_bias": optional(values(experts, HIDDEN)),
            "format": format,
            "sms": sms,
        }

    layer = {**tokens, "topk_weights": tensor(batch.weights), "out": optional(batch.x)}
    rows = {
        "rows": tensor(values(capacity, HIDDEN), free=[0]),
        "groups": groups_like(got.route.groups),
        "format": format,
        "sms": sms,
    }
    placement = one_of(ex.placement, [], [[0], [1]], [[*range(EXPERTS + 1)]] * ex.size, [[0.5]], [[2**40]], 3)
    stack = values(local, INNER, HIDDEN).detach()
    return [
        (ex.dispatch, dispatch),
        (ex.start_dispatch, dispatch),
        (ex.dispatch, {"x": tokens["x"], "route": route, "topk_weights": tokens["topk_weights"], "sms": sms}),
        (ex.combine, combine),
        (ex.start_combine, combine),
        (ty.moe, {**layer, **weights(local), **bounds, "exchange": one_of(ex, 3)}),
        (ty.moe, {**layer, **weights(EXPERTS)}),
        (ty.experts, {**rows, **weights(local), "weights": optional(got.weights), "out": optional(got.rows)}),
        (
            ty.grouped_gemm,
            {
                **rows,
                "w": tensor(values(local, INNER, HIDDEN), free=[1]),
                "bias": optional(values(local, INNER)),
                "out": optional(values(capacity, INNER).detach()),
            },
        ),
        (
            ty.grouped_gemm_wgrad,
            {
                **rows,
                "rows": tensor(got.rows, free=[1]),
                "grad": tensor(values(capacity, INNER).detach(), free=[1]),
                "groups": groups_like(got.route.groups),
                "out": optional(values(local, INNER, HIDDEN).detach()),
            },
        ),
        (
            ty.Exchange,
            {
                "group": one_of(None, 3),
                "num_experts": number(6, 1, 16384),
                "top_k": number(2, 1, 64),
                "hidden": number(8, 1, 65536),
                "max_tokens": number(8, 0, 2**30 - 1),
                "device": one_of(ex.device, "meta", "cuda:99", None, -1),
                "timeout": one_of(5, 0, -1, math.nan, math.inf, 10**400, None),
                "in_flight": number(1, 1, 16),
                "sms": sms,
                "on_overflow": one_of("raise", "ignore", None),
                "link": one_of(None, "rdma", 3),
                "placement": placement._replace(good=None),
            },
        ),
        # These come last, because they void the route.
        (ex.sum_replicas, {"gradients": one_of(stack, stack[1:], stack.int(), stack.to("meta"), 3)}),
        (
            ex.rebalance,
            {"placement": placement, "weights": one_of(stack, stack[1:], stack[:1].expand(local, -1, -1), 3)},
        ),
        (ex.exclude, {"ranks": one_of([], [ex.rank], [ex.size], [-1], [2**40], None, 3)}),
    ]


def bad_call(calls, random):
    """Returns the function, its good arguments, and bad values for some. A bad value may be a function that
    makes it, because making it may be what fails."""
    function, arguments = random.choice(calls)
    # Two bad sizes could agree with each other.
    names = [random.choice(list(arguments))]
    others = [
        name
        for name, argument in arguments.items()
        if not isinstance(argument.good, (torch.Tensor, ty.Groups))
    ]
    if others and random.random() < 0.3:
        names.append(random.choice(others))
    spoiled = {name: arguments[name].spoil(random) for name in names}
    return function, {name: argument.good for name, argument in arguments.items()}, spoiled
