"""`generate` takes the targets that published drafters are made for, however they are wrapped or configured."""

import json
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import checkpoint_edits, model_cases
from support.scripted_drafter import replaying
from support.toy_targets import GROUPED, SHAPE, VOCABULARY, plain_text, toy_geometry, toy_target
from support.worker import PATIENCE_S

import dsparkd
from dsparkd.engine.verify import Draft
from dsparkd.torch_drafter import load

PROMPT, NEW_TOKENS = list(range(3, 23)), 12
UNUSUAL = {
    "gemma4_text": {
        "global_head_dim": 16,
        "sliding_window": 6,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "hidden_size_per_layer_input": 0,
    },
    "deepseek_v4": {
        **{"q_lora_rank": 16, "o_lora_rank": 8, "o_groups": 1, "sliding_window": 8, "partial_rotary_factor": 0.5},
        **{"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
        **{"index_topk": 4, "index_head_dim": 16, "index_n_heads": 2},
    },
}


@contextmanager
def client_of(drafter):
    with dsparkd.Worker(drafter) as worker, dsparkd.Client(worker.endpoint, drafter.spec) as client:
        client.wait_ready(PATIENCE_S)
        yield client


def generate(target, drafter):
    with client_of(drafter) as client:
        return dsparkd.generate(target, PROMPT, client, max_new_tokens=NEW_TOKENS, drafts=4)


def unpacked(fixture, folder):
    """An FP8 target in float32, since transformers mishandles blocks that are short."""
    tensors = {name: each for file in fixture.folder.glob("model-*") for name, each in load_file(file).items()}
    block = torch.ones(fixture.config["quantization_config"]["weight_block_size"])
    for name in [name.removesuffix("_scale_inv") for name in tensors if name.endswith("_scale_inv")]:
        rows, columns = tensors[name].shape
        tensors[name] = tensors[name].float() * tensors.pop(f"{name}_scale_inv").kron(block)[:rows, :columns]
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(fixture.config))
    checkpoint_edits.configure("quantization_config")(folder)
    return folder


@pytest.mark.parametrize(
    "name",
    [name for name in model_cases.NAMES if model_cases.Fixture(name).target]
    + [name for name in model_cases.FAMILY_NAMES if "dspark" not in name],
)
def test_the_taps_on_a_fixtures_own_target_give_the_publishers_drafts(name, tmp_path):
    fixture = model_cases.Fixture(name)
    ((case, prompt),) = [
        (case, index["prompt_ids"])
        for case, index in zip(fixture.cases, fixture.index["cases"], strict=True)
        if "prompt_ids" in index
    ]
    folder = (
        unpacked(fixture, tmp_path) if "quantization_config" in fixture.config else fixture.target or fixture.folder
    )
    (architecture,) = transformers.AutoConfig.from_pretrained(folder).architectures
    target = getattr(transformers, architecture).from_pretrained(folder, dtype=torch.float32)
    text = [*prompt, case.anchor_token, *case.ids, 0]

    def follow_text(so_far, logits):
        return logits.index_fill(1, torch.tensor([text[so_far.shape[1]]]), torch.inf)

    options = {"max_new_tokens": len(text) - len(prompt), "logits_processor": follow_text, "eos_token_id": []}
    with client_of(load(fixture.folder, target=fixture.target, window=40, num_spec=len(case.ids))) as client:
        (first_round, *_) = dsparkd.generate(target, prompt, client, drafts=len(case.ids), **options).rounds
    assert first_round.accepted == len(case.ids)


@pytest.mark.parametrize("family", UNUSUAL)
def test_shared_layers_and_hyper_connections_give_whole_windows(family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SHAPE | GROUPED | UNUSUAL[family] | {"num_hidden_layers": 4})
    target, seen = transformers.AutoModelForCausalLM.from_config(config).eval(), []
    text = plain_text(target, PROMPT, NEW_TOKENS)
    drafter = replaying(text, toy_geometry(taps=(0, 2)), on_window=lambda rows, *_: seen.append(len(rows)))
    assert generate(target, drafter).sequences.tolist() == [text] and set(seen) == {8}


@pytest.mark.parametrize("wrap", [torch.compile, torch.nn.DataParallel])
def test_a_wrapped_target(wrap):
    text = plain_text(toy_target(), PROMPT, NEW_TOKENS)
    result = generate(wrap(toy_target()), replaying(text, toy_geometry()))
    assert result.sequences.tolist() == [text] and result.accepted_length > 1


@pytest.mark.parametrize("vocab_size", [VOCABULARY // 2, VOCABULARY + 16])
def test_a_vocabulary_that_is_padded_otherwise(vocab_size):
    target = toy_target()
    drafts = ([1, vocab_size - 1, 1, 1], [1.0] * 4)
    result = generate(target, dsparkd.FunctionDrafter(lambda *_: drafts, toy_geometry(vocab_size=vocab_size)))
    assert result.sequences.tolist() == [plain_text(target, PROMPT, NEW_TOKENS)]
    assert max(each.drafted for each in result.rounds) == (1 if vocab_size > VOCABULARY else 4)


def test_a_sampled_draft_is_judged_among_the_tokens_that_the_target_has():
    draft = Draft.drawn(1, np.array([1, 2, 2]), np.array([0.125, 0.375, 0.375]))
    assert (draft.support.tolist(), draft.q.tolist()) == ([1, 2], [0.25, 0.75])
