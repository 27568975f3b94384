"""`explain` names the kernels that a call would run, on any device, and runs nothing."""

import subprocess
import sys
import textwrap

import pytest
import torch

import tokenyard as ty
from tokenyard import _C
from tokenyard.explain import explain

EXPERTS, TOP_K = 16, 2


@pytest.fixture(autouse=True)
def _tuned_kernels(monkeypatch):
    monkeypatch.delenv("TOKENYARD_PORTABLE", raising=False)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def groups_of(expected_rows=None):
    return ty.Groups(meta(EXPERTS, dtype=torch.int32), meta(EXPERTS, dtype=torch.int32), expected_rows)


def quantized_like(w, format):
    one = ty.quantize(torch.zeros(w.shape[1:]), format)
    return ty.Quantized(*(meta(EXPERTS, *t.shape, dtype=t.dtype) for t in (one.data, one.scales)), format)


def layer(tokens=256, hidden=1024, inner=512, format=None, dtype=torch.bfloat16):
    weights = [meta(EXPERTS, 2 * inner, hidden, dtype=dtype), meta(EXPERTS, hidden, inner, dtype=dtype)]
    if format:
        weights = [quantized_like(w, format) for w in weights]
    slots = meta(tokens, TOP_K, dtype=torch.int64), meta(tokens, TOP_K, dtype=torch.float32)
    return [meta(tokens, hidden, dtype=dtype), *slots, *weights]


def kernels(function, *args, device="H100", **kwargs):
    return [choice.kernel for choice in explain(function, *args, device=device, **kwargs).kernels]


@pytest.mark.parametrize(
    ("format", "kernel"),
    [
        (None, "hopper_16bit"),
        ("fp8_block", "hopper_fp8"),
        ("mxfp4", "hopper_4bit"),
        ("nvfp4", "hopper_4bit"),
        ("int4_g32", "hopper_4bit"),
        ("mxfp8", "hopper_8bit"),
        ("fp8_row", "hopper_fp8_row"),
    ],
)
def test_each_format_has_its_kernel_on_each_device(format, kernel):
    arguments = layer(format=format)
    assert kernels(ty.moe, *arguments) == [kernel] * 2
    assert kernels(ty.moe, *arguments, device="A100") == ["portable"] * 2
    assert kernels(ty.moe, *arguments, device="cpu") == ["cpu"] * 2


def test_mxfp4_runs_on_the_fp8_tensor_cores_only_if_asked():
    assert kernels(ty.moe, *layer(format="mxfp4"), format="fp8_row") == ["hopper_4bit_fp8"] * 2


@pytest.mark.parametrize(
    ("format", "kernel"), [(None, "hopper_repacked"), ("fp8_row", "hopper_repacked_fp8")]
)
def test_repacked_weights_have_kernels_of_their_own_on_hopper(format, kernel):
    *batch, gate_up, down = layer()
    ones = (ty.repack(ty.quantize(torch.zeros(w.shape[1:]), "mxfp4"), format) for w in (gate_up, down))
    weights = [ty.Repacked(meta(EXPERTS, *one.data.shape, dtype=torch.uint8), one.layout) for one in ones]
    assert kernels(ty.moe, *batch, *weights) == [kernel] * 2
    assert kernels(ty.moe, *(tensor[:1] for tensor in batch), *weights) == ["hopper_split_k"] * 2
    assert "unpack the repacked weights" in str(explain(ty.moe, *batch, *weights, device="A100"))


def test_explanation_prints_the_device_the_kernels_their_tiles_and_the_reasons():
    said = str(explain(ty.moe, *layer(hidden=1020), device="h100"))
    assert said.startswith("moe on H100 (compute capability 9.0, 132 SMs)\n  gate_up: portable, because ")
    assert "multiples of 16 bytes" in said
    assert "down: hopper_16bit, because" in said
    assert "tile 48 × 128 × 64" in said


def test_tensors_are_explained_where_they_are_and_left_untouched(device):
    rows, w = (torch.ones(shape, dtype=torch.bfloat16, device=device) for shape in ((32, 64), (1, 16, 64)))
    out = torch.zeros(32, 16, dtype=torch.bfloat16, device=device)
    groups = ty.Groups(*torch.tensor([[0], [32]], dtype=torch.int32, device=device))
    (choice,) = explain(ty.grouped_gemm, rows, w, groups, out=out).kernels
    hopper = device == "cuda" and torch.cuda.get_device_capability()[0] == 9
    assert choice.kernel == ("cpu" if device == "cpu" else "hopper_16bit" if hopper else "portable")
    assert kernels(ty.grouped_gemm, rows, w, groups, out=out) == ["hopper_16bit"]
    assert not out.any()


def test_few_tokens_have_their_own_kernels_unless_something_rules_them_out():
    arguments = layer(tokens=4)
    assert kernels(ty.moe, *arguments) == ["few_tokens"] * 2
    assert "sms limits the call" in str(explain(ty.moe, *arguments, sms=100, device="H100"))
    arguments[3].requires_grad_()
    assert "backward pass" in str(explain(ty.moe, *arguments, device="H100"))
    with torch.no_grad():
        assert kernels(ty.moe, *arguments) == ["few_tokens"] * 2


@pytest.mark.parametrize(("tokens", "kernel"), [(12, "hopper_split_k"), (20, "stream_k")])
def test_few_rows_an_expert_split_k_unless_the_call_is_invariant(tokens, kernel):
    arguments = layer(tokens=tokens)
    assert kernels(ty.moe, *arguments) == [kernel] * 2
    assert "sort the rows by expert" in str(explain(ty.moe, *arguments, invariant=True, device="H100"))


@pytest.mark.parametrize("bounds", [{}, {"max_tokens": 100}, {"capacity": 64}])
def test_tiles_are_for_the_rows_that_a_real_dispatch_expects(bounds):
    arguments = layer(tokens=4)
    with ty.Exchange(
        ty.local_group(1)[0], num_experts=EXPERTS, top_k=TOP_K, hidden=1024, max_tokens=999, device="cpu"
    ) as exchange:
        x, ids = torch.zeros(4, 1024, dtype=torch.bfloat16), torch.zeros(4, TOP_K, dtype=torch.int64)
        real = exchange.dispatch(x, ids, **bounds).route.groups.expected_rows
        found = explain(ty.moe, *arguments, exchange=exchange, **bounds, device="H100").kernels
    assert [(choice.kernel, choice.expected_rows) for choice in found] == [("hopper_16bit", real)] * 2


def test_expected_rows_choose_the_tile():
    def tile_rows(expected):
        arguments = meta(4096, 1024), meta(EXPERTS, 512, 1024), groups_of(expected)
        return explain(ty.grouped_gemm, *arguments, device="H100").kernels[0].tile[0]

    assert [tile_rows(expected) for expected in (8, 90, None)] == [32, 128, 256]


def test_passes_and_extra_gemms_are_listed():
    x, ids, weights, gate_up, down = layer()
    first, second = explain(ty.experts, x, gate_up, down, groups_of(), format="fp8", device="H100").kernels
    assert (first.kernel, second.kernel) == ("hopper_fp8", "hopper_fp8")
    assert "quantise the rows to 'fp8'" in first.passes

    for gemm in explain(ty.moe, *layer(tokens=999, format="mxfp4"), format="fp8", device="H100").kernels:
        assert not any(step.startswith("copy the rows") for step in gemm.passes)

    def gemms(*arguments, **options):
        return [choice.gemm for choice in explain(ty.moe, *arguments, **options, device="H100").kernels]

    assert gemms(x, ids, weights, gate_up, down, shared=(gate_up[0], down[0])) == [
        "shared gate_up",
        "shared down",
        "gate_up",
        "down",
    ]
    assert gemms(*layer(inner=500)) == ["gate_up (gate)", "gate_up (up)", "down"]
    assert gemms(x, ids, weights, gate_up.chunk(2, 1), down, activation=pytest.fail) == ["gate", "up", "down"]
    assert gemms(*layer(tokens=0)) == []


def test_weight_gradient_is_explained():
    arguments = meta(512, 256), meta(512, 128), groups_of()
    assert kernels(ty.grouped_gemm_wgrad, *arguments, format="fp8") == ["hopper_fp8"]
    total = meta(EXPERTS, 256, 128)
    assert kernels(ty.grouped_gemm_wgrad, *arguments, out=total, accumulate=True) == ["portable"]


def test_portable_setting_and_autocast_count(monkeypatch):
    wide = [torch.empty_like(t, device="cpu") for t in layer(hidden=64, inner=64, dtype=torch.float32)]
    with torch.autocast("cpu", torch.bfloat16):
        assert kernels(ty.moe, *wide) == ["hopper_16bit"] * 2
    monkeypatch.setenv("TOKENYARD_PORTABLE", "1")
    assert "portable, because TOKENYARD_PORTABLE is set" in str(explain(ty.moe, *layer(), device="H100"))


@pytest.mark.parametrize(
    ("change", "options", "error", "message"),
    [
        ({}, {"device": None}, ValueError, "x is on meta, so explain needs a device"),
        ({}, {"device": "H1000"}, ValueError, "known by name are 'A100'.*'H100'"),
        ({}, {"device": "cuda:99"}, ValueError, "The device is cuda:99, but"),
        ({}, {"device": 0.5}, TypeError, "device is 0.5"),
        ({}, {"sms": 0}, ValueError, "sms is 0"),
        ({}, {"format": "fp7"}, ValueError, "format is 'fp7'"),
        ({}, {"activation": "swish"}, ValueError, "activation is 'swish'"),
        ({}, {"exchange": 3}, TypeError, "exchange is a int"),
        ({}, {"weights": None}, TypeError, "moe: got an unexpected keyword argument 'weights'"),
        ({0: None}, {}, TypeError, "x is a NoneType"),
        ({0: meta(256, 1024, dtype=torch.float32)}, {}, TypeError, "x is float32.*bfloat16 or float16"),
        ({1: meta(3, TOP_K, dtype=torch.int64)}, {}, ValueError, r"topk_ids has shape \[3, 2\]"),
        ({4: meta(EXPERTS, 1000, 512)}, {}, ValueError, "down has shape .* hidden=1024"),
    ],
)
def test_bad_arguments_are_refused_by_name(change, options, error, message):
    arguments = [change.get(index, given) for index, given in enumerate(layer())]
    with pytest.raises(error, match=message):
        explain(ty.moe, *arguments, **{"device": "H100", **options})


def test_first_argument_must_be_a_call_with_gemms():
    for wrong in (ty.quantize, meta(1)):
        with pytest.raises(TypeError, match=r"must be tokenyard\.moe"):
            explain(wrong, *layer())


def test_preactivation_is_free_only_where_the_first_kernel_stores_it(device):
    def is_free(*first, gated=True, interleaved=False):
        layouts = [(w.shape, w.stride(), w.storage_offset()) for w in first]
        return _C.preactivation_is_free(-1 if device == "cpu" else 0, layouts, gated, interleaved)

    w = meta(EXPERTS, 256, 128)
    assert (
        is_free(w)
        == is_free(*w.chunk(2, 1))
        == (device == "cpu" or torch.cuda.get_device_capability()[0] == 9)
    )
    assert is_free(w, gated=False) == is_free(w, interleaved=True) == is_free(w.mT) == (device == "cpu")


def test_fall_back_reaches_the_logger_once_for_each_reason():
    """In a process of its own, since it is once in a process. Without a GPU, explain logs in the call's place."""
    program = """
        import concurrent.futures, logging, torch
        import tokenyard as ty
        from tokenyard import _C
        from tokenyard.explain import explain

        logging.basicConfig(format="%(name)s %(levelname)s %(message)s")
        groups = ty.Groups(*torch.tensor([[0], [32]], dtype=torch.int32))
        rows, w = torch.zeros(32, 64, dtype=torch.bfloat16), torch.zeros(1, 16, 64, dtype=torch.bfloat16)
        cases = [(rows, w), (rows, ty.quantize(w.half(), "int4_g32")), (rows[:, 1:], w[..., 1:])]
        for case in cases:
            explain(ty.grouped_gemm, *case, groups, device="H100")
        logging.getLogger("marker").warning("nothing before this")

        silent = _C.Explainer
        _C.Explainer = lambda device, sms, log: silent(device, sms, True)
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda case: explain(ty.grouped_gemm, *case, groups, device="H100"), cases * 8))
    """
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program)],
        capture_output=True,
        text=True,
        timeout=240,
        check=True,
    )
    marker, *logged = [line for line in done.stderr.splitlines() if " WARNING " in line]
    assert marker.startswith("marker")
    assert [line.startswith("tokenyard WARNING") and "portable kernel" in line for line in logged] == [
        True
    ] * 2
    assert sum("multiples of 16 bytes" in line for line in logged) == 1


def test_training_on_one_rank_gathers_many_rows_if_it_keeps_the_preactivation():
    arguments = layer(tokens=4096)
    arguments[3].requires_grad_()
    assert kernels(ty.moe, *arguments) == ["hopper_gathering", "hopper_16bit"]
    assert kernels(ty.moe, *arguments, recompute=True) == ["hopper_16bit"] * 2
