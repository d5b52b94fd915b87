"""A real language model in float32 against `dsparkd serve`."""

import json
import os
from contextlib import ExitStack

import pytest
import torch
from support import wire
from support.toy_targets import plain_text
from support.worker import PATIENCE_S, Worker
from transformers import AutoModelForCausalLM, AutoTokenizer

import dsparkd
from dsparkd.torch_drafter.config import Config
from dsparkd.torch_drafter.drafter import TorchDrafter
from dsparkd.torch_drafter.model import Model
from dsparkd.torch_drafter.runner import Runner

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
GEOMETRY = wire.Geometry(hidden=576, taps=(9, 19, 28), window=32, num_spec=4, vocab_size=49152, noise_token=0)
NEW_TOKENS = 48


@pytest.fixture(scope="module")
def target():
    try:
        return AutoModelForCausalLM.from_pretrained(TARGET, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"{TARGET} cannot be downloaded: {error}")


@pytest.fixture(scope="module")
def text(target):
    """A prompt that is longer than the window, and its answer."""
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = AutoTokenizer.from_pretrained(TARGET).apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    text = plain_text(target, prompt, NEW_TOKENS)
    assert len(text) - NEW_TOKENS == len(prompt) > GEOMETRY.window
    return text


def serve(text, port=0):
    env = {**os.environ, "SCRIPTED_TEXT": json.dumps(text)}
    return Worker(
        "--drafter", "python:support.scripted_drafter:from_environment", geometry=GEOMETRY, port=port, env=env
    )


def answer(target, text, client, **options):
    client.wait_ready(PATIENCE_S)
    result = dsparkd.generate(target, text[:-NEW_TOKENS], client, max_new_tokens=NEW_TOKENS, drafts=4, **options)
    assert result.sequences.tolist() == [text]
    return result


def client_of(worker):
    return dsparkd.Client(worker.endpoint(), dsparkd.Spec.from_json(worker.ready["spec"]))


def test_greedy_text_equals_plain_generate(target, text):
    with serve(text) as worker, client_of(worker) as client:
        result = answer(target, text, client)
    assert any(each.accepted == each.drafted == GEOMETRY.num_spec for each in result.rounds)
    assert any(0 < each.accepted < each.drafted for each in result.rounds)
    assert any(0 == each.accepted < each.drafted for each in result.rounds)
    assert result.accepted_length == (NEW_TOKENS - 1) / len(result.rounds)


def test_lookup_needs_no_flags_and_speeds_up_a_quote(target):
    sentence = "The quick brown fox jumps over the lazy dog near the river bank."
    chat = [{"role": "user", "content": f"Repeat this text word for word: {sentence}"}]
    prompt = AutoTokenizer.from_pretrained(TARGET).apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    with Worker("--drafter=lookup", geometry=None) as worker, dsparkd.Client(worker.endpoint()) as client:
        client.wait_ready(PATIENCE_S)
        result = dsparkd.generate(target, prompt, client, max_new_tokens=14)
    assert result.sequences.tolist() == [plain_text(target, prompt, 14)]
    assert result.accepted_length > 1.5 and {each.drafted for each in result.rounds} >= {0, 1, 7}


def test_the_text_is_the_same_if_the_worker_is_killed_and_restarted(target, text):
    rounds = []
    with ExitStack() as stack:
        first = stack.enter_context(serve(text))
        client = stack.enter_context(client_of(first))

        def disturb(latest):
            rounds.append(latest)
            if len(rounds) == 5:
                first.kill()
            if len(rounds) == 11:
                stack.enter_context(serve(text, first.port))
                client.wait_ready(PATIENCE_S)

        answer(target, text, client, on_round=disturb)
    before, away, after = rounds[1:5], rounds[5:11], rounds[11:]
    assert [(each.drafted, len(each.tokens)) for each in away] == [(0, 1)] * 6
    for served in (before, after):
        assert 0 < sum(each.accepted for each in served) < sum(each.drafted for each in served)


def test_generate_projects_rows_for_a_drafter_that_offers_it(target, text):
    config = Config(
        **{"hidden_size": 576, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 49152, "head_dim": 32},
        **{"num_attention_heads": 2, "num_key_value_heads": 1, "rms_norm_eps": 1e-6, "rope_theta": 1e4},
        **{"target_layer_ids": GEOMETRY.taps, "block_size": 3, "mask_token_id": 0},
    )
    spec = dsparkd.Spec(dsparkd.Geometry(hidden=576, taps=GEOMETRY.taps, num_spec=3, vocab_size=49152, noise_token=0))
    torch.manual_seed(0)
    drafter, kinds = TorchDrafter(Model(config), spec, Runner(torch.device("cpu"))), []
    step = drafter.step
    drafter.step = lambda batch: (step(batch), kinds.append((batch.projected, batch.ids[0, 0].item())))
    with dsparkd.Worker(drafter) as worker, dsparkd.Client(worker.endpoint) as client:
        client.wait_ready(PATIENCE_S)
        for projected in (False, True):
            dsparkd.generate(target, text[:20], client, max_new_tokens=6, drafts=3, projected_rows=projected)
    assert kinds == [(projected, token) for projected in (False, True) for _, token in kinds[:4]]
