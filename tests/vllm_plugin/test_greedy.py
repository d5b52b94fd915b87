"""One engine for SmolLM2, small enough to chunk prefills, run out of slots and preempt."""

import json

import pytest
from rig import NUM_SPEC, PATIENCE_S, WINDOW, Engine, Oracle, eventually, prompt_of, speculative_config

KV_BLOCKS = 12


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    with Oracle(tmp_path_factory.mktemp("oracle"), max_slots=2) as worker:
        yield worker


@pytest.fixture(scope="module")
def started(oracle):
    return Engine(speculative_config(oracle), max_num_batched_tokens=64, num_gpu_blocks_override=KV_BLOCKS)


@pytest.fixture
def engine(started, oracle):
    yield started
    started.take_figures()
    oracle.take_verdicts()


def expect_every_window_right(engine, oracle):
    figures, verdicts = engine.take_figures(), oracle.take_verdicts()
    assert verdicts == {"right": figures.outcomes["drafted"]} and figures.short_windows == 0
    assert figures.accepted_drafts > 0
    return figures


def test_warm_up_sent_nothing_and_the_engine_holds_no_drafter(engine):
    assert engine.client.worker_stats()["step_frames"] == 0
    assert not hasattr(engine.runner.speculator, "model")
    (group,) = engine.runner.kv_cache_config.kv_cache_groups
    assert len(group.layer_names) == 30


def test_every_draft_stands_and_the_figures_say_so(engine, oracle):
    prompt = prompt_of(40, 1)
    answer = oracle.teach(prompt, 17)
    assert engine.answers([prompt], 17) == [answer]
    figures = expect_every_window_right(engine, oracle)
    assert (figures.verified_rounds, figures.accepted_drafts) == (4, 4 * NUM_SPEC)
    assert (
        "rounds: drafted 5; short windows: 0; accepted length: 4.00 over 4 rounds; drafts verified: 3.0"
        in figures.line(engine.client.status())
    )


def test_rejected_drafts_leave_no_rows_behind(engine, oracle, monkeypatch):
    def spoiled(requests, collect=engine.drafting.collect):
        proposals = collect(requests)
        proposals.ids[:, 1] = 7
        return proposals

    monkeypatch.setattr(engine.drafting, "collect", spoiled)
    prompt = prompt_of(20, 2)
    answer = oracle.teach(prompt, 12)
    assert engine.answers([prompt], 12) == [answer]
    figures = expect_every_window_right(engine, oracle)
    assert figures.accepted_drafts == figures.verified_rounds


def test_a_chunked_prefill_sends_only_the_rows_of_its_window(engine, oracle):
    prompt = prompt_of(150, 3)
    answer = oracle.teach(prompt, 1)
    rows_before = engine.client.worker_stats()["rows"]
    assert engine.answers([prompt], 1) == [answer]
    assert engine.client.worker_stats()["rows"] - rows_before == WINDOW
    assert engine.take_figures().outcomes == {"stored": 1, "drafted": 1} and oracle.take_verdicts() == {"right": 1}


def test_a_prefix_hit_gets_its_whole_window_from_a_prompt_or_an_answer(engine, oracle):
    first = prompt_of(90, 4)
    follow_up = [*first, *oracle.teach(first, 10)]
    engine.answers([first], 10)
    for prompt, cached in ((first, 64), (follow_up, 96)):
        answer = oracle.teach(prompt, 5)
        (output,) = engine.outputs([prompt], 5)
        assert (output.num_cached_tokens, list(output.outputs[0].token_ids)) == (cached, answer)
    expect_every_window_right(engine, oracle)


def test_a_hit_on_a_block_that_is_filled_in_the_same_step(engine, oracle):
    shared = prompt_of(32, 5)
    prompts = [[*shared, *prompt_of(4, seed)] for seed in (6, 7)]
    answers = [oracle.teach(prompt, 5) for prompt in prompts]
    outputs = engine.outputs(prompts, 5)
    assert [list(output.outputs[0].token_ids) for output in outputs] == answers and outputs[1].num_cached_tokens == 32
    expect_every_window_right(engine, oracle)


def test_the_same_tokens_after_another_prefix_or_salt_get_their_own_rows(engine, oracle):
    ending = prompt_of(36, 8)
    prompts = [[*prompt_of(32, seed), *ending] for seed in (9, 10)]
    answers = [oracle.teach(prompt, 4) for prompt in prompts]
    for cached in (0, 64):
        for prompt, answer, salt in (
            (prompts[0], answers[0], "a"),
            (prompts[1], answers[1], "a"),
            (prompts[0], answers[0], "b"),
        ):
            (output,) = engine.outputs([{"prompt_token_ids": prompt, "cache_salt": salt}], 4)
            assert (output.num_cached_tokens, list(output.outputs[0].token_ids)) == (cached, answer)
    expect_every_window_right(engine, oracle)


def test_a_hit_that_is_served_from_a_copy_of_a_block_gets_that_blocks_rows(engine, oracle, monkeypatch):
    """vLLM makes such a copy for a hit that ends inside a block, but only for hybrid models, which need a GPU."""
    prompt, scheduler = prompt_of(40, 11), engine.core.scheduler
    answer = oracle.teach(prompt, 5)
    engine.answers([prompt], 1)
    (spare,) = scheduler.kv_cache_manager.block_pool.get_new_blocks(1)

    def schedule(*arguments, original=scheduler.schedule):
        scheduled = original(*arguments)
        for new in scheduled.scheduled_new_reqs:
            scheduled.kv_cache_block_copies = [(new.block_ids[0][0], spare.block_id)]
            new.block_ids[0][0] = spare.block_id
        return scheduled

    monkeypatch.setattr(scheduler, "schedule", schedule)
    assert engine.answers([prompt], 5) == [answer]
    scheduler.kv_cache_manager.block_pool.free_blocks([spare])
    expect_every_window_right(engine, oracle)


def test_a_request_without_a_slot_gets_one_later_with_its_whole_window(engine, oracle):
    prompts = [prompt_of(12, seed) for seed in (12, 13, 14)]
    answers = [oracle.teach(prompt, 10) for prompt in prompts]
    assert engine.answers(prompts, 10) == answers
    figures = expect_every_window_right(engine, oracle)
    assert figures.outcomes["no_slot"] > 0 and figures.outcomes["drafted"] > 2 * 4


def test_a_preempted_request_comes_back_with_its_whole_window(engine, oracle):
    """Together they need more blocks than there are, once each has crossed into its sixth."""
    prompts = [prompt_of(length, seed) for length, seed in ((148, 15), (152, 16))]
    answers = [oracle.teach(prompt, 32) for prompt in prompts]
    scheduler, preempted = engine.core.scheduler, []
    preempt = scheduler._preempt_request
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduler, "_preempt_request", lambda *a, **k: (preempted.append(a), preempt(*a, **k))[1])
        assert engine.answers(prompts, 32) == answers
    assert preempted and "no_slot" not in expect_every_window_right(engine, oracle).outcomes


def test_aborted_requests_give_their_slots_back(engine, oracle):
    for seed in (17, 18, 19):
        prompt = prompt_of(8, seed)
        answer = oracle.teach(prompt, 5)
        with engine.stepping(prompt, 100) as step:
            while len(so_far := step()) < 5:
                pass
            assert so_far == answer
    assert "no_slot" not in expect_every_window_right(engine, oracle).outcomes


def test_structured_output_keeps_its_grammar_with_and_without_good_drafts(engine, oracle):
    from vllm.sampling_params import StructuredOutputsParams

    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    options = {"structured_outputs": StructuredOutputsParams(json=schema), "ignore_eos": False}
    prompt = engine.llm.get_tokenizer().encode('Reply in JSON: {"ok": true}\n')
    (unknown,) = engine.outputs([prompt], 20, **options)
    assert isinstance(json.loads(unknown.outputs[0].text)["ok"], bool)
    engine.take_figures()
    assert "right" not in oracle.take_verdicts()

    answer = oracle.teach(prompt, 20, list(unknown.outputs[0].token_ids))
    assert engine.answers([prompt], 20, **options) == [answer]
    assert engine.take_figures().accepted_drafts > 0 and oracle.take_verdicts()["right"] > 0


def test_a_worker_that_is_killed_and_restarted_in_the_middle_of_a_request(engine, oracle):
    prompt = prompt_of(60, 20)
    answer = oracle.teach(prompt, 20)
    with engine.stepping(prompt, 20) as step:
        while len(step()) < 5:
            pass
        oracle.kill()
        step()
        step()
        figures = engine.take_figures()
        assert figures.outcomes["disconnected"] == 2 and "not connected" in figures.line(engine.client.status())
        oracle.start()
        engine.client.wait_ready(PATIENCE_S)
        oracle.take_verdicts()
        while len(so_far := step()) < 20:
            pass
    assert so_far == answer
    assert set(oracle.take_verdicts()) == {"right"}


def test_a_worker_that_hangs_costs_a_step_its_deadline_and_no_more(engine, oracle):
    prompt, client = prompt_of(10, 21), engine.client
    answer = oracle.teach(prompt, 3)
    (oracle.folder / "stall").touch()
    client.set_deadlines(30, 30)
    assert engine.answers([prompt], 3) == [answer]
    figures = engine.take_figures()
    line = figures.line(client.status())
    (oracle.folder / "stall").unlink()
    client.set_deadlines(1000 * PATIENCE_S, 1000 * PATIENCE_S)
    assert figures.outcomes["timeout"] == 1 and "raise deadline" in line
    eventually(client.worker_stats)


def test_the_oracle_notices_taps_in_the_wrong_order(engine, oracle, monkeypatch):
    prompt = prompt_of(10, 22)
    answer = oracle.teach(prompt, 3)
    taps = engine.runner.speculator._taps
    monkeypatch.setattr(taps, "select", lambda *given, select=taps.select: select(*given)[::-1])
    assert engine.answers([prompt], 3) == [answer]
    assert engine.take_figures().accepted_drafts == 0 and set(oracle.take_verdicts()) == {"wrong"}
