"""Small transformers models with random weights, and a prompt for each of four ranks."""

import torch
import transformers
from transformers import AutoModelForCausalLM

SMALL = {
    "vocab_size": 200,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "eos_token_id": None,
    "pad_token_id": 0,
    # Large weights, so that the experts decide the tokens.
    "initializer_range": 0.2,
}
CONFIGS = {
    "qwen3_moe": {"num_experts": 10, "num_experts_per_tok": 3, "moe_intermediate_size": 24},
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 2},
    "deepseek_v3": {
        "n_routed_experts": 16,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 24,
        "n_group": 4,
        "topk_group": 2,
        "first_k_dense_replace": 1,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
    },
    "granitemoe": {"num_local_experts": 6, "num_experts_per_tok": 2},
    "gpt_oss": {"num_local_experts": 5, "num_experts_per_tok": 2, "head_dim": 16},
}


def make_model(kind, seed=1, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **SMALL | CONFIGS.get(kind, {}) | changes)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            torch.nn.init.normal_(parameter)
    return model


def generate(model, rank):
    """Prompts differ in length and batch, some are longer than max_tokens, and the ranks finish at different steps."""
    batch, length, new = [(1, 3, 12), (2, 21, 4), (1, 9, 1), (3, 1, 7)][rank]
    prompt = torch.randint(1, 200, (batch, length), generator=torch.Generator().manual_seed(rank))
    return model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=new, do_sample=False
    ).tolist()
