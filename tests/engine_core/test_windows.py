"""The engine core's slots, windows and row cache, against a real worker whose drafter checks every row."""

import resource

import numpy as np
import pytest
from support import process
from support.toy_engine import BLOCK, NUM_SPEC, SHAPE, VOCABULARY, WINDOW, ToyEngine, prompt_of
from support.worker import PATIENCE_S, eventually

import dsparkd
from dsparkd.engine_core import MIB, EngineCore, TargetStep

# A row of 12 bytes, and its label.
CACHED_ROW_MIB = 24 / MIB


@pytest.mark.parametrize("cached_rows", [0, 1, 40, 10_000])
def test_requests_that_come_go_and_share_blocks_get_only_their_own_rows(client, drafter, cached_rows):
    random = np.random.default_rng(cached_rows)
    engine, finished = ToyEngine(client, max_requests=6, row_cache_mib=cached_rows * CACHED_ROW_MIB), []
    for _ in range(400):
        index = int(random.integers(6))
        if index in engine.requests and random.random() < 0.4:
            finished.append(engine.remove(index))
        elif index not in engine.requests:
            earlier = finished.pop(random.integers(len(finished))) if finished else None
            shared = int(random.integers(earlier.computed // BLOCK + 1)) if earlier else 0
            prefix, blocks = (earlier.text[: shared * BLOCK], earlier.blocks) if earlier else ([], [])
            engine.free_blocks += blocks[shared:]
            engine.add(index, prefix + prompt_of(random.integers(1, 30), random), blocks[:shared])
        if running := [each for each in engine.requests if random.random() < 0.8]:
            engine.step(running, chunk=int(random.integers(1, 20)))
    figures, verdicts = engine.finish(), drafter.take_verdicts()
    assert "wrong" not in verdicts and verdicts["whole"] > 100 and figures.outcomes["no_slot"] > 0
    assert figures.accepted_drafts == figures.verified_drafts > 0
    assert (verdicts["short"] > 0) == (figures.short_windows > 0) == (cached_rows < 10_000)


def test_a_hit_on_blocks_that_are_filled_in_the_same_step(client, drafter):
    engine, prompt = ToyEngine(client), prompt_of(3 * BLOCK + 1, 1)
    blocks = [engine.free_blocks.pop() for _ in range(3)]
    engine.add(0, prompt, blocks)
    engine.add(1, prompt, blocks, cached_tokens=0)
    engine.step()
    assert engine.finish().outcomes == {"drafted": 2} and drafter.verdicts == {"whole": 2}


@pytest.mark.parametrize(("is_told", "verdict"), [(True, "whole"), (False, "short")])
def test_a_hit_that_ends_inside_a_block_gets_its_rows_with_the_copy_of_that_block(client, drafter, is_told, verdict):
    engine, prompt = ToyEngine(client), prompt_of(3 * BLOCK, 2)
    first = engine.add(0, prompt)
    engine.step()
    copy = engine.free_blocks.pop()
    if is_told:
        engine.core.copy_kv_block(first.blocks[2], copy)
    engine.add(1, [*prompt[:-1], 7, 7], [*first.blocks[:2], copy], cached_tokens=len(prompt) - 1)
    engine.finish()
    drafter.take_verdicts()
    engine.step([1])
    engine.finish()
    assert drafter.verdicts == {verdict: 1}


@pytest.mark.parametrize(("is_told", "verdict"), [(True, "whole"), (False, "short")])
def test_a_request_that_waits_for_a_slot_finds_its_rows_in_the_blocks_that_took_the_place_of_its_own(
    client, drafter, is_told, verdict
):
    engine, prompt = ToyEngine(client, max_requests=5), prompt_of(2 * BLOCK + 1, 5)
    first, *_, waiting = [engine.add(index, prompt) for index in range(5)]
    engine.step()
    freed, waiting.blocks[:2] = waiting.blocks[:2], first.blocks[:2]
    if is_told:
        engine.core.set_kv_blocks(4, waiting.blocks[:2])
    engine.add(1, prompt_of(2 * BLOCK, 6), freed[::-1], cached_tokens=0)
    engine.step([1])
    assert engine.finish().outcomes["no_slot"] > 0
    engine.remove(2)
    drafter.take_verdicts()
    engine.step([4])
    engine.finish()
    assert drafter.verdicts == {verdict: 1}


def test_a_step_that_is_never_submitted_leaves_no_rows_of_the_blocks_earlier_text(client, drafter):
    engine, later = ToyEngine(client), prompt_of(2 * BLOCK + 1, 4)
    blocks = engine.add(0, prompt_of(len(later), 3)).blocks
    engine.step()
    engine.add(0, later, blocks, cached_tokens=0)
    engine.run()
    engine.add(0, later, blocks[:2])
    engine.step()
    assert engine.finish().short_windows == 1 and "wrong" not in drafter.verdicts


def test_kv_places_that_contradict_the_blocks_turn_the_cache_off(client):
    engine = ToyEngine(client, kv_block_size=2 * BLOCK)
    engine.add(0, prompt_of(2 * BLOCK, 5), [3, 9], cached_tokens=0)
    assert engine.core.memory().row_cache_bytes > 0
    engine.step()
    assert engine.core.memory().row_cache_bytes == 0 and engine.finish().outcomes == {"drafted": 1}


def test_a_request_that_takes_the_number_of_one_in_flight_gets_none_of_its_drafts(client, drafter):
    engine = ToyEngine(client)
    engine.add(0, prompt_of(5, 6))
    drafter.running.clear()
    engine.step()
    engine.add(0, prompt_of(9, 7))
    plan, step = engine.run()
    assert len(step.tokens) == 9
    drafter.running.set()
    engine.core.submit(plan, step)
    assert engine.step() == 1 + NUM_SPEC
    figures = engine.finish()
    assert figures.outcomes == {"released": 1, "drafted": 2} and figures.accepted_drafts == NUM_SPEC
    assert client.outcome_counts()["drafted"] == 2


def test_it_starts_without_a_worker_and_joins_one_later(drafter):
    with dsparkd.Worker(drafter) as gone:
        address = f"127.0.0.1:{gone.port}"
    with dsparkd.Client(address, deadline_ms=1000 * PATIENCE_S) as client:
        engine = ToyEngine(client)
        engine.add(0, prompt_of(5, 8))
        assert not engine.run()[0].needs_rows and engine.step() == 1
        with dsparkd.Worker(drafter, listen=address):
            eventually(lambda: engine.step() == 1 + NUM_SPEC)
            for _ in range(WINDOW):
                engine.step()
            engine.finish()
    assert set(drafter.verdicts) == {"short", "whole"}


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda step: {"requests": step.requests + 4}, "there is no request 4"),
        (lambda step: {"starts": step.starts + 1}, "within the step's 5 tokens"),
        (lambda step: {"rejected": step.rejected + 5}, "must keep at least one token"),
        (lambda step: {"seeds": step.seeds[:0]}, "an array with 0 values"),
        (lambda step: {"kv_places": step.kv_places[1:]}, "5 tokens and 4 KV places"),
        (lambda step: {"rows": step.rows[1:]}, "39 bytes of rows, but a row has 8"),
        (lambda step: {"samples": step.samples + 1}, "the session is greedy"),
    ],
)
def test_a_step_that_is_not_whole_is_refused_and_can_be_given_again(client, drafter, change, complaint):
    engine = ToyEngine(client)
    engine.add(0, prompt_of(5, 9))
    plan, step = engine.run()
    with pytest.raises(dsparkd.UsageError, match=complaint):
        engine.core.submit(plan, step._replace(**change(step)))
    engine.core.submit(plan, step)
    assert engine.finish().outcomes == {"drafted": 1} and drafter.verdicts == {"whole": 1}


def test_a_closed_client_is_an_error(client):
    engine = ToyEngine(client)
    client.close()
    with pytest.raises(dsparkd.UsageError, match="closed"):
        engine.add(0, [1])


# A window of 8 MiB.
WIDE_ROW_BYTES, WIDE_WINDOW, WIDE_SLOTS = 8192, 1024, 16
WIDE_SIZES = {"hidden": WIDE_ROW_BYTES // 2, "window": WIDE_WINDOW, "max_slots": WIDE_SLOTS, "max_rows": WIDE_WINDOW}
WIDE_ROWS = np.ones(WIDE_WINDOW * WIDE_ROW_BYTES, np.uint8)


class Wide(dsparkd.Drafter):
    spec = dsparkd.Spec(dsparkd.Geometry(**SHAPE | WIDE_SIZES))

    def step(self, batch):
        pass


@pytest.fixture
def wide_client():
    with dsparkd.Worker(Wide()) as worker, dsparkd.Client(worker.endpoint, deadline_ms=1000 * PATIENCE_S) as client:
        client.wait_ready(PATIENCE_S)
        yield client


def wide_core(client, **options):
    return EngineCore(
        client, max_requests=WIDE_SLOTS, max_drafts=1, vocab_size=VOCABULARY, kv_block_size=1, drafts=1, **options
    )


def prefill(core, request, first_place):
    requests, zero = np.array([request]), np.zeros(1, np.int64)
    by_token = first_place + np.arange(WIDE_WINDOW), np.zeros(WIDE_WINDOW, np.int32), WIDE_ROWS
    core.add_request(request, WIDE_WINDOW)
    core.submit(core.plan(requests), TargetStep(requests, np.array([0, WIDE_WINDOW]), *[zero] * 5, *by_token, 1))
    core.finish_round()


def test_windows_and_row_cache_stay_within_one_budget(wide_client):
    def resident_mib():
        """A window is mapped twice, and shows twice."""
        status = {name: process.status_field("/proc/self", name) for name in ("RssAnon", "RssShmem")}
        return (status["RssAnon"] + status["RssShmem"] / 2) / 1024

    before, core = resident_mib(), wide_core(wide_client, memory_mib=64)
    assert core.memory() == (6, 48 * MIB, 16 * MIB)
    for request in range(WIDE_SLOTS):
        prefill(core, request, request * WIDE_WINDOW)
    assert core.take_figures().outcomes["no_slot"] == WIDE_SLOTS - 6
    assert 32 < resident_mib() - before < 72


def test_a_request_in_a_released_slot_takes_no_page_faults(wide_client):
    core = wide_core(wide_client, row_cache_mib=8)
    prefill(core, 0, 0)
    core.remove_request(0)
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    prefill(core, 1, WIDE_WINDOW)
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < WIDE_WINDOW / 8
