"""A quantised checkpoint that is damaged or unknown gives every rank an error that names the file and the tensor."""

import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from support.ranks import on_threads
from support.stored_checkpoints import NAMES, ROOT, edited_copy
from tokenyard.integrations.transformers import from_pretrained

LAST = "model.layers.0.mlp.experts.3.down_proj"


def errors_on(ranks, folder):
    def body(group):
        with pytest.raises(ValueError, match=re.escape(str(folder))) as error:
            from_pretrained(folder, group, max_tokens=16)
        return str(error.value)

    return on_threads(ranks, "cpu", body)


@given(data=st.data())
def test_any_tensor_that_is_missing_misshapen_or_of_another_type_is_named(data, tmp_path_factory):
    name = data.draw(st.sampled_from(NAMES))
    stored = load_file(ROOT / name / "model.safetensors")
    keys = sorted(
        key
        for key in stored
        if re.search(r"proj[._](q?weight|scales|weight_(packed|scale|zero|global).*)$", key)
    )
    key, fault = data.draw(st.sampled_from(keys)), data.draw(st.sampled_from(["missing", "shape", "type"]))
    tensor = stored[key]

    def damage(tensors):
        del tensors[key]
        if fault != "missing":
            tensors[key] = (
                torch.cat([torch.atleast_1d(tensor)] * 3)
                if fault == "shape"
                else torch.ones(tensor.shape).short()
            )

    for message in errors_on(2, edited_copy(name, tmp_path_factory.mktemp("damaged"), damage)):
        assert key.rpartition("proj")[0] in message


def test_file_that_is_cut_off_names_the_tensor_that_it_ends_in(tmp_path):
    file = edited_copy("modelopt-nvfp4", tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    for message in errors_on(3, tmp_path):
        assert re.search(r"model\.safetensors is damaged.*cut off in model\.layers\.0\.\S+weight", message)


def _widen_the_second_ranks_scales(tensors):
    for expert in (2, 3):
        key = LAST.replace(".3.", f".{expert}.") + ".weight_scale"
        tensors[key] = tensors[key].double()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (
            "gptq",
            lambda all: all.update({f"{LAST}.g_idx": all[f"{LAST}.g_idx"].flip(0)}),
            "g_idx in .* reorders",
        ),
        (
            "gptq",
            lambda all: all.update({f"{LAST}.qzeros": all[f"{LAST}.qzeros"] - 1}),
            "qzeros in .* other than 8",
        ),
        (
            "gptq",
            lambda all: all.update({f"{LAST}.bias": torch.ones(64)}),
            "would not use: .*down_proj.bias in",
        ),
        (
            "modelopt-nvfp4",
            lambda all: all.update({f"{LAST}.pre_quant_scale": torch.ones(64)}),
            "pre_quant_scale in",
        ),
        (
            "llmcompressor-mxfp4",
            lambda all: all.update({f"{LAST}.weight_g_idx": torch.ones(64)}),
            "weight_g_idx in",
        ),
        (
            "llmcompressor-fp8-tensor",
            lambda all: all.pop(f"{LAST}.input_scale"),
            "no .*down_proj.input_scale",
        ),
    ],
)
def test_tensor_that_would_change_the_result_is_never_dropped(name, change, message, tmp_path):
    for found in errors_on(2, edited_copy(name, tmp_path, change)):
        assert re.search(message, found)


def test_ranks_whose_experts_are_stored_differently_all_raise(tmp_path):
    edited_copy("modelopt-fp8-row", tmp_path, _widen_the_second_ranks_scales)

    def body(group):
        with pytest.raises(ValueError, match=r"experts\.\*\.down_proj.* in another for rank 1"):
            from_pretrained(tmp_path, group, max_tokens=16)

    on_threads(2, "cpu", body)


def _weights(**changes):
    return lambda own: next(iter(own["config_groups"].values()))["weights"].update(changes)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("awq", lambda own: own.update(quant_method="bitsandbytes"), "quant_method is 'bitsandbytes'"),
        ("awq", lambda own: own.update(version="gemv"), "version is 'gemv'"),
        ("awq", lambda own: own.update(quant_method="fp8", weight_block_size=[64, 64]), r"\[64, 64\]"),
        ("awq", lambda own: own.update(modules_to_not_convert="gate"), "'gate' is not a list"),
        ("gptq", lambda own: own.update(desc_act=True), "desc_act, which reorders columns by g_idx"),
        ("gptq", lambda own: own.update(bits=8), "8-bit integers"),
        ("gptq", lambda own: own.update(group_size=-1), "group size of -1"),
        ("gptq", lambda own: own.update(checkpoint_format="marlin"), "checkpoint_format is 'marlin'"),
        ("llmcompressor-int4-zero-points", _weights(actorder="group"), "actorder='group'"),
        ("llmcompressor-int4-zero-points", _weights(num_bits=8), "experts.gate_up_proj .* 8-bit integers"),
        (
            "llmcompressor-mxfp4",
            lambda own: own.update(transform_config={"config_groups": {}}),
            "transform_config",
        ),
    ],
)
def test_unknown_scheme_is_refused_by_name_before_any_weights_are_needed(name, change, message, tmp_path):
    (edited_copy(name, tmp_path, settings=change) / "model.safetensors").unlink()
    for found in errors_on(2, tmp_path):
        assert re.search(message, found)
        assert "config.json" in found


def test_quantised_weights_that_nothing_declares_are_refused(tmp_path):
    edited_copy("llmcompressor-fp8-tensor", tmp_path, settings=dict.clear)
    for found in errors_on(2, tmp_path):
        assert re.search(r"proj\.weight in .*safetensors is torch.float8_e4m3fn.*no quantised weights", found)
