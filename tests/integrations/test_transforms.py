"""Under PyTorch's views, tracers and transforms, every call gives the right value or refuses."""

import deep_ep
import deep_gemm
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import tokenyard as ty
from support.plain import assert_same, make_groups, random_batch, random_weight
from support.ranks import on_exchanges

TOKENS, EXPERTS, TOP_K, HIDDEN, INNER = 6, 3, 2, 32, 16
SIZES = {"num_experts": EXPERTS, "top_k": TOP_K, "hidden": HIDDEN, "max_tokens": TOKENS}


def gated(preactivation):
    return preactivation[:, :INNER] * preactivation[:, INNER:]


class Calls:
    """Each takes float tensors alone, and is named with them in CALLS. No result has a row that holds anything."""

    def __init__(self, device):
        self.device = device
        self.ex = ty.Exchange(None, device=device, **SIZES)
        self.groups = make_groups([4, 0, 2], device)

    def inputs(self, names):
        x, self.ids, weights = random_batch(TOKENS, EXPERTS, TOP_K, HIDDEN, self.device)
        made = {
            "x": x,
            "other": torch.randn_like(x),
            "weights": weights,
            "row_weights": weights[:, 0].clone(),
            "gate_up": random_weight(EXPERTS, 2 * INNER, HIDDEN, self.device),
            "down": random_weight(EXPERTS, HIDDEN, INNER, self.device),
            "bias": torch.randn(EXPERTS, HIDDEN, device=self.device),
            "total": torch.randn(EXPERTS, HIDDEN, HIDDEN, device=self.device),
            "scales": torch.rand(TOKENS, 1, device=self.device),
        }
        return [made[name] for name in names]

    def moe(self, x, weights, gate_up, down, bias):
        return ty.moe(x, self.ids, weights, gate_up, down, gate_up_bias=bias, down_bias=bias)

    def moe_with_the_rest(self, x, weights, gate_up, down):
        shared = gate_up[0], down[0]
        return ty.moe(x, self.ids, weights, gate_up, down, exchange=self.ex, shared=shared, activation=gated)

    def moe_into(self, x, weights, gate_up, down, out):
        ty.moe(x, self.ids, weights, gate_up.chunk(2, 1), down, exchange=self.ex, out=out)
        return out

    def experts(self, x, gate_up, down, weights):
        return ty.experts(x, gate_up, down, self.groups, weights=weights)

    def grouped_gemm(self, x, w, bias):
        return ty.grouped_gemm(x, w, self.groups, bias=bias)

    def wgrad(self, grad, x, total):
        return ty.grouped_gemm_wgrad(grad, x, self.groups, out=total, accumulate=True)

    def whole(self, x, weights, bias):
        got = self.ex.dispatch(x, self.ids, weights)
        return self.ex.combine(got.rows, got.route, weights=got.weights, bias=bias)

    def halves(self, x, weights, out):
        got = self.ex.start_dispatch(x, self.ids, weights).finish()
        return self.ex.start_combine(got.rows, got.route, weights=got.weights, out=out).finish()

    def route(self, logits, bias):
        return ty.route(logits, 2, bias=bias[0])[1]

    def quantize(self, x):
        return ty.quantize(x, "fp8").dequantize()

    def quantized_rows(self, scales, w):
        data = torch.ones(TOKENS, HIDDEN, device=self.device).to(torch.float8_e4m3fn)
        return ty.grouped_gemm(ty.Quantized(data, scales, "fp8"), w, self.groups)

    def deep_gemm(self, a, b, d):
        deep_gemm.bf16_gemm_nt(a, b[0], d)
        return d

    def deep_ep(self, x, weights):
        buffer = deep_ep.Buffer(ty.local_group(1)[0], low_latency_mode=True)
        rows, _, handle, *_ = buffer.low_latency_dispatch(x, self.ids, TOKENS, EXPERTS, use_fp8=False)
        return buffer.low_latency_combine(rows, self.ids, weights, handle)[0]


CALLS = {
    "moe": "x weights gate_up down bias",
    "moe_with_the_rest": "x weights gate_up down",
    "moe_into": "x weights gate_up down other",
    "experts": "x gate_up down row_weights",
    "grouped_gemm": "x gate_up bias",
    "wgrad": "other x total",
    "whole": "x weights other",
    "halves": "x weights other",
    "route": "x bias",
    "quantize": "x",
    "quantized_rows": "scales gate_up",
    "deep_gemm": "x gate_up other",
    "deep_ep": "x weights",
}
# These hand their tensors straight to the library, and so refuse what the others resolve.
DIRECT = ("halves", "deep_ep")
WRITE_THEIR_LAST = ("moe_into", "wgrad", "halves", "deep_gemm")


@pytest.fixture(params=CALLS)
def name(request):
    return request.param


@pytest.fixture
def case(name, device):
    calls = Calls(device)
    with calls.ex:
        yield getattr(calls, name), calls.inputs(CALLS[name].split())


def copies(inputs):
    return [tensor.clone() for tensor in inputs]


def with_each(inputs, change):
    for index, tensor in enumerate(inputs):
        yield index, [*copies(inputs[:index]), change(tensor.clone()), *copies(inputs[index + 1 :])]


def negated(tensor):
    return torch._neg_view(-tensor)


def without_memory(tensor):
    return torch._efficientzerotensor(tensor.shape, dtype=tensor.dtype, device=tensor.device)


@pytest.mark.parametrize("lazy", [negated, without_memory])
def test_values_that_are_not_in_memory_are_read_or_refused(lazy, name, case):
    call, inputs = case
    for index, given in with_each(inputs, lazy):
        expected = call(*copies(given))
        if name in DIRECT or (name in WRITE_THEIR_LAST and index == len(inputs) - 1):
            with pytest.raises(ValueError, match=r"resolve_neg|clone"):
                call(*given)
        else:
            assert_same(call(*given), expected)


@pytest.mark.parametrize("name", ["moe", "experts", "grouped_gemm", "whole"])
def test_negated_views_give_the_same_gradients(case):
    call, inputs = case
    grad = torch.randn_like(call(*inputs))

    def gradients(view):
        leaves = [tensor.requires_grad_() for tensor in copies(inputs)]
        return torch.autograd.grad(call(*map(view, leaves)), leaves, view(grad))

    assert_same(gradients(negated), gradients(torch.clone))


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_tangent_is_refused_on_any_argument(needs_gradient, name, case):
    call, inputs = case
    if needs_gradient and not name.startswith("deep"):
        inputs[0].requires_grad_()
    expected = call(*copies(inputs))
    with forward_ad.dual_level():
        assert_same(call(*copies(inputs)), expected)
        for _, given in with_each(
            inputs, lambda tensor: forward_ad.make_dual(tensor, torch.ones_like(tensor))
        ):
            with pytest.raises(NotImplementedError, match=r"forward.mode"):
                call(*given)


@pytest.mark.parametrize("name", [name for name in CALLS if name != "deep_ep"])
@pytest.mark.filterwarnings("ignore")
def test_what_cannot_follow_a_call_is_refused_by_name(case):
    call, inputs = case
    for message, transformed in [
        ("vmap", lambda: torch.func.vmap(call)(*(tensor[None] for tensor in inputs))),
        ("grad", lambda: torch.func.grad(lambda *given: call(*given).sum())(*inputs)),
        ("jvp|forward-mode", lambda: torch.func.jvp(call, tuple(inputs), tuple(copies(inputs)))),
        ("functionalize", lambda: torch.func.functionalize(call)(*inputs)),
        ("jit.trace", lambda: torch.jit.trace(lambda *given: call(*given), tuple(inputs))),
    ]:
        if message == "jit.trace" and not hasattr(torch.jit, "trace"):
            continue
        with pytest.raises(NotImplementedError, match=message):
            transformed()


class Module(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, *inputs):
        return self.call(*inputs)


TRACERS = {
    "make_fx": lambda call, inputs: make_fx(Module(call))(*inputs),
    "before dispatch": lambda call, inputs: make_fx(Module(call), pre_dispatch=True)(*inputs),
    "export": lambda call, inputs: torch.export.export(Module(call), tuple(inputs)).module(),
}


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("name", [name for name in CALLS if name != "deep_ep"])
@pytest.mark.filterwarnings("ignore")
def test_trace_computes_the_call_for_other_values(tracer, case):
    call, inputs = case
    graph = TRACERS[tracer](call, copies(inputs))
    others = [torch.rand_like(tensor) for tensor in inputs]
    assert_same(graph(*copies(others)), call(*others))


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize(
    "name", ["moe", "moe_with_the_rest", "experts", "whole", "halves", "route", "quantize"]
)
@pytest.mark.filterwarnings("ignore")
def test_trace_gives_gradients_that_its_examples_did_not_need(tracer, case):
    call, inputs = case
    graph = TRACERS[tracer](call, copies(inputs))
    grad = torch.randn_like(call(*inputs))

    def gradients(function):
        leaves = [tensor.requires_grad_() for tensor in copies(inputs)]
        return torch.autograd.grad(function(*copies(leaves)), leaves, grad, materialize_grads=True)

    assert_same(gradients(graph), gradients(call))


@pytest.mark.parametrize("name", ["deep_ep"])
def test_stand_in_that_is_no_operator_refuses_a_trace(case):
    call, inputs = case
    with pytest.raises(NotImplementedError, match="cannot be traced"):
        make_fx(Module(call))(*inputs)


def test_trace_of_a_sharded_layer_follows_new_routing(device):
    gate_up, down = random_weight(2, 2 * INNER, HIDDEN, device), random_weight(2, HIDDEN, INNER, device)
    first, second = (random_batch(TOKENS, 4, TOP_K, HIDDEN, device) for _ in range(2))

    def body(ex):
        def layer(x, ids, weights):
            return ty.moe(x, ids, weights, gate_up, down, exchange=ex)

        if ex.rank == 0:
            return make_fx(layer)(*first)(*second)
        layer(*first)
        return layer(*second)

    assert_same(*on_exchanges(2, device, body, own_streams=False, **SIZES | {"num_experts": 4}))


class Names(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.add(func.namespace)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_dispatch_mode_sees_the_call_and_changes_nothing(mode, name, case):
    call, inputs = case
    expected = call(*copies(inputs))
    with mode(), Names() as names:
        assert_same(call(*inputs), expected)
    assert "tokenyard" in names.seen or name in DIRECT


@pytest.mark.parametrize("name", [name for name in CALLS if name != "deep_ep"])
def test_fake_tensors_give_the_shape_and_type(case):
    call, inputs = case
    expected = call(*copies(inputs))
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        found = call(*map(mode.from_tensor, inputs))
    assert (found.shape, found.dtype, found.device) == (expected.shape, expected.dtype, expected.device)


class Doubled(torch.Tensor):
    """It has memory of its own, in which its values are halved."""

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        with torch._C._DisableTorchDispatch():
            return func(*(2 * arg.as_subclass(torch.Tensor) if isinstance(arg, cls) else arg for arg in args))


@pytest.mark.parametrize("name", ["moe", "experts", "grouped_gemm", "wgrad", "whole", "halves", "deep_ep"])
@pytest.mark.parametrize(
    "subclass", [lambda t: TwoTensor(t, t.clone()), lambda t: torch.Tensor._make_subclass(Doubled, t)]
)
def test_subclass_that_has_its_own_meaning_is_refused(subclass, case):
    call, inputs = case
    for _, given in with_each(inputs, subclass):
        with pytest.raises(TypeError, match="or gives it another meaning"):
            call(*given)
