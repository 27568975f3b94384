"""The cells of the table of whole layers on one GPU, and the least time that each could take.

A *line* of the table is a model with a format for its weights and one for the rows that enter its GEMMs. A *cell* is a
line with a batch: a number of tokens, and a routing.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tokenyard.bench.peers import PEERS
from tokenyard.models import MODELS, Model


def _share(name: str) -> Model:
    """One of 8 ranks' experts, with all the slots of each token among them."""
    return MODELS[name]._replace(experts=MODELS[name].experts // 8)


LAYERS = {
    "qwen3-30b": MODELS["qwen3-30b"],
    "deepseek-v3-share": _share("deepseek-v3"),
    "gpt-oss-120b": MODELS["gpt-oss-120b"],
    "kimi-k3-share": _share("kimi-k3"),
}


class Line(NamedTuple):
    model: str
    weights: str
    rows: str


class Batch(NamedTuple):
    routing: str
    tokens: int


# The main table is these lines and tokens with uniform routing: 35 cells.
MAIN_LINES = (
    Line("qwen3-30b", "bf16", "bf16"),
    Line("qwen3-30b", "fp8_block", "fp8"),
    Line("deepseek-v3-share", "fp8_block", "fp8"),
    Line("deepseek-v3-share", "mxfp4", "bf16"),
    Line("deepseek-v3-share", "mxfp4", "fp8_row"),
    Line("gpt-oss-120b", "mxfp4", "bf16"),
    Line("gpt-oss-120b", "mxfp4", "fp8_row"),
)
MAIN_TOKENS = (1, 16, 128, 1024, 8192)

# The other cells show whether the kernels are fast beyond those.
LINES = (
    *MAIN_LINES,
    Line("deepseek-v3-share", "fp8_row", "fp8_row"),
    Line("deepseek-v3-share", "int4_g32", "bf16"),
    Line("deepseek-v3-share", "int4_g128_zp", "bf16"),
    Line("deepseek-v3-share", "int4_g128", "fp8_row"),
    Line("kimi-k3-share", "mxfp4", "bf16"),
    Line("kimi-k3-share", "mxfp4", "fp8_row"),
    Line("deepseek-v3-share", "mxfp4", "fp8"),
    Line("deepseek-v3-share", "int4_g64", "bf16"),
    Line("deepseek-v3-share", "nvfp4", "bf16"),
    Line("deepseek-v3-share", "mxfp8", "fp8"),
    Line("deepseek-v3-share", "fp8", "fp8"),
)
TOKENS = (1, 4, 16, 64, 128, 512, 1024, 8192)
ROUTINGS = ("uniform", "zipf")
FORMATS = tuple(dict.fromkeys(line.weights for line in LINES))


@dataclass(frozen=True)
class Selection:
    """A part of the table. `formats` are the weights'."""

    models: Sequence[str] = tuple(LAYERS)
    formats: Sequence[str] = FORMATS
    tokens: Sequence[int] = TOKENS
    routings: Sequence[str] = ROUTINGS
    peers: Sequence[str] = tuple(PEERS)

    def __post_init__(self) -> None:
        if not self.lines:
            there = dict.fromkeys(line.weights for line in LINES if line.model in self.models)
            raise ValueError(
                f"the table has no {' or '.join(self.formats)} weights for {' or '.join(self.models)}. "
                f"Choose from {', '.join(there)}, or other models."
            )

    @property
    def lines(self) -> list[Line]:
        return [line for line in LINES if line.model in self.models and line.weights in self.formats]

    @property
    def batches(self) -> list[Batch]:
        routings = [routing for routing in ROUTINGS if routing in self.routings]
        return [Batch(routing, tokens) for routing in routings for tokens in sorted(set(self.tokens))]


def route(model: Model, batch: Batch) -> tuple[Tensor, Tensor]:
    """Each token's distinct experts and their weights, on the CPU. They are the same in every run.

    A token draws its experts one after another. With Zipf routing, the n-th most popular has 1/n of the first's chance.
    """
    rng = torch.Generator().manual_seed(batch.tokens)
    ranks = 1.0 + torch.randperm(model.experts, generator=rng)
    chances = 1 / ranks if batch.routing == "zipf" else torch.ones(model.experts)
    ids = torch.multinomial(chances.expand(batch.tokens, -1), model.top_k, generator=rng)
    return ids.int(), torch.randn(ids.shape, generator=rng).softmax(-1)


# Measured on an H100 80GB HBM3.
_BYTES_A_US = 3.1e6
_BF16_FLOP_A_US, _FP8_FLOP_A_US = 790e6, 1452e6
_EMPTY_GRAPH_US = 3.2


def limit_us(line: Line, ids: Tensor, expert_bytes: float) -> float:
    """On an H100: the longer of reading the experts that `ids` names and multiplying, plus an empty graph."""
    model = LAYERS[line.model]
    reading = len(ids.unique()) * expert_bytes / _BYTES_A_US
    flop = 2 * ids.numel() * model.hidden * (model.gate_up_rows + model.inner)
    multiplying = flop / (_BF16_FLOP_A_US if line.rows == "bf16" else _FP8_FLOP_A_US)
    return max(reading, multiplying) + _EMPTY_GRAPH_US
