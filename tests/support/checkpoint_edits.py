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


# name: (edit, what the refusal must say)
BROKEN = {
    "speculators": (configure(speculators_model_type="dspark"), "speculators"),
    "gemma": (configure(architectures=["Gemma4DSparkModel"]), "Gemma4DSparkModel"),
    "deepseek-v4": (configure(architectures=["DeepseekV4ForCausalLM"]), "DeepseekV4ForCausalLM"),
    "a target": (configure(architectures=["Qwen3ForCausalLM"]), "Qwen3ForCausalLM"),
    "original dflash": (configure(dflash_config={"mask_token_id": 4}), "dflash_config"),
    "yarn": (configure(rope_parameters={"rope_type": "yarn", "rope_theta": 1e6, "factor": 4}), "yarn"),
    "old rope scaling": (configure(rope_scaling={"type": "linear", "factor": 2}), "rope_scaling"),
    "interleaved rope": (configure(rope_is_neox_style=False), "rope_is_neox_style"),
    "no rope theta": (configure("rope_parameters"), "rope_theta"),
    "anchor row unused": (configure(sample_from_anchor=False), "sample_from_anchor"),
    "gelu": (configure(hidden_act="gelu"), "gelu"),
    "sliding layers": (configure(layer_types=["sliding_attention"] * 3), "sliding_attention"),
    "unknown markov head": (configure(markov_head_type="lstm"), "lstm"),
    "no block size": (configure("block_size"), "block_size"),
    "huge block": (configure(block_size=1 << 20), "block_size"),
    "size as text": (configure(hidden_size="96"), "hidden_size"),
    "zero heads": (configure(num_attention_heads=0), "num_attention_heads"),
    "uneven groups": (configure(num_key_value_heads=3), "num_key_value_heads"),
    "epsilon beyond float32": (configure(rms_norm_eps=1e300), "rms_norm_eps"),
    "mask outside the vocabulary": (configure(mask_token_id=1024), "mask_token_id"),
    "taps out of order": (configure(target_layer_ids=[1, 17, 9, 25, 33]), "target_layer_ids"),
    "tap beyond the target": (configure(target_layer_ids=[1, 9, 17, 25, 36]), "target_layer_ids"),
    "too few taps": (configure(target_layer_ids=[1, 9]), "fc.weight"),
    "head switched off": (configure(enable_confidence_head=False), "confidence_head.proj"),
    "head without its tensors": (configure(markov_head_type="gated"), "markov_head.gate_proj"),
    "missing tensor": (tensor(UP, lambda _: None), UP),
    "no embeddings": (tensor("embed_tokens.weight", lambda _: None), "embed_tokens.weight"),
    "transposed tensor": (tensor(UP, lambda old: old._replace(shape=old.shape[::-1])), UP),
    "stray tensor": (tensor("d2t", lambda _: Stored("I64", [2], bytes(16))), "d2t"),
    "quantised tensor": (tensor(UP, lambda old: Stored("I8", old.shape, old.data[::2])), UP),
    "nan weight": (tensor(UP, lambda old: old._replace(data=old.data[:-2] + BF16_NAN)), UP),
    "cut-off weights": (rewrite(WEIGHTS, lambda data: data[:-100]), WEIGHTS),
    "cut-off header": (rewrite(WEIGHTS, lambda data: data[:100]), WEIGHTS),
    "empty weights": (rewrite(WEIGHTS, lambda _: b""), WEIGHTS),
    "git lfs pointer": (rewrite(WEIGHTS, lambda _: b"version https://git-lfs.github.com/spec/v1\n"), WEIGHTS),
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
    "head type in capitals": configure(markov_head_type="Vanilla"),
    "a float32 tensor": tensor(UP, lambda old: Stored("F32", old.shape, old.array().tobytes())),
}
