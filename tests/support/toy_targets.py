"""Tiny transformers models with seeded random weights, one for each kind of cache and layer stack."""

import torch
import transformers

import dsparkd

HIDDEN, VOCABULARY = 32, 48
SHAPE = {
    "hidden_size": HIDDEN,
    "vocab_size": VOCABULARY,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.3,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
GROUPED = {"num_key_value_heads": 1, "head_dim": 16, "intermediate_size": 32}
FAMILIES = {
    "qwen3": GROUPED,
    "gpt2": {"tie_word_embeddings": False},
    "mistral": {**GROUPED, "sliding_window": 6},
    "qwen3_5_text": {
        **GROUPED,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
}


def toy_target(family="qwen3", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SHAPE | FAMILIES[family] | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def toy_geometry(**changes):
    shape = {"hidden": HIDDEN, "taps": (-1, 0), "window": 8, "num_spec": 4, "vocab_size": VOCABULARY, "noise_token": 0}
    return dsparkd.Geometry(**shape | changes)


def plain_text(model, prompt, max_new_tokens, **options):
    """What transformers itself makes of the prompt."""
    ids = torch.tensor([prompt])
    options |= {"attention_mask": torch.ones_like(ids), "max_new_tokens": max_new_tokens, "do_sample": False}
    return model.generate(ids, **options)[0].tolist()
