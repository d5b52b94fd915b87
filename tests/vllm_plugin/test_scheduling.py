"""How many tokens vLLM runs, and when. One tiny engine schedules each step in turn, and one ahead, as on a GPU."""

import itertools
import string

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from on_cpu import allow_async_scheduling
from rig import NUM_SPEC, PATIENCE_S, WINDOW, Engine, Oracle, greedy, speculative_config
from tiny import save_target

from dsparkd.engine_core import Proposals
from dsparkd.plugin.transfer import HostCopy

LETTERS, KV_BLOCKS = 26, 24
seeds = itertools.count()


def new_prompt(length):
    return np.random.default_rng(next(seeds)).integers(1, LETTERS, length).tolist()


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("oracle")
    save_target(folder / "target", vocab_size=32, initializer_range=0.3, eos_token_id=31)
    letters = tokenizers.models.BPE({letter: i for i, letter in enumerate(string.ascii_lowercase + "01234$")}, [])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(letters), eos_token="$")
    tokenizer.save_pretrained(folder / "target")
    with Oracle(folder, folder / "target", taps=(0, 2), max_slots=8) as worker:
        yield worker


@pytest.fixture(scope="module", params=["sync", "async"])
def started(request, oracle):
    with pytest.MonkeyPatch.context() as patch:
        allow_async_scheduling(patch)
        arguments = {"async_scheduling": request.param == "async", "max_num_seqs": 8, "max_num_batched_tokens": 64}
        config = speculative_config(oracle, groups=2)
        engine = Engine(config, str(oracle.folder / "target"), num_gpu_blocks_override=KV_BLOCKS, **arguments)
    engine.is_async = engine.core.async_scheduling
    assert engine.is_async == (request.param == "async")
    yield engine
    engine.llm.llm_engine.engine_core.shutdown()


@pytest.fixture
def engine(started, oracle, monkeypatch):
    """`steps` has the tokens that each request ran, for each step of the target."""
    started.steps, execute = [], started.runner.execute_model

    def watched(scheduled, *arguments):
        if scheduled.num_scheduled_tokens:
            started.steps.append(dict(scheduled.num_scheduled_tokens))
        return execute(scheduled, *arguments)

    monkeypatch.setattr(started.runner, "execute_model", watched)
    started.drafting.core.set_drafts(NUM_SPEC)
    started.take_figures()
    oracle.take_verdicts()
    return started


@pytest.fixture
def choosing(engine, monkeypatch):
    """The core chooses the drafts, for a target that seems slow and to which further tokens are free."""
    wait = HostCopy.wait
    monkeypatch.setattr(HostCopy, "wait", lambda *arguments: wait(*arguments)._replace(target_ms=60_000))
    engine.drafting.core.set_drafts(None)


def tokens_run(engine):
    return [sum(step.values()) for step in engine.steps]


def test_good_drafts_are_used_and_each_steps_tokens_come_out_before_the_next_runs(engine, oracle, choosing):
    prompt = new_prompt(10)
    answer, steps_by_length = oracle.teach(prompt, 61), {}
    with engine.stepping(prompt, 61) as step:
        while len(so_far := step()) < 61:
            steps_by_length.setdefault(len(so_far), len(engine.steps))
    assert so_far == answer and set(oracle.take_verdicts()) == {"right"}
    assert len(engine.steps) < 61 / 2
    steps_by_length.pop(0, None)
    assert list(steps_by_length.values()) == list(range(1, len(engine.steps)))


def test_useless_drafts_cost_few_tokens(engine, oracle, choosing):
    engine.answers([new_prompt(1) for _ in range(5)], 100)
    assert "right" not in oracle.take_verdicts()
    assert 500 < sum(tokens_run(engine)) < 1.2 * 500


def test_with_the_worker_killed_a_request_runs_one_token_a_step(engine, oracle):
    prompt = new_prompt(10)
    answer = oracle.teach(prompt, 30)
    with engine.stepping(prompt, 30) as step:
        while len(step()) < 5:
            pass
        oracle.kill()
        killed_at = len(engine.steps)
        while len(step()) < 16:
            pass
        assert tokens_run(engine)[killed_at - 1] == 1 + NUM_SPEC and set(tokens_run(engine)[killed_at + 1 :]) == {1}
        assert not any(request.spec_token_ids for request in engine.core.scheduler.running)
        oracle.start()
        engine.client.wait_ready(PATIENCE_S)
        while len(so_far := step()) < 30:
            pass
    assert so_far == answer and 1 + NUM_SPEC in tokens_run(engine)[-3:] and set(oracle.take_verdicts()) == {"right"}


@pytest.mark.parametrize("copies_take_time", [False, True], ids=["as on a CPU", "as on a GPU"])
def test_texts_and_accepted_drafts_are_those_of_one_group(engine, oracle, monkeypatch, copies_take_time):
    """There are more requests than indices, and one has a grammar. Seeds have each prompt drafted at once."""
    from vllm.sampling_params import StructuredOutputsParams

    monkeypatch.setattr(HostCopy, "is_done", lambda _: not copies_take_time)
    monkeypatch.setattr("dsparkd.vllm.hook.is_seeded", lambda _: True)
    prompts, counts = [new_prompt(length) for length in (70, *range(8, 18))], [17, 9, 13] * 3 + [21, 13]
    grammar = {"structured_outputs": StructuredOutputsParams(regex="([a-i][j-r][s-z]){20}")}
    engine.drafting.core.set_drafts(0)
    (in_grammar,) = engine.answers([prompts[2]], counts[2] + 1 + NUM_SPEC, **grammar)
    engine.drafting.core.set_drafts(NUM_SPEC)
    engine.steps.clear()
    answers = [oracle.teach(prompts[i], count, in_grammar if i == 2 else None) for i, count in enumerate(counts)]
    sampling = [greedy(count, **grammar if i == 2 else {}) for i, count in enumerate(counts)]
    outputs = engine.llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
    assert [list(output.outputs[0].token_ids) for output in outputs] == answers
    assert set(oracle.take_verdicts()) == {"right"}
    figures = engine.take_figures()
    # Every answer is one token and then whole blocks.
    assert figures.accepted_drafts == figures.verified_drafts == sum(count - 1 for count in counts) * 3 / 4
    turns = sum(step.keys().isdisjoint(after) for step, after in itertools.pairwise(engine.steps))
    assert turns > len(engine.steps) / 2 if engine.is_async else turns == 0


def test_preempted_and_aborted_requests_leave_the_others_right(engine, oracle, monkeypatch):
    """Together they need more blocks than there are, once each has crossed into its fourth."""
    monkeypatch.setattr(HostCopy, "is_done", lambda _: False)
    prompts, llm = [new_prompt(82 + index) for index in range(7)], engine.llm.llm_engine
    answers = {str(index): oracle.teach(prompt, 40) for index, prompt in enumerate(prompts)}
    scheduler, preempted, texts = engine.core.scheduler, [], {}
    preempt = scheduler._preempt_request
    monkeypatch.setattr(scheduler, "_preempt_request", lambda *a, **k: (preempted.append(a), preempt(*a, **k))[1])
    spare = scheduler.kv_cache_manager.block_pool.get_new_blocks(KV_BLOCKS - 14)
    for name, prompt in zip(answers, prompts, strict=True):
        llm.add_request(name, {"prompt_token_ids": prompt}, greedy(40))
    while llm.has_unfinished_requests():
        texts |= {output.request_id: list(output.outputs[0].token_ids) for output in llm.step()}
        if preempted and answers.pop("1", None):
            llm.abort_request(["1"])
    scheduler.kv_cache_manager.block_pool.free_blocks(spare)
    assert preempted and {name: texts[name] for name in answers} == answers
    assert set(oracle.take_verdicts()) == {"right"} and engine.take_figures().accepted_drafts > 100


def test_a_cached_prefix_that_has_lost_its_rows_is_computed_again_once_and_only_within_the_window(engine, oracle):
    prompt = new_prompt(130)
    answer = oracle.teach(prompt, 1)
    engine.drafting.core.set_drafts(0)
    engine.answers([prompt], 1)
    engine.drafting.core.set_drafts(NUM_SPEC)
    engine.answers([new_prompt(2)], 1)
    engine.take_figures()
    oracle.take_verdicts()
    for cached in ((130 - WINDOW) // 32 * 32, 128):
        (output,) = engine.outputs([prompt], 1)
        assert (output.num_cached_tokens, list(output.outputs[0].token_ids)) == (cached, answer)
    assert engine.take_figures().short_windows == 0 and oracle.take_verdicts() == {"right": 2}


def test_adaptive_verification_is_given_the_chances(engine, oracle, monkeypatch):
    """vLLM's manager needs CUDA graphs, so a stand-in takes its place."""
    manager = type("Manager", (), {"_confidence_probs": torch.ones(8, NUM_SPEC)})()
    monkeypatch.setattr(engine.runner, "adaptive_verification", manager)
    proposals = Proposals.none(1, NUM_SPEC, sampled=False)
    proposals.counts[0], proposals.chances[0, :2] = 2, [0.75, 0.5]
    engine.runner.speculator._put_in_place(np.array([5]), proposals)
    assert manager._confidence_probs[5].tolist() == [0.75, 0.5, 0] and manager._confidence_probs[4].all()
