"""Writes the small checkpoints in this folder with the quantisers' own tools, from random models.

    pip install llmcompressor nvidia-modelopt auto-round torchvision
    python tests/integrations/checkpoints/write.py [NAME ...]

Each gets an `expected.safetensors`, from the model that its tool's library dequantises it to: the logits, and each
weight's product with a vector. tokenyard has no part in any of it.
"""

import copy
import json
import multiprocessing
import re
import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

TOKENS = torch.arange(3, 15)[None]
SMALL = {
    "vocab_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "tie_word_embeddings": True,
    "initializer_range": 0.1,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0),
}
# Experts, hidden and inner. Groups of 128 need the wide one.
NARROW, WIDE = (4, 64, 64), (2, 256, 128)
ROUTERS = ["lm_head", "re:.*router.*", "re:.*mlp.gate$"]


def make_model(kind, size, **changes):
    """Every token takes all the experts, so that rounding cannot change which."""
    experts, hidden, inner = size
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_experts_per_tok": experts}
    if kind == "qwen3_moe":
        sizes |= {"num_experts": experts, "moe_intermediate_size": inner}
    else:
        sizes |= {"num_local_experts": experts}
    sizes |= {} if kind == "granitemoe" else {"head_dim": 32}
    sizes |= {"intermediate_size_mlp": inner} if kind == "llama4_text" else {}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL | sizes | changes)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager", dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            torch.nn.init.normal_(parameter, std=0.3)
        elif parameter.ndim == 3:
            # Every expert, every row and every 16 columns get a size of their own.
            count, rows, columns = parameter.shape
            factors = torch.rand(count, rows, 1) + torch.rand(count, 1, columns // 16).repeat_interleave(
                16, 2
            )
            parameter.data *= (factors * (0.5 + torch.rand(count, 1, 1))).bfloat16()
    return model.eval()


def llm_compressor(source, target, scheme, ignore=(), group_size=None, attention=None):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    groups = {"experts": preset_name_to_scheme(scheme, ["Linear"])}
    if group_size:
        groups["experts"].weights.group_size = group_size
    if attention:
        groups["attention"] = preset_name_to_scheme(attention, ["re:.*self_attn.*_proj$"])
    model = AutoModelForCausalLM.from_pretrained(source)
    batches = [{"input_ids": torch.randint(16, (32,)), "attention_mask": torch.ones(32, dtype=torch.long)}]
    calibration = {"dataset": torch.utils.data.DataLoader(batches), "pipeline": "basic"}
    recipe = QuantizationModifier(config_groups=groups, ignore=[*ROUTERS, *ignore])
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    oneshot(
        model=model, processor=tokenizer, recipe=recipe, **(calibration if scheme in ("FP8", "NVFP4") else {})
    )
    model.save_pretrained(target, save_compressed=True)
    saved = json.loads((target / "config.json").read_text())["quantization_config"]["config_groups"].values()

    def widen(name, tensors):
        own = next(
            one for one in saved if (one["targets"] != ["Linear"]) == bool(attention and "self_attn" in name)
        )
        compressor = BaseCompressor.get_value_from_registry(own["format"])
        return compressor.decompress(tensors, QuantizationScheme.model_validate(own))["weight"]

    return widen


def modelopt(source, target, scheme):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization import qtensor

    model = AutoModelForCausalLM.from_pretrained(source, experts_implementation="eager")
    settings = copy.deepcopy(getattr(mtq, scheme + "_CFG"))
    mtq.quantize(model, settings, lambda model: model(torch.randint(16, (4, 32))))
    export_hf_checkpoint(model, export_dir=target)

    def widen(name, tensors):
        data, scale = tensors["weight"], tensors["weight_scale"]
        if data.ndim == 3:  # Llama-4's experts are transposed.
            own = [
                tensors | {"weight": one.T, "weight_scale": scales.T}
                for one, scales in zip(data, scale, strict=True)
            ]
            return torch.stack([widen(name, one).T for one in own])
        shape = torch.Size([len(data), data.shape[1] * (2 if data.dtype == torch.uint8 else 1)])
        kind, options = {
            "FP8_DEFAULT": (qtensor.FP8QTensor, {}),
            "FP8_PER_CHANNEL_PER_TOKEN": (qtensor.FP8QTensor, {"scale": scale.reshape(-1, 1)}),
            "FP8_2D_BLOCKWISE_WEIGHT_ONLY": (qtensor.FP8QTensor, {"block_sizes": {-1: 128, -2: 128}}),
            "MXFP8_DEFAULT": (qtensor.MXFP8QTensor, {}),
            "MXFP4_DEFAULT": (qtensor.MXFP4QTensor, {"scale": scale.reshape(-1, 1), "block_sizes": {-1: 32}}),
            "NVFP4_DEFAULT": (qtensor.NVFP4QTensor, {"block_sizes": {-1: 16}}),
        }[scheme]
        options = {"scale": scale.reshape(shape[0] // 128, -1) if "2D" in scheme else scale} | options
        options["double_scale"] = tensors.get("weight_scale_2")
        return kind(shape, torch.float32, data.contiguous()).dequantize(torch.float32, **options)

    return widen


def auto_round(source, target, format, symmetric, group_size):
    """It writes GPTQ's and AWQ's formats, and unlike their own tools it needs no GPU."""
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    options = {"sym": symmetric, "group_size": group_size, "iters": 0, "disable_opt_rtn": True}
    AutoRound(str(source), scheme="W4A16", device_map="cpu", **options).quantize_and_save(
        target / "all", format=format
    )
    shutil.copytree(next(target.glob("all/**/config.json")).parent, target, dirs_exist_ok=True)

    def widen(name, tensors):
        if format == "auto_awq":
            return dequantize_gemm(
                tensors["qweight"], tensors["qzeros"], tensors["scales"].float(), 4, group_size
            ).T
        k, n = len(tensors["g_idx"]), tensors["scales"].shape[1]
        layer = QuantLinear(4, group_size, k, n, bias=False)
        layer.load_state_dict(tensors, strict=False)
        return layer.float()(torch.eye(k)).T

    return widen


ATTENTION = ["re:.*o_proj"]
# By name: the family, its size and changes to it, the tool, and its arguments.
CHECKPOINTS = {
    "llmcompressor-fp8-row": ("granitemoe", NARROW, {}, llm_compressor, "FP8_DYNAMIC"),
    "llmcompressor-fp8-row-gpt-oss": ("gpt_oss", NARROW, {}, llm_compressor, "FP8_DYNAMIC"),
    "llmcompressor-fp8-tensor": ("qwen3_moe", NARROW, {}, llm_compressor, "FP8"),
    "llmcompressor-fp8-block": ("qwen3_moe", (2, 128, 192), {}, llm_compressor, "FP8_BLOCK", ATTENTION),
    "llmcompressor-mxfp8": ("qwen3_moe", NARROW, {}, llm_compressor, "MXFP8"),
    "llmcompressor-mxfp4": ("qwen3_moe", NARROW, {}, llm_compressor, "MXFP4"),
    "llmcompressor-nvfp4": ("qwen3_moe", NARROW, {}, llm_compressor, "NVFP4"),
    "llmcompressor-int4-g32-some-layers": (
        *("qwen3_moe", (2, 64, 64), {"num_hidden_layers": 2}),
        *(llm_compressor, "W4A16", [r"re:model\.layers\.0\."], 32, "FP8_DYNAMIC"),
    ),
    "llmcompressor-int4-zero-points": ("qwen3_moe", NARROW, {}, llm_compressor, "W4A16_ASYM", [], 32),
    "llmcompressor-int4-llama4": ("llama4_text", NARROW, {}, llm_compressor, "W4A16", ATTENTION, 64),
    "modelopt-fp8-tensor": ("qwen3_moe", NARROW, {}, modelopt, "FP8_DEFAULT"),
    "modelopt-fp8-row": ("qwen3_moe", NARROW, {}, modelopt, "FP8_PER_CHANNEL_PER_TOKEN"),
    "modelopt-fp8-block": (
        "qwen3_moe",
        (2, 128, 128),
        {"head_dim": 128},
        modelopt,
        "FP8_2D_BLOCKWISE_WEIGHT_ONLY",
    ),
    "modelopt-mxfp8": ("qwen3_moe", NARROW, {}, modelopt, "MXFP8_DEFAULT"),
    "modelopt-mxfp4": ("qwen3_moe", NARROW, {}, modelopt, "MXFP4_DEFAULT"),
    "modelopt-nvfp4": ("qwen3_moe", NARROW, {}, modelopt, "NVFP4_DEFAULT"),
    "modelopt-nvfp4-llama4": ("llama4_text", NARROW, {}, modelopt, "NVFP4_DEFAULT"),
    "gptq": ("qwen3_moe", NARROW, {}, auto_round, "auto_gptq", True, 32),
    "gptq-zero-points": ("qwen3_moe", WIDE, {"head_dim": 128}, auto_round, "auto_gptq", False, 128),
    "awq": ("qwen3_moe", WIDE, {"head_dim": 128}, auto_round, "auto_awq", False, 128),
}


@torch.no_grad()
def put(model, name, values):
    """Gives the plain model a weight that is stored under `name`."""
    if not (match := re.fullmatch(r"(.*experts)\.(\d+)\.(gate|up|down)_proj", name)):
        model.get_parameter(name if values.ndim == 3 else name + ".weight").copy_(values)
        return
    stack = model.get_parameter(match[1] + (".down_proj" if match[3] == "down" else ".gate_up_proj"))
    kind = model.config.model_type
    matrix = stack[int(match[2])].T if kind in ("gpt_oss", "llama4_text") else stack[int(match[2])]
    if match[3] != "down":
        matrix = ((matrix[0::2], matrix[1::2]) if kind == "gpt_oss" else matrix.chunk(2))[match[3] == "up"]
    matrix.copy_(values)


@torch.no_grad()
def expected(model, folder, widen):
    modules = defaultdict(dict)
    for key, tensor in load_file(folder / "model.safetensors").items():
        stacked = re.fullmatch(r"(.*experts\.(?:gate_up|down)_proj)_?(.*)", key)
        name, own = (stacked[1], stacked[2] or "weight") if stacked else key.rsplit(".", 1)
        modules[name][own] = tensor
    for name, tensors in modules.items():
        if tensors.keys() & {"weight_scale", "scales"}:
            put(model, name, widen(name, tensors))
    weights = {name: one for name, one in model.named_parameters() if re.search(r"_proj(\.weight)?$", name)}
    products = {name: one @ torch.arange(one.shape[-1]).cos() for name, one in weights.items()}
    return {"logits": model(TOKENS).logits[0], **products}


def write(name):
    kind, size, changes, tool, *arguments = CHECKPOINTS[name]
    (folder := Path(__file__).parent / name).mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        source, target, model = (
            Path(scratch, "plain"),
            Path(scratch, "quantized"),
            make_model(kind, size, **changes),
        )
        model.save_pretrained(source)
        transformers.AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(source)
        widen = tool(source, target, *arguments)
        for file in ("config.json", "hf_quant_config.json", "model.safetensors"):
            if (target / file).exists():
                shutil.copyfile(target / file, folder / file)
    save_file(expected(model.float(), folder, widen), folder / "expected.safetensors")


if __name__ == "__main__":
    # The tools patch transformers, so each checkpoint gets a process.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        pool.map(write, sys.argv[1:] or CHECKPOINTS, chunksize=1)
