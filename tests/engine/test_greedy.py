"""The decoding loop on toy targets, with the worker in this process."""

import threading
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import torch
import transformers
from support.scripted_drafter import replaying
from support.toy_targets import FAMILIES, plain_text, toy_geometry, toy_target
from support.worker import PATIENCE_S

import dsparkd

PROMPT = list(range(3, 23))
NEW_TOKENS = 40


@pytest.fixture(scope="module")
def target():
    return toy_target()


@pytest.fixture(scope="module")
def text(target):
    return plain_text(target, PROMPT, NEW_TOKENS)


@contextmanager
def served(drafter, **options):
    with dsparkd.Worker(drafter) as worker, dsparkd.Client(worker.endpoint, drafter.spec, **options) as client:
        client.wait_ready(PATIENCE_S)
        yield worker, client


def generate(target, client, **options):
    """With all drafts, since the times of a busy CPU would otherwise decide how many."""
    return dsparkd.generate(target, PROMPT, client, **{"max_new_tokens": NEW_TOKENS, "drafts": 4, **options})


def has_hooks(model):
    return any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize("family", FAMILIES)
def test_every_kind_of_cache_is_rolled_back(family):
    target = toy_target(family)
    text = plain_text(target, PROMPT, NEW_TOKENS)
    assert len(set(text[len(PROMPT) :])) > 5, "a text that repeats itself would hide a wrong cache"
    with served(replaying(text, toy_geometry())) as (_, client):
        result = generate(target, client)
    assert result.sequences.tolist() == [text] == generate(target, None).sequences.tolist()
    assert 0 < sum(each.accepted for each in result.rounds) < sum(each.drafted for each in result.rounds)


@pytest.mark.parametrize("window", [2, 8, 32])
def test_the_worker_sees_the_hidden_states_of_the_final_text(window, text):
    target, seen = toy_target(), []
    geometry = toy_geometry(taps=(-1, 0, 1, 2), window=window)
    with served(replaying(text, geometry, on_window=lambda *call: seen.append(call))) as (_, client):
        generate(target, client)
    norm, target.model.norm = target.model.norm, torch.nn.Identity()  # Only the last tap comes after it.
    states = target(torch.tensor([text]), output_hidden_states=True).hidden_states
    expected = torch.cat([*states, norm(states[-1])], dim=-1)[0]
    assert len(seen) > 5
    for rows, anchor_token, anchor_pos in seen:
        assert anchor_token == text[anchor_pos]
        assert [position for position, _ in rows] == list(range(anchor_pos))[-window:]
        for position, row in rows:
            states = torch.frombuffer(bytearray(row), dtype=torch.bfloat16).float()
            torch.testing.assert_close(states, expected[position], rtol=1 / 128, atol=1e-4)


@pytest.mark.parametrize("taps", [(), (0,)])
def test_a_drafter_that_reads_tokens_gets_those_of_the_text(target, text, taps):
    seen = {}

    class Reader(dsparkd.Drafter):
        spec = dsparkd.Spec(toy_geometry(taps=taps, reads_tokens=True, window=64))

        def step(self, batch):
            (entry,) = batch.entries
            seen.update(enumerate(batch.tokens_of(entry).tolist(), entry.first_pos))
            batch.ids[0, 0] = text[entry.anchor_pos + 1]

    with served(Reader()) as (_, client):
        assert generate(target, client).sequences.tolist() == [text]
    assert len(seen) > len(PROMPT) + 10 and list(seen.items()) == list(enumerate(text))[: len(seen)]


def test_the_text_ends_at_the_token_limit_or_an_end_token_wherever_in_a_block_it_falls(target, text):
    answer = text[len(PROMPT) :]
    with served(replaying(text, toy_geometry(), error_rate=0)) as (_, client):
        for count in range(1, 9):
            assert generate(target, client, max_new_tokens=count).sequences.tolist() == [PROMPT + answer[:count]]
            ended = generate(target, client, eos_token_id=answer[count - 1])
            assert ended.sequences.tolist() == [PROMPT + answer[: answer.index(answer[count - 1]) + 1]]


def test_by_default_useless_drafts_are_soon_left_out_and_the_client_is_free_between_rounds(target):
    text = plain_text(target, PROMPT, 200)
    with served(replaying(text, toy_geometry(), error_rate=1)) as (_, client):
        result = generate(target, client, drafts=None, max_new_tokens=200, on_round=lambda _: client.worker_stats())
    assert result.sequences.tolist() == [text] and 0 < sum(each.drafted for each in result.rounds) < 40


def test_a_logits_processor_sees_the_drafts_accepted_before(target):
    text = plain_text(target, PROMPT, NEW_TOKENS, no_repeat_ngram_size=2, repetition_penalty=3.0)
    processors = [transformers.RepetitionPenaltyLogitsProcessor(3.0), transformers.NoRepeatNGramLogitsProcessor(2)]
    with served(replaying(text, toy_geometry())) as (_, client):
        result = generate(target, client, logits_processor=transformers.LogitsProcessorList(processors))
    assert result.sequences.tolist() == [text]
    assert result.accepted_length > 1.5


def test_beyond_the_workers_position_limit_the_target_decodes_alone(target, text):
    with served(replaying(text, toy_geometry()), max_model_len=30) as (_, client):
        result = generate(target, client)
    assert result.sequences.tolist() == [text]
    assert (result.rounds[0].outcome, result.rounds[-5].outcome) == ("drafted", "alone")


def test_a_worker_that_is_slower_than_the_clients_deadline_is_waited_for(target, text):
    with served(replaying(text, toy_geometry()), deadline_ms=1, bulk_deadline_ms=1) as (worker, client):
        worker.inject(delay_ms=80)
        result = generate(target, client, max_new_tokens=12, max_deadline_ms=1000 * PATIENCE_S)
    assert [each.outcome for each in result.rounds[:2]] == ["drafted"] * 2
    assert result.rounds[1].draft_ms >= 80


def test_a_worker_that_comes_late_and_offers_a_projection_still_gets_the_prompt(target, text):
    geometry, windows = toy_geometry(window=64), []
    drafter = replaying(text, geometry, on_window=lambda rows, *_: windows.append(rows))
    matrix = np.zeros((geometry.hidden, geometry.row_bytes // 2), np.uint16)
    drafter.row_projection = lambda: dsparkd.Projection(matrix, np.ones(geometry.hidden, np.float32), 1e-6)
    with dsparkd.Worker(drafter) as gone:
        address = f"127.0.0.1:{gone.port}"
    with ExitStack() as stack, dsparkd.Client(address, drafter.spec) as client:

        def start_the_worker(_round):
            if not client.status().connected:
                stack.enter_context(dsparkd.Worker(drafter, listen=address))
                client.wait_ready(PATIENCE_S)

        generate(target, client, on_round=start_the_worker, max_new_tokens=12)
    assert {rows[0][0] for rows in windows} == {0}


def test_a_hung_worker_costs_one_fitted_deadline(target, text):
    released = threading.Event()

    def hang(_window, _anchor_token, anchor_pos):
        if anchor_pos > len(PROMPT) + 10:
            released.wait(PATIENCE_S)

    with served(replaying(text, toy_geometry(), on_window=hang)) as (_, client):
        result = generate(target, client, max_deadline_ms=2000 * PATIENCE_S)
        released.set()
    assert result.sequences.tolist() == [text]
    assert [each.outcome for each in result.rounds].count("timeout") == 1


def test_an_interrupted_call_frees_its_slot_and_its_hooks(text):
    def interrupt(_round):
        raise KeyboardInterrupt

    target = toy_target()
    with served(replaying(text, toy_geometry())) as (_, client):
        with pytest.raises(KeyboardInterrupt):
            generate(target, client, on_round=interrupt)
        with pytest.raises(dsparkd.UsageError):
            generate(target, client, slot=99)
        assert not has_hooks(target)
        assert generate(target, client).sequences.tolist() == [text]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"hidden": 64}, "size is 64"), ({"vocab_size": 9999}, "has 9999 tokens"), ({"taps": (0, 3)}, "has 2 layers")],
)
def test_a_drafter_for_another_target_is_refused(changes, cause, target, text):
    with served(replaying(text, toy_geometry(**changes))) as (_, client), pytest.raises(ValueError, match=cause):
        generate(target, client)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"input_ids": []}, "input_ids"),
        ({"input_ids": [[1], [2]]}, "one prompt"),
        ({"input_ids": [0.5]}, "input_ids"),
        ({"input_ids": [1, 48]}, "vocabulary"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
    ],
)
def test_a_bad_argument_is_refused_by_name(options, cause, target):
    with pytest.raises(ValueError, match=cause):
        dsparkd.generate(target, **{"input_ids": PROMPT, "client": None, **options})


def test_a_model_that_would_ignore_the_cache_is_refused():
    target = toy_target()
    target.forward = lambda input_ids, **_: None
    with pytest.raises(ValueError, match="takes a `cache`"):
        generate(target, None)
