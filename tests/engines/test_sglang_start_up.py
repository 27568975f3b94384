"""The switch, and what users are told about a layer, an option or a version that tokenyard cannot serve."""

import contextlib
import logging
import os
import subprocess
import sys

import pytest
import torch
from checkpoints import KINDS, Checkpoint, compressed
from sglang.srt import plugins
from sglang.srt.environ import envs
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.runtime_context import get_context
from sglang_layers import empty_layer, engine, loaded_layer

from tokenyard.integrations import sglang as back_end
from tokenyard.integrations.sglang.method import Method


@pytest.fixture
def messages(caplog, monkeypatch):
    monkeypatch.setattr(back_end.SGLANG, "_logged", set())
    caplog.set_level(logging.INFO, back_end.SGLANG.logger.name)
    return lambda: [record.getMessage() for record in caplog.records if record.name == "sglang.tokenyard"]


def test_plug_in_imports_and_sets_nothing_while_it_is_off():
    program = """if True:
        import os, sys
        from importlib.metadata import entry_points
        before = dict(os.environ)
        entry_points(group="sglang.srt.plugins")["tokenyard"].load()()
        assert os.environ == before and not {"tokenyard", "torch", "sglang"} & set(sys.modules)
    """
    environment = {name: text for name, text in os.environ.items() if name != "SGLANG_USE_TOKENYARD"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


def test_bad_switch_stops_sglang_though_it_only_logs_a_plug_ins_exceptions(monkeypatch):
    monkeypatch.setenv("SGLANG_USE_TOKENYARD", "yes")
    monkeypatch.setattr(plugins, "_plugins_loaded", False)
    with pytest.raises(SystemExit, match="SGLANG_USE_TOKENYARD is 'yes', but must be 1 or 0"):
        plugins.load_plugins()


def test_hook_that_has_moved_stops_sglang_and_is_named_with_the_tested_version(monkeypatch):
    monkeypatch.setattr(plugins, "_plugins_loaded", False)
    monkeypatch.setattr(back_end, "install", back_end.install.__wrapped__)
    monkeypatch.delattr("sglang.srt.layers.moe.fused_moe_triton.layer.create_moe_dispatcher")
    with pytest.raises(SystemExit, match=r"create_moe_dispatcher is missing.*tested with SGLang 1\.0"):
        plugins.load_plugins()


def test_layers_that_it_runs_get_one_line_and_nan_becomes_an_error(device, messages):
    engine()
    first, _ = (loaded_layer(Checkpoint("fp8_block")) for _ in range(2))
    assert messages() == [
        f"tokenyard runs {first.layer_name} and any layers like it, with fp8_block weights and no exchange."
    ]
    assert envs.SGLANG_ENABLE_NAN_LOGITS_CHECK.get()


def assert_left_alone(layers, messages, why):
    assert not any(isinstance(layer.quant_method, Method) for layer in layers)
    [message] = messages()
    assert message.startswith(
        f"tokenyard leaves {layers[0].layer_name} and any layers like it on SGLang's own"
    )
    assert why in message


INT8 = compressed("pack-quantized", {"type": "int", "num_bits": 8, "strategy": "group", "group_size": 128})
FP8 = KINDS["fp8_tensor"].config


@pytest.mark.parametrize(
    ("config", "options", "why"),
    [
        (None, {"no_combine": True, "inplace": False}, "no_combine=True"),
        (None, {"gemm1_clamp_limit": 7.0}, "no activation 'silu' with is_gated=True, gemm1_clamp_limit=7.0"),
        (None, {"activation": "situ", "gemm1_alpha": 2.0, "gemm1_clamp_limit": 25.0}, "gemm1_alpha=2.0"),
        (None, {"is_gated": False}, "no activation 'silu' with is_gated=False"),
        (None, {"apply_router_weight_on_input": True}, "weighs its input"),
        (None, {"params_dtype": torch.float64}, "torch.float64"),
        (FP8, {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0}, "rows alternate"),
        (FP8 | {"weight_block_size": [64, 64]}, {}, "blocks of [64, 64]"),
        (INT8, {}, "8-bit integers"),
        (KINDS["int4_asymmetric_compressed"].config, {}, "asymmetric"),
        ({"quant_method": "w8a8_int8"}, {}, "does not read the weights of W8A8Int8MoEMethod"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_layer_that_it_cannot_run_stays_with_sglang_and_gets_one_line(device, messages, config, options, why):
    engine()
    checkpoint = Checkpoint()
    checkpoint.kind = checkpoint.kind._replace(config=config)
    assert_left_alone([empty_layer(checkpoint, **options) for _ in range(2)], messages, why)


@pytest.mark.parametrize(
    ("option", "why"),
    [
        ({"enable_lora": True}, "--enable-lora"),
        ({"cpu_offload_gb": 1}, "offloaded"),
        ({"weight_cache_mode": "client"}, "--weight-cache-mode"),
        ({"enable_nvidia_megakernel": True}, "--enable-nvidia-megakernel"),
        ({"cuda_graph_persistence": "save"}, "--cuda-graph-persistence"),
        ({"load_format": "sharded_state"}, "--load-format is sharded_state, with fp8_tensor weights"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_option_that_it_cannot_serve_is_named(device, messages, option, why):
    engine()
    # Most of them need a GPU or a server to get past SGLang's own checks.
    get_context().override("test", **option)
    assert_left_alone([empty_layer(Checkpoint("fp8_tensor"))], messages, why)


def test_runner_that_reorders_the_weights_keeps_them(device, messages):
    engine(moe_runner_backend="flashinfer_cutlass")
    assert_left_alone([empty_layer(Checkpoint())], messages, "--moe-runner-backend is flashinfer_cutlass")


def test_subclass_and_model_with_kernels_of_its_own_keep_their_layers(device, messages):
    class OtherExperts(FusedMoE):
        pass

    class Block(torch.nn.Module):
        __module__ = "sglang.srt.models.beam"

        def __init__(self):
            super().__init__()
            self.experts = empty_layer(Checkpoint())

    engine()
    assert not isinstance(OtherExperts(4, 128, 128, 0, top_k=2).quant_method, Method)
    assert not isinstance(Block().experts.quant_method, Method)
    first, second = messages()
    assert "it is a OtherExperts" in first
    assert "this model has code of its own" in second


def test_model_that_would_sum_the_results_of_an_all_to_all_again_is_refused(device, messages):
    engine(moe_a2a_backend="deepep")
    # Without DeepEP, SGLang then fails.
    with contextlib.suppress(ImportError):
        FusedMoE(4, 128, 128, 0, top_k=2, reduce_results=True)
    [message] = messages()
    assert "this model is not written for an all-to-all" in message
