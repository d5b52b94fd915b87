"""Drafts keep the target's distribution, drawn or not, also when the drafter's vocabulary is padded further."""

from types import SimpleNamespace

import pytest
import torch
from rig import Worker
from server import Server, forked_after
from skewed import PADDED_VOCABULARY, TARGET_VOCABULARY
from test_sampled import CHI_SQUARE_LIMIT, LENGTH, TEMPERATURE, chi_square
from tiny import HIDDEN, save_target

PROMPT = [3, 4, 5]
SHAPE = (f"--hidden={HIDDEN}", "--taps=0", f"--vocab-size={PADDED_VOCABULARY}", "--noise-token=0", "--num-spec=2")
FLAGS = ("--skip-tokenizer-init", "--max-running-requests=64", "--max-total-tokens=4096")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("target")


@pytest.fixture(scope="module")
def target(folder):
    return save_target(folder, vocab_size=TARGET_VOCABULARY)


@pytest.fixture(scope="module")
def drawing(folder, target):
    """Some requests find no slot, and get fillers."""
    with (
        Worker("--drafter=python:skewed:Skewed", *SHAPE, "--max-slots=48") as worker,
        Server(folder, worker, *FLAGS, "--speculative-use-rejection-sampling", drafts=2) as server,
    ):
        yield server


def expect_the_targets_distribution(server, target):
    """On four times the samples that vLLM's suite takes, which are too few to show a slight error."""
    fourfold = SimpleNamespace(answers=lambda prompts, *rest, **named: server.answers(4 * prompts, *rest, **named))
    assert chi_square(fourfold, target) < CHI_SQUARE_LIMIT


def expect_some_drafts_stand(server):
    outputs = server.outputs([PROMPT] * 8, LENGTH, temperature=TEMPERATURE)
    assert (LENGTH - 1) / 3 < sum(output["spec_verify_ct"] for output in outputs) / 8 < LENGTH - 1


def test_drawn_drafts_keep_the_distribution(drawing, target):
    expect_the_targets_distribution(drawing, target)
    expect_some_drafts_stand(drawing)


def test_top_k_holds_for_drawn_drafts_beside_a_greedy_request(drawing, target):
    sampling = [{"max_new_tokens": LENGTH, "ignore_eos": True, "top_k": top_k} for top_k in (1, 5, 5, 5)]
    replies = drawing.post("generate", input_ids=[PROMPT] * 4, sampling_params=sampling).json()
    texts = torch.tensor([PROMPT + reply["output_ids"] for reply in replies])
    with torch.inference_mode():
        logits = target(texts).logits[:, len(PROMPT) - 1 : -1]
    ranks = (logits > logits.gather(2, texts[:, len(PROMPT) :, None])).sum(2)
    assert ranks[0].max() == 0 and ranks[1:].max() == 4


def test_drafts_that_are_not_drawn_keep_the_distribution(folder, target):
    """They are always the same token, which any error would favour or hold back."""
    with (
        Worker("--drafter=null", *SHAPE, "--max-slots=64") as worker,
        Server(folder, worker, *FLAGS, drafts=2) as server,
    ):
        expect_the_targets_distribution(server, target)
        assert 3 in server.take_widths()


def test_in_deterministic_mode_a_seed_gives_the_same_text_with_and_without_drafts(folder, target):
    flags = (*FLAGS, "--speculative-use-rejection-sampling", "--enable-deterministic-inference")
    # The mode's own kernels need a GPU.
    launch = forked_after(
        "sglang.srt.arg_groups.choices.DETERMINISTIC_ATTENTION_BACKEND_CHOICES.append('torch_native'); "
        "import sglang.srt.batch_invariant_ops as ops; ops.enable_batch_invariant_mode = lambda: None"
    )
    with (
        Worker("--drafter=lookup", "--num-spec=2") as worker,
        Server(folder, worker, *flags, launch=launch, drafts=2) as server,
    ):

        def outputs(seed):
            return server.outputs([PROMPT], 100, temperature=0.03, sampling_seed=seed)[0]

        drafted = outputs(7)
        worker.kill()
        undrafted = outputs(7)
        worker.start()
        assert drafted["ids"] == undrafted["ids"] != outputs(8)["ids"]
        assert drafted["spec_verify_ct"] < undrafted["spec_verify_ct"] == 99
