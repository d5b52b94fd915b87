"""How EAGLE-3, MTP heads and DeepSeek-V4's drafter are recognised, and which of their variants are refused."""

import json

import pytest
from support import model_cases as cases
from support.checkpoint_edits import INDEX, configure, tensor
from support.worker import run

SCALAR = cases.Stored("BF16", [1], bytes(2))


def inspect(folder, *flags):
    target = [f"--target={folder}/target"] * (folder / "target").exists()
    return json.loads(run("inspect", "--json", folder, *target, *flags).stdout)


def edited(name, edit, folder):
    edit(cases.Fixture(name).copy_to(folder))
    return folder


def in_shards(change):
    """`change` takes the tensors of the shard that holds most of the head, and gives the new ones."""

    def edit(folder):
        shard = folder / "model-00004-of-00004.safetensors"
        cases.write_tensors(shard, change(cases.read_tensors(shard)))
        places = {name: file.name for file in folder.glob("model-*") for name in cases.read_tensors(file)}
        (folder / INDEX).write_text(json.dumps({"weight_map": places}))

    return edit


def without_head(folder):
    places = json.loads((folder / INDEX).read_text())["weight_map"]
    (folder / INDEX).write_text(json.dumps({"weight_map": {k: v for k, v in places.items() if "mtp" not in k}}))


def renamed(old, new):
    return in_shards(lambda tensors: {name.replace(old, new): each for name, each in tensors.items()})


@pytest.mark.parametrize("name", cases.FAMILY_NAMES)
def test_the_geometry_is_the_publishers_and_needs_no_other_shard(name, tmp_path):
    fixture = cases.Fixture(name)
    fixture.copy_to(tmp_path)
    for shard in fixture.index.get("unneeded_shards", []):
        (tmp_path / shard).unlink()
    summary, expected = inspect(tmp_path), fixture.geometry()
    for field in ("hidden", "vocab_size", "noise_token", "reads_tokens"):
        assert summary["geometry"].get(field, False) == getattr(expected, field)
    assert tuple(summary["geometry"]["taps"]) == expected.taps
    assert summary["geometry"]["num_spec"] == (3 if fixture.is_autoregressive else expected.num_spec)


REFUSED = {
    "eagle-2 by its config": ("original_eagle3", configure("draft_vocab_size"), "EAGLE-1 or EAGLE-2"),
    "eagle-2 by its tensors": ("original_eagle3", tensor("midlayer.hidden_norm.weight", lambda _: None), "EAGLE-2"),
    "no taps read": ("specforge_eagle3", configure(eagle_config={"use_aux_hidden_state": False}), "use_aux_hidden"),
    "mla": ("specforge_eagle3", configure(architectures=["Eagle3DeepseekV2ForCausalLM"]), "MLA"),
    "gemma": ("deepspec_eagle3", configure(architectures=["Gemma4Eagle3Model"]), "Gemma"),
    "deepspec with two layers": ("deepspec_eagle3", configure(num_hidden_layers=2), "1 in DeepSpec"),
    "both input norms": ("specforge_eagle31", configure(eagle_config={"norm_before_fc": True}), "both together"),
    "another width": ("speculators_eagle3", configure(target_hidden_size=64), "target_hidden_size"),
    "scaled logits": ("specforge_eagle3", configure(logit_scale=0.5), "logit_scale"),
    "partial rotation": ("specforge_eagle3", configure(partial_rotary_factor=0.5), "partial rotation"),
    "p-eagle by its config": ("speculators_eagle3", configure(speculators_model_type="peagle"), "P-EAGLE"),
    "p-eagle by its tensors": ("specforge_eagle3", tensor("mask_hidden", lambda _: SCALAR), "P-EAGLE"),
    "an unknown tensor": ("specforge_eagle3", tensor("midlayer.gate.weight", lambda _: SCALAR), "gate.weight"),
    "a dropped head": ("qwen35_mtp", without_head, "saved without its Qwen3.5 MTP"),
    "two mtp layers": ("qwen35_mtp", in_shards(lambda old: old | {"mtp.layers.1.x": SCALAR}), "several MTP layers"),
    "a packed head": ("qwen35_mtp", renamed("q_proj.weight", "q_proj.qweight"), "quantised"),
    "fp8 without scales": ("deepseek_v3_mtp", renamed("o_proj.weight_scale_inv", "o_proj.x"), "weight_scale_inv"),
    "fp8 without blocks": ("deepseek_v3_mtp", configure("quantization_config"), "F8_E4M3"),
    "another number of experts": ("qwen3_next_mtp", configure(num_experts=5), "gate.weight"),
    "weights that are not normalised": ("glm4_moe_mtp", configure(norm_topk_prob=False), "norm_topk_prob"),
    "no output gate": ("qwen3_next_mtp", configure(attn_output_gate=False), "attn_output_gate"),
    "another model type": ("glm4_moe_mtp", configure(model_type="mimo"), "no MTP head that is supported"),
    "deepseek-v4's mtp head": ("deepseek_v4_dspark", configure("dspark_block_size"), "several residual streams"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_variant_is_refused_by_name(case, tmp_path):
    name, edit, cause = REFUSED[case]
    assert cause in inspect(edited(name, edit, tmp_path))["error"]


@pytest.mark.parametrize(("listed", "taps"), [([1, 3, 8], [1, 3, 8]), ([2, 4, 9], [1, 3, 8]), (None, [1, 4, 6])])
def test_taps_in_eagle_config_are_counted_in_two_ways(listed, taps, tmp_path):
    edit = configure(eagle_config={"eagle_aux_hidden_state_layer_ids": listed})
    assert inspect(edited("specforge_eagle3", edit, tmp_path))["geometry"]["taps"] == taps


@pytest.mark.parametrize("name", ["specforge_eagle3", "deepseek_v41_dspark"])
def test_taps_can_be_overridden_but_not_their_number(name):
    assert inspect(cases.FAMILIES / name, "--taps=0,2,7")["geometry"]["taps"] == [0, 2, 7]
    assert "reads 3 taps" in inspect(cases.FAMILIES / name, "--taps=0,2")["error"]


def test_the_usual_taps_need_the_target_or_else_the_taps():
    folder = cases.FAMILIES / "speculators_eagle3"
    assert "--target" in run("inspect", folder).stderr
    assert run("inspect", folder, "--taps=1,4,6").returncode == 0


def test_a_sparse_indexer_bounds_the_window(tmp_path):
    edited("deepseek_v3_mtp", configure(model_type="deepseek_v32", index_topk=100), tmp_path)
    assert inspect(tmp_path)["geometry"]["window"] == 97
    assert "give at most 96" in inspect(tmp_path, "--window=97", "--num-spec=4")["error"]


def test_a_quantised_drafter_shows_its_stored_size():
    fixture = cases.Fixture("deepseek_v4_dspark")
    stored = sum(len(each.data) for name, each in fixture.weights.items() if not name.startswith(("layers.", "norm.")))
    assert inspect(fixture.folder)["memory"]["weights_stored_bytes"] == stored


@pytest.mark.parametrize("name", ["qwen35_moe_mtp", "deepseek_v41_dspark"])
def test_the_native_drafter_names_torch_for_what_it_does_not_serve(name):
    assert inspect(cases.FAMILIES / name)["served_by"] == ["torch"]
    result = run("serve", "--check", f"--drafter=dspark:{cases.FAMILIES / name}")
    assert f"use --drafter torch:{cases.FAMILIES / name}" in result.stdout + result.stderr
