"""An ExpertShard acts as the whole tensor does, and `moe` takes DTensors."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import tokenyard as ty
from support.ranks import device_mesh, on_processes
from tokenyard.shards.coordinator import Coordinator


def _set_item(t, other):
    t[1, 2:] = other[0, 2:]
    return t


def _set_data(t, other):
    t.data = other.clone()
    return t


def _seeded(draw):
    torch.manual_seed(3)
    return draw()


OPERATIONS = {
    "pointwise": lambda t, other: (t * other + 1).tanh() - other[0] * t,
    "in place": lambda t, other: t.mul_(2).add_(other, alpha=3).clamp_(-1, 4),
    "into a plain tensor": lambda t, other: other.clone().add_(t),
    "out": lambda t, other: torch.add(other, 1, out=t),
    "cast": lambda t, other: t.to(torch.float16).cpu(),
    "reductions": lambda t, other: torch.stack([t.sum(), t.mean(), t.max(), t.min(), t.std(), t.abs().max()]),
    "norms": lambda t, other: torch.stack([t.norm(), t.norm(1), t.norm(torch.inf), t.norm(-1)]),
    "list norms": lambda t, other: torch.stack(torch._foreach_norm([other, t, 2 * t])),
    "mixed lists": lambda t, other: torch.cat(torch._foreach_mul([t, other], [other, other])),
    "any and all": lambda t, other: torch.stack([(t > 2).any(), t.isfinite().all(), (t > 0).all()]),
    "along a dimension": lambda t, other: t.sum(1) + t.mean(-2) + t.norm(dim=1) + t.amax(1),
    "across experts": lambda t, other: t.sum(0) + t.softmax(0)[-1] + t.flip(0)[0],
    "views": lambda t, other: t.mT[:, 1:, :2].unsqueeze(1).flatten(),
    "write through a view": lambda t, other: (t[:, :2].zero_(), t)[1],
    "index": lambda t, other: t[[2, 0]] + t[1],
    "set an item": _set_item,
    "set data": _set_data,
    "matmuls": lambda t, other: t @ other.mT + torch.bmm(t, t.mT),
    "join": lambda t, other: torch.cat([t, other]),
    "factories": lambda t, other: torch.ones_like(t) + t.new_full(t.shape, 2) + t.new_ones(()),
    "initialise": lambda t, other: _seeded(lambda: torch.nn.init.normal_(t)),
    "copy": lambda t, other: (copy.deepcopy(t), t.zero_())[0],
    "to Python": lambda t, other: torch.tensor([t.numel(), len(t), t[2, 1, 0].item(), torch.equal(t, t + 0)]),
}


def _operations(group, device):
    coordinator = Coordinator(group, 60.0)
    for experts in (3, 6):
        values, other = torch.randn(2, experts, 4, 5).to(device)
        for name, operation in OPERATIONS.items():
            found = operation(ty.ExpertShard._of("values", values, experts, coordinator), other)
            found = found.full_tensor() if isinstance(found, ty.ExpertShard) else found
            expected = operation(values.clone(), other)
            torch.testing.assert_close(
                found.cpu(), expected.cpu(), msg=lambda text, name=name: f"{name}: {text}"
            )

    shard = ty.ExpertShard._of("values", values, experts, coordinator)
    refused = {
        "gathered copy": lambda: shard[0].zero_(),
        "reshape an ExpertShard in place": lambda: shard.transpose_(0, 1),
        "collective cannot take": lambda: dist.all_reduce(shard),
        "other libraries' kernels": shard.data_ptr,
    }
    for message, operation in refused.items():
        with pytest.raises(RuntimeError, match=message):
            operation()
    assert torch.equal(shard.full_tensor(), values)


def test_operations_give_what_they_give_on_the_whole_tensor(device):
    on_processes(4, _operations, device)


def _plain_moe(x, ids, weights, gate_up, down):
    gate, up = torch.einsum("th,tknh->tkn", x, gate_up[ids]).chunk(2, -1)
    return torch.einsum("tkn,tkhn,tk->th", torch.nn.functional.silu(gate) * up, down[ids], weights)


def _dtensors(group, device, experts, shape, placements):
    dtype, tolerance = (torch.float32, 1e-4) if device == "cpu" else (torch.bfloat16, 3e-2)
    mesh = device_mesh(device, shape)
    ranks = mesh.get_group(mesh.ndim - 1)
    stacks = [(torch.randn(experts, n, k) / 8).to(device, dtype) for n, k in ((64, 64), (64, 32))]
    x, weights = torch.randn(4, 9, 64).to(device, dtype), torch.rand(4, 9, 2).to(device)
    ids = torch.randint(experts, (4, 9, 2)).to(device)
    plain = [stack.float().requires_grad_() for stack in stacks]
    expected = torch.stack(
        [_plain_moe(x[rank].float(), ids[rank], weights[rank], *plain) for rank in range(4)]
    )
    (expected.square().sum() / 4).backward()

    rank = group.rank()
    sharded = [distribute_tensor(stack.detach(), mesh, placements, src_data_rank=None) for stack in stacks]
    sharded = [torch.nn.Parameter(stack) for stack in sharded]
    sizes = {"num_experts": experts, "top_k": 2, "hidden": 64, "max_tokens": 9, "device": device}
    if experts % ranks.size():
        with ty.Exchange(ranks, **sizes) as exchange, pytest.raises(ValueError, match="placement="):
            ty.moe(x[rank], ids[rank], weights[rank], *sharded, exchange=exchange)
    chunks = [chunk.tolist() for chunk in torch.arange(experts).chunk(ranks.size())]
    with ty.Exchange(ranks, **sizes, placement=chunks + [[]] * (ranks.size() - len(chunks))) as exchange:
        moe = torch.compile(ty.moe, backend="aot_eager", fullgraph=True) if experts == 8 else ty.moe
        found = moe(x[rank], ids[rank], weights[rank], *sharded, exchange=exchange)
        found.float().square().sum().backward()
    pairs = [(found, expected[rank])] + [
        (a.grad.full_tensor(), b.grad) for a, b in zip(sharded, plain, strict=True)
    ]
    for own, reference in pairs:
        errors = (own.float() - reference).flatten(1).norm(dim=1)
        assert (errors <= tolerance * reference.flatten(1).norm(dim=1)).all()
    norm = ty.clip_grad_norm_(sharded, 1.0)
    assert norm.item() == pytest.approx(torch.nn.utils.clip_grad_norm_(plain, 1.0).item(), rel=tolerance)


@pytest.mark.parametrize(
    ("experts", "shape", "placements"),
    [
        (8, (4,), [Shard(0)]),
        (5, (4,), [Shard(0)]),
        (4, (2, 2), [Replicate(), Shard(0)]),
        (4, (2, 2), [Shard(1), Shard(0)]),
    ],
)
def test_moe_takes_dtensors_and_gives_them_the_mean_gradient(experts, shape, placements, device):
    on_processes(4, _dtensors, device, experts, shape, placements)
