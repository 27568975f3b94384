"""The pipelined layer over a real link: 4 ranks that are streams of one GPU, with their windows in host memory."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from unittest import mock

import torch

import tokenyard as ty
from tokenyard.bench.gemm_inputs import random_experts
from tokenyard.bench.ranks import SHARED_GPU, Case, Rank, Ranks, Step
from tokenyard.bench.results import Results, Row, print_table
from tokenyard.models import Model

_RANKS = 4
_ROUNDS = 15
_LINK_SHARES = (0.3, 0.5)  # Of the steps' sum, in the shapes that count.
_TARGET = 1.15
_WAYS = {"in_a_row_us": {"TOKENYARD_WAVES": "1"}, "us": {}}


class Shape(NamedTuple):
    model: Model
    tokens: int
    format: str | None = None


# The link is slow, so the experts are wide.
SHAPES = (
    Shape(Model(128, 8, 2048, 8192), 2048),
    Shape(Model(128, 8, 2048, 14336), 2048),
    Shape(Model(128, 8, 2048, 14336), 4096, "fp8_block"),
)

# Qwen3-30B's experts, of which each rank has 8.
_DECODING = Shape(Model(32, 8, 2048, 768), 8, "fp8_block")

_TRAINING = Shape(Model(32, 8, 2048, 14336), 2048)


class Layers:
    """Every rank's layer, and its steps."""

    def __init__(self, shape: Shape, windows: str = "host", training: bool = False) -> None:
        model = shape.model
        weights = (random_experts(model, _RANKS) for _ in range(_RANKS))
        self.weights = [[ty.quantize(w, shape.format) if shape.format else w for w in own] for own in weights]
        self.format = "fp8" if shape.format else None
        with mock.patch.dict(os.environ, TOKENYARD_WINDOWS=windows):
            self.ranks = Ranks(
                Case(shape.tokens, model.hidden, model.experts, model.top_k, _RANKS), training=training
            )
        self.outs: dict[tuple[str, int], torch.Tensor] = {}

    @torch.no_grad()
    def layer(self, name: str, environment: Mapping[str, str], rank: Rank) -> None:
        gate_up, down = self.weights[rank.exchange.rank]
        with mock.patch.dict(os.environ, environment):
            self.outs[name, rank.exchange.rank] = ty.moe(
                rank.x, rank.ids, rank.weights, gate_up, down, exchange=rank.exchange, capacity=rank.capacity
            )

    def training_step(self, name: str, environment: Mapping[str, str], rank: Rank) -> None:
        """It keeps the gradient of the tokens, and a row of each expert's first."""
        plain: list[Any] = [rank.x, *self.weights[rank.exchange.rank]]
        x, gate_up, down = (tensor.detach().requires_grad_() for tensor in plain)
        with mock.patch.dict(os.environ, environment):
            out = ty.moe(
                x, rank.ids, rank.weights, gate_up, down, exchange=rank.exchange, capacity=rank.capacity
            )
            of_x, of_gate_up, _ = torch.autograd.grad(out, (x, gate_up, down), rank.x)
        self.outs[name, rank.exchange.rank] = torch.cat([of_x, of_gate_up[:, 0]])

    def link(self, rank: Rank) -> None:
        rank.got_quantized = rank.dispatch(rank.x, self.format)
        rank.out = rank.exchange.combine(rank.got.rows, rank.got_quantized.route, weights=rank.got.weights)

    def experts(self, rank: Rank) -> None:
        gate_up, down = self.weights[rank.exchange.rank]
        ty.experts(rank.got_quantized.rows, gate_up, down, rank.got_quantized.route.groups)

    def time(
        self, layer: Callable[[str, Mapping[str, str], Rank], None], others: dict[str, Step], calls: int
    ) -> dict[str, float]:
        """Times `layer` with its steps in a row and as the default has them, beside the other steps."""
        steps = others | {name: functools.partial(layer, name, values) for name, values in _WAYS.items()}
        times = self.ranks.time(steps, calls=calls, rounds=_ROUNDS)
        for rank in self.ranks.all:
            rank.exchange.check()
        for (name, index), out in self.outs.items():
            if not torch.equal(out, self.outs["in_a_row_us", index]):
                raise SystemExit(f"The layer for {name} differs from its steps in a row.")
        self.outs.clear()
        return times


def _row(shape: Shape) -> Row:
    layers = Layers(shape)
    alone: dict[str, Step] = {"link_us": layers.link, "experts_us": layers.experts}
    times = layers.time(layers.layer, alone, layers.ranks.case.calls)
    layers.ranks.close()
    link, experts = times["link_us"], times["experts_us"]
    about = {"format": shape.format or "bf16", "inner": shape.model.inner, "tokens": shape.tokens}
    ratios = {"link_share": link / (link + experts), "over_the_longer": times["us"] / max(link, experts)}
    return {"section": "pipeline", **about, **times, **ratios}


def _training_row(shape: Shape) -> Row:
    layers = Layers(shape, training=True)
    times = layers.time(layers.training_step, {}, 1)
    layers.ranks.close()
    about = {"section": "training", "inner": shape.model.inner, "tokens": shape.tokens}
    return about | times | {"speedup": times["in_a_row_us"] / times["us"]}


def measure(results: Results) -> None:
    print(SHARED_GPU)
    rows = [_row(shape) for shape in SHAPES]
    results.times += rows
    print_table("The layer on 4 ranks, over windows in host memory. Top-8 of 128 experts, hidden 2048.", rows)
    decoding = _row(_DECODING) | {"section": "decoding"}
    results.times.append(decoding)
    print_table("Decoding with 32 experts, where weights load while the tokens travel.", [decoding])
    training = _training_row(_TRAINING)
    results.times.append(training)
    print_table("A training step with 32 experts, whose backward pass overlaps two transfers.", [training])
    counted = [row for row in rows if _LINK_SHARES[0] <= row["link_share"] <= _LINK_SHARES[1]]
    results.judge("shapes in which the link is 30 to 50% of the steps", len(counted), at_least=1)
    for row in counted:
        what = f"link {row['link_share']:.0%}: × the longer of the link and the experts"
        results.judge(what, row["over_the_longer"], at_most=_TARGET)
