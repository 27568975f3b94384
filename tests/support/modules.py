"""A small model of `ty.MoE` layers, and the same in plain PyTorch."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import tokenyard as ty
from support.ranks import device_mesh
from tokenyard import _reference

HIDDEN, INNER, EXPERTS, TOP_K, TOKENS = 32, 16, 6, 2, 24
RECIPE = {
    "shared_inner": 24,
    "scoring": "sigmoid",
    "renormalize": True,
    "balance_loss": 0.1,
    "bias_rate": 0.01,
}


def make_layer(group=None, experts=EXPERTS, **options):
    return ty.MoE(HIDDEN, INNER, experts, TOP_K, group=group, max_tokens=TOKENS, **RECIPE | options)


def plain_layer(x, weights, scoring="sigmoid"):
    """The result, the balancing loss and each expert's slots. `weights` is a layer's state dict."""
    logits = x @ weights["router.weight"].T
    scores = logits.sigmoid() if scoring == "sigmoid" else logits.softmax(1)
    ids = (scores + weights["router.bias"]).topk(TOP_K).indices
    chosen = scores.gather(1, ids)
    chosen, swiglu = chosen / chosen.sum(1, keepdim=True), ty.Activation("swiglu")
    out = _reference.moe(
        x, ids, chosen, weights["experts.gate_up"], weights["experts.down"], activation=swiglu
    )
    shared = _reference.activate(x @ weights["shared_gate_up"].T, swiglu) @ weights["shared_down"].T
    counts = ids.flatten().bincount(minlength=scores.shape[1])
    shares = (scores / scores.sum(1, keepdim=True)).mean(0)
    return out + shared, RECIPE["balance_loss"] * len(counts) * (counts / counts.sum() * shares).sum(), counts


class Block(nn.Module):
    def __init__(self, layer, reentrant):
        super().__init__()
        self.moe, self.reentrant = layer, reentrant

    def forward(self, x):
        if self.reentrant is None:
            out, loss = self.moe(x)
        else:
            out, loss = checkpoint(self.moe, x, use_reentrant=self.reentrant)
        return x + out, loss


class Model(nn.Module):
    """It gives the loss. With `reentrant` true or false, its layers are checkpointed."""

    def __init__(self, group=None, reentrant=None, **options):
        super().__init__()
        self.blocks = nn.ModuleList(Block(make_layer(group, **options), reentrant) for _ in range(2))

    def forward(self, x):
        total = 0
        for block in self.blocks:
            x, loss = block(x)
            total = total + loss
        return total + x.float().square().mean()


def batch(step, rank, device, dtype=torch.float32):
    generator = torch.Generator().manual_seed(100 * step + rank)
    return torch.randn(TOKENS, HIDDEN, generator=generator).to(device, dtype).requires_grad_()


def whole(tensor):
    gathered = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return gathered.detach().to("cpu", torch.float64, copy=True)


def whole_state(model):
    return {name: whole(tensor) for name, tensor in model.state_dict().items()}


def plain_step(state, step, ranks):
    """The gradients of the mean of the ranks' losses, and each layer's counts over all ranks."""
    leaves = {name: value.clone().requires_grad_(not name.endswith("bias")) for name, value in state.items()}
    counts = dict.fromkeys(("blocks.0.moe", "blocks.1.moe"), 0)
    for rank in range(ranks):
        x, total = batch(step, rank, "cpu", torch.float64), 0
        for layer in counts:
            out, loss, own = plain_layer(x, {name.removeprefix(layer + "."): v for name, v in leaves.items()})
            x, total, counts[layer] = x + out, total + loss, counts[layer] + own
        ((total + x.square().mean()) / ranks).backward()
    return {name: leaf.grad for name, leaf in leaves.items() if leaf.requires_grad}, counts


def autocast(device):
    """A GPU has no experts in float32."""
    return torch.autocast(device, torch.float16, enabled=device == "cuda")


def assert_close(found, expected, device):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert (found[name] - value).norm() <= (1e-4 if device == "cpu" else 0.05) * value.norm(), name


def under_fsdp(model, mesh, **options):
    for block in model.blocks:
        fully_shard(block, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def check_steps(model, call, device):
    """Each step has the gradients and the counts of one process with all the ranks' batches."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, foreach=True)
    for step in range(2):
        with autocast(device):
            loss = call(batch(step, dist.get_rank(), device))
        loss.backward()
        grads, counts = plain_step(whole_state(model), step, dist.get_world_size())
        assert_close({name: whole(p.grad) for name, p in model.named_parameters()}, grads, device)
        norm = torch.cat([grad.flatten() for grad in grads.values()]).norm()
        assert ty.clip_grad_norm_(model.parameters(), 0.1).item() == pytest.approx(norm.item(), rel=1e-2)
        optimizer.step()
        optimizer.zero_grad()
        for name, load in ty.update_router_biases(model, dist.group.WORLD).items():
            assert load.sum() == dist.get_world_size() * TOKENS * TOP_K
            assert (load.cpu() - counts[name]).abs().max() <= (0 if device == "cpu" else 2)
    ty.check()


def check_compiled_steps(world, device, backends):
    mesh = device_mesh(device, (world.size(),))
    pair, _ = dist.new_subgroups(2)
    # The second model finds the first one's graph, and its replicas must still be set up.
    for _ in range(2):
        model = Model(pair, reentrant=False, device=device)
        for block, backend in zip(model.blocks, backends, strict=True):
            block.forward = torch.compile(block.forward, fullgraph=True, backend=backend)
        check_steps(under_fsdp(model, mesh), model, device)
