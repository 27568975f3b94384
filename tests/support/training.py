"""A layer's inputs on several ranks, and the gradients that plain PyTorch gives them in float64."""

import torch

import tokenyard as ty
from support.plain import TOLERANCE, random_batch, random_weight
from support.ranks import on_exchanges
from tokenyard import _reference

SWIGLU = ty.Activation("swiglu")
OF_TOKENS = ("x", "topk_weights")


def assert_gradient_close(found, expected, tolerance=None, name=""):
    assert found.shape == expected.shape, name
    assert _reference.worst_gradient_error(found, expected) < (tolerance or 2 * TOLERANCE[found.dtype]), name


def whole_layer(ex, x, ids, topk_weights, gate_up, down, **options):
    return ty.moe(x, ids, topk_weights, gate_up, down, exchange=ex, **options)


def weighed_in_combine(ex, x, ids, topk_weights, gate_up, down, **options):
    got = ex.dispatch(x, ids, topk_weights, align=8)
    y = ty.experts(got.rows, gate_up, down, got.route.groups, **options)
    return ex.combine(y, got.route, weights=got.weights)


def weighed_in_experts(ex, x, ids, topk_weights, gate_up, down, **options):
    got = ex.dispatch(x, ids, topk_weights)
    y = ty.experts(got.rows, gate_up, down, got.route.groups, weights=got.weights, **options)
    return ex.combine(y, got.route)


def in_halves(ex, x, ids, topk_weights, gate_up, down, **options):
    got = ex.start_dispatch(x, ids, topk_weights).finish()
    y = ty.experts(got.rows, gate_up, down, got.route.groups, **options)
    return ex.start_combine(y, got.route, weights=got.weights).finish()


WAYS = (whole_layer, weighed_in_combine, weighed_in_experts, in_halves)


class Case:
    """Rank `r` has `tokens[r]` tokens. `values` has every differentiable input, for all ranks together."""

    def __init__(
        self,
        tokens,
        experts,
        device,
        dtype=torch.bfloat16,
        hidden=136,
        inner=72,
        top_k=2,
        activation=SWIGLU,
        biases=False,
    ):
        self.tokens, self.device, self.activation = tokens, device, activation
        self.sizes = {"num_experts": experts, "top_k": top_k, "hidden": hidden, "max_tokens": max(tokens)}
        x, ids, weights = random_batch(sum(tokens), experts, top_k, hidden, device, dtype)
        self.ids = ids.masked_fill(torch.rand_like(weights) < 0.1, -1)
        self.grad = torch.randn_like(x)
        width = inner * (2 if activation.gated else 1)
        self.values = {
            "x": x,
            "topk_weights": weights,
            "gate_up": random_weight(experts, width, hidden, device, dtype),
            "down": random_weight(experts, hidden, inner, device, dtype),
        }
        if biases:
            self.values["gate_up_bias"] = torch.randn(experts, width, device=device).to(dtype)
            self.values["down_bias"] = torch.randn(experts, hidden, device=device)

    def share(self, name, tensor, rank):
        return (
            tensor.split(self.tokens)[rank]
            if name in OF_TOKENS
            else tensor.tensor_split(len(self.tokens))[rank]
        )

    def leaves(self, rank, frozen=()):
        return {
            name: self.share(name, tensor, rank).clone().requires_grad_(name not in frozen)
            for name, tensor in self.values.items()
        }

    def step(self, layer, ex, leaves):
        """Returns the result, and the gradients by name."""
        rank = ex.rank if ex else 0
        out = layer(ex, ids=self.share("x", self.ids, rank), activation=self.activation, **leaves)
        out.backward(self.share("x", self.grad, rank).to(out.dtype))
        return {
            "out": out.detach(),
            **{name: leaf.grad for name, leaf in leaves.items() if leaf.requires_grad},
        }

    def on_ranks(self, layer, frozen=None, own_streams=False, **options):
        """`frozen` has the names that need no gradient, by rank."""
        leaves = [self.leaves(rank, (frozen or {}).get(rank, ())) for rank in range(len(self.tokens))]
        return on_exchanges(
            len(leaves),
            self.device,
            lambda ex: self.step(layer, ex, leaves[ex.rank]),
            own_streams,
            **self.sizes,
            **options,
        )

    def exact(self):
        leaves = {name: tensor.double().requires_grad_() for name, tensor in self.values.items()}
        x, weights, gate_up, down, *_ = leaves.values()
        biases = {name: leaf for name, leaf in leaves.items() if "bias" in name}
        out = _reference.moe(x, self.ids, weights, gate_up, down, activation=self.activation, **biases)
        if out.requires_grad:
            out.backward(self.grad.double())
        zeros = torch.zeros_like
        return {
            "out": out.detach(),
            **{name: zeros(v) if v.grad is None else v.grad for name, v in leaves.items()},
        }

    def assert_right(self, found_by_rank, tolerance=None):
        exact, tolerance = self.exact(), tolerance or 2 * TOLERANCE[self.values["x"].dtype]
        for rank, found in enumerate(found_by_rank):
            for name, tensor in found.items():
                expected = self.share("x" if name == "out" else name, exact[name], rank)
                assert_gradient_close(tensor.to(self.device), expected, tolerance, f"{name} of rank {rank}")
