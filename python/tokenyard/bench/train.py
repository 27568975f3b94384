"""`tokenyard bench train`: the layer forward and backward, and the GEMMs that only training has.

The layer runs beside transformers' `grouped_mm` and SonicMoE, if they are installed. Every result is checked row by
row against plain PyTorch.
"""

import functools
import importlib.util
import statistics
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

import tokenyard as ty
from tokenyard._reference import worst_gradient_error
from tokenyard.bench import qwen3_layers
from tokenyard.bench.gemm_inputs import MEAN_ROWS, Batch, random_experts
from tokenyard.bench.measure import Work, require_close, time_on_gpu
from tokenyard.bench.qwen3_layers import Inputs, Layer
from tokenyard.bench.results import Results, Row, print_table
from tokenyard.models import MODELS, Model

_GEMM_ERROR, _LAYER_ERROR, _FP8_LAYER_ERROR = 2**-8, 0.03, 0.2


class _Case(NamedTuple):
    name: str
    model: Model
    tokens: int
    fp8_target: float | None = None  # Times as fast as BF16, with the weights quantised in each call.


_CASES = (
    _Case("Qwen3-30B", MODELS["qwen3-30b"], 4096),
    _Case("Qwen3-30B", MODELS["qwen3-30b"], 16384, 1.1),
    # One rank's experts at 8 ranks, with 1024 rows each.
    _Case("DeepSeek-V3 share", MODELS["deepseek-v3"]._replace(experts=32), 4096, 1.25),
)


def _saved_mib(layer: Layer) -> float:
    """What a forward pass leaves allocated, beside its result."""
    before = torch.cuda.memory_allocated()
    out = layer.forward()
    return (torch.cuda.memory_allocated() - before - out.nbytes) / 2**20


def _check(name: str, gradients: Iterable[Tensor], exact: Iterable[Tensor]) -> None:
    limit = _FP8_LAYER_ERROR if "FP8" in name else _LAYER_ERROR
    for found, expected in zip(gradients, exact, strict=True):
        require_close(f"A gradient of {name}", found, expected, limit, worst_gradient_error)


def _layers(case: _Case) -> Iterable[Row]:
    inputs = Inputs(case.tokens, case.model)
    layers = {"tokenyard": qwen3_layers.ours(inputs), "tokenyard, FP8": qwen3_layers.ours(inputs, "fp8")}
    if case.model == qwen3_layers.MODEL and importlib.util.find_spec("transformers") is not None:
        layers["transformers"] = qwen3_layers.transformers(inputs)
    if importlib.util.find_spec("sonicmoe") is not None:
        layers["SonicMoE"] = qwen3_layers.sonic_moe(inputs)
        layers["SonicMoE, own router"] = qwen3_layers.sonic_moe(inputs, own_router=True)
    exact = inputs.exact_gradients()
    for name, layer in layers.items():
        if layer.as_ours is not None:
            _check(name, layer.as_ours(layer.step()), exact)
    del exact
    times = time_on_gpu({name: layer.step for name, layer in layers.items()})
    for name, layer in layers.items():
        row = {"section": "layer", "model": case.name, "tokens": case.tokens, "name": name}
        yield row | {"us": times[name], "saved_mib": _saved_mib(layer)}


def _gradients(batch: Batch, w: Tensor) -> dict[str, float]:
    grad = torch.randn(len(batch.rows), w.shape[1], dtype=w.dtype, device=w.device)
    of_weights = functools.partial(ty.grouped_gemm_wgrad, grad, batch.rows, batch.groups)
    of_inputs = functools.partial(ty.grouped_gemm, grad, w.mT, batch.groups)
    works: dict[str, Work] = {
        "weights_us": of_weights,
        "torch_weights_us": lambda: torch._grouped_mm(grad.T, batch.rows, batch.ends),
        "inputs_us": of_inputs,
        "torch_inputs_us": lambda: torch._grouped_mm(grad, w, batch.ends),
    }
    for found, span in zip(of_weights(), batch.spans(), strict=True):
        exact = grad[span].double().T @ batch.rows[span].double()
        require_close("The weight gradient", found, exact, _GEMM_ERROR, worst_gradient_error)
    require_close(
        "The input gradient", of_inputs(), batch.exact(grad, w.mT), _GEMM_ERROR, worst_gradient_error
    )
    return time_on_gpu(works)


def _gradient_gemms(model: str) -> Iterable[Row]:
    for w in random_experts(MODELS[model]):
        groups, n, k = w.shape
        for mean in MEAN_ROWS[model]:
            case = {"section": "gradients", "model": model, "rows": mean, "n": n, "k": k}
            yield case | _gradients(Batch(groups, mean, k), w)


def _report_gradients(results: Results) -> None:
    gradients = [dict(row) for row in results.section("gradients")]
    for kind in ("weights", "inputs"):
        for row in gradients:
            row[f"{kind}_speedup"] = row[f"torch_{kind}_us"] / row[f"{kind}_us"]
        mean = statistics.geometric_mean(row[f"{kind}_speedup"] for row in gradients)
        results.judge(f"gradient of the {kind}, mean: × torch._grouped_mm", mean, at_least=1.1)
    print_table("The gradients of a grouped GEMM, beside torch._grouped_mm.", gradients)


def _judge_layer(results: Results, case: _Case, rows: dict[str, Row]) -> None:
    ours, where = rows["tokenyard"], f"{case.name}, {case.tokens} tokens"
    judge = functools.partial(results.judge, where=where)
    if case.fp8_target:
        judge("FP8: × BF16", ours["us"] / rows["tokenyard, FP8"]["us"], at_least=case.fp8_target)
    if theirs := rows.get("transformers"):
        judge("× transformers", theirs["us"] / ours["us"], at_least=2.2)
        judge(
            "% less memory saved for backward",
            100 * (1 - ours["saved_mib"] / theirs["saved_mib"]),
            at_least=70,
        )
    if sonic := [row for name, row in rows.items() if name.startswith("SonicMoE")]:
        judge("× SonicMoE", min(row["us"] for row in sonic) / ours["us"], at_least=1.1)
        least = min(row["saved_mib"] for row in sonic)
        judge("memory saved for backward, over SonicMoE's", ours["saved_mib"] / least, at_most=1)


def _report_layers(results: Results) -> None:
    layers = results.section("layer")
    print_table("The layer, forward and backward.", layers)
    for case in _CASES:
        own = (row for row in layers if (row["model"], row["tokens"]) == (case.name, case.tokens))
        _judge_layer(results, case, {row["name"]: row for row in own})
    for baseline in ("transformers", "SonicMoE"):
        if all(row["name"] != baseline for row in layers):
            print(f"\n{baseline} is not installed, so the targets against it were not checked.")


def measure(results: Results) -> None:
    for case in _CASES:
        results.times += _layers(case)
    for model in MEAN_ROWS:
        results.times += _gradient_gemms(model)
    _report_gradients(results)
    _report_layers(results)
