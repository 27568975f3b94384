"""The whole of `sglang serve` with a small random Qwen3, against transformers in float32."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import requests
import torch
from checkpoints import DEVICE, KINDS
from safetensors.torch import load_file, save_file
from sglang_layers import qwen3_config
from transformers import Qwen3MoeForCausalLM

ALL_TO_ALL = "--tp-size 2 --attn-dp-size 2 --moe-a2a-backend deepep"
NAN_TOKEN = 255


@pytest.fixture
def model(request, tmp_path):
    """A checkpoint's folder, and the model that it stands for. The parameter is the kind of its experts."""
    kind, folder = KINDS[getattr(request, "param", "bf16")], tmp_path / "qwen3"
    # With top-k as large as it can be, no near tie between experts can send a token another way.
    config = qwen3_config(vocab_size=256, num_experts_per_tok=4, initializer_range=0.1)
    Qwen3MoeForCausalLM(config).bfloat16().save_pretrained(folder)
    values = load_file(folder / "model.safetensors")
    values["model.embed_tokens.weight"][NAN_TOKEN] = torch.nan
    stored = {name: tensor for name, tensor in values.items() if ".experts." not in name}
    for name in sorted(values.keys() - stored.keys()):
        parts, values[name] = kind.write(*values[name].shape)
        stored |= {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
    reference = Qwen3MoeForCausalLM.from_pretrained(
        None, config=config, state_dict=values, dtype=torch.float32
    )
    save_file(stored, folder / "model.safetensors")
    if kind.config:
        settings = json.loads((folder / "config.json").read_text())
        settings["quantization_config"] = kind.config | {
            "ignore": ["lm_head", "re:.*self_attn", "re:.*gate$"]
        }
        (folder / "config.json").write_text(json.dumps(settings))
    return folder, reference


class Server:
    def __init__(self, folder, options, log):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        command = (
            f"serve --host 127.0.0.1 --port {self.port} --device {DEVICE} --skip-tokenizer-init {options}"
        )
        command += " --max-total-tokens 1024 --context-length 128"
        command += " --attention-backend torch_native" if DEVICE == "cpu" else ""
        paths = os.pathsep.join([str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])])
        settings = {"PYTHONPATH": paths, "SGLANG_CPU_OMP_THREADS_BIND": "0|0", "TOKENYARD_TIMEOUT": "20"}
        program = [Path(sys.executable).with_name("sglang"), *command.split(), "--model-path", folder]
        self.log = log
        with log.open("w") as out:
            self.process = subprocess.Popen(
                program, env=os.environ | settings, stdout=out, stderr=out, start_new_session=True
            )

    def wait_for(self, text):
        while text not in self.log.read_text():
            assert self.process.poll() is None or text in self.log.read_text(), self.log.read_text()
            time.sleep(0.2)

    def generate(self, prompt, **options):
        sampling = {"temperature": 0, "max_new_tokens": 10, "ignore_eos": True}
        request = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True} | options
        response = requests.post(f"http://127.0.0.1:{self.port}/generate", json=request, timeout=120)
        response.raise_for_status()
        return [entry[:2] for entry in response.json()["meta_info"]["output_token_logprobs"]]

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@contextlib.contextmanager
def serving(model, options, tmp_path):
    if DEVICE == "cuda" and "--tp-size 2" in options and torch.cuda.device_count() < 2:
        pytest.skip("SGLang needs a GPU for each rank")
    with contextlib.closing(Server(model[0], options, tmp_path / "log")) as server:
        server.wait_for("ready to roll")
        yield server


def assert_answers_as_transformers(server, model):
    """One request leaves a data-parallel rank idle, and then several keep them all busy."""
    prompts = [torch.randint(NAN_TOKEN, (length,)).tolist() for length in (5, 3, 40, 17, 8, 1, 9)]
    with ThreadPoolExecutor(6) as threads:
        answers = [server.generate(prompts[0]), *threads.map(server.generate, prompts[1:])]
    for prompt, answer in zip(prompts, answers, strict=True):
        found, tokens = zip(*answer, strict=True)
        with torch.no_grad():
            logits = model[1](torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1]
        wanted = logits.log_softmax(1)[range(len(tokens)), tokens]
        torch.testing.assert_close(torch.tensor(found), wanted, atol=0.1, rtol=0)


def test_one_rank_answers_and_makes_no_token_of_a_nan(device, model, tmp_path):
    with serving(model, "", tmp_path) as server:
        assert "with plain weights and no exchange" in server.log.read_text()
        assert_answers_as_transformers(server, model)
        with pytest.raises((requests.ConnectionError, requests.HTTPError)):
            server.generate([NAN_TOKEN])
        assert "NaN detected" in server.log.read_text()


@pytest.mark.parametrize("model", ["int4_compressed"], indirect=True)
def test_all_to_all_answers_while_experts_move_and_a_killed_rank_gives_errors(device, model, tmp_path):
    balancing = "--enable-eplb --ep-num-redundant-experts 2 --eplb-rebalance-num-iterations 5"
    with serving(model, f"{ALL_TO_ALL} {balancing}", tmp_path) as server:
        assert "int4_g32_compressed weights and an exchange of 2 ranks" in server.log.read_text()
        assert_answers_as_transformers(server, model)
        assert "rebalance end" in server.log.read_text()
        children = psutil.Process(server.process.pid).children(recursive=True)
        [rank] = [child for child in children if "scheduler_DP1" in "".join(child.cmdline())]
        rank.kill()
        with pytest.raises((requests.ConnectionError, requests.HTTPError)):
            server.generate([1, 2, 3])


def test_two_batch_overlap_answers(device, model, tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_TBO_DEBUG", "1")
    # In this mode SGLang splits only decoding batches. For a prefill it would ask for a GPU's SMs.
    options = "--enable-two-batch-overlap --deepep-mode low_latency --moe-dense-tp-size 1 --enable-dp-lm-head"
    with serving(model, f"{ALL_TO_ALL} {options}", tmp_path) as server:
        assert_answers_as_transformers(server, model)
        assert "tbo_split_seq_index=1" in server.log.read_text()
