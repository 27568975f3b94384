"""Checkpoints with many experts, and what it costs a rank to load one."""

import cProfile
import json
import pstats
import re
import time
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from support.ranks import on_processes
from support.stored_checkpoints import ROOT
from tokenyard.integrations.transformers import from_pretrained
from tokenyard.shards import local

FILE_BYTES = 64 * 10**6
_INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"all": {"targets": ["re:.*experts"], "weights": {"num_bits": 4, "group_size": 32}}},
}


def _matrices(layout, experts, hidden, inner):
    shapes = {"gate_proj": (inner, hidden), "up_proj": (inner, hidden), "down_proj": (hidden, inner)}
    for layer in range(2):
        prefix = f"model.layers.{layer}.mlp.experts"
        if layout == "stacked":
            yield f"{prefix}.gate_up_proj", torch.ones(experts, 2 * inner, hidden, dtype=torch.bfloat16)
            yield f"{prefix}.down_proj", torch.ones(experts, hidden, inner, dtype=torch.bfloat16)
            continue
        for expert in range(experts):
            for name, (n, k) in shapes.items():
                if layout == "int4":
                    yield f"{prefix}.{expert}.{name}.weight_packed", torch.ones(n, k // 8, dtype=torch.int32)
                    yield (
                        f"{prefix}.{expert}.{name}.weight_scale",
                        torch.ones(n, k // 32, dtype=torch.bfloat16),
                    )
                else:
                    yield f"{prefix}.{expert}.{name}.weight", torch.ones(n, k, dtype=torch.bfloat16)


def write_checkpoint(folder, layout, experts, hidden, inner, file_bytes):
    """`layout` is "bfloat16", "int4", or "stacked" for bfloat16 with all the experts in a tensor."""
    sizes = {
        "hidden_size": hidden,
        "moe_intermediate_size": inner,
        "num_experts": experts,
        "num_experts_per_tok": 2,
    }
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
    config = AutoConfig.for_model(
        "qwen3_moe", vocab_size=16, num_hidden_layers=2, dtype="bfloat16", **sizes, **heads
    )
    with torch.device("meta"):
        state = AutoModelForCausalLM.from_config(config).state_dict()
    config.update({"quantization_config": _INT4} if layout == "int4" else {})
    config.save_pretrained(folder)
    pending = {
        key: torch.ones_like(one, device="cpu") for key, one in state.items() if ".experts." not in key
    }
    files, size = {}, 0

    def flush():
        save_file(pending, folder / (file := f"model-{len(files)}.safetensors"))
        files.update(dict.fromkeys(pending, file))
        pending.clear()

    for key, tensor in _matrices(layout, experts, hidden, inner):
        if (size := size + tensor.nbytes) > file_bytes:
            flush()
            size = tensor.nbytes
        pending[key] = tensor
    flush()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


class Costs(NamedTuple):
    seconds: float  # Of processor time.
    calls: int  # Of Python functions, if they were counted.
    share: int  # The bytes of the rank's parameters.
    read: int  # Bytes, without those of mapped files.
    peak: int  # By how much the resident memory grew at most, with mapped files.


def _field(file, name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self", file).read_text())[1])


def _measure(group, folder, count_calls):
    # The first load imports the family's code.
    from_pretrained(ROOT / "llmcompressor-int4-zero-points", group, max_tokens=1)
    Path("/proc/self/clear_refs").write_text("5")
    resident, read, profile = _field("status", "VmRSS"), _field("io", "rchar"), cProfile.Profile()
    if count_calls:
        profile.enable()
    start = time.process_time()
    model = from_pretrained(folder, group, max_tokens=1)
    seconds = time.process_time() - start
    profile.disable()
    return Costs(
        seconds,
        pstats.Stats(profile).total_calls if count_calls else 0,
        sum(local(one.detach()).nbytes for one in model.parameters()),
        _field("io", "rchar") - read,
        (_field("status", "VmHWM") - resident) * 1024,
    )


def costs(folder, count_calls=False):
    """For the first of two ranks."""
    return on_processes(2, _measure, folder, count_calls)[0]
