"""One whole vLLM in a process of its own, and the requests that `tokenyard bench vllm` makes of it."""

import contextlib
import itertools
import json
import multiprocessing
import os
import random
import statistics
import time
from collections.abc import Callable, Iterable
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from tokenyard.bench.peers import Peer, environment_of
from tokenyard.bench.vllm_models import VOCABULARY, Case

PREFILL = 8192
SEQUENCES = (1, 16, 64)
STEPS = (f"prefill {PREFILL}", *(f"decode {sequences}" for sequences in SEQUENCES))
_PROMPT = 128  # The tokens that each decoding sequence starts with.
_SETTLING_STEPS, _TIMED_STEPS = 12, 48
# The sequences, and each one's tokens, in the checks. Fewer would leave the differences to chance.
_PREFILLED, _FORCED, _GREEDY = (16, 512), (64, 64), (16, 32)
UNTIMED_BATCH = 1024
_KV_CACHE_BYTES = 512 << 20
# What an engine takes beside its weights: the cache, a full batch's activations, the graphs and CUDA's context.
WORKING_BYTES = 3 << 30
# It waits for the GPU, so no graph can hold it. It is only another of vLLM's own results to compare with.
UNTIMED_BACKEND = "batched_triton"

_T = TypeVar("_T")
_requests = itertools.count()
_llm: Any = None


def _start(case: Case, peer: Peer | None, folder: Path, log: Path) -> list[str]:
    global _llm
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    os.environ.pop("VLLM_USE_TOKENYARD", None)
    os.environ.update(
        {"VLLM_USE_TOKENYARD": "1"} if peer is None else environment_of(peer, case.rows),
        VLLM_NO_USAGE_STATS="1",
        VLLM_HOST_IP="127.0.0.1",
        VLLM_DEEP_GEMM_WARMUP="skip",  # The first, untimed round compiles only the shapes that there are.
        CUDA_DEVICE_MAX_CONNECTIONS="8",  # CUDA's default.
    )
    from vllm import LLM

    backend = "auto" if peer is None else peer.backend
    in_graphs = backend != UNTIMED_BACKEND
    graphs = {
        "decode_cudagraph_capture_request_sizes": list(SEQUENCES),
        "prefill_cudagraph_capture_token_sizes": [_PROMPT],
    }
    _llm = LLM(
        str(folder / case.name),
        skip_tokenizer_init=True,
        load_format="tokenyard_random",
        model_loader_extra_config={"case": list(case), "lock": str(folder / "loading")},
        worker_extension_cls="tokenyard.bench.vllm_worker.Extension",
        kernel_config={"moe_backend": backend},
        compilation_config=graphs if in_graphs else {"cudagraph_mode": "NONE"},
        max_model_len=PREFILL + 1,
        max_num_batched_tokens=PREFILL if case.timed and in_graphs else UNTIMED_BATCH,
        max_num_seqs=max(SEQUENCES),
        enable_prefix_caching=False,
        enable_trace_replay=True,
        kv_cache_memory_bytes=_KV_CACHE_BYTES,
        gpu_memory_utilization=0.01,  # With the cache's size given, only a check of free memory reads it.
    )
    kernels: list[str] = _llm.collective_rpc("tokenyard_kernels")[0]
    if (kernels == ["Tokenyard"]) != (peer is None):
        raise RuntimeError(f"vLLM chose {kernels} for the experts.")
    return kernels


def _stop() -> None:
    """Python's own exit can take very long after vLLM's, and has nothing left to save."""
    try:
        if _llm is not None:
            _llm.llm_engine.engine_core.shutdown()
    finally:
        os._exit(0)


def _prompts(sequences: int, tokens: int, seed: int = 0) -> list[dict[str, list[int]]]:
    draw = random.Random(seed)
    return [{"prompt_token_ids": draw.choices(range(VOCABULARY), k=tokens)} for _ in range(sequences)]


def _params(**options: Any) -> Any:
    from vllm import SamplingParams

    return SamplingParams(ignore_eos=True, detokenize=False, **options)


def _arrivals(prompts: list[dict[str, list[int]]], steps: int) -> list[tuple[float, int]]:
    """The time at which the requests were made, and then when the last of them had how many tokens."""
    from vllm.sampling_params import RequestOutputKind

    engine, times = _llm.llm_engine, [(time.perf_counter(), 0)]
    for seed, prompt in enumerate(prompts, 1):
        kind = RequestOutputKind.CUMULATIVE if seed == len(prompts) else RequestOutputKind.FINAL_ONLY
        last = str(next(_requests))
        # Greedy tokens from random weights may repeat, and so use few experts.
        engine.add_request(
            last, prompt, _params(max_tokens=steps, temperature=1.0, seed=seed, output_kind=kind)
        )
    while engine.has_unfinished_requests():
        outputs = engine.step()
        times += [(time.perf_counter(), len(o.outputs[0].token_ids)) for o in outputs if o.request_id == last]
    return times


def prepare_timing() -> None:
    """It ends the forcing of tokens, and compiles what the timed requests need."""
    _llm.collective_rpc("tokenyard_prepare_timing")
    for step in STEPS:
        step_time(step, 0)


def graph_times() -> dict[str, float]:
    """In µs, the GPU's part of a decoding step, from the embedding to the last norm."""
    found = {}
    for sequences in SEQUENCES:
        _llm.collective_rpc("tokenyard_time_graphs")
        _arrivals(_prompts(sequences, _PROMPT), _TIMED_STEPS)
        steps = _llm.collective_rpc("tokenyard_graph_times", args=(sequences,))[0]
        found[f"decode {sequences}"] = statistics.median(steps)
    return found


def step_time(step: str, seed: int) -> float:
    """In µs, as a client sees it: a prompt's time to its first token, or a decoding step of that many sequences."""
    kind, size = step.split()
    if kind == "prefill":
        prefills = [_arrivals(_prompts(1, int(size), seed), 1) for _ in range(3)]
        return statistics.median(1e6 * (last[0] - first[0]) for first, last in prefills)
    # The whole batch runs from before the first timed step until after the last.
    arrivals = _arrivals(_prompts(int(size), _PROMPT, seed), _TIMED_STEPS + 2 * _SETTLING_STEPS)
    (start, first), *_, (end, last) = (a for a in arrivals if 0 <= a[1] - _SETTLING_STEPS <= _TIMED_STEPS)
    return 1e6 * (end - start) / (last - first)


def layer_errors(batches: list[int]) -> tuple[list[list[float]], list[float]]:
    errors, of_last = _llm.collective_rpc("tokenyard_layer_errors", args=(batches,))[0]
    return errors, of_last


def _logprobs(sequences: Iterable[tuple[list[int], list[Any]]]) -> list[float]:
    return [step[token].logprob for ids, steps in sequences for token, step in zip(ids, steps, strict=True)]


def _prefilled_logprobs() -> list[float]:
    outputs = _llm.generate(_prompts(*_PREFILLED), _params(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    return _logprobs((o.prompt_token_ids[1:], o.prompt_logprobs[1:]) for o in outputs)


def forced_logprobs() -> dict[str, list[float]]:
    """The log-probabilities of random tokens: of those in a prompt, and of those that decoding is made to follow."""
    prompts, forced = _prompts(*_FORCED), [p["prompt_token_ids"] for p in _prompts(*_FORCED, seed=1)]
    params = [_params(max_tokens=len(ids), logprobs=0, trace_decode_token_ids=ids) for ids in forced]
    decoded = [o.outputs[0].logprobs for o in _llm.generate(prompts, params, use_tqdm=False)]
    return {"prefill": _prefilled_logprobs(), "decode": _logprobs(zip(forced, decoded, strict=True))}


def greedy() -> list[list[list[tuple[int, float]]]]:
    """For each sequence and step, the chosen token and then the other likeliest, with their log-probabilities."""
    params = _params(max_tokens=_GREEDY[1], temperature=0, logprobs=5)
    results = _llm.generate(_prompts(*_GREEDY), params, use_tqdm=False)
    return [
        [[(token, p.logprob) for token, p in step.items()] for step in o.outputs[0].logprobs] for o in results
    ]


class Engine:
    """It starts in the background. `peer` is None for tokenyard."""

    def __init__(self, case: Case, name: str, peer: Peer | None, folder: Path, log: Path) -> None:
        self.case, self.name, self.log = case, name, log
        self.in_graphs = peer is None or peer.backend != UNTIMED_BACKEND
        config = folder / case.name / "config.json"
        if peer is None or not config.exists():  # tokenyard's engine is the first of its case.
            config.parent.mkdir(parents=True, exist_ok=True)
            config.write_text(json.dumps(case.config()))
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.kernels = self.call(_start, case, peer, folder, log)

    def call(self, function: Callable[..., _T], *args: Any) -> Future[_T]:
        """Runs one of this module's functions in the engine's process."""
        return self._process.submit(function, *args)

    @staticmethod
    def close(engines: "list[Engine]") -> None:
        for engine in engines:
            with contextlib.suppress(BrokenExecutor):
                engine.call(_stop)
        for engine in engines:
            engine._process.shutdown()
