"""The operators under PyTorch's machinery: opcheck, the compiler, checkpoints, autocast, FSDP2 and CUDA graphs."""

import functools
import threading

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tokenyard as ty
from support.plain import assert_same, exact_batch, make_groups, random_weight
from support.ranks import on_exchanges, on_processes
from support.training import WAYS, Case, assert_gradient_close, weighed_in_combine, whole_layer
from tokenyard import _reference
from tokenyard._ops import layouts

OPS = torch.ops.tokenyard


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "tokenyard":
            self.calls.append((func, args))
        return func(*args, **(kwargs or {}))


def full_case(device):
    """Every row of the capacity is used, so that the results hold nothing arbitrary."""
    case = Case([24], 3, device, hidden=64, inner=32, biases=True)
    case.ids = case.ids.abs()
    return case


def exercise_operators(ex, case):
    rows, groups = case.values["x"].clone().requires_grad_(), make_groups([20, 0, 4], case.device)
    case.step(whole_layer, ex, case.leaves(0))
    case.step(functools.partial(whole_layer, format="fp8"), None, case.leaves(0))
    case.step(whole_layer, None, case.leaves(0))
    got = ex.dispatch(rows, case.ids, case.values["topk_weights"], format="nvfp4", column_scales=True)
    again = ex.dispatch(ty.quantize(rows, "fp8"), route=got.route)
    ty.quantize(rows.half(), "int4_g32", zero_points=True)
    w = case.values["gate_up"].mT.contiguous().mT.requires_grad_()
    preactivation = ty.grouped_gemm(again.rows, w, got.route.groups, bias=case.values["gate_up_bias"])
    y = ty.experts(preactivation, w, case.values["down"], got.route.groups, weights=got.weights)
    ty.grouped_gemm_wgrad(ex.combine(y, got.route, weights=got.weights), rows, groups).sum().backward()


def test_every_operator_passes_opcheck(device):
    case = full_case(device)
    with ty.Exchange(None, device=device, **case.sizes) as ex:
        with Recorder() as recorder, torch.autograd.set_multithreading_enabled(False):
            exercise_operators(ex, case)
        seen = dict(reversed(recorder.calls))
        # A mode sees moe as its three steps, and only a compiled graph has the gradient added in place.
        arguments = (a.name.removeprefix("saved_") for a in OPS.moe_backward.default._schema.arguments)
        back = dict(zip(arguments, seen[OPS.moe_backward.default], strict=True))
        named = back | {
            "topk_ids": case.ids,
            "topk_weights": case.values["topk_weights"],
            "exchange_vote": True,
            "recompute": False,
            "saves_transposed": True,
        }
        named["exchange_backward_order"] = back["exchange_order"]
        named["exchange_order"] = torch.zeros_like(back["exchange_order"])
        total = torch.zeros(3, 64, 64, device=device)
        logits = torch.randn(5, 8, device=device, requires_grad=True)
        x, w = case.values["x"], case.values["gate_up"]
        ends = torch.tensor([5, 8, 20], dtype=torch.int32, device=device)
        calls = [
            *recorder.calls,
            (OPS.moe.default, tuple(named.get(a.name) for a in OPS.moe.default._schema.arguments)),
            (OPS.grouped_gemm_wgrad_into.default, (*seen[OPS.grouped_gemm_wgrad.default][:-1], total)),
            (OPS.route.default, (logits, 2, "sigmoid", None, 4, 2, 2, True, 2.5, None)),
            (layouts.ListGroups.op, (ends, 8, 24)),
            (
                layouts.GemmByLayout.op,
                (x, *[None] * 6, w, *[None] * 6, 1, ends, 8, True, 0, None, torch.zeros_like(x)),
            ),
        ]
        assert {op._opname for op, _ in calls} == set(OPS)
        for op, args in calls:
            given = {a.name for a, value in zip(op._schema.arguments, args, strict=True) if value is not None}
            only_for_moe = op._opname == "experts" and "plan_words" in given
            forward = (
                not op._opname.endswith(("backward", "into", "training", "local_route")) and not only_for_moe
            )
            leaf = lambda t, forward=forward: t.detach().requires_grad_(forward and t.requires_grad)  # noqa: E731
            torch.library.opcheck(op, _pytree.tree_map_only(torch.Tensor, leaf, args))


def test_results_are_pytrees_of_tensors(device):
    x, ids, weights = exact_batch(10, 4, 2, 64, device, unused=0)
    with ty.Exchange(None, num_experts=4, top_k=2, hidden=64, max_tokens=10, device=device) as ex:
        got = ex.dispatch(x, ids, weights, format="fp8")
        assert all(isinstance(leaf, torch.Tensor) for leaf in _pytree.tree_leaves((got, got.route.groups)))
        copy = _pytree.tree_map(torch.clone, got)
        outs = [ex.combine(d.rows.dequantize(x.dtype), d.route, weights=d.weights) for d in (got, copy)]
        assert_same(*outs)


def with_callable(ex, activation, **rest):
    return whole_layer(
        ex, activation=lambda preactivation: _reference.activate(preactivation, activation), **rest
    )


def in_fp8(ex, **rest):
    return whole_layer(ex, format="fp8", **rest)


@pytest.mark.parametrize("layer", [*WAYS, with_callable, in_fp8])
def test_compiled_layer_gives_the_eager_bits_for_any_number_of_tokens(layer, device):
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with ty.Exchange(None, num_experts=3, top_k=2, hidden=136, max_tokens=40, device=device) as ex:
        for tokens in (40, 7, 23, 0):
            case = Case([tokens], 3, device, biases=True)
            for exchange in [ex] if layer in WAYS[1:] else [ex, None]:
                assert_same(
                    case.step(compiled, exchange, case.leaves(0)), case.step(layer, exchange, case.leaves(0))
                )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_compiled_inference_with_quantized_values_and_out(mode, device):
    case = Case([30], 3, device, hidden=128, inner=128)
    x, weights, gate_up, down = case.values.values()
    gate_up, down = ty.quantize(gate_up, "fp8_block"), ty.quantize(down, "mxfp4")

    def steps(ex, x, out, total):
        got = ex.dispatch(ty.quantize(x, "fp8"), case.ids, weights)
        y = ty.experts(got.rows, gate_up, down, got.route.groups)
        ty.grouped_gemm_wgrad(y, got.rows, got.route.groups, out=total, accumulate=True)
        ex.combine(y, got.route, weights=got.weights, out=out)
        return out, total, ty.moe(x, case.ids, weights, gate_up, down, exchange=ex)

    with mode(), ty.Exchange(None, device=device, **case.sizes) as ex:
        found, expected = (
            run(ex, x, torch.empty_like(x), torch.ones(3, 128, 128, device=device))
            for run in (torch.compile(steps, fullgraph=True, backend="aot_eager"), steps)
        )
        assert_same(found, expected)


def test_inductor_compiles_inference_with_no_exchange(device):
    case = Case([9], 3, device)
    x, *rest = case.values.values()
    assert_same(torch.compile(ty.moe, fullgraph=True)(x, case.ids, *rest), ty.moe(x, case.ids, *rest))


def checkpointed(layer, saved=None):
    options = (
        {}
        if saved is None
        else {"context_fn": functools.partial(create_selective_checkpoint_contexts, saved)}
    )
    return lambda ex, **inputs: checkpoint(layer, ex, **inputs, use_reentrant=False, **options)


def tangled(ex, x, ids, topk_weights, **experts):
    """One layer, in two halves that a compiler is free to swap, with a call between whose result is unused."""
    first = checkpointed(whole_layer)(ex, x=x, ids=ids, topk_weights=topk_weights * 0.25, **experts)
    ex.dispatch(x.detach(), ids)
    second = weighed_in_combine(ex, x, ids, topk_weights * 0.75, **experts)
    return second + first


def compiled_rank(group, device):
    case = Case([30, 0, 20], 2, device)
    # One rank stays eager, so the others have to keep its order. It has no checkpoint's second exchange to match.
    layer = torch.compile(tangled, fullgraph=True) if group.rank() < 2 else untangled
    with ty.Exchange(group, device=device, timeout=250, **case.sizes) as ex:
        found = case.step(layer, ex, case.leaves(ex.rank, case.values if ex.rank == 1 else ()))
        ex.check()
    return _pytree.tree_map(torch.Tensor.cpu, found)


def untangled(ex, x, ids, topk_weights, **experts):
    first = whole_layer(ex, x, ids, topk_weights * 0.25, **experts)
    ex.dispatch(x.detach(), ids)
    return weighed_in_combine(ex, x, ids, topk_weights * 0.75, **experts) + first


def test_compiler_neither_drops_nor_reorders_an_exchange(device):
    Case([30, 0, 20], 2, device).assert_right(on_processes(3, compiled_rank, device, seconds=280))


@pytest.mark.parametrize("layer", WAYS[:3])
@pytest.mark.parametrize(
    ("saved", "dispatches"),
    [(None, 2), ([OPS.dispatch.default, OPS.combine.default], 1), ([OPS.experts.default], 2)],
    ids=["full", "exchanges saved", "experts saved"],
)
def test_checkpoint_gives_the_same_bits(layer, saved, dispatches, device):
    case = Case([30, 0, 20], 4, device)
    options = {"frozen": {1: case.values}}
    assert_same(case.on_ranks(checkpointed(layer, saved), **options), case.on_ranks(layer, **options))
    with ty.Exchange(None, device=device, **case.sizes) as ex, Recorder() as recorder:
        case.step(checkpointed(layer, saved), ex, full_leaves(case))
    assert [op for op, _ in recorder.calls].count(OPS.dispatch.default) == dispatches


def full_leaves(case):
    """Rank 0's tokens, with every expert."""
    return case.leaves(0) | {name: case.values[name].clone().requires_grad_() for name in ("gate_up", "down")}


def test_reentrant_checkpoint_gives_the_same_bits(device):
    def reentrant(ex, ids, activation, **leaves):
        return checkpoint(
            lambda x, *rest: whole_layer(ex, x, ids, *rest), *leaves.values(), use_reentrant=True
        )

    case = Case([30, 0, 20], 4, device)
    assert_same(case.on_ranks(reentrant), case.on_ranks(whole_layer))


@pytest.mark.parametrize("layer", [*WAYS[:3], with_callable])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_trains_float32_weights(layer, dtype, device):
    def cast(ex, **inputs):
        with torch.autocast(device, dtype):
            return layer(ex, **inputs)

    case = Case([30, 20], 4, device, torch.float32, biases=True)
    found = case.on_ranks(cast)
    assert found[0]["out"].dtype == dtype
    assert found[0]["down"].dtype == torch.float32
    case.assert_right(found, 3e-2)


class Block(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.router = torch.nn.Linear(64, 4, device=device)
        self.gate_up = torch.nn.Parameter(random_weight(4, 64, 64, device, torch.float32))
        self.down = torch.nn.Parameter(random_weight(4, 64, 32, device, torch.float32))

    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            weights, ids = self.router(x).softmax(-1).topk(2)
            return x + ty.moe(x, ids, weights, self.gate_up, self.down)


def fsdp_rank(group, device):
    """The experts' weights are sharded by FSDP2, which frees them between forward and backward."""
    model = torch.nn.Sequential(Block(device), Block(device))
    batches = torch.randn(group.size(), 50, 64, device=device)
    sum(model(x).square().mean() for x in batches).div(group.size()).backward()
    expected = [parameter.grad.clone() for parameter in model.parameters()]
    model.zero_grad()
    mesh = init_device_mesh(device, (group.size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    model(batches[group.rank()]).square().mean().backward()
    for parameter, whole in zip(model.parameters(), expected, strict=True):
        found, share = parameter.grad.to_local(), whole.chunk(group.size())[group.rank()]
        assert_gradient_close(torch.atleast_2d(found), torch.atleast_2d(share), 1e-4)
    dist.destroy_process_group()


def test_fsdp2_shards_the_weights(device):
    on_processes(2 if device == "cpu" else 1, fsdp_rank, device)


@pytest.mark.gpu
@pytest.mark.parametrize("layer", [*WAYS[:3], in_fp8])
def test_captured_training_step_follows_new_routing(layer, device):
    case, size = Case([200, 0, 100], 6, device, hidden=256, inner=128), 3
    batches = [case.ids.clone(), case.ids.roll(1, 0), (case.ids - 2).clamp(min=-1)]

    def train(captured):
        leaves, graphs = [case.leaves(rank) for rank in range(size)], {}
        case.ids.copy_(batches[0])

        def step(ex):
            found = case.step(layer, ex, leaves[ex.rank])
            with torch.no_grad():
                for name in ("gate_up", "down"):
                    leaves[ex.rank][name].sub_(found[name], alpha=1e-3)
            for leaf in leaves[ex.rank].values():
                leaf.grad = None

        def body(ex):
            if not captured:
                return step(ex)
            graphs[ex.rank] = torch.cuda.CUDAGraph()
            with turn:
                graphs[ex.rank].capture_begin(capture_error_mode="thread_local")
                step(ex)
                graphs[ex.rank].capture_end()
            for ids in batches:
                if barrier.wait() == 0:
                    case.ids.copy_(ids)
                    torch.cuda.synchronize()
                barrier.wait()
                graphs[ex.rank].replay()
                ex.check()
            return None

        for ids in batches[: 1 if captured else None]:
            case.ids.copy_(ids)
            on_exchanges(size, device, body, captured, **case.sizes)
        return leaves

    turn, barrier = threading.Lock(), threading.Barrier(size, timeout=20)
    expected = train(captured=False)
    assert not torch.equal(expected[0]["down"], case.leaves(0)["down"])
    assert_same(train(captured=True), expected)
