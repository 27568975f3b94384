"""One rank's layer, built and loaded by vLLM's own classes."""

from unittest import mock

import pytest
import torch
from checkpoints import KINDS, Checkpoint, assert_close, batch, expected, repack_on_any_device
from hypothesis import given, settings
from hypothesis import strategies as st
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading
from vllm.model_executor.model_loader.reload.lifecycle import finish_reload, start_reload
from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts
from vllm_layers import empty_layer, engine, finish_loading, loaded_layer, run, step

import tokenyard as ty

FOUR_BITS = [kind for kind in KINDS if "4" in kind]


@pytest.fixture(autouse=True)
def config():
    with engine() as config:
        yield config


def assert_runs(layer, checkpoint, tokens=19, **options):
    x, logits = batch(checkpoint, tokens)
    assert_close(run(layer, x, logits), expected(checkpoint, x, logits, **options), checkpoint)


def storages(layer):
    return {p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for p in layer.parameters()}


@pytest.mark.parametrize(
    ("kind", "repacked"), [*((kind, False) for kind in KINDS), *((kind, True) for kind in FOUR_BITS)]
)
def test_every_kind_of_checkpoint_gives_its_values_from_the_memory_it_was_loaded_into(device, kind, repacked):
    checkpoint = Checkpoint(kind)
    layer = empty_layer(checkpoint)
    list(layer.load_weights(checkpoint.tensors.items()))
    stored, address = (
        sum(p.nbytes for p in layer.parameters()),
        max(storages(layer).items(), key=lambda s: s[1]),
    )
    with mock.patch("tokenyard.integrations.serving.weights._is_worth_repacking", return_value=repacked):
        finish_loading(layer)
    for tokens in (1, 19):
        assert_runs(layer, checkpoint, tokens)

    gate_up = layer.routed_experts.quant_method.tokenyard.experts.gate_up
    assert isinstance(gate_up, ty.Repacked) == repacked
    assert gate_up.data.data_ptr() == address[0]
    # A scale for each tensor becomes one for each row, which in rows this short is 5%.
    assert sum(storages(layer).values()) < 1.06 * stored


@settings(max_examples=12)
@given(
    kind=st.sampled_from(["bf16", "mxfp4", "nvfp4_modelopt", "int4_compressed"]),
    experts=st.integers(2, 9),
    hidden=st.integers(1, 4),
    inner=st.integers(1, 5),
    tokens=st.integers(1, 64),
)
def test_any_shape_gives_the_reference(device, kind, experts, hidden, inner, tokens):
    checkpoint = Checkpoint(kind, experts=experts, hidden=64 * hidden, inner=32 * inner)
    with repack_on_any_device():
        assert_runs(loaded_layer(checkpoint), checkpoint, tokens)


@pytest.mark.parametrize(
    ("options", "activation"),
    [
        ({"activation": "silu", "swiglu_limit": 0.5}, ty.Activation("swiglu", limit=0.5)),
        ({"activation": "gelu"}, "geglu"),
        ({"activation": "gelu_tanh"}, "geglu_tanh"),
        ({"activation": "situ", "activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0}, "situ"),
        ({"activation": "swigluoai"}, ty.Activation("gpt_oss", interleaved=True)),
        (
            {
                "activation": "swigluoai_uninterleave",
                "swiglu_limit": 2.0,
                "swiglu_alpha": 1.5,
                "swiglu_beta": 1.0,
            },
            ty.Activation("swiglu", alpha=1.5, limit=2.0, up_offset=1.0),
        ),
        ({"activation": "relu2_no_mul", "ckpt_names": ("up_proj", "down_proj", None)}, "relu2"),
        ({"activation": "gelu_no_mul", "ckpt_names": ("up_proj", "down_proj", None)}, "gelu"),
    ],
    ids=lambda value: value["activation"] if isinstance(value, dict) else "",
)
def test_activations_and_biases(device, options, activation):
    checkpoint = Checkpoint(gated="ckpt_names" not in options, bias=True)
    assert_runs(loaded_layer(checkpoint, **options), checkpoint, activation=activation)


@pytest.mark.parametrize("kind", ["bf16", "fp8_block", "nvfp4_modelopt", "int4_gptq", "int4_awq"])
def test_model_in_float16(device, kind):
    checkpoint = Checkpoint(kind)
    with repack_on_any_device():
        layer = loaded_layer(checkpoint, params_dtype=torch.float16)
    x, logits = batch(checkpoint, 9)
    out = run(layer, x.half(), logits)
    assert out.dtype == torch.float16
    assert_close(out, expected(checkpoint, x, logits), checkpoint)


def test_kimi_k3s_routing(device):
    checkpoint = Checkpoint("mxfp4_compressed", experts=896, hidden=64, inner=64)
    situ = {"activation": "situ", "activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0}
    assert_runs(loaded_layer(checkpoint, top_k=16, **situ), checkpoint, activation="situ", top_k=16)


def test_batch_invariance_reaches_the_kernels(device, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    checkpoint = Checkpoint()
    layer, (x, logits) = loaded_layer(checkpoint), batch(checkpoint, 64)
    assert layer.routed_experts.quant_method.tokenyard.experts.invariant
    assert_close(run(layer, x, logits), expected(checkpoint, x, logits), checkpoint)
    if device == "cuda":
        assert torch.equal(run(layer, x[:1], logits[:1]), run(layer, x, logits)[:1])


def test_gpt_oss_loads_through_its_own_class(device):
    checkpoint = Checkpoint("mxfp4", inner=96, bias=True)
    checkpoint.kind = checkpoint.kind._replace(config={"quant_method": "gpt_oss_mxfp4"})
    layer = empty_layer(checkpoint, activation="swigluoai", routed_experts_cls=GptOssRoutedExperts)
    assert layer.routed_experts.quant_method.experts_cls.__name__ == "Tokenyard"
    for expert in range(checkpoint.experts):
        for part in ("weight", "weight_scale", "bias"):
            gate, up, down = (
                checkpoint.tensors[f"{expert}.{name}_proj.{part}"] for name in ("gate", "up", "down")
            )
            for stack, tensor in (("w13", torch.cat([gate, up])), ("w2", down)):
                parameter = getattr(layer.routed_experts, f"{stack}_{part}")
                parameter.weight_loader(parameter, tensor, f"{stack}_{part}", f"gpt_oss_{stack}", expert)
    with repack_on_any_device():
        finish_loading(layer)
    assert_runs(layer, checkpoint, activation=ty.Activation("gpt_oss", interleaved=True))


def test_router_weight_on_the_input(device):
    checkpoint = Checkpoint()

    def sigmoid_of_best(hidden_states, gating_output, topk, renormalize):
        scores, ids = gating_output.topk(topk)
        return scores.sigmoid(), ids.int()

    layer = loaded_layer(
        checkpoint, top_k=1, apply_router_weight_on_input=True, custom_routing_function=sigmoid_of_best
    )
    x, logits = batch(checkpoint, 9)
    weighted = x * logits.amax(1, keepdim=True).sigmoid()
    assert_close(run(layer, x, logits), expected(checkpoint, weighted, logits, top_k=1), checkpoint)


def test_shared_expert_in_a_compiled_layer(device):
    checkpoint = Checkpoint()
    shared = torch.nn.Linear(checkpoint.hidden, checkpoint.hidden, device=device, dtype=torch.bfloat16)
    layer = loaded_layer(checkpoint, shared_experts=shared)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 40):
        x, logits = batch(checkpoint, tokens)
        wanted = expected(checkpoint, x, logits) + shared(x).detach().cpu()
        assert_close(run(compiled, x, logits), wanted, checkpoint)


def replayable(layer, x, logits):
    """On a GPU it replays a graph, which holds the weights' addresses."""
    run(layer, x, logits)
    if not x.is_cuda:
        return lambda: run(layer, x, logits)
    graph = torch.cuda.CUDAGraph()
    with step(len(x)), torch.cuda.graph(graph):
        out = layer(x, logits)
    return lambda: (graph.replay(), out.clone())[1]


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
@pytest.mark.parametrize("kind", ["bf16", "fp8_tensor", "mxfp4", "nvfp4_compressed", "int4_awq"])
def test_reloaded_weights_replace_the_old_in_place(device, kind, mode, monkeypatch):
    """It is how an engine wakes from sleep at level 2."""
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    old, new = Checkpoint(kind), Checkpoint(kind, seed=1)
    x, logits = batch(old, 7)
    with repack_on_any_device():
        layer = empty_layer(old)
        record_metadata_for_reloading(layer)
        list(layer.load_weights(old.tensors.items()))
        finish_loading(layer)
        forward, before = replayable(layer, x, logits), storages(layer)
        start_reload(layer)
        list(layer.load_weights(new.tensors.items()))
        finish_reload(layer, mock.Mock(dtype=torch.bfloat16, quantization=None), torch.device(device))
    assert storages(layer) == before
    assert_close(forward(), expected(new, x, logits), new)


@pytest.mark.gpu
def test_graph_is_right_after_sleep_and_wake(device):
    from vllm.device_allocator.cumem import CuMemAllocator

    allocator, checkpoint = CuMemAllocator.get_instance(), Checkpoint("mxfp4")
    with allocator.use_memory_pool("weights"):
        layer = loaded_layer(checkpoint)
    x, logits = batch(checkpoint, 7)
    forward = replayable(layer, x, logits)
    assert allocator.get_current_usage() >= sum(storages(layer).values())
    allocator.sleep(("weights",))
    allocator.wake_up()
    assert_close(forward(), expected(checkpoint, x, logits), checkpoint)
