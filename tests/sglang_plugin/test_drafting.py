"""Servers that are small enough to chunk prefills, run out of slots and retract."""

import itertools
import re

import openai
import pytest
import torch
from rig import NUM_SPEC, eventually, prompt_of
from server import Judge, Server, save_chat_target
from transformers import AutoModelForCausalLM, AutoTokenizer

WIDTH, KV_TOKENS = 1 + NUM_SPEC, 320
LAYOUTS = {
    "overlap": ("--page-size=1",),
    "in turn, with pages, on two ranks": ("--disable-overlap-schedule", "--page-size=4", "--tp-size=2"),
}
seeds = itertools.count(1)


def new_prompt(length):
    return prompt_of(length, next(seeds))


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    save_chat_target(folder := tmp_path_factory.mktemp("target"))
    return folder


@pytest.fixture(scope="module")
def judge(tmp_path_factory, target):
    with Judge(tmp_path_factory.mktemp("judge"), target, max_slots=2) as worker:
        yield worker


@pytest.fixture(scope="module", params=LAYOUTS)
def started(request, target, judge):
    sizes = ("--chunked-prefill-size=64", f"--max-total-tokens={KV_TOKENS}", "--schedule-conservativeness=0")
    with Server(target, judge, *sizes, "--enable-metrics", *LAYOUTS[request.param]) as server:
        yield server


@pytest.fixture
def server(started, judge):
    judge.verdicts_on(started)
    started.take_widths()
    yield started
    assert "the plug-in failed" not in started.log() and started.take_short_windows() == 0


def expect_all_drafts_stand(server, judge, prompts, count=1 + 2 * WIDTH):
    answers = [judge.teach(prompt, count) for prompt in prompts]
    outputs = server.outputs(prompts, count)
    assert [output["ids"] for output in outputs] == answers and judge.verdicts_on(server) == {"right"}
    assert {output["spec_verify_ct"] for output in outputs} == {(count - 1) / WIDTH}
    return outputs


def test_every_draft_stands(server, judge):
    expect_all_drafts_stand(server, judge, [new_prompt(40), new_prompt(3)], 1 + 15 * WIDTH)
    assert set(server.take_widths()) == {WIDTH}


def test_the_servers_own_metrics_count_the_drafts_as_soon_as_it_is_idle(server, judge):
    prompt = new_prompt(20)
    judge.teach(prompt, 21, spoils_second_drafts=True)
    before = server.series()
    server.answers([prompt], 21)
    rise = {name: value - before[name] for name, value in server.series().items()}
    # With overlap, a step runs beyond the end of the request.
    rounds = rise["verified_rounds_total"]
    assert rounds in (10, 11) and rise["verified_drafts_total"] == rounds * NUM_SPEC
    assert [rise[f'position_accepted_total{{position="{position}"}}'] for position in (1, 2, 3)] == [rounds, 0, 0]
    assert rise['rounds_total{outcome="drafted"}'] >= rounds and rise["undrafted_seconds_total"] > 0


def test_rejected_drafts_leave_no_rows_behind(server, judge):
    prompt = new_prompt(20)
    answer = judge.teach(prompt, 21, spoils_second_drafts=True)
    (output,) = server.outputs([prompt], 21)
    assert (output["ids"], output["spec_verify_ct"]) == (answer, 10) and judge.verdicts_on(server) == {"right"}


def test_a_chunked_prefill(server, judge):
    expect_all_drafts_stand(server, judge, [new_prompt(140)])
    assert "#new-token: 64" in server.log()


def test_a_radix_hit_gets_its_whole_window_from_a_prompt_or_an_answer(server, judge):
    prompt = new_prompt(61)
    (first,) = expect_all_drafts_stand(server, judge, [prompt])
    for again, cached in ((prompt, 60), ([*prompt, *first["ids"]], 68)):
        (output,) = expect_all_drafts_stand(server, judge, [again])
        assert output["cached_tokens"] >= cached


def test_the_same_tokens_after_another_prefix_get_their_own_rows_while_the_kv_cache_turns_over(server, judge):
    ending = new_prompt(50)
    for _ in range(KV_TOKENS // 60 + 2):
        prompt = [*new_prompt(11), *ending]
        outputs = [expect_all_drafts_stand(server, judge, [prompt], 1 + WIDTH)[0] for _ in range(2)]
        assert [output["cached_tokens"] for output in outputs] == [0, 60]


def test_a_request_without_a_slot_gets_its_whole_window_later_though_the_radix_cache_moved_it(server, judge):
    """The three compute one prefix side by side, and then share the first one's KV."""
    prompts = [new_prompt(17)] * 3
    answer = judge.teach(prompts[0], 1 + 20 * WIDTH)
    outputs = server.outputs(prompts, len(answer))
    assert [(output["ids"], output["cached_tokens"]) for output in outputs] == [(answer, 0)] * 3
    assert judge.verdicts_on(server) == {"right"}
    assert 20 < max(output["spec_verify_ct"] for output in outputs) < 50


def test_a_retracted_request_comes_back_with_its_whole_window(server, judge):
    prompts = [new_prompt(100), new_prompt(100)]
    answers = [judge.teach(prompt, 80) for prompt in prompts]
    outputs = server.outputs(prompts, 80, ignore_eos=False)
    assert [output["ids"] for output in outputs] == answers and judge.verdicts_on(server) == {"right"}
    assert any(output["num_retractions"] for output in outputs)
    assert all(output["spec_verify_ct"] <= 21 for output in outputs)


def test_aborted_requests_give_their_slots_back(server, judge):
    """They are more than the slots, so that the next requests do not just take the holders' numbers."""
    prompts = [new_prompt(8) for _ in range(4)]
    for prompt in prompts:
        judge.teach(prompt, 50)
    with server.held_at(16, server.outputs, prompts, 50) as outputs:
        server.post("abort_request", abort_all=True)
    assert [output["finish_reason"]["type"] for output in outputs.result()] == ["abort"] * 4
    expect_all_drafts_stand(server, judge, [new_prompt(8), new_prompt(8)])


def test_a_grammar_holds_against_drafts_that_break_it_and_lets_others_stand(server, judge):
    prompt, grammar = new_prompt(10), {"regex": "[a-z]{21}", "ignore_eos": False}
    judge.teach(prompt, 9)
    (unknown,) = server.outputs([prompt], 21, **grammar)
    assert re.fullmatch(grammar["regex"], unknown["text"]) and unknown["spec_verify_ct"] == 20
    judge.teach(prompt, 21, unknown["ids"])
    judge.verdicts_on(server)
    (known,) = server.outputs([prompt], 17, **grammar)
    assert (known["ids"], known["spec_verify_ct"]) == (unknown["ids"][:17], 4)


def test_a_penalty_gives_the_same_text_with_drafts(server, judge):
    """This one favours repeats. The drafter knows the text only the second time."""
    prompt, penalty = new_prompt(10), {"frequency_penalty": -2}
    (undrafted,) = server.answers([prompt], 41, **penalty)
    assert [undrafted[:33]] != server.answers([prompt], 33), "the penalty changes nothing"
    judge.teach(prompt, 41, undrafted)
    (drafted,) = server.outputs([prompt], 33, **penalty)
    assert (drafted["ids"], drafted["spec_verify_ct"]) == (undrafted[:33], 8)


def test_a_prompt_that_is_only_scored_leaves_its_rows_for_a_request_that_fills_the_context(server, judge):
    prompt = new_prompt(241)
    answer = judge.teach(prompt, 13)
    assert server.answers([prompt], 0) == [[]]
    (output,) = server.outputs([prompt], 13)
    assert (output["ids"], output["cached_tokens"], output["spec_verify_ct"]) == (answer, 240, 3)
    assert judge.verdicts_on(server) == {"right"}


def test_logprobs_are_the_targets(server, judge, target):
    prompt = new_prompt(10)
    answer = judge.teach(prompt, 1 + 2 * WIDTH)
    (output,) = server.outputs([prompt], len(answer), {"return_logprob": True, "logprob_start_len": 0})
    text = torch.tensor([*prompt, *answer])
    with torch.inference_mode():
        expected = AutoModelForCausalLM.from_pretrained(target)(text[None]).logits[0].log_softmax(-1)
    given = [logprob for logprob, *_ in [*output["input_token_logprobs"][1:], *output["output_token_logprobs"]]]
    assert given == pytest.approx(expected[:-1].gather(1, text[1:, None])[:, 0].tolist(), abs=1e-3)
    assert output["spec_verify_ct"] == 2


def test_a_chat_goes_on_one_token_a_step_when_the_worker_is_killed_and_drafting_resumes(server, judge, target):
    tokenizer, question = AutoTokenizer.from_pretrained(target), f"Question {next(seeds)}: why is the sky blue?"
    prompt = tokenizer.encode(question)
    answer = tokenizer.decode(judge.teach(prompt, 40))
    chat = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0).chat.completions
    request = {"model": "target", "messages": [{"role": "user", "content": question}], "temperature": 0}
    server.take_widths()
    with server.held_at(len(prompt) + 2 * WIDTH, chat.create, **request, max_tokens=40) as reply:
        judge.kill()
    assert reply.result().choices[0].message.content == answer
    widths = server.take_widths()
    # With overlap, a step may run beyond the end of a request.
    assert [width for width, _ in itertools.groupby(widths)] == [WIDTH, 1] and widths.count(1) in (27, 28)
    judge.start()
    eventually(lambda: judge.verdicts_on(server) and WIDTH in server.take_widths())
    # The worker may have come back in the middle of one of those requests.
    judge.verdicts_on(server)
    server.take_short_windows()
    expect_all_drafts_stand(server, judge, [new_prompt(30)])
