"""Sampled text must have the target's distribution, whatever the worker drafts."""

import numpy as np
import pytest
import torch
from support.scripted_drafter import replaying
from support.toy_targets import VOCABULARY, toy_geometry, toy_target
from support.worker import PATIENCE_S, Worker

import dsparkd
from dsparkd.engine import policy

PROMPT = [1, 2, 3]
TEMPERATURE = 0.8
# Chance all but never reaches this, whatever the seeds.
MAX_SIGMAS = 5.5
PREFERENCES = np.random.default_rng(0).normal(0, 0.7, (VOCABULARY, VOCABULARY)).astype(np.float32)


class BigramDrafter(dsparkd.Drafter):
    """Its taste has nothing to do with the target's, so that any leak of it into the text shows."""

    spec = dsparkd.Spec(toy_geometry(), offers_sampling=True)

    def step(self, batch):
        for index, entry in enumerate(batch.entries):
            token = entry.anchor_token
            for place in range(entry.wanted):
                logits, outputs = PREFERENCES[token], (batch.support[index, place], batch.q[index, place])
                draw = (entry.sampling_key, batch.step_id, entry.anchor_pos + place)
                token = dsparkd.sample(logits, *draw, *outputs) if entry.sample else logits.argmax()
                batch.ids[index, place] = token


@pytest.fixture(scope="module")
def target():
    return toy_target(initializer_range=0.12)


def sample_texts(target, sampled_session, count):
    with (
        dsparkd.Worker(BigramDrafter()) as worker,
        dsparkd.Client(worker.endpoint, BigramDrafter.spec, sampled=sampled_session) as client,
    ):
        client.wait_ready(PATIENCE_S)
        options = {"max_new_tokens": 100, "temperature": TEMPERATURE}
        return [dsparkd.generate(target, PROMPT, client, seed=seed, drafts=4, **options) for seed in range(count)]


@torch.inference_mode()
def deviation_in_sigmas(target, results):
    """How far the tokens are from what a fresh pass of the target expects, given the text before each.

    The choices at each place are ranked in three ways: by id, by the target's probability and by the drafter's. For
    each ranking it compares how often the token was among the first 1, 3, 6, ... with how often it should have been.
    """
    texts = torch.cat([result.sequences for result in results])
    p = (target(texts).logits[:, len(PROMPT) - 1 : -1].flatten(0, 1).double() / TEMPERATURE).softmax(dim=1)
    previous, tokens = texts[:, len(PROMPT) - 1 : -1].flatten(), texts[:, len(PROMPT) :].flatten()
    worst = 0
    for score in (torch.arange(VOCABULARY).expand_as(p), p, torch.from_numpy(PREFERENCES)[previous]):
        for size in (1, 3, 6, 12, 24, 32):
            group = score.topk(size).indices
            chance, hits = p.gather(1, group).sum(dim=1), (group == tokens[:, None]).sum()
            worst = max(worst, abs(hits - chance.sum()) / (chance * (1 - chance)).sum().sqrt())
    return worst


@pytest.mark.parametrize(("sampled_session", "count", "least_accepted"), [(True, 30, 500), (False, 10, 5)])
def test_sampled_text_keeps_the_targets_distribution(sampled_session, count, least_accepted, target):
    results = sample_texts(target, sampled_session, count)
    rounds = [each for result in results for each in result.rounds]
    assert least_accepted < sum(each.accepted for each in rounds) < sum(each.drafted for each in rounds) / 2
    assert deviation_in_sigmas(target, results) < MAX_SIGMAS


def test_the_statistic_catches_a_rejection_that_draws_from_p_again(target, monkeypatch):
    right = policy.choose_sampled

    def wrong(logits, draft, draws):
        token = right(logits, draft, draws)
        return token if draft is None or token == draft.token else right(logits, None, draws)

    monkeypatch.setattr(policy, "choose_sampled", wrong)
    assert deviation_in_sigmas(target, sample_texts(target, True, 15)) > MAX_SIGMAS


def sampled_text(target, client, seed):
    return dsparkd.generate(target, PROMPT, client, max_new_tokens=30, temperature=1, seed=seed).sequences[0].tolist()


def test_a_seed_gives_one_text_with_or_without_greedy_drafts(target):
    text = sampled_text(target, None, seed=-1)
    drafter = replaying(text, toy_geometry())
    with dsparkd.Worker(drafter) as worker, dsparkd.Client(worker.endpoint, drafter.spec) as client:
        client.wait_ready(PATIENCE_S)
        assert sampled_text(target, client, seed=-1) == text != sampled_text(target, client, seed=2)


def test_lookups_sampled_drafts_leave_the_seeds_text_as_it_is():
    target, options = toy_target(), {"max_new_tokens": 100, "temperature": 0.5, "seed": 1}
    with Worker("--drafter=lookup", geometry=None) as worker, dsparkd.Client(worker.endpoint(), sampled=True) as client:
        client.wait_ready(PATIENCE_S)
        drafted, alone = (dsparkd.generate(target, PROMPT, each, **options) for each in (client, None))
    assert drafted.sequences.tolist() == alone.sequences.tolist()
    assert 0 < sum(each.accepted for each in drafted.rounds) < sum(each.drafted for each in drafted.rounds)


def test_a_tokens_draw_does_not_depend_on_the_draws_before_it(target):
    text = sampled_text(target, None, seed=1)
    assert dsparkd.generate(target, text[:13], None, max_new_tokens=20, temperature=1, seed=1).sequences.tolist() == [
        text
    ]


def test_a_seed_repeats_the_text_with_sampled_drafts(target):
    first, second = ([each.sequences.tolist() for each in sample_texts(target, True, 2)] for _ in range(2))
    assert first == second and first[0] != first[1]
