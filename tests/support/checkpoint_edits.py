"""Changes to a copy of the `vanilla` checkpoint: those that a drafter must refuse, and those that change nothing.

Each edit takes the copy's folder.
"""

import json

from support.model_cases import BF16_NAN, Stored, read_tensors, write_tensors

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
UP = "layers.1.mlp.up_proj.weight"


def configure(*removed, **changes):
    def edit(folder):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({k: config[k] for k in config if k not in removed} | changes))

    return edit


def tensor(name, change):
    """`change` takes the tensor, or None if there is none, and gives the new one or None."""

    def edit(folder):
        tensors = read_tensors(folder / WEIGHTS)
        tensors[name] = change(tensors.get(name))
        write_tensors(folder / WEIGHTS, {key: value for key, value in tensors.items() if value})

    return edit


def rewrite(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def remove(name):
    return lambda folder: (folder / name).unlink()


def shard(folder):
    tensors = read_tensors(folder / WEIGHTS)
    (folder / WEIGHTS).unlink()
    places = {name: SHARDS[index % 2] for index, name in enumerate(tensors)}
    for file in SHARDS:
        write_tensors(folder / file, {name: tensors[name] for name in tensors if places[name] == file})
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))


def sharded(edit):
    return lambda folder: (shard(folder), edit(folder))


def _repeat_in_both_shards(folder):
    write_tensors(folder / SHARDS[1], read_tensors(folder / SHARDS[0]) | read_tensors(folder / SHARDS[1]))


def _move_into_snapshot(folder):
    (folder / "snapshots/0123").mkdir(parents=True)
    (folder / "config.json").rename(folder / "snapshots/0123/config.json")


def _break_link(folder):
    (folder / "config.json").unlink()
    (folder / "config.json").symlink_to("../../blobs/1")


# name: (edit, what the refusal must say)
BROKEN = {
    "eagle-2": (configure(speculators_model_type="eagle"), "EAGLE-1 or EAGLE-2"),
    "an mtp head": (configure(architectures=["Qwen3NextMTP"]), "MTP"),
    "deepseek-v4": (configure(architectures=["DeepseekV4ForCausalLM"]), "DeepSeek-V4"),
    "deepseek-v4's drafter": (configure(architectures=["DSparkDraftModel"], hc_mult=4), "DeepSeek-V4"),
    "a target": (configure(architectures=["Qwen3ForCausalLM"]), '["Qwen3ForCausalLM"], which is a target model'),
    "domino": (configure(dflash_config={"projector_type": "domino"}), "domino"),
    "a fork of dflash": (configure(architectures=["DFlashDraftModel"]), "markov_rank"),
    **{
        key: (configure(**{key: value}), key)
        for key, value in {
            "attention_sink_bias": True,
            "attention_value_scale": 0.5,
            "use_gemma_norm": True,
            "enable_qwen35_gated_q_proj": True,
            "log_snr_conditioning": True,
            "logit_scale": 0.5,
            "quantization_config": {"bits": 4},
            "target_hidden_size": 4096,
            "enable_moe_block": True,
            "final_logit_softcapping": float("nan"),
        }.items()
    },
    "rope_dim": (configure(rope_scaling={"rope_dim": 8}), "rope_dim"),
    "two places that disagree": (configure(dflash_config={"mask_token_id": 4}), "mask_token_id is 4 in another"),
    "two spellings that disagree": (configure(sample_from_anchor=True, logits_start=1), "logits_start is 1"),
    "yarn on part of a head": (
        configure(rope_parameters={"rope_type": "yarn", "rope_theta": 1e6, "factor": 4}, partial_rotary_factor=0.5),
        "partial_rotary_factor",
    ),
    "linear rope": (configure("rope_parameters", rope_theta=1e6, rope_scaling={"type": "linear"}), "linear"),
    "no rope theta": (configure("rope_parameters"), "rope_theta"),
    "gelu": (configure(hidden_act="gelu"), "gelu"),
    "sliding layers": (configure(layer_types=["sliding_attention"] * 3), "use_sliding_window"),
    "a window inside the block": (configure(use_swa=True, swa_window_size=3), "swa_window_size"),
    "a mask embedding": (lambda folder: (folder / "mask_embedding.pt").touch(), "mask_embedding.pt"),
    "unknown markov head": (configure(markov_head_type="lstm"), "lstm"),
    "no block size": (configure("block_size"), "block_size"),
    "huge block": (configure(block_size=1 << 20), "block_size"),
    "size as text": (configure(hidden_size="96"), "hidden_size"),
    "zero heads": (configure(num_attention_heads=0), "num_attention_heads"),
    "uneven groups": (configure(num_key_value_heads=3), "num_key_value_heads"),
    "epsilon beyond float32": (configure(rms_norm_eps=1e300), "rms_norm_eps"),
    "mask outside the vocabulary": (configure(mask_token_id=1024), "mask_token_id"),
    "taps out of order": (configure(target_layer_ids=[1, 17, 9, 25, 33]), "target_layer_ids"),
    "too few taps": (configure(target_layer_ids=[1, 9]), "fc.weight"),
    "head switched off": (configure(markov_rank=0), "confidence_head.proj"),
    "head without its tensors": (configure(markov_head_type="gated"), "markov_head.gate_proj"),
    "missing tensor": (tensor(UP, lambda _: None), UP),
    "no embeddings": (tensor("embed_tokens.weight", lambda _: None), "--target"),
    "transposed tensor": (tensor(UP, lambda old: old._replace(shape=old.shape[::-1])), UP),
    "stray tensor": (tensor("gru.weight", lambda _: Stored("BF16", [2], bytes(4))), "gru.weight"),
    "short d2t": (tensor("d2t", lambda _: Stored("I64", [2], bytes(16))), "d2t"),
    "d2t beyond the vocabulary": (tensor("d2t", lambda _: Stored("I64", [1024], b"\1" * 8192)), "d2t"),
    "quantised tensor": (tensor(UP, lambda old: Stored("I8", old.shape, old.data[::2])), UP),
    "nan weight": (tensor(UP, lambda old: old._replace(data=old.data[:-2] + BF16_NAN)), UP),
    "cut-off weights": (rewrite(WEIGHTS, lambda data: data[:-100]), WEIGHTS),
    "cut-off header": (rewrite(WEIGHTS, lambda data: data[:100]), WEIGHTS),
    "empty weights": (rewrite(WEIGHTS, lambda _: b""), WEIGHTS),
    "git lfs pointer": (rewrite(WEIGHTS, lambda _: b"version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
    "a web page": (rewrite("config.json", lambda _: b"<!doctype html>"), "web page"),
    "a pickle": (lambda folder: (folder / WEIGHTS).rename(folder / "pytorch_model.bin"), "pickle"),
    "gguf": (lambda folder: (folder / WEIGHTS).rename(folder / "drafter.gguf"), "GGUF"),
    "trailing comma": (rewrite("config.json", lambda _: b'{\n"a": NaN,\n}'), "line 3"),
    "the hub's cache folder": (_move_into_snapshot, "snapshots/0123"),
    "a broken link": (_break_link, "broken link to ../../blobs/1"),
    "shards without their index": (sharded(remove(INDEX)), INDEX),
    "no weights": (remove(WEIGHTS), WEIGHTS),
    "cut-off config": (rewrite("config.json", lambda data: data[:100]), "config.json"),
    "config is a list": (rewrite("config.json", lambda _: b"[]"), "config.json"),
    "no config": (remove("config.json"), "config.json"),
    "missing shard": (sharded(remove(SHARDS[1])), SHARDS[1]),
    "tensor in two shards": (sharded(_repeat_in_both_shards), "another shard"),
    "shard in another folder": (sharded(rewrite(INDEX, lambda text: text.replace(b'"model-', b'"../model-'))), INDEX),
}

HARMLESS = {
    "sharded": shard,
    "rope theta at the top": configure("rope_parameters", "layer_types", rope_theta=1e6, rope_scaling=None),
    "leftovers of the target": configure(model_type="qwen3_5_text", partial_rotary_factor=0.25),
    "taps counted as the target's layers": configure(num_target_layers=5, target_num_hidden_layers=36),
    "default rope scaling": configure(rope_scaling={"rope_type": "default"}),
    "keys that only repeat": configure(dflash_config={"block_size": 7}, aux_hidden_state_layer_ids=[2, 10, 18, 26, 34]),
    "neutral values": configure(logit_scale=1, use_gemma_norm=False, final_logit_softcapping=0, is_causal=False),
    "Python's NaN and Infinity": configure(limits=[float("nan"), -float("inf")], note='\U0001f600 "NaN\\'),
    "a confidence head that no key announces": configure("enable_confidence_head", "confidence_head_with_markov"),
    "a tensor for training only": tensor("verifier_norm.weight", lambda _: Stored("F4", [2], bytes(1))),
    "head type in capitals": configure(markov_head_type="Vanilla"),
    "a float32 tensor": tensor(UP, lambda old: Stored("F32", old.shape, old.array().tobytes())),
}
