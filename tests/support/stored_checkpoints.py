"""The checkpoints in tests/integrations/checkpoints, which the quantisers' own tools have written."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tokenyard._reference import worst_row_error

ROOT = Path(__file__).parents[1] / "integrations/checkpoints"
NAMES = sorted(file.parent.name for file in ROOT.glob("*/model.safetensors"))


def expected(name):
    return load_file(ROOT / name / "expected.safetensors")


@torch.no_grad()
def logits(model):
    return model(torch.arange(3, 15, device=model.device)[None]).logits[0].float().cpu()


def assert_gives_logits(model, name):
    """Rows are rounded to FP8 for FP8 weights. Other weights differ only by the reader's own rounding to bfloat16."""
    rounds_rows = "-fp8" in name and any(one.itemsize == 1 for one in model.parameters())
    bound = 0.12 if rounds_rows else 0.015 if model.dtype == torch.float32 else 0.05
    assert (error := worst_row_error(logits(model), expected(name)["logits"])) < bound, (name, error)


def edited_copy(name, folder, tensors=None, settings=None):
    """`tensors` and `settings` change the stored tensors and the `quantization_config` in place."""
    shutil.copytree(ROOT / name, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("expected*"))
    if tensors:
        tensors(stored := load_file(ROOT / name / "model.safetensors"))
        save_file(stored, folder / "model.safetensors")
    if settings:
        config = json.loads((folder / "config.json").read_text())
        settings(config["quantization_config"])
        (folder / "config.json").write_text(json.dumps(config))
    return folder
