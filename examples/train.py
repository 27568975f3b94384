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

import tokenyard as ty

LAYERS, HIDDEN, HEADS, EXPERTS, TOP_K, INNER = 2, 128, 4, 8, 2, 128
SEQUENCES, LENGTH = 16, 32  # In one step, over all ranks.
RUNS = ("bfloat16", "fp8", "plain")


class Experts(nn.Module):
    def __init__(self, exchange: ty.Exchange | None, format: str | None) -> None:
        super().__init__()
        self.exchange, self.format = exchange, format
        own = exchange.local_experts if exchange else list(range(EXPERTS))
        self.gate_up = nn.Parameter(torch.randn(EXPERTS, 2 * INNER, HIDDEN)[own] * HIDDEN**-0.5)
        self.down = nn.Parameter(torch.randn(EXPERTS, HIDDEN, INNER)[own] * INNER**-0.5)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if self.exchange:
            with torch.autocast(x.device.type, torch.bfloat16):
                return ty.moe(
                    x, ids, weights, self.gate_up, self.down, exchange=self.exchange, format=self.format
                )
        out = torch.zeros_like(x)
        for expert, (gate_up, down) in enumerate(zip(self.gate_up, self.down, strict=True)):
            tokens, slots = torch.where(ids == expert)
            gate, up = (x[tokens] @ gate_up.T).chunk(2, -1)
            y = (functional.silu(gate) * up) @ down.T
            out = out.index_add(0, tokens, y * weights[tokens, slots, None])
        return out


class Block(nn.Module):
    def __init__(self, experts: Experts) -> None:
        super().__init__()
        self.qkv, self.mix = nn.Linear(HIDDEN, 3 * HIDDEN), nn.Linear(HIDDEN, HIDDEN)
        self.router, self.experts = nn.Linear(HIDDEN, EXPERTS), experts

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(functional.rms_norm(x, [HIDDEN])).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        tokens = functional.rms_norm(x, [HIDDEN]).flatten(0, 1)
        weights, ids = self.router(tokens).softmax(-1).topk(TOP_K)
        out: Tensor = x + self.experts(tokens, ids, weights).view_as(x)
        return out


class Model(nn.Module):
    def __init__(self, exchange: ty.Exchange | None, format: str | None) -> None:
        super().__init__()
        self.embedding, self.positions = nn.Embedding(256, HIDDEN), nn.Parameter(torch.randn(LENGTH, HIDDEN))
        self.blocks = nn.Sequential(*(Block(Experts(exchange, format)) for _ in range(LAYERS)))
        self.head = nn.Linear(HIDDEN, 256)

    def forward(self, text: Tensor) -> Tensor:
        """The summed loss of predicting each byte from those before it."""
        x = self.blocks(self.embedding(text[:, :-1]) + self.positions)
        logits = self.head(functional.rms_norm(x, [HIDDEN]))
        return functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten(), reduction="none").sum()


def sum_over_ranks(tensors: list[Tensor]) -> None:
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    dist.all_reduce(flat)
    for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(total.view_as(tensor))


def train(
    steps: int, device: torch.device, exchange: ty.Exchange | None, format: str | None
) -> dict[str, Any]:
    """Each step's mean loss, and a hash of this rank's final weights."""
    torch.manual_seed(0)
    model = Model(exchange, format).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, fused=True)
    corpus = " ".join(" ".join(topics.values()).split()).encode()
    windows = torch.frombuffer(bytearray(corpus), dtype=torch.uint8).unfold(0, LENGTH + 1, 1)
    # Only these need an all-reduce: an expert's gradient already covers every rank's tokens.
    shared = [parameter for name, parameter in model.named_parameters() if ".experts." not in name]
    losses = []
    for _ in range(steps):
        batch = windows[torch.randint(len(windows), (SEQUENCES,))].to(device, torch.int64)
        own = batch.tensor_split(exchange.size)[exchange.rank] if exchange else batch
        loss = model(own) / (SEQUENCES * LENGTH)
        optimizer.zero_grad()
        loss.backward()
        if exchange:
            sum_over_ranks([loss.detach(), *(p.grad for p in shared if p.grad is not None)])
            exchange.check()
        optimizer.step()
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
    tokens = -(-SEQUENCES // dist.get_world_size()) * LENGTH
    with ty.Exchange(
        dist.group.WORLD, num_experts=EXPERTS, top_k=TOP_K, hidden=HIDDEN, max_tokens=tokens, device=device
    ) as ex:
        formats = {name: "fp8" if name == "fp8" else None for name in args.runs if name != "plain"}
        results = {name: train(args.steps, device, ex, format) for name, format in formats.items()}
    dist.destroy_process_group()
    if ex.rank == 0:
        if "plain" in args.runs:
            results["plain"] = train(args.steps, device, None, None)
        report(results, ex.size, args.output)


if __name__ == "__main__":
    main()
