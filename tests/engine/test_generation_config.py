"""The model's generation config has the effect that it has in transformers' `generate`."""

import pytest
import torch
import transformers
from support.scripted_drafter import replaying
from support.toy_targets import plain_text, toy_geometry, toy_target
from support.worker import PATIENCE_S

import dsparkd
from dsparkd.engine import policy

PROMPT, NEW_TOKENS = list(range(3, 23)), 24


def configured(**settings):
    target = toy_target()
    target.generation_config.update(**settings)
    return target


@pytest.fixture(scope="module")
def answer():
    return plain_text(toy_target(), PROMPT, NEW_TOKENS)[len(PROMPT) :]


@pytest.mark.parametrize(
    "settings",
    [
        lambda _: {"repetition_penalty": 3.0, "no_repeat_ngram_size": 2, "do_sample": True, "top_p": 0.5},
        lambda _: {"encoder_repetition_penalty": 3.0},
        lambda answer: {"bad_words_ids": [answer[4:6]], "sequence_bias": [[answer[1:3], -9.0]]},
        lambda answer: {"suppress_tokens": [answer[3]], "begin_suppress_tokens": [answer[0]]},
        lambda answer: {"eos_token_id": answer[2], "min_new_tokens": 12},
        lambda answer: {"forced_eos_token_id": answer[-1] ^ 1, "max_length": 5},
        lambda _: {"eos_token_id": 0, "exponential_decay_length_penalty": (8, 2.0)},
    ],
)
def test_greedy_text_is_that_of_transformers(settings, answer):
    target = configured(**settings(answer))
    text = plain_text(target, PROMPT, NEW_TOKENS)
    assert text != PROMPT + answer
    drafter = replaying(text, toy_geometry())
    with dsparkd.Worker(drafter) as worker, dsparkd.Client(worker.endpoint, drafter.spec) as client:
        client.wait_ready(PATIENCE_S)
        result = dsparkd.generate(target, PROMPT, client, max_new_tokens=NEW_TOKENS, drafts=4)
    assert result.sequences.tolist() == [text] and result.accepted_length > 1


def test_a_token_is_drawn_from_the_scores_of_transformers(monkeypatch):
    target = configured(do_sample=True, temperature=0.1, repetition_penalty=2.0, top_k=20, top_p=0.8)
    options = {"max_new_tokens": 1, "temperature": 1.5}
    (expected,) = target.generate(
        torch.tensor([PROMPT]), output_scores=True, return_dict_in_generate=True, **options
    ).scores
    seen = []
    monkeypatch.setattr(policy, "choose_sampled", lambda logits, *_: seen.append(logits) or 0)
    dsparkd.generate(target, PROMPT, None, **options)
    torch.testing.assert_close(torch.stack(seen), expected)


def test_a_given_processor_takes_the_place_of_the_configs_own_of_its_class():
    given = transformers.RepetitionPenaltyLogitsProcessor(1.2)
    target = configured(repetition_penalty=3.0, no_repeat_ngram_size=2)
    result = dsparkd.generate(target, PROMPT, None, max_new_tokens=NEW_TOKENS, logits_processor=given)
    assert result.sequences.tolist() == [plain_text(target, PROMPT, NEW_TOKENS, repetition_penalty=1.2)]


@pytest.mark.parametrize(("name", "value"), [("num_beams", 2), ("guidance_scale", 2.0), ("stop_strings", ["a"])])
def test_a_setting_that_cannot_be_applied_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"set model.generation_config.{name} = None"):
        dsparkd.generate(configured(**{name: value}), PROMPT, None)
