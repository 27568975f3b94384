"""Quantises the pretrained Granite 3.1 1B-A400M with llm-compressor, and compares perplexities from the same files.

    pip install llmcompressor torchvision
    python tests/integrations/checkpoints/perplexity.py FOLDER

It exits with 1 if tokenyard's is more than 1% from plain transformers'. The text is Python's language reference.
"""

import math
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, CompressedTensorsConfig
from transformers.conversion_mapping import (
    get_checkpoint_conversion_mapping,
    register_checkpoint_conversion_mapping,
)

from tokenyard.integrations.transformers import from_pretrained

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
SCHEMES = ("FP8_DYNAMIC", "W4A16")
TEXTS, LENGTH = 8, 512


def quantize(scheme, folder):
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    model = AutoModelForCausalLM.from_pretrained(MODEL)
    recipe = QuantizationModifier(targets="Linear", scheme=scheme, ignore=["lm_head", "re:.*router.*"])
    oneshot(model=model, recipe=recipe)
    model.save_pretrained(folder, save_compressed=True)


def load_with_transformers(folder):
    """llm-compressor stores Granite's experts one by one, as Qwen's are. transformers has to be told so."""
    from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter

    own = get_checkpoint_conversion_mapping("granitemoe")
    gate_up = ["experts.*.gate_proj.weight", "experts.*.up_proj.weight"]
    stacking = [
        WeightConverter(gate_up, "experts.gate_up_proj", [MergeModulelist(0), Concatenate(1)]),
        WeightConverter("experts.*.down_proj.weight", "experts.down_proj", [MergeModulelist(0)]),
    ]
    register_checkpoint_conversion_mapping("granitemoe", own + stacking, overwrite=True)
    model, report = AutoModelForCausalLM.from_pretrained(
        folder,
        quantization_config=CompressedTensorsConfig(dequantize=True),
        experts_implementation="eager",
        output_loading_info=True,
    )
    register_checkpoint_conversion_mapping("granitemoe", own, overwrite=True)
    assert not any(report.values()), report
    return model.float()


@torch.no_grad()
def perplexity(model, texts):
    return math.exp(sum(model(text, labels=text).loss.item() for text in texts) / len(texts))


def main(root):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    texts = [tokenizer(topics[name], return_tensors="pt").input_ids[:, :LENGTH] for name in sorted(topics)]
    texts = [text for text in texts if text.shape[1] == LENGTH][:TEXTS]
    passed = True
    for scheme in SCHEMES:
        if not (folder := root / scheme).exists():
            quantize(scheme, folder)
        theirs = perplexity(load_with_transformers(folder), texts)
        ours = perplexity(from_pretrained(folder, None, max_tokens=LENGTH, dtype=torch.float32), texts)
        print(
            f"{scheme}: transformers {theirs:.4f}, tokenyard {ours:.4f}, {ours / theirs - 1:+.2%}", flush=True
        )
        passed &= abs(ours / theirs - 1) <= 0.01
    return passed


if __name__ == "__main__":
    sys.exit(not main(Path(sys.argv[1])))
