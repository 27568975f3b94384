"""DeepSeek-V3's choice of experts from its logits, beside the same steps in PyTorch."""

from typing import Any

import torch
from torch import Tensor

import tokenyard as ty
from tokenyard.bench.measure import require_close, time_on_gpu
from tokenyard.bench.results import Results, Row, print_table
from tokenyard.models import MODELS

_MODEL = MODELS["deepseek-v3"]
_GROUPS, _TOP_GROUPS, _SCALE = 8, 4, 2.5


def _ours(logits: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    options: dict[str, Any] = {"groups": _GROUPS, "top_groups": _TOP_GROUPS, "scale": _SCALE}
    return ty.route(logits, _MODEL.top_k, scoring="sigmoid", bias=bias, renormalize=True, **options)


def _plain(logits: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    scores = logits.sigmoid()
    biased = (scores + bias).unflatten(1, (_GROUPS, -1))
    worst = biased.topk(2).values.sum(2).topk(_GROUPS - _TOP_GROUPS, largest=False, sorted=False).indices
    biased.scatter_(1, worst[:, :, None].expand(-1, -1, biased.shape[2]), -torch.inf)
    ids = biased.flatten(1).topk(_MODEL.top_k, sorted=False).indices
    weights = scores.gather(1, ids)
    return ids, weights * (_SCALE / weights.sum(1, keepdim=True))


def _time(tokens: int) -> Row:
    # Seeded, because rounding may break a near tie either way.
    rng = torch.Generator().manual_seed(0)
    logits = torch.randn(tokens, _MODEL.experts, generator=rng).cuda()
    bias = 0.1 * torch.randn(_MODEL.experts, generator=rng).cuda()
    found, exact = (
        weights.new_zeros(logits.shape).scatter_(1, ids.long(), weights)
        for ids, weights in (_ours(logits, bias), _plain(logits.double(), bias))
    )
    require_close("The router", found, exact, 1e-5)
    times = time_on_gpu({"us": lambda: _ours(logits, bias), "peer_us": lambda: _plain(logits, bias)})
    return {"section": "router", "tokens": tokens, **times}


def measure(results: Results) -> None:
    results.times += map(_time, (1, 128, 4096))
    print_table("DeepSeek-V3's router in float32, beside PyTorch.", results.section("router"))
