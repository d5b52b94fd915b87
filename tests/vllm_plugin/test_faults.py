"""Neither a caller nor a fault of the plug-in's own upsets an engine. It has two ranks, and schedules ahead."""

import pytest
from on_cpu import ENGINE_ARGUMENTS, allow_async_scheduling
from rig import Oracle, greedy, prompt_of, speculative_config
from tiny import save_target

KV_BLOCKS = 12
# For an answer of 5 tokens: after the prompt, after its one step, and after the step that was scheduled ahead.
ROUNDS = 3


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("oracle")
    save_target(folder / "target", initializer_range=0.3)
    with Oracle(folder, folder / "target", taps=(0, 1)) as worker:
        yield worker


@pytest.fixture(scope="module")
def llm(oracle):
    from vllm import LLM

    config = speculative_config(oracle, groups=2)
    arguments = {**ENGINE_ARGUMENTS, "skip_tokenizer_init": True, "tensor_parallel_size": 2, "async_scheduling": True}
    with pytest.MonkeyPatch.context() as patch:
        allow_async_scheduling(patch)
        llm = LLM(
            str(oracle.folder / "target"), speculative_config=config, num_gpu_blocks_override=KV_BLOCKS, **arguments
        )
    yield llm
    llm.llm_engine.engine_core.shutdown()


def answer_of(llm, prompt, count, name="request"):
    llm.llm_engine.add_request(name, {"prompt_token_ids": prompt}, greedy(count))
    while llm.llm_engine.has_unfinished_requests():
        outputs = llm.llm_engine.step()
    return list(outputs[0].outputs[0].token_ids)


def fail_in(llm, function, calls):
    """Makes those of the function's next calls raise, on every rank."""

    def install(_worker):
        import itertools
        import pkgutil

        path, name = function.rsplit(".", 1)
        owner, numbers = pkgutil.resolve_name(f"dsparkd.{path}"), itertools.count()
        original = getattr(owner, name)

        def failing(*arguments):
            if next(numbers) in calls:
                raise RuntimeError("a fault for the test")
            return original(*arguments)

        setattr(owner, name, failing)

    llm.collective_rpc(install)


def failures_of(llm):
    return llm.collective_rpc(lambda worker: worker.model_runner.speculator._guard.failures)[0]


def verdicts_of(llm, oracle):
    """Once the steps that were scheduled ahead have run, and the last round has come back."""

    def finish_round(worker):
        if drafting := worker.model_runner.speculator.drafting:
            drafting.flush()
            drafting.core.finish_round()

    llm.collective_rpc(finish_round)
    return oracle.take_verdicts()


def test_the_warm_up_asks_for_no_drafts(llm, oracle):
    """vLLM leaves it out of an eager start."""

    def warm_up(worker):
        from vllm.v1.worker.gpu.warmup import run_mixed_prefill_decode_warmup

        return run_mixed_prefill_decode_warmup(worker.model_runner, worker.execute_model, worker.sample_tokens, 16)

    assert llm.collective_rpc(warm_up) == [True, True] and not verdicts_of(llm, oracle)


def test_a_request_that_is_named_like_the_warm_up_is_drafted_and_cached(llm, oracle, monkeypatch):
    """It is the engine's first, and has the very id of one of the warm-up's."""
    monkeypatch.setattr("vllm.envs.VLLM_DISABLE_REQUEST_ID_RANDOMIZATION", True)
    prompt = prompt_of(70, 1)
    answer = oracle.teach(prompt, 5)
    for name in ("_warmup_0_", "a hit on its prefix"):
        assert answer_of(llm, prompt, 5, name) == answer
        assert verdicts_of(llm, oracle) == {"right": ROUNDS}


def test_two_groups_take_turns_on_both_ranks(llm, oracle, monkeypatch):
    prompts = [prompt_of(8, seed) for seed in range(20, 24)]
    answers = [oracle.teach(prompt, 29) for prompt in prompts]
    scheduler, steps = llm.llm_engine.engine_core.engine_core.scheduler, []
    schedule = scheduler.schedule
    monkeypatch.setattr(scheduler, "schedule", lambda *given: (steps.append(schedule(*given)), steps[-1])[1])
    outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy(29), use_tqdm=False)
    assert [list(output.outputs[0].token_ids) for output in outputs] == answers
    assert set(verdicts_of(llm, oracle)) == {"right"} and len(steps) < 29
    assert sum(len(step.num_scheduled_tokens) == 2 for step in steps) >= 4


@pytest.mark.parametrize(
    ("seed", "function"),
    [(2, "plugin.transfer.HostCopy.start"), (3, "engine_core.EngineCore.collect")],
)
def test_a_fault_in_a_step_costs_only_drafts_and_leaves_no_wrong_row(llm, oracle, seed, function):
    prompt = prompt_of(40, seed)
    answer = oracle.teach(prompt, 16)
    failures = failures_of(llm)
    fail_in(llm, function, {1, 2})
    assert answer_of(llm, prompt, 16) == answer
    assert "wrong" not in verdicts_of(llm, oracle) and failures_of(llm) > failures

    prompt = prompt_of(40, 10 + seed)
    answer = oracle.teach(prompt, 5)
    assert answer_of(llm, prompt, 5) == answer == answer_of(llm, prompt, 5)
    assert verdicts_of(llm, oracle) == {"right": 2 * ROUNDS}


def test_a_block_that_was_rewritten_in_a_failed_step_gives_no_rows_of_its_earlier_prompt(llm, oracle):
    earlier, later = prompt_of(70, 5), prompt_of(70, 6)
    answer = oracle.teach(later, 1)
    # So many that every block of the KV cache has held one.
    for _ in range(KV_BLOCKS // 3 + 1):
        assert llm.reset_prefix_cache()
        answer_of(llm, earlier, 1)
    verdicts_of(llm, oracle)
    fail_in(llm, "plugin.transfer.HostCopy.start", {0})
    assert answer_of(llm, later, 1) == answer == answer_of(llm, later, 1)
    assert verdicts_of(llm, oracle) == {"short": 1}
