"""What the engine core asks for and waits for, against a real worker. policy_test.cpp has the choices themselves."""

from types import SimpleNamespace

import numpy as np
import pytest
from support.toy_engine import BLOCK, NUM_SPEC, SHAPE, VOCABULARY, WINDOW, ToyEngine, prompt_of
from support.worker import PATIENCE_S

import dsparkd
from dsparkd.engine_core import MIB
from dsparkd.plugin import drafts_file
from dsparkd.plugin.drafting import Drafting
from dsparkd.plugin.guard import Guard


def run_until_paused(engine):
    assert any(engine.step() and engine.plan.groups == 0 for _ in range(2000))


@pytest.fixture
def paused(client, drafter):
    """An engine with one request, which has found the drafts useless. Its steps seem to take no longer than a round."""
    drafter.is_useless = True
    engine = ToyEngine(client, drafts=None, target_ms=0.05)
    engine.add(0, prompt_of(5, 1))
    run_until_paused(engine)
    engine.step()
    engine.finish()
    drafter.take_verdicts()
    return engine


def test_without_the_worker_a_request_runs_one_token_at_once_and_soon_needs_no_rows(worker, client):
    engine = ToyEngine(client)
    engine.add(0, prompt_of(5, 2))
    engine.step()
    engine.finish()
    worker.close()
    assert [engine.step() for _ in range(3)] == [1 + NUM_SPEC, 1, 1]
    assert engine.plan.needs_rows and not engine.plan.brings_drafts
    engine.finish()
    assert [engine.step() for _ in range(100)] == [1] * 100 and not engine.plan.needs_rows
    assert engine.finish()[:1] == ({"disconnected": 100},)


def test_a_probe_of_a_worker_that_hangs_holds_up_no_step_and_leaves_the_window_whole(paused, drafter):
    drafter.running.clear()
    assert [paused.step() for _ in range(100)] == [1] * 100
    assert paused.core.take_figures().waits == 0
    drafter.running.set()
    assert paused.finish().outcomes == {"drafted": 1}
    paused.step()
    assert paused.finish().outcomes == {"drafted": 1} and drafter.verdicts == {"whole": 2}


def test_probes_find_out_that_drafts_have_become_good_without_verifying_any(paused, drafter):
    drafter.is_useless, paused.target_ms = False, 1000
    # After so large a change, the earlier steps take thousands of further ones to fade from the fit.
    for _ in range(20_000):
        if paused.step() > 1:
            break
        paused.core.finish_round()
    figures = paused.finish()
    assert figures.accepted_drafts == figures.verified_drafts > 0 and figures.verified_rounds == 1
    assert set(drafter.verdicts) == {"whole"}


def test_a_seeded_request_verifies_all_its_drafts_even_while_the_others_get_none(paused):
    paused.add(1, prompt_of(5, 3), is_seeded=True)
    paused.step()
    assert [paused.step() for _ in range(100)] == [2 + NUM_SPEC] * 100


def test_the_number_of_drafts_follows_a_file_while_the_engine_runs(client, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(drafts_file, "READ_INTERVAL_S", 0)
    engine = ToyEngine(client)
    file = drafts_file.DraftsFile(tmp_path / "drafts", engine.core)
    engine.add(0, prompt_of(5, 4))
    file.follow()
    for text, tokens in (("1\n", 2), ("0", 1), ("", 1), ("9", 1), ("\ufeff2\r\n", 3), ("auto", 4)):
        (tmp_path / "drafts").write_text(text)
        file.follow()
        engine.step()
        assert engine.step() == tokens and engine.plan.needs_rows == (tokens > 1), text
    assert "holds '9'; write auto, or 0 to 3" in caplog.text


def test_for_a_graph_a_request_without_drafts_gets_fillers_that_count_for_nothing(client):
    engine = ToyEngine(client, max_requests=5, graph_requests=[8, 0, 0, 8])
    for request in range(5):
        engine.add(request, prompt_of(5, request))
    engine.step()
    assert engine.step() == 5 * (1 + NUM_SPEC)
    figures = engine.finish()
    assert figures.outcomes["no_slot"] == 2 and figures.verified_drafts == 4 * NUM_SPEC


def test_it_tells_which_blocks_have_lost_their_rows(client):
    engine = ToyEngine(client, row_cache_mib=24 * WINDOW / MIB)
    first = engine.add(0, prompt_of(WINDOW, 5))
    engine.step()
    assert engine.core.take_lost_blocks() == []
    engine.add(0, prompt_of(2 * BLOCK, 6))
    engine.step()
    assert engine.core.take_lost_blocks() == first.blocks[:2]
    engine.run()
    engine.step()
    assert engine.core.take_lost_blocks() is None and engine.core.take_lost_blocks() == []


class Drawing(dsparkd.Drafter):
    """Its confidence tells what it drew, and only the even tokens stand."""

    spec = dsparkd.Spec(dsparkd.Geometry(**SHAPE), offers_sampling=True)

    def step(self, batch):
        for index, entry in enumerate(batch.entries):
            batch.support[index], batch.q[index] = np.arange(32), 1 / 32
            batch.ids[index] = entry.slot
            batch.confidences[index] = 1 - entry.slot % 2


@pytest.mark.parametrize("sample", [False, True])
def test_the_chance_of_a_drawn_draft_does_not_depend_on_the_draw(sample):
    with (
        dsparkd.Worker(Drawing()) as worker,
        dsparkd.Client(worker.endpoint, sampled=True, deadline_ms=1000 * PATIENCE_S) as client,
    ):
        client.wait_ready(PATIENCE_S)
        engine = ToyEngine(client)
        for request in (0, 1):
            engine.add(request, [VOCABULARY - 1])
        plan, step = engine.run()
        engine.core.submit(plan, step._replace(samples=step.samples + sample))
        even, odd = engine.core.collect(step.requests).chances
    assert (even == odd).all() == sample


def test_an_engine_that_falls_idle_logs_its_rounds_once_in_an_interval(client, monkeypatch, caplog):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("dsparkd.plugin.drafting.time", clock)
    caplog.set_level("INFO", "dsparkd.plugin")
    engine = ToyEngine(client)
    drafting = Drafting(engine.core, None, Guard(), None, log_s=10)
    engine.add(0, prompt_of(5, 2))
    for now_s, lines in ((9, 0), (10, 1), (19, 1), (20, 2)):
        clock.monotonic = lambda now_s=now_s: now_s
        engine.step()
        engine.step()
        drafting.idle()
        assert caplog.text.count("dsparkd: rounds: drafted") == lines
