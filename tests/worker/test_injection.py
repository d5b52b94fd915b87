import struct

import pytest
from support import wire
from support.wire import Entry
from support.worker import Worker


def entries(position):
    return [Entry(slot, 1, position, 1, position + 1) for slot in (0, 1)]


@pytest.mark.parametrize(("suffix", "second"), [("", wire.CAPACITY), (":once", wire.OK)])
def test_a_frame_status(suffix, second):
    with Worker("--inject", "status=CAPACITY" + suffix) as worker, worker.session() as session:
        statuses = [wire.frame_status(session.link.call(session.step_message(entries(0)))) for _ in range(2)]
        assert statuses == [wire.CAPACITY, second]
        assert session.stats()["steps"] == statuses.count(wire.OK)


def test_a_refused_hello_carries_the_usual_body():
    with Worker("--inject", "hello-status=config_mismatch:once") as worker:
        with wire.Session(worker.connect(), worker.geometry) as session:
            refused, accepted = session.hello(), session.hello()
        assert [wire.frame_status(refused), wire.frame_status(accepted)] == [wire.CONFIG_MISMATCH, wire.OK]
        assert refused[32:] == accepted[32:]


@pytest.mark.parametrize(
    ("fault", "statuses"),
    [("entry=bad_entry@1:once", [[0, 3], [0, 0]]), ("entry=internal", [[4, 4], [4, 4]])],
)
def test_an_entry_status(fault, statuses):
    with Worker("--inject", fault) as worker, worker.session() as session:
        rounds = [session.step(entries(position)) for position in range(2)]
    assert [[draft.status for draft in drafts] for drafts in rounds] == statuses
    assert all(any(draft.ids) == (draft.status == wire.OK) for drafts in rounds for draft in drafts)


@pytest.mark.parametrize("scheme", ["tcp", "o1tcp", "shm"])
def test_a_drop_replaces_the_reply_but_the_step_counts(scheme):
    with Worker("--inject", "drop:once") as worker, worker.session(scheme) as session:
        with pytest.raises(ConnectionError):
            session.step(entries(0))
        session.link.close()
        session.link = worker.connect(scheme)
        assert [draft.window_rows for draft in session.step(entries(1))] == [2, 2]


def test_a_delay_shows_as_work():
    with Worker("--inject", "delay=12.5") as worker, worker.session() as session:
        work_us, total_us = struct.unpack_from("<II", session.link.call(session.step_message(entries(0))), 48)
    assert 12_500 <= work_us <= total_us
