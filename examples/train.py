"""Trains a small mixture-of-experts language model with its experts sharded over the ranks, and plots the loss.

torchrun --standalone --nproc-per-node 4 examples/train.py

It trains from the same start three times: with tokenyard in bfloat16, with tokenyard in FP8, and on one rank in plain
PyTorch. The model predicts bytes of the Python language reference, as it ships with Python.
"""

import argparse
import hashlib
import json
import os
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import tokenyard as ty

LAYERS, HIDDEN, HEADS, EXPERTS, TOP_K, INNER = 2, 128, 4, 8, 2, 128
SEQUENCES, LENGTH = 16, 32  # In one step, over all ranks.
BALANCE = 0.01  # The coefficient of the balancing loss.
RUNS = ("bfloat16", "fp8", "plain")


class PlainMoE(nn.Module):
    """What `ty.MoE` computes, with the parameters of one that has all its experts."""

    def __init__(self, layer: ty.MoE) -> None:
        super().__init__()
        self.router, self.gate_up, self.down = layer.router.weight, layer.experts.gate_up, layer.experts.down

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scores = (x @ self.router.T).softmax(-1)
        weights, ids = scores.topk(TOP_K)
        out = torch.zeros_like(x)
        for expert, (gate_up, down) in enumerate(zip(self.gate_up, self.down, strict=True)):
            tokens, slots = torch.where(ids == expert)
            gate, up = (x[tokens] @ gate_up.T).chunk(2, -1)
            y = (functional.silu(gate) * up) @ down.T
            out = out.index_add(0, tokens, y * weights[tokens, slots, None])
        shares = functional.one_hot(ids, EXPERTS).float().mean((0, 1))
        return out, BALANCE * EXPERTS * (shares * scores.mean(0)).sum()


class Block(nn.Module):
    def __init__(self, run: str) -> None:
        super().__init__()
        self.qkv, self.mix = nn.Linear(HIDDEN, 3 * HIDDEN), nn.Linear(HIDDEN, HIDDEN)
        self.plain = run == "plain"
        layer = ty.MoE(
            HIDDEN,
            INNER,
            EXPERTS,
            TOP_K,
            group=None if self.plain else dist.group.WORLD,
            max_tokens=SEQUENCES * LENGTH,
            balance_loss=BALANCE,
            format="fp8" if run == "fp8" else None,
        )
        self.moe = PlainMoE(layer) if self.plain else layer

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        qkv = self.qkv(functional.rms_norm(x, [HIDDEN])).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        with torch.autocast(x.device.type, torch.bfloat16, enabled=not self.plain):
            out, balance = self.moe(functional.rms_norm(x, [HIDDEN]).flatten(0, 1))
        return x + out.view_as(x), balance


class Model(nn.Module):
    def __init__(self, run: str) -> None:
        super().__init__()
        self.embedding, self.positions = nn.Embedding(256, HIDDEN), nn.Parameter(torch.randn(LENGTH, HIDDEN))
        self.blocks = nn.ModuleList(Block(run) for _ in range(LAYERS))
        self.head = nn.Linear(HIDDEN, 256)

    def forward(self, text: Tensor) -> tuple[Tensor, Tensor]:
        """The summed loss of predicting each byte from those before it, and the layers' balancing loss."""
        x, balances = self.embedding(text[:, :-1]) + self.positions, []
        for block in self.blocks:
            x, balance = block(x)
            balances.append(balance)
        logits = self.head(functional.rms_norm(x, [HIDDEN]))
        losses = functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten(), reduction="none")
        return losses.sum(), torch.stack(balances).sum()


def train(steps: int, device: torch.device, run: str) -> dict[str, Any]:
    """Each step's mean loss, and a hash of the final weights."""
    torch.manual_seed(0)
    model = Model(run).to(device)
    rank, ranks = (0, 1) if run == "plain" else (dist.get_rank(), dist.get_world_size())
    # DDP averages the other gradients, and leaves each rank its own experts.
    wrapped = model if run == "plain" else DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, fused=True)
    corpus = " ".join(" ".join(topics.values()).split()).encode()
    windows = torch.frombuffer(bytearray(corpus), dtype=torch.uint8).unfold(0, LENGTH + 1, 1)
    losses = []
    for _ in range(steps):
        batch = windows[torch.randint(len(windows), (SEQUENCES,))].to(device, torch.int64)
        total, balance = wrapped(batch.tensor_split(ranks)[rank])
        loss = total / (SEQUENCES * LENGTH)
        optimizer.zero_grad()
        (ranks * loss + balance).backward()
        ty.check()
        optimizer.step()
        if ranks > 1:
            dist.all_reduce(loss.detach())
        losses.append(loss.item())
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
    return {"losses": losses, "weights": hashlib.sha256(weights.numpy().tobytes()).hexdigest()}


def report(results: dict[str, dict[str, Any]], ranks: int, folder: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, result in results.items():
        label = "plain PyTorch on 1 rank" if name == "plain" else f"tokenyard in {name} on {ranks} ranks"
        axes.plot(result["losses"], label=label, linewidth=1, linestyle="--" if name == "plain" else "-")
        last = result["losses"][-20:]
        print(f"{label}: the loss ends at {sum(last) / len(last):.4f}, over the last {len(last)} steps")
    axes.set(xlabel="step", ylabel="loss, in nats a byte")
    axes.legend()
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / "loss.png")
    (folder / "loss.json").write_text(json.dumps(results))
    print(f"Wrote {folder / 'loss.png'} and {folder / 'loss.json'}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS)
    best_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=("cpu", "cuda"), default=best_device)
    parser.add_argument("--output", type=Path, default=Path(), metavar="FOLDER")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps is {args.steps}, but must be at least 1")

    # tokenyard's own sums always have a fixed order. These two lines are for the rest of the model.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    dist.init_process_group("gloo")
    device = torch.device(args.device)
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    rank, ranks = dist.get_rank(), dist.get_world_size()
    results = {run: train(args.steps, device, run) for run in args.runs if run != "plain"}
    dist.destroy_process_group()
    if rank == 0:
        if "plain" in args.runs:
            results["plain"] = train(args.steps, device, "plain")
        report(results, ranks, args.output)


if __name__ == "__main__":
    main()
