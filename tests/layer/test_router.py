"""The router, against a plain reference in float64 and against transformers' routers."""

import importlib
import math
import pickle
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tokenyard as ty
from support.plain import assert_rows_close, assert_same, random_weight
from tokenyard import _reference

SCORINGS = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: logits.exp().log1p().sqrt(),
}
TYPES = [torch.bfloat16, torch.float16, torch.float32]
INF, NAN = math.inf, math.nan


def best(values, among, count):
    return sorted((i for i in among if values[i] > -INF), key=lambda i: (-values[i], i))[:count]


def plain_ids(logits, top_k, scoring="softmax", bias=None, groups=1, top_groups=1, group_top=2, **_):
    logits = logits.detach().cpu().double()
    steered = SCORINGS[scoring](logits) + (0 if bias is None else bias.cpu().double())
    size, found = logits.shape[1] // groups, []
    for values in steered.masked_fill(logits == -INF, -INF).tolist():
        members = [range(group * size, (group + 1) * size) for group in range(groups)]
        sums = [sum([values[i] for i in best(values, among, group_top)] or [-INF]) for among in members]
        chosen = best(
            values, [i for group in best(sums, range(groups), top_groups) for i in members[group]], top_k
        )
        found.append(chosen + [-1] * (top_k - len(chosen)))
    return torch.tensor(found, dtype=torch.int32).view(-1, top_k)


def plain_weights(logits, ids, scoring="softmax", renormalize=False, scale=1.0, **_):
    scores = SCORINGS[scoring](logits.double().clamp(min=-600)).gather(1, ids.clamp(min=0).long()) * (
        ids >= 0
    )
    return scale * scores / (scores.sum(1, keepdim=True) + 1e-20 if renormalize else 1)


def check(logits, top_k, **options):
    logits = logits.detach().requires_grad_()
    ids, weights = ty.route(logits, top_k, **options)
    assert_same(ids.cpu(), plain_ids(logits, top_k, **options))
    exact = logits.detach().double().requires_grad_()
    expected = plain_weights(exact, ids, **options)
    torch.testing.assert_close(weights, expected.float(), rtol=2e-5, atol=0)
    grad = torch.randn_like(weights)
    weights.backward(grad)
    expected.backward(grad.double())
    torch.testing.assert_close(
        logits.grad, exact.grad.to(logits.dtype), rtol=max(1e-4, torch.finfo(logits.dtype).eps), atol=3e-6
    )


@st.composite
def cases(draw):
    groups, size = draw(st.sampled_from([1, 2, 3, 8, 20, 40])), draw(st.sampled_from([1, 2, 7, 32, 45]))
    top_groups = draw(st.integers(1, groups))
    options = {
        "scoring": draw(st.sampled_from(list(SCORINGS))),
        "renormalize": draw(st.booleans()),
        "scale": draw(st.sampled_from([1.0, 2.5])),
        "sms": draw(st.sampled_from([None, 1, 3])),
    }
    if draw(st.booleans()):
        options |= {
            "groups": groups,
            "top_groups": top_groups,
            "group_top": draw(st.integers(1, min(size, 3))),
        }
    return draw(st.integers(0, 9)), groups * size, draw(st.integers(1, min(64, top_groups * size))), options


@pytest.mark.parametrize("biased", [False, True])
@given(
    cases(), st.sampled_from(TYPES), st.sampled_from(TYPES), st.sampled_from([0, 0.3, 0.95]), st.booleans()
)
def test_any_router_agrees_with_the_reference(biased, device, case, dtype, bias_dtype, closed, transposed):
    tokens, experts, top_k, options = case
    torch.manual_seed(tokens * experts + top_k)
    # Quarters, so that ties are common and other scores lie well apart.
    logits = (
        (torch.randn(tokens, experts) * 6)
        .round()
        .div(4)
        .masked_fill(torch.rand(tokens, experts) < closed, -INF)
    )
    logits = logits.to(device, dtype)
    if biased:
        options = options | {"bias": (torch.randn(2 * experts) / 8).to(device, bias_dtype)[::2]}
    check(logits.T.contiguous().T if transposed else logits, top_k, **options)


@pytest.mark.memcheck
@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "options"),
    [
        (1, 1, 1, {}),
        (70, 33, 33, {"sms": 1}),
        (5, 16384, 64, {"groups": 1024, "top_groups": 5, "sms": 1}),
    ],
)
def test_smallest_and_largest_sizes(tokens, experts, top_k, options, scoring, device):
    logits = torch.randn(tokens, experts).to(device)
    check(logits, top_k, scoring=scoring, bias=torch.randn(experts).to(device) / 8, **options)


@pytest.mark.parametrize("scoring", SCORINGS)
def test_ties_go_to_the_lower_id(scoring, device):
    logits = torch.tensor([-0.0, 0.0], device=device).repeat(1, 64)
    for bias in (None, torch.ones(128, device=device)):
        assert ty.route(logits, 40, scoring=scoring, bias=bias)[0].tolist() == [list(range(40))]
        assert ty.route(logits, 6, scoring=scoring, bias=bias, groups=32, top_groups=2)[0].tolist() == [
            list(range(6))
        ]


def test_scores_that_round_alike_keep_the_order_of_their_logits(device):
    logits = torch.tensor([[-300.0, -200, 30, 40]], device=device)
    for scoring in SCORINGS:
        assert ty.route(logits, 4, scoring=scoring)[0].tolist() == [[3, 2, 1, 0]]


@pytest.mark.parametrize("scoring", SCORINGS)
def test_minus_infinity_closes_an_expert(scoring, device):
    logits = torch.tensor([[-INF, 1, 2, -INF], [-INF] * 4], device=device)
    bias = torch.tensor([INF, 0, -INF, 0], device=device)
    ids, weights = ty.route(logits, 2, scoring=scoring, bias=bias, renormalize=True)
    assert ids.tolist() == [[1, -1], [-1, -1]]
    torch.testing.assert_close(weights.cpu(), torch.tensor([[1.0, 0], [0, 0]]))


@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize("options", [{}, {"groups": 4, "top_groups": 2}])
def test_nan_reaches_its_own_tokens_weights_alone(scoring, options, device):
    logits = torch.randn(3, 16).to(device)
    logits[0, 13], logits[1] = NAN, -NAN
    for bias in (None, torch.randn(16).to(device)):
        ids, weights = ty.route(logits, 4, scoring=scoring, bias=bias, **options)
        assert weights.isnan().any(1).tolist() == [True, True, False]
        assert all(len(set(row) & set(range(16))) == 4 for row in ids.tolist())


V3 = {"scoring": "sigmoid", "renormalize": True, "scale": 2.5}


@pytest.mark.parametrize(
    ("model", "name", "experts", "top_k", "options"),
    [
        ("qwen3_moe", "Qwen3MoeTopKRouter", 128, 8, {"renormalize": True}),
        ("qwen3_moe", "Qwen3MoeTopKRouter", 64, 8, {}),
        ("mixtral", "MixtralTopKRouter", 8, 2, {"renormalize": True}),
        ("gpt_oss", "GptOssTopKRouter", 32, 4, {"renormalize": True}),
        (
            "deepseek_v2",
            "DeepseekV2TopkRouter",
            160,
            6,
            {"groups": 8, "top_groups": 3, "group_top": 1, "scale": 16},
        ),
        ("deepseek_v3", "DeepseekV3TopkRouter", 256, 8, V3 | {"groups": 8, "top_groups": 4}),
        ("deepseek_v4", "DeepseekV4TopKRouter", 384, 6, V3 | {"scoring": "sqrtsoftplus"}),
        ("glm4_moe", "Glm4MoeTopkRouter", 160, 8, V3 | {"groups": 1, "top_groups": 1}),
        ("kimi_linear", "KimiLinearTopkRouter", 896, 16, V3 | {"groups": 1, "top_groups": 1}),
    ],
)
def test_transformers_routers_choose_the_same(model, name, experts, top_k, options, device):
    config = SimpleNamespace(
        hidden_size=16,
        num_experts=experts,
        num_local_experts=experts,
        num_experts_per_tok=top_k,
        norm_topk_prob=options.get("renormalize"),
        routed_scaling_factor=options.get("scale"),
        scoring_func=options.get("scoring"),
        topk_method="group_limited_greedy",
        n_group=options.get("groups"),
        topk_group=options.get("top_groups"),
    )
    router = getattr(importlib.import_module(f"transformers.models.{model}.modeling_{model}"), name)(config)
    for tensor in router.state_dict().values():
        tensor.normal_(std=0.25)
    logits, their_weights, their_ids = router.to(device)(torch.randn(50, 16).to(device))
    ids, weights = ty.route(logits, top_k, bias=getattr(router, "e_score_correction_bias", None), **options)
    found = torch.zeros_like(logits).scatter(1, ids.long(), weights)
    torch.testing.assert_close(found, torch.zeros_like(logits).scatter(1, their_ids, their_weights))


def test_compiled_layer_takes_the_choices_and_trains_the_logits(device):
    x, bias = torch.randn(9, 32).to(device, torch.bfloat16), torch.randn(8).to(device)
    stacks = random_weight(8, 32, 32, device), random_weight(8, 32, 16, device)

    def layer(logits):
        return ty.moe(x, *ty.route(logits, 3, bias=bias, groups=4, top_groups=2, **V3), *stacks)

    logits = torch.randn(9, 8).to(device).requires_grad_()
    compiled, eager = torch.compile(layer, fullgraph=True, backend="aot_eager")(logits), layer(logits)
    assert_same(compiled, eager)
    ids = plain_ids(logits, 3, bias=bias, groups=4, top_groups=2, **V3).to(device)
    assert_rows_close(
        eager.detach(),
        _reference.moe(
            x.double(),
            ids,
            plain_weights(logits, ids, **V3).detach(),
            *stacks,
            activation=ty.Activation("swiglu"),
        ),
    )
    assert_same(*(torch.autograd.grad(out.sum(), logits)[0] for out in (compiled, eager)))


def test_bias_may_change_before_the_backward_pass_and_has_no_gradient(device):
    logits, bias = (torch.randn(shape).to(device).requires_grad_() for shape in ((4, 8), (8,)))
    ids, weights = ty.route(logits, 2, scoring="sigmoid", bias=bias)
    bias.detach().add_(1)
    weights.sum().backward()
    assert bias.grad is None
    assert_same(logits.grad.nonzero()[:, 1].view(4, 2).int(), ids.sort().values)


@pytest.mark.gpu
def test_graph_follows_new_logits_and_bias(device):
    logits, bias = torch.zeros(5000, 64, device=device), torch.zeros(64, device=device)
    options = V3 | {"bias": bias, "groups": 8, "top_groups": 4}
    ty.route(logits, 8, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ids, weights = ty.route(logits, 8, **options)
    logits.copy_(torch.randint(-8, 8, logits.shape) / 4)
    bias.copy_(torch.randn(64) / 8)
    graph.replay()
    assert_same(ids.cpu(), plain_ids(logits, 8, **options))
    torch.testing.assert_close(weights, plain_weights(logits, ids, **options).float())


@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logits": [1.0]}, TypeError, "logits is a list"),
        ({"logits": torch.ones(12)}, ValueError, r"must be \[tokens, experts\]"),
        ({"logits": torch.ones(2, 12).int()}, TypeError, "logits is int32"),
        ({"logits": torch.ones(1, 16385)}, ValueError, "limit is 16384"),
        ({"top_k": 65}, ValueError, "top_k is 65, but the limit is 64"),
        ({"top_k": 13}, ValueError, "1 to 12, the number of experts"),
        ({"top_k": 2.0}, TypeError, "top_k is 2.0"),
        ({"scoring": "tanh"}, ValueError, "scoring is 'tanh'"),
        ({"bias": torch.ones(11)}, ValueError, "experts=12"),
        ({"groups": 4}, ValueError, "Only groups is given"),
        ({"groups": 5, "top_groups": 1}, ValueError, "must divide the 12 experts"),
        ({"groups": 4, "top_groups": 5}, ValueError, "top_groups is 5"),
        ({"groups": 4, "top_groups": 1}, ValueError, "top_k is 4, but must be from 1 to 3"),
        ({"groups": 4, "top_groups": 2, "group_top": 4}, ValueError, "group_top is 4"),
        ({"scale": NAN}, ValueError, "must be finite"),
        ({"scale": None}, TypeError, "scale is None"),
        ({"sms": 0}, ValueError, "sms is 0"),
    ],
)
def test_bad_argument_is_named(change, error, message, tracked):
    with pytest.raises(error, match=message):
        ty.route(**{"logits": torch.ones(2, 12, requires_grad=tracked), "top_k": 4} | change)


def test_module_of_the_same_name_still_gives_its_classes():
    from tokenyard.route import Dispatched, Route

    assert (Dispatched, Route) == (ty.Dispatched, ty.Route) == (ty.route.Dispatched, ty.route.Route)
    assert pickle.loads(pickle.dumps([Route, ty.route])) == [Route, ty.route]
