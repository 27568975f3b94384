"""Turns on vLLM's check for NaN, and moves it into the CUDA graphs of decoding steps, which spares the host.

vLLM's own check launches a kernel on the logits and copies its counts back, in each step. Here a graph's last kernel
reads the hidden states instead, and sets a flag in pinned memory. Steps that run no such graph keep vLLM's check.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import CUDAGraphMode
from vllm.triton_utils import tl, triton
from vllm.utils.platform_utils import is_uva_available
from vllm.v1.worker.gpu.async_utils import AsyncOutput

from tokenyard.integrations.vllm import VLLM

_GPU = "vllm.v1.worker.gpu"
_HOOKS = {
    f"{_GPU}.buffer_utils:UvaBuffer": ["size", "dtype"],
    f"{_GPU}.cudagraph_utils:BatchExecutionDescriptor": ["num_tokens", "uniform_token_count"],
    f"{_GPU}.cudagraph_utils:CudaGraphManager.capture": ["create_forward_fn"],
    f"{_GPU}.cudagraph_utils:ModelCudaGraphManager.run_fullgraph": ["desc"],
    f"{_GPU}.model_runner:GPUModelRunner.capture_model": [],
    f"{_GPU}.model_runner:GPUModelRunner.sample": ["hidden_states"],
    f"{_GPU}_worker:Worker.compile_or_warm_up_model": [],
    "vllm.envs:VLLM_MOE_SKIP_PADDING": [],
}
_RAISE, _COUNT = "VLLM_RAISE_ON_LOGIT_NANS", "VLLM_COMPUTE_NANS_IN_LOGITS"
_BLOCK = 2048


@triton.jit  # type: ignore[untyped-decorator]
def _flag_non_finite(
    values: tl.tensor, width: tl.tensor, is_padding: tl.tensor, flag: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    found = tl.load(values + row.to(tl.int64) * width + columns, mask=columns < width, other=0)
    is_finite = tl.min((tl.abs(found.to(tl.float32)) < float("inf")).to(tl.int32))
    # Attention leaves rows of padding unwritten.
    tl.store(flag, 1, mask=(is_finite == 0) & (tl.load(is_padding + row) == 0))


@functools.cache
def _flag() -> Any:
    from vllm.v1.worker.gpu.buffer_utils import UvaBuffer

    return UvaBuffer(1, torch.int32)


class _Check:
    """That of one model's graphs."""

    def __init__(self, is_padding: Tensor) -> None:
        self.is_padding, self.flag = is_padding, _flag().uva()
        self.checked: Tensor | None = None  # The last result of a graph that has it.

    def launch(self, hidden: Tensor) -> None:
        rows = hidden.flatten(1)
        grid = len(rows), -(-rows.shape[1] // _BLOCK)
        _flag_non_finite[grid](rows, rows.shape[1], self.is_padding, self.flag, _BLOCK)


def _check_of(manager: Any) -> _Check | None:
    """A draft model's graphs have none."""
    return getattr(manager, "tokenyard_check", None)


def _capture_model(original: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
    # Only a pipeline's last stage has a sampler. Context parallelism marks its padding elsewhere.
    is_wanted = getattr(runner.sampler, "compute_nans", False) and runner.pcp_manager is None
    if is_wanted and _check_of(runner.cudagraph_manager) is None:
        runner.cudagraph_manager.tokenyard_check = _Check(runner.input_buffers.is_padding)
    return original(runner, *args, **kwargs)


def _capture(
    original: Callable[..., None],
    manager: Any,
    create_forward_fn: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> None:
    def create_checked(batch: Any) -> Any:
        check, forward = _check_of(manager), create_forward_fn(batch)
        # In other batches no token comes from most rows, and some models leave those unwritten.
        if check is None or batch.uniform_token_count is None or batch.cg_mode != CUDAGraphMode.FULL:
            return forward

        def checked(mode: Any) -> None:
            forward(mode)
            check.launch(manager.hidden_states[: batch.num_tokens])

        return checked

    original(manager, create_checked, *args, **kwargs)


def _warm_up(original: Callable[..., Any], worker: Any, *args: Any, **kwargs: Any) -> Any:
    """Its steps give no tokens, and may run on weights that are yet to be loaded."""
    result = original(worker, *args, **kwargs)
    torch.accelerator.synchronize()
    _flag().np[0] = 0
    return result


def _run_graph(original: Callable[..., Any], manager: Any, desc: Any) -> Any:
    result, check = original(manager, desc), _check_of(manager)
    if check and desc.uniform_token_count is not None:
        check.checked = result[0] if isinstance(result, tuple) else result
    return result


def _sample(
    original: Callable[..., Any], runner: Any, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Any:
    check = _check_of(runner.cudagraph_manager)
    if check is None or hidden_states is not check.checked:
        return original(runner, hidden_states, *args, **kwargs)
    runner.sampler.compute_nans = False
    try:
        return original(runner, hidden_states, *args, **kwargs)
    finally:
        runner.sampler.compute_nans = True


def _get_output(original: Callable[..., Any], output: Any) -> Any:
    result = original(output)
    if _flag().np[0]:
        raise RuntimeError(
            "A decoding step's hidden states are NaN or infinite, so its tokens are not valid."
        )
    return result


def raise_by_default() -> None:
    """Otherwise vLLM samples tokens from NaN. The environment stays as the user set it, for `_may_move`."""
    if _RAISE not in os.environ:
        envs.environment_variables.update(dict.fromkeys((_RAISE, _COUNT), lambda: True))


def _may_move() -> bool:
    """A user who sets either variable gets just what vLLM does with it."""
    # vLLM marks the rows of padding only if experts are to skip them.
    return bool(not {_RAISE, _COUNT} & os.environ.keys() and envs.VLLM_MOE_SKIP_PADDING)


@functools.cache
def install() -> None:
    """Only a GPU's worker calls it. Other processes have no use for these modules, which take long to import."""
    VLLM.require(_HOOKS)
    if not (_may_move() and is_uva_available()):
        return
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager, ModelCudaGraphManager
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm.v1.worker.gpu_worker import Worker

    VLLM.wrap(GPUModelRunner, "capture_model", _capture_model)
    VLLM.wrap(CudaGraphManager, "capture", _capture)
    VLLM.wrap(Worker, "compile_or_warm_up_model", _warm_up)
    VLLM.wrap(ModelCudaGraphManager, "run_fullgraph", _run_graph)
    VLLM.wrap(GPUModelRunner, "sample", _sample)
    VLLM.wrap(AsyncOutput, "get_output", _get_output)
