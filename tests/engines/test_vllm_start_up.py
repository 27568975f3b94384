"""The switch, and what users are told about a layer, an option or a version that tokenyard cannot serve."""

import logging
import os
import runpy
import subprocess
import sys
from importlib import metadata

import pytest
from checkpoints import Checkpoint, compressed
from vllm import envs
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm_layers import empty_layer, engine, loaded_layer, make_config, step_result

from tokenyard.integrations import vllm as back_end
from tokenyard.integrations.vllm import nans


@pytest.fixture
def messages(caplog, monkeypatch):
    """Of tokenyard's logger. vLLM's loggers do not pass theirs on to pytest's handler."""
    monkeypatch.setattr(back_end.VLLM, "_logged", set())
    monkeypatch.setattr(back_end.VLLM.logger, "handlers", [caplog.handler])
    monkeypatch.setattr(back_end.VLLM.logger, "propagate", False)
    caplog.set_level(logging.INFO, back_end.VLLM.logger.name)
    return lambda: [record.getMessage() for record in caplog.records if record.name == "vllm.tokenyard"]


@pytest.mark.parametrize("value", [None, "0"])
def test_plug_in_imports_and_sets_nothing_while_it_is_off(value):
    program = """if True:
        import os, sys
        from importlib.metadata import entry_points
        before = dict(os.environ)
        entry_points(group="vllm.general_plugins")["tokenyard"].load()()
        assert os.environ == before and not {"tokenyard", "torch", "vllm"} & set(sys.modules)
    """
    environment = {name: text for name, text in os.environ.items() if name != "VLLM_USE_TOKENYARD"}
    environment |= {} if value is None else {"VLLM_USE_TOKENYARD": value}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


def test_switch_takes_only_1_or_0(monkeypatch):
    monkeypatch.setenv("VLLM_USE_TOKENYARD", "yes")
    with pytest.raises(ValueError, match="VLLM_USE_TOKENYARD is 'yes', but must be 1 or 0"):
        metadata.entry_points(group="vllm.general_plugins")["tokenyard"].load()()


def test_switch_keeps_compiled_graphs_apart(device):
    make_config()
    assert envs.compile_factors()["VLLM_USE_TOKENYARD"] is True


def test_hook_that_has_moved_is_named_with_the_tested_version(monkeypatch):
    monkeypatch.setattr(RoutedExperts, "_get_quant_method", lambda self, name: None)
    monkeypatch.delattr("vllm.v1.worker.ubatching.dbo_yield")
    with pytest.raises(
        RuntimeError, match=r"has no parameter 'prefix'.*dbo_yield is missing.*tested with vLLM 0\.36"
    ):
        back_end.install.__wrapped__()


def test_untested_version_gets_a_warning(messages, monkeypatch):
    monkeypatch.setattr(back_end.VLLM, "version", "0.99.1")
    back_end.VLLM.require(back_end._HOOKS)
    assert messages() == ["tokenyard was tested with vLLM 0.36, and this is 0.99.1. Its hooks are all there."]


def test_layers_that_it_runs_get_one_line(device, messages):
    with engine():
        first, _ = (loaded_layer(Checkpoint("fp8_block")) for _ in range(2))
    assert messages() == [
        f"tokenyard runs {first.layer_name} and any layers like it, with fp8_block weights and no exchange."
    ]


class OtherExperts(RoutedExperts):
    pass


def with_config(**config):
    checkpoint = Checkpoint()
    checkpoint.kind = checkpoint.kind._replace(config=config or None)
    return checkpoint


INT8 = compressed("pack-quantized", {"type": "int", "num_bits": 8, "strategy": "group", "group_size": 128})
INT4_CHANNELS = compressed("pack-quantized", {"type": "int", "num_bits": 4, "strategy": "channel"})
FP8_64 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [64, 64]}


@pytest.mark.parametrize(
    ("config", "options", "why"),
    [
        ({}, {"activation": "swiglustep"}, "no activation 'swiglustep'"),
        ({}, {"activation": "situ", "activation_situ_beta": 2.0}, "constants (2.0, None)"),
        ({}, {"swiglu_alpha": 1.5}, "swiglu_alpha=1.5"),
        ({}, {"apply_router_weight_on_input": True}, "weighs its input"),
        ({}, {"routed_experts_cls": OtherExperts}, "it is a OtherExperts"),
        (INT8, {}, "8-bit integers"),
        (INT4_CHANNELS, {}, "only for a kernel of its own"),
        (FP8_64, {}, "blocks of [64, 64]"),
    ],
)
def test_other_layers_are_left_to_vllm_with_one_line(device, messages, config, options, why, monkeypatch):
    def outcome():
        """vLLM may have no kernel for it either, on the CPU above all."""
        try:
            method = empty_layer(with_config(**config), **options).routed_experts.quant_method
        except (AssertionError, NotImplementedError, ValueError) as error:
            return repr(error)
        return type(method), method.experts_cls

    with engine():
        found = [outcome(), outcome()]
        monkeypatch.setattr(RoutedExperts, "_get_quant_method", RoutedExperts._get_quant_method.__wrapped__)
        assert found == [outcome()] * 2
    (message,) = messages()
    assert "on vLLM's own kernel, because" in message
    assert why in message


def test_overlapped_batches_need_no_other_exchange_but_refuse_a_layer_that_is_left(device):
    with engine() as config:
        options = {"data_parallel_size": 2, "enable_expert_parallel": True, "ubatch_size": 2}
        overlapped = make_config(**options).parallel_config
        assert (overlapped.use_ubatching, overlapped.all2all_backend) == (True, "allgather_reducescatter")
        config.parallel_config = overlapped
        with pytest.raises(ValueError, match=r"no activation 'swiglustep'.*leave out --enable-dbo"):
            empty_layer(Checkpoint(), activation="swiglustep", dp_size=1)


def test_nan_logits_become_an_error_and_not_tokens(device):
    with engine():
        assert step_result().sampled_token_ids == [[7]]
        with pytest.raises(RuntimeError, match="NaNs detected in logits"):
            step_result(nans=1)


def test_hooks_of_the_check_in_graphs_are_there():
    """Only a GPU's worker asks for them."""
    back_end.VLLM.require(nans._HOOKS)


@pytest.mark.parametrize(
    ("setting", "raises", "moves"),
    [
        ({}, True, True),
        ({"VLLM_RAISE_ON_LOGIT_NANS": "1"}, True, False),
        ({"VLLM_RAISE_ON_LOGIT_NANS": "0"}, False, False),
        ({"VLLM_COMPUTE_NANS_IN_LOGITS": "1"}, True, False),
        ({"VLLM_MOE_SKIP_PADDING": "0"}, True, False),
    ],
)
def test_check_for_nan_stays_as_a_user_sets_it(monkeypatch, setting, raises, moves):
    monkeypatch.setattr(envs, "environment_variables", runpy.run_path(envs.__file__)["environment_variables"])
    for name, value in setting.items():
        monkeypatch.setenv(name, value)
    nans.raise_by_default()
    assert envs.VLLM_RAISE_ON_LOGIT_NANS is envs.VLLM_COMPUTE_NANS_IN_LOGITS is raises
    assert nans._may_move() == moves
