"""SGLang's own expert layer on one rank, filled by its own loader."""

import pytest
import torch
from checkpoints import KINDS, Checkpoint, assert_close, batch, expected, repack_on_any_device
from hypothesis import given
from hypothesis import strategies as st
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.model_executor.model_runner_components import weight_updater
from sglang_layers import empty_layer, engine, finish_loading, load, loaded_layer, routed, run

import tokenyard as ty

# SGLang leaves the first on its own kernel, and runs the second with 16-bit rows.
SERVED = sorted(KINDS.keys() - {"int4_asymmetric_compressed", "mxfp4_fp8_rows"})


def storages(layer):
    return {p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for p in layer.parameters()}


def tensors_of(weight):
    names = ("data", "outer_scale") if isinstance(weight, ty.Repacked) else ("data", "scales", "zero_points")
    return [t for name in names if (t := getattr(weight, name, None)) is not None]


@pytest.mark.parametrize("kind", SERVED)
def test_weights_from_the_loader_give_the_checkpoints_results_and_have_no_second_copy(device, kind):
    # With Marlin, SGLang makes an NVFP4 layer on any device.
    engine(moe_runner_backend="marlin" if kind == "nvfp4_modelopt" else "auto")
    checkpoint = Checkpoint(kind)
    with repack_on_any_device():
        layer = loaded_layer(checkpoint)
    x, logits = batch(checkpoint, 9)
    assert_close(run(layer, x, logits), expected(checkpoint, x, logits), checkpoint)

    experts, owned = layer.quant_method.tokenyard.experts, storages(layer)
    for tensor in tensors_of(experts.gate_up) + tensors_of(experts.down):
        assert tensor.untyped_storage().data_ptr() in owned
    stored = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    assert sum(owned.values()) < 1.2 * stored


@pytest.mark.parametrize("runner", ["triton", "marlin", "deep_gemm"])
def test_runner_that_sglang_chose_changes_neither_the_padding_nor_the_scale(device, runner):
    engine(moe_runner_backend=runner)
    checkpoint = Checkpoint("mxfp4", inner=96)
    layer, (x, logits) = loaded_layer(checkpoint, routed_scaling_factor=2.5), batch(checkpoint, 9)
    assert layer.w2_weight.shape[1] == checkpoint.hidden
    assert not layer.should_fuse_routed_scaling_factor_in_topk
    assert_close(run(layer, x, logits), 2.5 * expected(checkpoint, x, logits), checkpoint)


def test_any_batch_with_unused_slots_gives_the_reference_and_leaves_its_input(device):
    engine()
    checkpoint = Checkpoint()
    layer = loaded_layer(checkpoint, inplace=True)

    @given(tokens=st.integers(0, 40), padding=st.integers(0, 5), seed=st.integers(0, 99))
    def check(tokens, padding, seed):
        x, logits = batch(checkpoint, tokens + padding, seed)
        # SGLang pads a batch for its graphs with rows that may hold anything.
        choice, x[tokens:] = routed(logits), torch.nan
        choice.topk_ids[tokens:] = -1
        before = x.clone()
        out = layer(x, choice)
        assert torch.equal(x[:tokens], before[:tokens])
        assert not out[tokens:].any()
        if tokens:
            assert_close(out[:tokens], expected(checkpoint, x[:tokens], logits[:tokens]), checkpoint)

    check()


CLAMPED = {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 0.7}


@pytest.mark.parametrize(
    ("options", "activation"),
    [
        ({"activation": "gelu"}, "geglu"),
        ({"activation": "gelu_tanh"}, "geglu_tanh"),
        ({"activation": "gelu", "is_gated": False}, "gelu"),
        ({"activation": "relu2", "is_gated": False}, "relu2"),
        ({"activation": "situ", "gemm1_alpha": 4.0, "gemm1_clamp_limit": 25.0}, "situ"),
        ({"swiglu_limit": 0.7}, ty.Activation("swiglu", limit=0.7)),
        (
            CLAMPED | {"gate_up_interleaved": False},
            ty.Activation("swiglu", alpha=1.702, limit=0.7, up_offset=1),
        ),
    ],
    ids=str,
)
def test_activations(device, options, activation):
    engine()
    checkpoint = Checkpoint(gated=options.get("is_gated", True))
    layer, (x, logits) = loaded_layer(checkpoint, **options), batch(checkpoint, 9)
    assert_close(run(layer, x, logits), expected(checkpoint, x, logits, activation), checkpoint)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["bf16", "mxfp4"])
def test_whole_stacks_with_biases_and_alternating_rows_as_gpt_oss_loads_them(device, kind, dtype):
    engine()
    checkpoint = Checkpoint(kind, inner=96, bias=True)
    layer = empty_layer(
        checkpoint, with_bias=True, use_weight_loader_fused=kind == "bf16", params_dtype=dtype, **CLAMPED
    )
    for part in {name.split(".")[2] for name in checkpoint.tensors}:
        gate, up, down = (
            torch.stack([checkpoint.tensors[f"{e}.{name}_proj.{part}"] for e in range(checkpoint.experts)])
            for name in ("gate", "up", "down")
        )
        for shard, stack in (("w13", torch.stack([gate, up], 2).flatten(1, 2)), ("w2", down)):
            name = f"{shard}_{part.replace('bias', 'weight_bias')}"
            parameter = getattr(layer, name)
            parameter.weight_loader(parameter, stack, name, shard, *([] if kind == "bf16" else [None]))
    with repack_on_any_device():
        finish_loading(layer)
    x, logits = batch(checkpoint, 9)
    wanted = expected(checkpoint, x, logits, ty.Activation("swiglu", alpha=1.702, limit=0.7, up_offset=1))
    assert_close(run(layer, x.to(dtype), logits), wanted, checkpoint)


def test_weight_on_the_input_as_in_llama_4(device):
    engine()
    checkpoint = Checkpoint()
    layer, (x, logits) = (
        loaded_layer(checkpoint, top_k=1, apply_router_weight_on_input=True),
        batch(checkpoint, 9),
    )
    scores, ids = logits.topk(1)
    out = layer(x, StandardTopKOutput(scores.sigmoid(), ids, logits))
    assert_close(out, expected(checkpoint, x * scores.sigmoid(), logits, top_k=1), checkpoint)


@pytest.mark.parametrize("kind", ["bf16", "fp8_block", "fp8_channel_compressed"])
def test_weights_that_stay_as_they_were_loaded_can_be_updated_in_place(device, kind):
    engine()
    layer, new = loaded_layer(Checkpoint(kind)), Checkpoint(kind, seed=1)
    before = storages(layer)
    assert weight_updater._unsupported_derived_weight_cache_error(layer) is None
    load(layer, new)
    x, logits = batch(new, 9)
    assert_close(run(layer, x, logits), expected(new, x, logits), new)
    assert storages(layer) == before


@pytest.mark.parametrize("kind", ["fp8_tensor", "mxfp4", "int4_gptq"])
def test_converted_weights_refuse_an_update_and_survive_the_end_of_one(device, kind):
    engine()
    checkpoint = Checkpoint(kind)
    with repack_on_any_device():
        layer = finish_loading(loaded_layer(checkpoint))
    assert "can be neither updated nor exported" in weight_updater._unsupported_derived_weight_cache_error(
        layer
    )
    x, logits = batch(checkpoint, 9)
    assert_close(run(layer, x, logits), expected(checkpoint, x, logits), checkpoint)


@pytest.mark.parametrize("kind", ["bf16", "fp8_tensor", "nvfp4_compressed", "int4_awq"])
def test_parameters_hold_all_that_the_memory_saver_has_to_restore(device, kind):
    engine()
    checkpoint = Checkpoint(kind)
    with repack_on_any_device():
        layer = loaded_layer(checkpoint)
    x, logits = batch(checkpoint, 9)
    awake, backup = run(layer, x, logits), [p.clone() for p in layer.parameters()]
    for parameter in layer.parameters():
        parameter.untyped_storage().fill_(0)
    assert not run(layer, x, logits).any()
    for parameter, saved in zip(layer.parameters(), backup, strict=True):
        parameter.data.copy_(saved)
    assert torch.equal(run(layer, x, logits), awake)


@pytest.mark.parametrize("kind", ["bf16", "mxfp4"])
def test_layer_compiles_into_one_graph(device, kind):
    engine()
    checkpoint = Checkpoint(kind)
    with repack_on_any_device():
        layer, (x, logits) = loaded_layer(checkpoint), batch(checkpoint, 9)
    with torch.no_grad():
        out = torch.compile(layer, fullgraph=True, backend="aot_eager")(x, routed(logits))
    assert_close(out, expected(checkpoint, x, logits), checkpoint)


def test_deterministic_inference_makes_a_token_independent_of_its_batch(device):
    engine(enable_deterministic_inference=True, attention_backend="triton")
    checkpoint = Checkpoint()
    layer, (x, logits) = loaded_layer(checkpoint), batch(checkpoint, 300)
    assert layer.quant_method.tokenyard.experts.invariant
    assert torch.equal(run(layer, x, logits)[:1], run(layer, x[:1], logits[:1]))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["bf16", "fp8_block", "mxfp4"])
def test_layer_replays_in_a_graph(device, kind):
    engine()
    checkpoint = Checkpoint(kind)
    layer, (x, logits), graph = loaded_layer(checkpoint), batch(checkpoint, 16), torch.cuda.CUDAGraph()
    run(layer, x, logits)
    with torch.cuda.graph(graph):
        out = layer(x, routed(logits))
    logits.neg_()
    graph.replay()
    assert_close(out, expected(checkpoint, x, logits), checkpoint)
