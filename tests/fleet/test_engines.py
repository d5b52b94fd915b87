"""Several engines on one worker, through the wire."""

import json
import signal
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import pytest
from support import model_cases, wire
from support.monitor import get, scrape
from support.worker import PATIENCE_S, SMALL, Worker, eventually, run

SHAPE = replace(SMALL, max_slots=8, window=256, max_rows=512)
SHARE = replace(SHAPE, max_slots=2)
METRICS = ("--metrics", "127.0.0.1:0")


def session_on(worker, number, geometry=SHARE):
    return wire.Session(worker.connect(), geometry, session_id=number)


def prompt(rows, slot=0):
    return wire.Entry(slot, 1, 0, rows, rows, flags=wire.NEW_GEN | wire.NEED_DRAFT)


def expected_ids(entry, rows):
    size = SHAPE.row_bytes
    window = [(at, rows[at * size : (at + 1) * size]) for at in range(entry.n_rows)]
    return tuple(wire.hash_drafts(window, entry.anchor_token, entry.anchor_pos, SHAPE.num_spec, SHAPE.vocab_size)[0])


@contextmanager
def greeted(worker, count, geometry=SHARE):
    with ExitStack() as stack:
        sessions = [stack.enter_context(session_on(worker, 1 + number, geometry)) for number in range(count)]
        assert {wire.frame_status(session.hello()) for session in sessions} == {wire.OK}
        yield sessions


def at_once(worker, sessions, messages):
    """Gives the replies to messages that are all waiting when the worker next looks."""
    worker.process.send_signal(signal.SIGSTOP)
    for session, message in zip(sessions, messages, strict=True):
        session.link.sock.sendall(len(message).to_bytes(4, "little") + message)
    worker.process.send_signal(signal.SIGCONT)
    return [session.link.read(int.from_bytes(session.link.read(4), "little")) for session in sessions]


def test_each_has_its_own_slots_and_waiting_steps_share_a_batch():
    with Worker("--max-engines=4", *METRICS, geometry=SHAPE) as worker, greeted(worker, 4) as sessions:
        entries = [prompt(count) for count in (3, 5, 200, 1)]
        rows = [wire.filler(str(entry.n_rows), entry.n_rows * SHAPE.row_bytes) for entry in entries]
        messages = [session.step_message([e], r) for session, e, r in zip(sessions, entries, rows, strict=True)]
        expected = list(map(expected_ids, entries, rows))
        assert [wire.drafts(reply)[0].ids for reply in at_once(worker, sessions, messages)] == expected

        assert wire.frame_status(sessions[0].call(wire.RESET, b"\xff" * 4)) == wire.OK
        assert wire.frame_status(sessions[0].link.call(sessions[0].step_message([prompt(1, slot=2)]))) != wire.OK
        assert sessions[1].step([wire.Entry(0, 1, 0, 0, 5)])[0].ids == expected[1]
        stats, metrics = sessions[3].stats(), scrape(worker.ready["metrics_port"])
    assert stats["merged_steps"] >= 2 and stats["session"] == sessions[3].id
    assert [engine["slots"] for engine in stats["engines"]] == [2] * 4
    assert metrics['dsparkd_engine_steps_total{place="1",engine="conformance"}'] == 2


def test_a_full_worker_says_capacity_until_a_departed_engines_slots_return():
    with Worker("--max-engines=4", geometry=SHAPE) as worker, session_on(worker, 9) as newcomer:
        with greeted(worker, 1, SHAPE) as (greedy,):
            greedy.step([prompt(4)])
            assert wire.frame_status(newcomer.hello()) == wire.CAPACITY
        assert wire.frame_status(newcomer.hello()) == wire.CAPACITY
        eventually(lambda: wire.frame_status(newcomer.hello()) == wire.OK)
        assert newcomer.step([wire.Entry(0, 1, 0, 0, 4)])[0].window_rows == 0


def test_a_real_drafter_gives_each_what_it_would_get_alone_and_bad_rows_fail_only_their_own():
    fixture = model_cases.Fixture("vanilla")
    shape, cases = fixture.geometry(300), sorted(fixture.cases, key=lambda case: case.n_rows)
    with (
        Worker("--max-engines=4", f"--drafter=dspark:{fixture.folder}", "--threads=1", geometry=shape) as worker,
        greeted(worker, 4, replace(shape, max_slots=1)) as sessions,
    ):
        chosen = [cases[0], cases[1], cases[-1], cases[0]]
        requests = [case.request(0) for case in chosen]
        requests[3] = (requests[3][0], requests[3][1][:-2] + model_cases.BF16_NAN)
        messages = [s.step_message([e], r, wire.WANT_MARGIN) for s, (e, r) in zip(sessions, requests, strict=True)]
        *good, spoiled = (wire.drafts(reply)[0] for reply in at_once(worker, sessions, messages))
    assert spoiled.status == wire.ENTRY_INTERNAL
    for case, draft in zip(chosen, good, strict=False):
        case.check(draft)


def test_a_fight_over_a_lone_session_shows():
    with Worker(*METRICS, geometry=SHAPE) as worker, greeted(worker, 2):
        worker.wait_for_log("takes the session from .* raise max_engines")
        assert scrape(worker.ready["metrics_port"])["dsparkd_takeovers_total"] == 1


@pytest.mark.parametrize("flags", [(), ("--sampled",)])
def test_hammer_is_clean_with_several_engines(flags):
    with Worker("--max-engines=4", geometry=replace(SHAPE, window=64)) as worker:
        flags += ("--engines=4", "--expect=hash", "--rounds=6", "--skip=idle", f"--timeout-ms={1000 * PATIENCE_S}")
        report = json.loads(run("hammer", worker.endpoint(), "--json", *flags, timeout=5 * PATIENCE_S).stdout)
    assert (report.get("verdict"), report.get("rounds_checked"), report.get("outages")) == ("clean", 24, 0), report


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--max-engines=8"], "8 engines cannot share 4 slots"),
        (["--max-engines=3", "--max-connections=3"], "leave no room"),
        (["--reload=beside"], "--reload is for"),
    ],
)
def test_flags_that_do_not_fit_are_refused(flags, cause):
    assert cause in run("serve", "--listen=127.0.0.1:0", *flags).stderr


def test_the_metrics_port_can_be_limited():
    with Worker(*METRICS, "--metrics-allow=127.0.0.2") as worker, pytest.raises(ConnectionError):
        get(worker.ready["metrics_port"], "/healthz")
