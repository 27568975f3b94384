"""Finds every family of the installed transformers that has experts, and makes a small random model of each.

Run as a program with the newest transformers, it prints the list in docs/reference/transformers.md.
"""

import functools
import importlib
import re
import textwrap
from pathlib import Path

import torch
import transformers

# Their experts are not feed-forward layers.
REFUSED = {"doge": "DogeCDMoE", "vitpose_backbone": "VitPoseNaiveMoe"}


def _has_experts(file):
    text = file.read_text()
    return "xpert" in text and re.search(
        r"^class \w*(Experts|Mo[eE]|Mo[eE]Block)\(|^@use_experts_impl", text, re.M
    )


FAMILIES = sorted(
    file.parent.name
    for file in (Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")
    if _has_experts(file)
)

# A configuration gets those of these fields that it has.
_SMALL = {
    field: value
    for value, fields in {
        0: "pad_token_id bos_token_id decoder_start_token_id num_nextn_predict_layers num_mtp_layers "
        "num_kv_shared_layers",
        1: "eos_token_id n_group topk_group first_k_dense_replace n_shared_experts n_groups mamba_n_groups",
        2: "num_hidden_layers num_layers n_layers depth encoder_layers decoder_layers num_decoder_layers "
        "num_experts_per_tok moe_topk moe_top_k moe_k top_k_experts num_experts_per_token o_groups "
        "zero_expert_num",
        4: "num_attention_heads num_key_value_heads num_heads n_heads kv_n_heads encoder_attention_heads "
        "decoder_attention_heads linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads",
        6: "num_experts num_local_experts n_routed_experts moe_num_experts",
        8: "qk_rope_head_dim qk_nope_head_dim mamba_n_heads mamba_num_heads",
        16: "head_dim d_kv v_head_dim qk_head_dim global_head_dim kv_channels linear_key_head_dim "
        "linear_value_head_dim linear_head_dim index_head_dim mamba_d_head mamba_head_dim mamba_d_state "
        "ssm_state_size mamba_chunk_size chunk_size",
        24: "moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size "
        "shared_intermediate_size moe_shared_expert_intermediate_size",
        32: "q_lora_rank kv_lora_rank o_lora_rank",
        48: "intermediate_size intermediate_size_mlp ffn_hidden_size d_ff encoder_ffn_dim decoder_ffn_dim "
        "dense_intermediate_size",
        64: "hidden_size d_model out_hidden_size text_hidden_size adapter_in_dim adapter_out_dim "
        "adapter_input_size first_dense_intermediate_size projector_input_dim projector_output_dim "
        "projector_hidden_size merged_hidden_size moe_hidden_size projection_hidden_dim "
        "projection_intermediate_size vision_output_dim mlp_dim output_channels downsample_hidden_size "
        "position_embedding_size mel_vocab_size share_expert_dim",
        100: "vocab_size vocab_size_per_layer_input",
        0.1: "initializer_range",
        # It is low, so that the clamps matter.
        0.5: "swiglu_limit",
    }.items()
    for field in fields.split()
}
_SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}}
_GEMMA = {"enable_moe_block": True, "moe_intermediate_size": 24, "per_layer_config": {}}
_GEMMA_VISION = {
    "model_type": "gemma4_vision",
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "position_embedding_size": 8,
}
_DENSE_THEN_SPARSE = {"mlp_layer_types": ["dense", "sparse"]}
_INKLING = {
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 4,
    "swa_head_dim": 16,
    "unpadded_vocab_size": 100,
}
# What else a family needs, by the class of each of its configurations.
_CHANGES = {
    **{f"{name}Config": {"head_dim": 8} for name in ("AXK1", "DeepseekV3", "LongcatFlash")},
    **{
        f"{name}SamVisionConfig": {"downsample_channels": [64, 64], "image_size": 64}
        for name in ("DeepseekOcr2", "UnlimitedOcr")
    },
    "BailingHybridConfig": {"num_expert_group": 1},
    "DbrxAttentionConfig": {"rope_theta": 1e4, "clip_qkv": 8.0},
    "DeepseekOcr2TextConfig": _DENSE_THEN_SPARSE | {"head_dim": 16},
    "DiffusionGemmaConfig": {"canvas_length": 4, "vision_config": _GEMMA_VISION},
    "DiffusionGemmaTextConfig": _GEMMA,
    "DogeConfig": {"is_moe": True, "num_experts": 16},
    "Dots3NoteTextConfig": {"per_layer_config": {}},
    "Dots3NoteVisionConfig": {"per_layer_config": {}},
    "Ernie4_5_VLMoeTextConfig": _SECTIONS | {"moe_intermediate_size": [24, 16]},
    "FlintConfig": {"mlp_only_layers": [0]},
    "Gemma4TextConfig": _GEMMA,
    "Glm4vMoeTextConfig": {"rope_parameters": _SECTIONS["rope_parameters"] | {"partial_rotary_factor": 1.0}},
    "Glm5NextTextConfig": {"qk_rope_head_dim": 0, "head_dim": 0, "qk_head_dim": 8},
    "HYV4VLTextConfig": {"rope_parameters": _SECTIONS["rope_parameters"] | {"mrope_section": [2, 1, 1]}},
    "HunYuanMoEV1Config": {"head_dim": 16},
    "Inkling2LoopTextConfig": _INKLING
    | {
        "n_layers_per_attn_res_block": 1,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 2,
        "num_hidden_layers": 3,
        "layer_types": None,
        "mlp_layer_types": None,
    },
    "Inkling2TextConfig": _INKLING,
    "InklingTextConfig": _INKLING,
    "Kolibri1_1Config": {
        "mlp_only_layers": [0],
        "index_num_heads": 1,
        "index_layers": [1],
        "kv_source_layers": [0, 1],
        "layer_types": ["sliding_attention", "indexed_attention"],
    },
    "MistralLarge4TextConfig": {"kv_source_layers": [0, 1]},
    "MuseSparkAudioConfig": {"hidden_sizes": [8, 8]},
    "Lfm2MoeConfig": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "Llama4TextConfig": {"moe_layers": [0, 1]},
    "NemotronHConfig": {"layers_block_type": ["full_attention", "moe"]},
    "NllbMoeConfig": {
        "encoder_sparse_step": 2,
        "decoder_sparse_step": 2,
        "router_ignore_padding_tokens": True,
    },
    "Qwen4ExpTextConfig": {f"indexer_{name}": 1 for name in ("n_heads", "kv_heads")}
    | {"indexer_head_dim": 16, "indexer_budget": 8, "indexer_compress_ratio": 2},
    "Step3p7TextConfig": _DENSE_THEN_SPARSE | {"sliding_window": 8, "swiglu_limits": [0.0, 0.5]},
    "SwitchTransformersConfig": {
        "num_sparse_encoder_layers": 1,
        "num_sparse_decoder_layers": 1,
        "expert_capacity": 2,
    },
    "VitPoseBackboneConfig": {"part_features": 16},
    "ZayaConfig": {"num_experts_per_tok": 1},
}
# The class to build, where it is not the first that generates.
_CLASSES = {
    "diffusion_gemma": "DiffusionGemmaForBlockDiffusion",
    "openai_privacy_filter": "OpenAIPrivacyFilterForTokenClassification",
    "qwen3_omni_moe": "Qwen3OmniMoeThinkerForConditionalGeneration",
    "vitpose_backbone": "VitPoseBackbone",
}


def _shrunk(config):
    fields = config.to_dict()
    layers = getattr(config, "num_hidden_layers", None)
    small = {}
    for field, value in fields.items():
        if field in config.sub_configs and value is not None:
            small[field] = _shrunk(getattr(config, field))
        elif field in _SMALL and (isinstance(value, int | float) or (value is None and "expert" in field)):
            small[field] = _SMALL[field]
        elif isinstance(value, list) and len(value) == layers:
            small[field] = [value[0], value[-1]]
    return small | _CHANGES.get(type(config).__name__, {})


def _model_class(family):
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    names = [
        name
        for ending in ("ForConditionalGeneration", "ForCausalLM")
        for name in module.__all__
        if name.endswith(ending)
    ]
    return getattr(module, _CLASSES.get(family) or names[0])


def _built(default, small):
    subs = {
        field: _built(getattr(default, field), small[field])
        for field in default.sub_configs
        if isinstance(small.get(field), dict) and getattr(default, field) is not None
    }
    return type(default)(**small | subs)


def make_model(family):
    """Of the class that takes images too, if the family has one."""
    kind = _model_class(family)
    default = kind.config_class()
    torch.manual_seed(0)
    model = kind._from_config(_built(default, _shrunk(default)), experts_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        if re.search(r"(?<!shared_)expert|put_linear", name) or not parameter.any():
            parameter.data.normal_(std=0.2)
    return model


def _nllb_experts(experts, x, top_1_mask, probabilities):
    results = [
        expert(x) * probabilities[:, [int(name[7:])]]
        for name, expert in experts.items()
        if name[:7] == "expert_"
    ]
    return sum(results) * (1 - experts.moe_token_dropout)


def as_reference(model):
    """transformers takes NLLB's one-hot mask for ids, and so runs only experts 0 and 1. This runs the chosen ones."""
    for module in model.modules():
        if type(module).__name__ == "NllbMoeExperts":
            module.forward = functools.partial(_nllb_experts, module)
    return model


def run(model, seed=0):
    """The logits for some text."""
    tokens = torch.randint(3, 90, (2, 7), generator=torch.Generator().manual_seed(seed)).to(model.device)
    inputs = {"decoder_input_ids": tokens[:, :5]} if model.config.is_encoder_decoder else {"use_cache": False}
    if hasattr(model.config, "canvas_length"):
        inputs = {"decoder_input_ids": tokens[:, :4]}
    return model(input_ids=tokens, **inputs).logits.flatten(0, 1)


if __name__ == "__main__":
    print(textwrap.fill(", ".join(f"`{name}`" for name in FAMILIES if name not in REFUSED), 130))
