"""A whole engine that decodes in CUDA graphs, whose check for NaN is then a part of the graph."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch
from vllm import LLM, SamplingParams
from vllm.v1.worker.gpu.sample import sampler

from tokenyard.bench.vllm_models import Case

pytestmark = [pytest.mark.gpu, pytest.mark.alone]

SMALL = {"hidden_size": 2304, "moe_intermediate_size": 128, "num_experts": 8, "vocab_size": 512}
GOOD, BAD = 1, 2


def decoding_with_a_bad_token(folder):
    llm = LLM(
        folder,
        skip_tokenizer_init=True,
        load_format="dummy",
        compilation_config={
            "mode": 0,
            "cudagraph_mode": "FULL_DECODE_ONLY",
            "decode_cudagraph_capture_request_sizes": [4],
        },
        kernel_config={"enable_jit_warmup": False},
        max_model_len=64,
        max_num_seqs=4,
        kv_cache_memory_bytes=1 << 24,
        gpu_memory_utilization=0.01,
    )
    (runner,) = llm.collective_rpc(lambda worker: worker.model_runner)
    runner.model.model.embed_tokens.weight.data[BAD, -1] = torch.inf

    def generate(token):
        params = SamplingParams(max_tokens=5, allowed_token_ids=[token], ignore_eos=True, detokenize=False)
        (result,) = llm.generate({"prompt_token_ids": [GOOD, GOOD]}, params, use_tqdm=False)
        return list(result.outputs[0].token_ids)

    with mock.patch.object(sampler, "get_num_nans", wraps=sampler.get_num_nans) as own_check:
        runner.input_buffers.input_ids.fill_(BAD)
        assert generate(GOOD) == [GOOD] * 5
    assert runner.cudagraph_manager.hidden_states[:4].isnan().any(), "the padding was to be NaN"
    assert own_check.call_count == 1, "only the prefill needs vLLM's own check"
    with pytest.raises(RuntimeError, match="hidden states are NaN"):
        generate(BAD)


def test_nan_in_a_graph_is_an_error_unless_it_is_padding(device, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    (tmp_path / "config.json").write_text(json.dumps(Case("qwen3-30b", "bf16", 2).config() | SMALL))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        outcome = process.submit(decoding_with_a_bad_token, str(tmp_path))
    outcome.result()
