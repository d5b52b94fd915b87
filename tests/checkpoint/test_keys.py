"""Every key that changes the maths is obeyed, in each of its spellings. The fixtures pin what the usual ones mean."""

import json

import numpy as np
import pytest
from support import checkpoint_edits as edits
from support import model_cases as cases
from support.worker import Worker


def serve(fixture, folder):
    flags = ("--drafter", f"dspark:{folder}", "--target", folder / "target", "--window=40", "--threads=1")
    worker = Worker(*flags, geometry=None)
    served = worker.ready["spec"]
    worker.geometry = fixture.geometry(40, identity=served["identity"], num_spec=served["geometry"]["num_spec"])
    return worker


def drafts(name, folder, *changes):
    fixture = cases.Fixture(name)
    fixture.copy_to(folder)
    for change in changes:
        change(folder)
    with serve(fixture, folder) as worker, worker.session() as session:
        return [cases.step(session, case.request(0)) for case in fixture.cases_within(40)]


def without(*keys, **changes):
    """Removes the keys at every depth."""

    def edit(folder):
        text = (folder / "config.json").read_text()
        config = json.loads(text, object_hook=lambda found: {k: v for k, v in found.items() if k not in keys})
        (folder / "config.json").write_text(json.dumps(config | changes))

    return edit


def renamed(old, new, inside="."):
    def edit(drafter):
        folder = drafter / inside
        tensors = cases.read_tensors(folder / edits.WEIGHTS)
        assert any(old in name for name in tensors)
        cases.write_tensors(folder / edits.WEIGHTS, {name.replace(old, new): t for name, t in tensors.items()})

    return edit


def reverse_draft_vocabulary(folder):
    tensors = cases.read_tensors(folder / edits.WEIGHTS)
    places = np.arange(*tensors["d2t"].shape)
    tensors["d2t"] = tensors["d2t"]._replace(data=((places + tensors["d2t"].array())[::-1] - places).tobytes())
    for name in ("lm_head.weight", "markov_head.markov_w2.weight"):
        rows = np.frombuffer(tensors[name].data, "<u2").reshape(tensors[name].shape)
        tensors[name] = tensors[name]._replace(data=rows[::-1].tobytes())
    cases.write_tensors(folder / edits.WEIGHTS, tensors)


def together(*changes):
    return lambda folder: [change(folder) for change in changes]


def tables_named(embedding, output):
    return together(renamed("model.embed_tokens", embedding, "target"), renamed("lm_head", output, "target"))


def labelled(*architectures, **keys):
    return edits.configure(architectures=architectures, **keys)


NAMED_BY_HAND = edits.configure(target_embed_tokens_name="first.weight", target_lm_head_name="last.weight")
YARN = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 4096}
SAME = [
    ("specforge_dspark", without("target_layer_ids", dspark_target_layer_ids=[0, 2, 4])),
    ("specforge_dspark", without("target_layer_ids", eagle_aux_hidden_state_layer_ids=[1, 3, 5])),
    ("specforge_dspark", without("block_size", "mask_token_id", dspark_block_size=7, dspark_noise_token_id=157)),
    ("specforge_dspark", renamed("markov_head.", "logit_head.markov_head.")),
    ("gated", without("markov_rank", "markov_head_type", dspark_markov_rank=32, dspark_markov_head_type="gated")),
    ("zlab_plain", without("block_size")),
    ("zlab_plain", without("vocab_size")),
    ("zlab_plain", labelled("AcmeDFlashModel", "DFlashDraftModel", projector_type="dflash")),
    ("zlab_plain", tables_named("model.llm.embed", "model.llm.unembed")),
    ("zlab_plain", tables_named("model.word_embeddings", "lm_head")),
    ("zlab_plain", tables_named("embed", "head")),
    ("zlab_plain", together(tables_named("first", "last"), NAMED_BY_HAND)),
    ("gated", labelled("LingDSparkModel")),
    ("gated", labelled("DSparkDraftModel")),
    ("gated", labelled("DFlashDraftModel", sample_from_anchor=True)),
    ("deepspec_gemma4", edits.configure(projector_type="dspark")),
    ("specforge_dspark", together(renamed("markov_head.", ""), renamed("confidence_head.", "confidence_"))),
    ("zlab_dflash2", without("layer_types", max_window_layers=0)),
    ("speculators_dspark", without("sample_from_anchor")),
    ("speculators_dspark", reverse_draft_vocabulary),
    ("speculators_dspark_bonus", without("sample_from_anchor")),
    ("speculators_dflash2", without("sliding_window_non_causal")),
    ("zlab_dflash2", without("layer_types", "use_sliding_window", "sliding_window", use_swa=True, swa_window_size=12)),
    ("zlab_dflash2", renamed("_codebook", "_codebook.weight")),
    ("lfm2_dspark", without("rope_is_neox_style", is_neox_style=False)),
    ("specforge_yarn", without("rope_parameters", rope_scaling=YARN)),
    ("specforge_yarn", without("rope_parameters", rope_scaling=YARN | {"mscale": 2, "mscale_all_dim": 0})),
]


@pytest.mark.parametrize(("name", "edit"), SAME)
def test_another_spelling_gives_the_same_drafts(name, edit, tmp_path):
    assert drafts(name, tmp_path, edit) == drafts(name, tmp_path)


def test_muse_glimmers_drafter_is_a_dflash_that_sees_the_whole_block_and_one_position_further(tmp_path):
    window = cases.Fixture("zlab_sliding").config["sliding_window"]
    muse = drafts(
        "zlab_sliding",
        tmp_path,
        without("vocab_size", "use_sliding_window", "layer_types", "is_causal", sliding_window=window - 1),
        labelled("MuseGlimmerAssistantModel"),
        renamed("fc.", "encoder.fc."),
        renamed("hidden_norm.", "encoder.output_norm_enc."),
    )
    z_lab = edits.configure(is_causal=False, layer_types=["sliding_attention"] * 3)
    assert muse == drafts("zlab_sliding", tmp_path, z_lab)


@pytest.mark.parametrize(
    "spellings",
    [
        [{"sample_from_anchor": False}, {"dspark_bonus_anchor": True}, {"logits_start": 1}, {"shift_label": False}],
        [{"is_causal": True}, {"causal": True}, {"dflash_config": {"dflash_query_causal": True}}],
        [{"final_logit_softcapping": 2}, {"transformer_layer_config": {"final_logit_softcapping": 2.0}}],
        [{"rope_scaling": YARN | {"attention_factor": 1}}, {"rope_scaling": YARN | {"mscale": 2, "mscale_all_dim": 2}}],
    ],
)
def test_a_key_that_is_added_changes_the_drafts_alike_in_each_spelling(spellings, tmp_path):
    first, *others = (drafts("gated", tmp_path, without("rope_type"), edits.configure(**keys)) for keys in spellings)
    assert first != drafts("gated", tmp_path) and all(other == first for other in others)


@pytest.mark.parametrize(
    ("name", "target_keys", "drafter_keys"),
    [
        ("zlab_plain", {"model_type": "gemma4_text"}, {"input_embedding_scale": 48**0.5}),
        ("speculators_dflash", {"model_type": "gemma4_text"}, {}),
        ("specforge_dspark", {"logits_mup_width_multiplier": 4}, {"output_multiplier": 0.25}),
    ],
)
def test_a_borrowed_table_is_scaled_as_in_training(name, target_keys, drafter_keys, tmp_path):
    def change_target(folder):
        edits.configure(**target_keys)(folder / "target")

    assert drafts(name, tmp_path, change_target) == drafts(name, tmp_path, edits.configure(**drafter_keys))
