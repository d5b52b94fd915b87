"""Sampled drafts keep the target's distribution, in two groups and with a vocabulary that is padded further."""

import numpy as np
import pytest
import torch
from on_cpu import allow_async_scheduling
from rig import Engine, Worker, speculative_config
from skewed import PADDED_VOCABULARY, TARGET_VOCABULARY
from tiny import HIDDEN, save_target

from dsparkd.plugin import transfer

TEMPERATURE, SAMPLES, LENGTH = 0.3, 60, 21
# One run in 100,000 exceeds this on 39 degrees of freedom.
CHI_SQUARE_LIMIT = 89


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    target = save_target(folder, vocab_size=TARGET_VOCABULARY)
    shape = (f"--hidden={HIDDEN}", "--taps=0", f"--vocab-size={PADDED_VOCABULARY}", "--noise-token=0", "--num-spec=2")
    with (
        Worker("--drafter=python:skewed:Skewed", *shape, "--max-slots=64") as worker,
        pytest.MonkeyPatch.context() as patch,
    ):
        allow_async_scheduling(patch)
        config = speculative_config(worker, config={"draft_sample_method": "probabilistic"}, drafts=2, groups=2)
        yield Engine(config, str(folder), skip_tokenizer_init=True, max_num_seqs=64, async_scheduling=True), target


def chi_square(engine, target):
    """Of how often each token came, against the sum of the target's probabilities over every position."""
    answers = engine.answers([[3, 4, 5]] * SAMPLES, LENGTH, temperature=TEMPERATURE)
    tokens = torch.tensor([[3, 4, 5, *answer] for answer in answers])
    with torch.inference_mode():
        expected = (target(tokens).logits[:, 2:-1] / TEMPERATURE).softmax(-1).sum((0, 1)).numpy()
    seen = np.bincount(np.ravel(answers), minlength=TARGET_VOCABULARY)
    return float(((seen - expected) ** 2 / expected).sum())


def test_the_distribution_is_the_targets(rig):
    assert chi_square(*rig) < CHI_SQUARE_LIMIT
    figures = rig[0].take_figures()
    assert (
        set(figures.outcomes) <= {"drafted", "deferred"} and 0 < figures.accepted_drafts < 2 * figures.verified_rounds
    )


def test_it_is_not_without_the_temperature_factor(rig, monkeypatch):
    write = transfer.DraftLogits.write
    monkeypatch.setattr(transfer.DraftLogits, "write", lambda self, drafts, t: write(self, drafts, torch.ones_like(t)))
    assert chi_square(*rig) > CHI_SQUARE_LIMIT


def test_a_greedy_request_is_unmoved_by_drafts_that_the_target_lacks(rig):
    engine, target = rig
    engine.take_figures()
    expected = target.generate(torch.tensor([[3, 4, 5]]), do_sample=False, max_new_tokens=6, eos_token_id=None)
    assert engine.answers([[3, 4, 5]], 6) == [expected[0, 3:].tolist()]
    figures = engine.take_figures()
    assert figures.outcomes["drafted"] > 0 and figures.verified_rounds == 0


def test_a_seed_repeats_the_text_in_any_slot_and_company(rig):
    engine, _ = rig
    (alone,) = engine.answers([[3, 4, 5]], 12, temperature=1, seed=7)
    assert engine.answers([[6], [3, 4, 5], [3, 4, 5]], 12, temperature=1, seed=7)[1:] == [alone, alone]
    assert engine.answers([[3, 4, 5]], 12, temperature=1, seed=8) != [alone]


def test_the_distribution_holds_after_a_fault_in_writing_the_draft_logits(rig, monkeypatch):
    """It comes last, since the engine then does without them."""
    monkeypatch.setattr(transfer.DraftLogits, "write", lambda *_: 1 / 0)
    assert chi_square(*rig) < CHI_SQUARE_LIMIT
