"""What makes a training step fast changes no bit of it: gathering, overlap, and quantising in one pass."""

import functools

import pytest
import torch

import tokenyard as ty
from support.graphs import captured
from support.plain import assert_same, quantize_weights
from support.training import Case, weighed_in_experts, whole_layer
from tokenyard._ops.fp8_weights import QuantizeForTraining
from tokenyard._ops.kept import GradientSums
from tokenyard._ops.local_route import LocalRoute
from tokenyard._ops.operands import Kept
from tokenyard._ops.plan import Sizes

FP8_TOLERANCE = 0.09


def alone(case, layer=whole_layer, frozen=()):
    return [case.step(layer, None, case.leaves(0, frozen))]


def uneven(device, **options):
    """Its groups have no rows, 3, and a few hundred that fill no whole number of tiles."""
    case = Case([700], 5, device, **options)
    case.ids = case.ids.masked_fill(case.ids < 2, 4)
    case.ids[:3, 0], case.ids[5] = 1, -1
    return case


def laid_out(layout, **more):
    def layer(ex, x, gate_up, down, **rest):
        if layout == "pair":
            gate_up = gate_up.chunk(2, 1)
        elif layout == "transposed":
            gate_up, down = (w.mT.contiguous().mT for w in (gate_up, down))
        elif layout == "padded":
            x = torch.cat([x, torch.full_like(x[:, :8], torch.nan)], 1)[:, :-8]
        return whole_layer(ex, x, gate_up=gate_up, down=down, **rest, **more)

    return layer


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("layout", "hidden", "inner", "options"),
    [
        ("plain", 1160, 520, {"top_k": 5}),
        ("plain", 64, 8, {"dtype": torch.float16}),
        ("padded", 136, 136, {"dtype": torch.float16, "biases": True}),
        ("pair", 264, 72, {"activation": ty.Activation("geglu")}),
        ("transposed", 264, 512, {"dtype": torch.float16}),
    ],
)
def test_gathering_gives_the_bits_that_copied_rows_do(layout, hidden, inner, options, device):
    case = uneven(device, hidden=hidden, inner=inner, **options)
    found = alone(case, laid_out(layout))
    case.assert_right(found)
    assert_same(found, case.on_ranks(laid_out(layout)))


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"), [(1, 1, 1), (37, 600, 64), (5000, 7, 3), (300, 1100, 2)]
)
def test_local_route_is_that_of_a_dispatch(tokens, experts, top_k, device):
    x = torch.zeros(tokens, 8, device=device, dtype=torch.bfloat16)
    ids = torch.randint(-experts // 3, experts, (top_k, tokens), device=device).T
    weights = torch.rand(tokens, top_k, device=device)
    sizes = Sizes(0, 1, experts, experts, top_k, tokens, 1, False)
    row_weights, words = LocalRoute(x, ids, weights, sizes, None).apply()
    groups = sizes.groups_in(sizes.new_plan(words, tokens, tokens * top_k, None))
    counts = ids[ids >= 0].bincount(minlength=experts)
    assert_same([groups.starts, groups.counts], [(counts.cumsum(0) - counts).int(), counts.int()])
    assert_same(row_weights[: counts.sum()], weights[ids >= 0][ids[ids >= 0].argsort(stable=True)])


@pytest.mark.gpu
@pytest.mark.usefixtures("no_earlier_errors")
def test_token_with_a_bad_id_gets_nan_and_the_others_their_gradients(device):
    case = uneven(device, hidden=64, inner=512)
    (expected,) = alone(case)
    case.ids[9, 0] = case.ids[10] = 5
    (found,) = alone(case)
    with pytest.raises(ty.RoutingError):
        ty.check()
    for name in ("x", "topk_weights"):
        expected[name][9:11] = torch.nan
        assert_same(found[name], expected[name])


@pytest.mark.memcheck
@pytest.mark.parametrize("format", [None, "fp8"])
def test_gradients_of_many_rows_are_added_to_their_sums(format, device):
    case = uneven(device, hidden=264, inner=128)
    totals = [torch.ones_like(case.values[name], dtype=torch.float32) for name in ("gate_up", "down")]
    sums = GradientSums(totals.__getitem__)
    (rounded,) = alone(case, laid_out("plain", format=format))
    alone(case, laid_out("plain", format=format, _kept=Kept(sums=sums.handle)))
    for name, total in zip(("gate_up", "down"), totals, strict=True):
        torch.testing.assert_close(total - 1, rounded[name].float(), rtol=2**-8, atol=1e-5)


@pytest.mark.parametrize(("waves", "windows"), [("1", "device"), ("2", "device"), ("2", "host")])
@pytest.mark.parametrize(("format", "recompute"), [(None, False), (None, True), ("fp8", False)])
def test_overlapped_exchanges_give_the_gradients_of_the_three_steps(
    format, recompute, waves, windows, device, monkeypatch
):
    monkeypatch.setenv("TOKENYARD_WAVES", waves)
    monkeypatch.setenv("TOKENYARD_WINDOWS", windows)
    case = Case([150, 0, 90], 5, device, hidden=128, inner=128)
    frozen = {2: ("gate_up",)}  # That rank has no use for the rows of x.

    def in_steps(ex, x, ids, topk_weights, **experts):
        if format is None:
            return weighed_in_experts(ex, x, ids, topk_weights, **experts)
        got = ex.dispatch(x, ids, topk_weights, format=format)
        y = ty.experts(got.rows, groups=got.route.groups, weights=got.weights, format=format, **experts)
        return ex.combine(y, got.route)

    layer = functools.partial(whole_layer, format=format, recompute=recompute)
    found = case.on_ranks(layer, frozen, own_streams=True)
    for own, expected in zip(found, case.on_ranks(in_steps, frozen), strict=True):
        assert_same(own | {"out": expected["out"]}, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("sms", [None, 6])
def test_graph_of_an_overlapped_step_replays_with_new_tokens(sms, device, monkeypatch):
    case, layer = Case([900], 4, device, hidden=256, inner=128), functools.partial(whole_layer, sms=sms)
    with ty.Exchange(None, device=device, training=True, **case.sizes) as ex:
        monkeypatch.setenv("TOKENYARD_WAVES", "2")
        graph, found = captured(lambda: case.step(layer, ex, case.leaves(0)))
        monkeypatch.setenv("TOKENYARD_WAVES", "1")
        for _ in range(3):
            case.values["x"].normal_()
            case.ids.copy_(case.ids.roll(7, 0))
            graph.replay()
            assert_same(case.step(layer, ex, case.leaves(0)), found)


@pytest.mark.portable_too
@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("layout", "hidden", "inner", "dtype"),
    [
        ("plain", 272, 512, torch.bfloat16),
        ("plain", 128, 640, torch.bfloat16),
        ("pair", 128, 128, torch.float16),
        ("transposed", 136, 72, torch.bfloat16),
    ],
)
def test_fp8_has_the_same_bits_however_much_is_kept_and_fused(layout, hidden, inner, dtype, device):
    case = uneven(device, hidden=hidden, inner=inner, dtype=dtype)
    layer = laid_out(layout, format="fp8")
    found = alone(case, layer)
    recomputed = alone(case, laid_out(layout, format="fp8", recompute=True))
    for name, exact in case.exact().items():
        for one in (*found, *recomputed):
            assert (one[name] - exact).norm() < FP8_TOLERANCE * exact.norm(), name
    if device != "cpu":  # Its BLAS sums in an order that depends on the width.
        assert_same(recomputed, found)
    assert_same(case.on_ranks(layer), found)
    # Only a layer that trains both weights quantises in the derivative's epilogue.
    for frozen in ("gate_up", "down"):
        assert_same(alone(case, layer, [frozen]), [{k: v for k, v in found[0].items() if k != frozen}])


@pytest.mark.memcheck
@pytest.mark.parametrize(("tokens", "experts"), [(1, 40), (3000, 70), (4100, 3)])
def test_fp8_epilogue_finds_the_blocks_of_any_groups(tokens, experts, device):
    case, layer = Case([tokens], experts, device, hidden=128, inner=384), laid_out("plain", format="fp8")
    (found,) = alone(case, layer)
    for frozen in ("gate_up", "down"):
        assert_same(alone(case, layer, [frozen]), [{k: v for k, v in found.items() if k != frozen}])


@pytest.mark.parametrize("format", [None, "fp8"])
def test_recompute_keeps_only_the_tokens_and_the_route(format, device):
    case = Case([256], 8, device, hidden=128, inner=128, top_k=8)
    leaves = case.leaves(0)

    def kept(**options):
        saved = {}

        def note(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            whole_layer(None, ids=case.ids, format=format, **leaves, **options)
        return sum(saved.values()) - sum(leaves[name].nbytes for name in ("x", "gate_up", "down"))

    preactivation = 256 * 8 * 256 * 2
    assert kept(recompute=True) < 0.05 * preactivation < preactivation < kept()


@pytest.mark.portable_too
@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(3, 256, 384), (2, 200, 136), (2, 131, 21), (1, 1, 1)])
def test_one_pass_quantises_a_weight_as_two_would(shape, dtype, device):
    w = (torch.randn(shape, device=device) * torch.rand(shape[1], 1, device=device) ** 8).to(dtype)
    for given in (w, w.mT.contiguous().mT, w.repeat_interleave(2, -1)[..., ::2]):
        found = QuantizeForTraining(given, None).apply()
        for data, scales, plain in ((*found[:2], w), (*found[2:], w.mT.contiguous())):
            expected = quantize_weights(plain, "fp8_block")
            assert_same([data, scales], [expected.data.view(torch.uint8), expected.scales])


@pytest.mark.portable_too
@pytest.mark.parametrize("where", ["grad", "x", "gate_up", "down", "between"])
def test_overflow_in_fp8_reaches_the_gradients_of_the_weights(where, device):
    case = Case([300], 2, device, torch.float16, hidden=128, inner=128)
    case.ids[7] = torch.tensor([0, 1])
    if where == "between":
        # Every input is finite, but the gradient of the preactivation does not fit in float16.
        case.grad[7] = 60000
        case.values["x"][7] *= 100
    else:
        (case.grad if where == "grad" else case.values[where]).view(-1, 128)[7, 5] = torch.inf
    (found,) = alone(case, laid_out("plain", format="fp8"))
    assert not found["gate_up"].isfinite().all()
