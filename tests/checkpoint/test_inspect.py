"""`dsparkd inspect`, and through it how a source and its target are found."""

import functools
import json
import math
import os
import resource

import pytest
from support import checkpoint_edits as edits
from support import model_cases as cases
from support.worker import run


def inspect(*arguments, **options):
    result = run("inspect", "--json", *arguments, **options)
    summary = json.loads(result.stdout)
    assert result.returncode == (0 if summary["supported"] else 1)
    return summary


@pytest.mark.parametrize("name", cases.NAMES)
def test_the_geometry_is_the_publishers(name):
    fixture = cases.Fixture(name)
    summary, expected = inspect(fixture.folder, *fixture.target_flags), fixture.geometry()
    for field in ("hidden", "num_spec", "vocab_size", "noise_token"):
        assert summary["geometry"][field] == getattr(expected, field)
    assert tuple(summary["geometry"]["taps"]) == expected.taps
    assert summary["borrows"] == list(cases.borrowed_tables(fixture.folder, fixture.target) if fixture.target else [])


def test_memory_and_the_text():
    fixture = cases.Fixture("vanilla")
    config, memory = fixture.config, inspect(fixture.folder)["memory"]
    assert memory["weights_bf16_bytes"] == sum(len(tensor.data) for tensor in fixture.weights.values())
    sizes = (config[key] for key in ("num_hidden_layers", "num_key_value_heads", "head_dim"))
    assert (memory["row_bytes"], memory["cache_bytes_per_position"]) == (960, 8 * math.prod(sizes))
    text = run("inspect", cases.CHECKPOINTS / "zlab_plain").stdout
    assert "z-lab DFlash" in text and "15 drafts a round" in text and "which --target must give" in text


@pytest.mark.parametrize(("name", "window"), [("zlab_dflash2", 12), ("zlab_sliding", 2048)])
def test_the_default_window_is_the_sliding_one_if_every_layer_slides(name, window):
    assert inspect(cases.CHECKPOINTS / name)["geometry"]["window"] == window


def test_taps_that_are_not_listed_are_spread_over_the_target(tmp_path):
    cases.Fixture("zlab_sliding").copy_to(tmp_path)
    edits.configure(dflash_config={"mask_token_id": 157}, num_target_layers=35)(tmp_path)
    assert inspect(tmp_path)["geometry"]["taps"] == [1, 16, 32]


@pytest.mark.parametrize(
    ("name", "stated_depth", "last_tap"),
    [("zlab_plain", 5, 5), ("zlab_plain", None, 5), ("zlab_plain", 3, 5), ("specforge_dspark", 5, 4)],
)
def test_the_targets_last_layer_is_tapped_after_its_norm_if_it_was_trained_so(name, stated_depth, last_tap, tmp_path):
    edits.configure(num_target_layers=stated_depth)(cases.Fixture(name).copy_to(tmp_path))
    edits.configure(num_hidden_layers=5)(tmp_path / "target")
    assert inspect(tmp_path, "--target", tmp_path / "target")["geometry"]["taps"] == [0, 2, last_tap]


def test_a_tilde_is_the_home_folder_and_a_file_is_not_a_folder():
    assert inspect("~/rnn", env={**os.environ, "HOME": str(cases.CHECKPOINTS)})["supported"]
    assert f"give its folder, {cases.CHECKPOINTS}/rnn" in inspect(cases.CHECKPOINTS / "rnn" / edits.WEIGHTS)["error"]


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (edits.configure(num_hidden_layers=4), "has 4 layers, and the drafter reads layer 4"),
        (edits.tensor("lm_head.weight", lambda _: None), "has no lm_head.weight"),
        (edits.tensor("lm_head.weight", lambda old: old._replace(shape=[48, 160])), "needs [160, 48]"),
        (edits.tensor("lm_head.weight", lambda old: cases.Stored("F8_E4M3", old.shape, old.data[::2])), "F8_E4M3"),
    ],
)
def test_a_target_that_cannot_lend_is_refused(edit, cause, tmp_path):
    edit(cases.Fixture("zlab_plain").copy_to(tmp_path) / "target")
    assert cause in inspect(tmp_path, "--target", tmp_path / "target")["error"]


def _huge(name, filler, count):
    def edit(folder):
        (folder / name).write_text('{"x": [' + filler * count + "0]}")

    return edit


def _huge_header(folder):
    header = b'{"x": [' + b"{}," * 13_000_000 + b"0]}"
    (folder / edits.WEIGHTS).write_bytes(len(header).to_bytes(8, "little") + header)


def _many_shards(folder):
    (folder / edits.INDEX).write_text(json.dumps({"weight_map": {str(each): str(each) for each in range(513)}}))


@pytest.mark.release_only
@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (_huge("config.json", "{},", 13_000_000), "over the limit of 16.0 MiB"),
        (_huge("config.json", "{},", 5_000_000), "over 2000000 values"),
        (_huge("target/config.json", "{},", 13_000_000), "over the limit of 16.0 MiB"),
        (_huge("config.json", "9" * 400 + ",", 30_000), "too large for a double"),
        (edits.sharded(_huge(edits.INDEX, "{},", 13_000_000)), "over 2000000 values"),
        (_huge_header, "over 2000000 values"),
        (edits.sharded(_many_shards), "over 512 shards"),
        (edits.configure(note="\ud800"), "correct line 1"),
    ],
)
def test_a_file_beyond_the_bounds_is_refused_in_little_memory(edit, cause, tmp_path):
    edit(cases.Fixture("zlab_plain").copy_to(tmp_path))
    cap = functools.partial(resource.setrlimit, resource.RLIMIT_AS, (1 << 30, 1 << 30))
    assert cause in inspect(tmp_path, "--target", tmp_path / "target", preexec_fn=cap)["error"]


def test_a_hub_id_without_python_says_what_to_install():
    assert "install the dsparkd and huggingface-hub" in inspect("owner/drafter", "--python=/bin/false")["error"]
