import json
from pathlib import Path

import torch

from support.ranks import torchrun

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_overlap():
    assert torchrun(2, EXAMPLES / "overlap.py").count("have the bits of one batch after the other") == 2


def test_training_follows_plain_pytorch_and_repeats_its_bits(device, tmp_path):
    # Fewer on the CPU, to keep CI within its time.
    steps = 200 if device == "cuda" else 60

    def train(*options):
        flags = ("--device", device, "--steps", str(steps), "--output", tmp_path)
        print(torchrun(4, EXAMPLES / "train.py", *flags, *options))
        return json.loads((tmp_path / "loss.json").read_text())

    first = train()
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
    plain, bfloat16, fp8 = (torch.tensor(first[name]["losses"]) for name in ("plain", "bfloat16", "fp8"))
    assert len(plain) == steps
    assert plain[-20:].mean() < 0.5 * plain[0]
    torch.testing.assert_close(bfloat16, plain, rtol=0.02, atol=0)
    torch.testing.assert_close(fp8[-20:].mean(), plain[-20:].mean(), rtol=0.02, atol=0)
    assert not torch.equal(fp8, bfloat16)
    assert train("--runs", "bfloat16") == {"bfloat16": first["bfloat16"]}
