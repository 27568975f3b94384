"""What `tokenyard bench vllm` runs inside vLLM's worker: a loader of its random weights, and a check of each layer."""

import functools
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import filelock
import torch
from torch import Tensor
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import all2all_utils
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.models import qwen3_moe
from vllm.v1.worker import workspace

from tokenyard._reference import activate
from tokenyard.bench import vllm_models
from tokenyard.bench.vllm_layer import ACTIVATIONS
from tokenyard.bench.vllm_models import Case
from tokenyard.quantized import Quantized

LOAD_FORMAT = "tokenyard_random"
_CHECKED_TOKENS = 16  # Of each batch.
_LAUNCH_CYCLES = 2_000_000


def _case(load_config: Any) -> Case:
    return Case(*load_config.model_loader_extra_config["case"])


def _layers(model: Any) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, RoutedExperts)]


def _load_experts(case: Case, layer: Any) -> None:
    suffix = "weight_scale_inv" if case.format == "fp8_block" else "weight_scale"
    for index in range(case.shape.experts):
        weights = vllm_models.expert(case, layer.layer_name, index, layer.w2_weight.device)
        for stack, weight in zip(("w13", "w2"), weights, strict=True):
            getattr(layer, f"{stack}_weight").data[index] = weight.data
            if isinstance(weight, Quantized):
                getattr(layer, f"{stack}_{suffix}").data[index] = weight.scales


class _RandomLoader(BaseModelLoader):  # type: ignore[misc]
    def download_model(self, model_config: Any) -> None:
        """There are no files."""

    def load_model(self, *args: Any, **kwargs: Any) -> Any:
        activation = ACTIVATIONS[_case(self.load_config).shape.activation.kind]
        factory = functools.partial(qwen3_moe.FusedMoEFactory, **activation)
        # Engines that share the GPU take turns, since each needs spare memory to lay its weights out.
        turn = filelock.FileLock(self.load_config.model_loader_extra_config["lock"])
        # With no exchange, vLLM sorts tokens for batched_triton only on an XPU, though it does so in plain PyTorch.
        platform = mock.Mock(wraps=all2all_utils.current_platform, is_xpu=lambda: True)
        with (
            turn,
            mock.patch.object(qwen3_moe, "FusedMoEFactory", factory),
            mock.patch.object(all2all_utils, "current_platform", platform),
        ):
            return super().load_model(*args, **kwargs)

    def load_weights(self, model: Any, model_config: Any) -> None:
        for layer in _layers(model):
            _load_experts(_case(self.load_config), layer)
        for name, parameter in model.named_parameters():
            if "norm" in name:
                parameter.data.fill_(1)
            elif "routed_experts" not in name and parameter.ndim == 2:
                deviation = 1 if "embed_tokens" in name else parameter.shape[1] ** -0.5
                parameter.data.normal_(0, deviation, generator=vllm_models.generator(name, parameter.device))


register_model_loader(LOAD_FORMAT)(_RandomLoader)


def _exact(case: Case, layer: str, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """In float64, from weights that are drawn again, and so that no back end has touched."""
    out = torch.zeros_like(x, dtype=torch.float64)
    sorted_ids, slots = ids.flatten().sort()
    used, counts = sorted_ids.unique_consecutive(return_counts=True)
    for index, own in zip(used.tolist(), slots.split(counts.tolist()), strict=True):
        if index < 0:
            continue
        gate_up, down = (
            (w.dequantize() if isinstance(w, Quantized) else w).double()
            for w in vllm_models.expert(case, layer, index, x.device)
        )
        tokens = own // ids.shape[1]
        results = activate(x[tokens].double() @ gate_up.T, case.shape.activation) @ down.T
        out.index_add_(0, tokens, weights.flatten()[own, None] * results)
    return out


def _replayed(call: Callable[..., Tensor], x: Tensor, *routing: Tensor) -> Tensor:
    """The result of a CUDA graph of `call`, which may overwrite its tokens."""
    out = call(x.clone(), *routing)
    if not out.is_cuda:
        return out
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = call(x.clone(), *routing)
    out.fill_(torch.nan)
    graph.replay()
    return out.clone()


class Extension:
    """vLLM adds these methods to its worker."""

    vllm_config: Any
    model_runner: Any
    tokenyard_events: list[tuple[int, torch.cuda.Event, torch.cuda.Event]]

    def tokenyard_kernels(self) -> list[str]:
        """The classes that run the experts."""
        return sorted({layer.quant_method.experts_cls.__name__ for layer in _layers(self.model_runner.model)})

    def tokenyard_prepare_timing(self) -> None:
        """Forcing tokens costs the host time in each step. Cores differ, so every engine gets the same one."""
        self.model_runner.sampler.trace_replay_state = None
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])

    def tokenyard_time_graphs(self) -> None:
        """Puts CUDA events around each step's graph of the layers, until `tokenyard_graph_times`."""
        manager = self.model_runner.cudagraph_manager
        replay, self.tokenyard_events = manager.run_fullgraph, []

        def timed(batch: Any) -> Any:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            # The GPU is kept busy while the host launches the graph.
            torch.cuda._sleep(_LAUNCH_CYCLES)
            start.record()
            result = replay(batch)
            end.record()
            self.tokenyard_events.append((batch.num_tokens, start, end))
            return result

        manager.run_fullgraph = timed

    def tokenyard_graph_times(self, sequences: int) -> list[float]:
        """In µs, for the steps of that many sequences."""
        del self.model_runner.cudagraph_manager.run_fullgraph
        torch.cuda.synchronize()
        return [
            1e3 * start.elapsed_time(end) for size, start, end in self.tokenyard_events if size == sequences
        ]

    @torch.inference_mode()
    def tokenyard_layer_errors(self, batches: list[int]) -> tuple[list[list[float]], list[float]]:
        """Each layer's relative error against float64, for each size of batch. All back ends get the same inputs.

        Also the last layer's errors themselves, in units of its results' root mean square.
        """
        case, errors = _case(self.vllm_config.load_config), []
        workspace.unlock_workspace()  # Marlin allocates locks for each stream, and these graphs have a new one.
        for layer in _layers(self.model_runner.model):
            device = layer.w2_weight.device
            options = {"generator": vllm_models.generator(layer.layer_name, device), "device": device}
            inputs, found = [], []
            for tokens in batches:
                x = torch.randn(tokens, case.shape.hidden, dtype=torch.bfloat16, **options)
                logits, ids = torch.randn(tokens, case.shape.experts, **options).topk(case.shape.top_k)
                ids, weights = ids.int(), logits.softmax(1)
                some = slice(None, None, max(1, tokens // _CHECKED_TOKENS))
                inputs.append((x[some].clone(), ids[some].clone(), weights[some].clone()))
                with set_forward_context(None, self.vllm_config, num_tokens=tokens):
                    found.append(_replayed(layer.forward_modular, x, weights, ids)[some])
            x, ids, weights = (torch.cat(part) for part in zip(*inputs, strict=True))
            exact = _exact(case, layer.layer_name, x, ids, weights)
            pairs = zip(found, exact.split([len(out) for out in found]), strict=True)
            errors.append([float((out - wanted).norm() / wanted.norm()) for out, wanted in pairs])
        workspace.lock_workspace()
        return errors, ((torch.cat(found) - exact) / exact.square().mean().sqrt()).flatten().tolist()
