"""Random targets, for the cases that need thousands of tokens or an architecture that SmolLM2 is not."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

HIDDEN = 64


def save_target(folder, model_type="llama", vocab_size=10_000, **config):
    sizes = {"hidden_size": HIDDEN, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    tokens = {"vocab_size": vocab_size, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **{**sizes, **heads, **tokens, **config}))
    model.save_pretrained(folder)
    return model.eval()
