"""What `tokenyard plan` says from a configuration is what loading the model then gives."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

import tokenyard as ty
from support.plain import random_batch
from support.quantized_models import FP8
from support.ranks import on_exchanges, on_threads
from support.stored_checkpoints import NAMES, ROOT, edited_copy, logits
from tokenyard import cli
from tokenyard.integrations.transformers import from_pretrained
from tokenyard.integrations.transformers.modules import find_experts, weight_of
from tokenyard.integrations.transformers.plan import make_plan
from tokenyard.shards import local


def without_weights(name, folder):
    return str(
        shutil.copytree(
            ROOT / name, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors")
        )
    )


def run_command(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["tokenyard", "plan", *map(str, arguments)])
    with pytest.raises(SystemExit) as exit:
        cli.main()
    return exit.value.code


@pytest.mark.parametrize("name", NAMES)
def test_plan_has_each_ranks_bytes_and_each_layers_format_and_a_tuned_kernel(name, tmp_path):
    plan = make_plan(without_weights(name, tmp_path), 3, 512, "H100")
    models = on_threads(3, "cpu", lambda group: from_pretrained(ROOT / name, group, max_tokens=1))
    for model, memory in zip(models, plan.memory, strict=True):
        modules = find_experts(model)
        experts = sum(
            local(one.detach()).nbytes for module in modules.values() for one in module.parameters()
        )
        others = sum(one.nbytes for key, one in model.named_parameters() if ".experts." not in key)
        # The configuration does not show activation scales, and the plan counts buffers.
        assert memory.experts == pytest.approx(experts, rel=0.003)
        assert memory.other_weights == pytest.approx(others, rel=0.02)
    for layer in plan.layers:
        assert layer.formats == getattr(weight_of(modules[layer.path], "down_proj"), "format", "bfloat16")
        tuned = "hopper_repacked" if "4" in layer.formats else "hopper_"
        assert [one.kernel[: len(tuned)] for one in layer.kernels] == [tuned] * 2


def test_plan_has_the_kernels_that_the_loaded_model_runs(device, tmp_path, monkeypatch):
    gpu = "H100" if device == "cuda" and torch.cuda.get_device_capability() == (9, 0) else "A100"
    ran, moe = [], ty.moe

    def explained(*arguments, **options):
        ran.append([one.kernel for one in ty.explain(moe, *arguments, **options).kernels])
        return moe(*arguments, **options)

    monkeypatch.setattr(ty, "moe", explained)
    for name in ("awq", "llmcompressor-fp8-block", "llmcompressor-int4-g32-some-layers", "modelopt-fp8-row"):
        plan = make_plan(str(ROOT / name), 1, 1024, "cpu" if device == "cpu" else gpu)
        model = from_pretrained(ROOT / name, None, max_tokens=1024, device=device)
        ran.clear()
        with torch.no_grad():
            model(torch.ones(8, 128, dtype=torch.long, device=device))
        assert ran == [[one.kernel for one in layer.kernels] for layer in plan.layers]


def test_plan_has_the_size_of_the_window():
    def mapped():
        lines = [
            line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:tokenyard" in line
        ]
        spans = {line.split()[4]: line.split()[0].split("-") for line in lines}
        return {inode: int(end, 16) - int(start, 16) for inode, (start, end) in spans.items()}

    def body(group):
        model = from_pretrained(ROOT / "awq", group, max_tokens=4096)
        before = mapped()
        logits(model)
        return model, [size for inode, size in mapped().items() if inode not in before]

    sizes = [size for _, found in on_threads(2, "cpu", body) for size in found]
    assert make_plan(str(ROOT / "awq"), 2, 4096, "cpu").memory[0].windows == pytest.approx(
        max(sizes), rel=0.05
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "tokens"), [(1, 8192), (4, 1024), (4, 8192)])
@pytest.mark.parametrize("format", [None, "fp8_block"])
def test_plan_has_room_for_a_layers_scratch(ranks, tokens, format, device, tmp_path):
    shape = {"num_experts": 16, "num_experts_per_tok": 4, "num_hidden_layers": 1, "dtype": "bfloat16"}
    config = AutoConfig.for_model("qwen3_moe", **shape, **({"quantization_config": FP8} if format else {}))
    config.save_pretrained(tmp_path)
    memory = make_plan(str(tmp_path), ranks, tokens, "H100").memory[0]
    hidden, inner = config.hidden_size, config.moe_intermediate_size
    weights = [
        torch.ones(16 // ranks, *sides, dtype=torch.bfloat16, device=device)
        for sides in ((2 * inner, hidden), (hidden, inner))
    ]
    weights = [ty.quantize(one, format) for one in weights] if format else weights
    batch = random_batch(tokens, 16, 4, hidden, device)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()

    def body(ex):
        return ty.moe(*batch, *weights, exchange=ex, format="fp8" if format else None)

    outs = on_exchanges(ranks, device, body, num_experts=16, top_k=4, hidden=hidden, max_tokens=tokens)
    taken = (torch.cuda.max_memory_allocated() - before) / ranks - outs[0].nbytes
    assert 0.4 * memory.scratch < taken <= memory.scratch <= memory.most_scratch


def test_command_describes_deepseek_v3(tmp_path, monkeypatch, capsys):
    AutoConfig.for_model("deepseek_v3", quantization_config=FP8, dtype="bfloat16").save_pretrained(tmp_path)
    assert run_command(monkeypatch, tmp_path, "--ranks", 24) == 0
    shown = capsys.readouterr().out
    sizes = [f"{58 * experts * 3 * 7168 * 2048 / 2**30:.1f} GiB" for experts in (11, 10)]
    assert re.search(rf"ranks 0-15 +ranks 16-23\n  experts +{sizes[0]} +{sizes[1]}", shown)
    assert (
        "model.layers.[3-60].mlp.experts: 256 experts of 7168 × 2048, fp8_block\n    gate_up: hopper_fp8,"
        in shown
    )


def test_command_follows_the_type_that_it_is_given(monkeypatch, capsys):
    assert run_command(monkeypatch, ROOT / "awq", "--ranks", 1, "--dtype", "float32", "--device", "A100") == 0
    assert re.search("in float32.*gate_up: portable", capsys.readouterr().out, re.S)


@pytest.mark.parametrize(
    ("field", "value"), [("hidden_act", "SILU"), ("vocab_size", "16"), ("vocab_size", 16.0)]
)
def test_command_names_the_file_of_a_bad_field(field, value, tmp_path, monkeypatch):
    config = json.loads((ROOT / "gptq/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {field: value}))
    assert re.search(rf"config\.json: .*{value}", run_command(monkeypatch, tmp_path, "--ranks", 2), re.S)


def test_command_says_why_a_model_does_not_load(tmp_path, monkeypatch):
    edited_copy("gptq", tmp_path, settings=lambda own: own.update(desc_act=True))
    assert re.search(
        r"config\.json declares, because it has desc_act", run_command(monkeypatch, tmp_path, "--ranks", 2)
    )
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"}))
    assert "no expert modules" in run_command(monkeypatch, tmp_path, "--ranks", 2)
    assert "1024" in run_command(monkeypatch, ROOT / "gptq", "--ranks", 2000)
    assert "Z80" in run_command(monkeypatch, ROOT / "gptq", "--ranks", 2, "--device", "Z80")
