import re
from dataclasses import replace

import pytest
from support import wire
from support.wire import Entry
from support.worker import SMALL, Worker


def test_every_counter_counts_its_own_event():
    with Worker() as worker, worker.session() as session:
        session.hello()
        session.step([Entry(0, 5, 0, 3, 3), Entry(1, 1, 9, 1, 10, n_out=2), Entry(2, 1, 0, 1, 1, flags=0)])
        session.step([Entry(0, 4, 3, 1, 4), Entry(1, 1, 0, 1, 9)])
        session.call(wire.STEP, b"short")
        session.link.call(session.step_message([Entry(0, 5, 0, SMALL.max_rows + 1, 1)]))
        session.call(wire.RESET, bytes(4))
        session.call(wire.HELLO, replace(SMALL, identity="00" * 32).hello())
        session.call(wire.HELLO, replace(SMALL, window=9).hello())
        session.link.call(wire.frame(wire.STATS, 1, session.id))
        session.link.call(wire.frame(wire.STATS, 99, session.id + 1))
        session.link.call(b"x")
        stats = session.stats()

    once = (
        "n_out_2 n_out_4 partial_windows bad_entries stale_generation stale_seq no_session new_sessions rehellos "
        "resets identity_mismatch config_mismatch malformed_frames malformed_steps capacity_steps"
    )
    expected = {"steps": 2, "step_frames": 4, "rows": 7, "drafted_requests": 2, "internal_errors": 0, "session": 7}
    expected |= dict.fromkeys(once.split(), 1)
    assert {key: stats.get(key) for key in expected} == expected
    assert stats["uptime_s"] >= 0
    assert stats["worker_us_p50"] <= stats["worker_us_p99"]
    worker.wait_for_log("it has 9 for window, and this worker has 8")


@pytest.mark.parametrize(("level", "lines"), [("debug", 2), ("info", 0)])
def test_the_debug_log_has_a_line_for_each_round_and_no_token(level, lines):
    with Worker("--log-level", level) as worker, worker.session() as session:
        for position in (0, 3):
            session.step([Entry(0, 1, position, 3, position + 3, anchor_token=487)])
    line = r'debug: step \d+ of "[^"]*": 1 entries, 3 rows, 0 failed; \d+ us in the drafter, \d+ us in all\n'
    assert len(re.findall(line, worker.log)) == worker.log.count("debug:") == lines
