"""What every transport must do. The RDMA tests run this file again with their schemes and their host."""

import os
from contextlib import closing

import pytest
from support import wire
from support.wire import Entry
from support.worker import SMALL, Worker

HOST = os.environ.get("DSPARK_HOST", "127.0.0.1")
SCHEMES = os.environ.get("DSPARK_SCHEMES", "tcp,o1tcp,shm").split(",")
CASES = [(scheme, io) for scheme in SCHEMES for io in (["uring", "sockets"] if "tcp" in scheme else ["auto"])]
PING = wire.frame(wire.PING, 1, 0)


class Served:
    def __init__(self, worker, scheme):
        self.worker, self.scheme, self.sessions = worker, scheme, 0

    def link(self):
        return closing(self.worker.connect(self.scheme))

    def session(self):
        self.sessions += 1
        return self.worker.session(self.scheme, session_id=self.sessions)


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def served(request):
    scheme, io = request.param
    with Worker("--tcp-io", io, "--max-connections", 3, host=HOST) as worker:
        yield Served(worker, scheme)


def test_the_ready_line_offers_it(served):
    assert served.worker.endpoint(served.scheme) in served.worker.ready["endpoints"]


@pytest.mark.parametrize("size", [0, 1, 415, 416, 417, 4096, 65537, wire.MAX_REQUEST - 32])
def test_messages_of_every_size_arrive_whole(served, size):
    with served.link() as link:
        for seq in (1, 2):
            assert link.call(wire.frame(wire.PING, seq, 9, bytes(size))) == wire.frame(wire.PING, seq, 9)


def test_a_malformed_message_is_answered_and_the_connection_stays(served):
    with served.link() as link:
        for message in (b"x", PING[:31], b"X" + PING[1:], PING + b"x") * 2:
            assert link.call(message) == wire.HEADER.pack(b"DSP1", 1, 0, 0, 0, 0, wire.MALFORMED, 0)
            assert link.call(PING) == PING


def test_rows_reach_the_drafter_unchanged(served):
    rows = [wire.filler(str(position), SMALL.row_bytes) for position in range(40)]
    with served.session() as session:
        for end in range(2, len(rows), 2):
            [draft] = session.step([Entry(0, 1, end - 2, 2, end)], b"".join(rows[end - 2 : end]))
            window = list(enumerate(rows[:end]))[-SMALL.window :]
            assert list(draft.ids) == wire.hash_drafts(window, 7, end, SMALL.num_spec, SMALL.vocab_size)[0]


def test_a_session_outlives_its_connection(served):
    with served.session() as session:
        session.step([Entry(0, 1, 0, 3, 3)])
        session.link.close()
        session.link = served.worker.connect(served.scheme)
        assert session.step([Entry(0, 1, 3, 1, 4)])[0].window_rows == 4


def test_a_probe_beside_the_engine_disturbs_nothing(served):
    with served.session() as session, served.link() as probe:
        for position in range(5):
            assert probe.call(PING) == PING
            assert session.step([Entry(0, 1, position, 1, position + 1)])[0].window_rows == position + 1


def test_a_newcomer_evicts_the_oldest_but_the_holder(served):
    with served.session() as session, served.link() as oldest, served.link() as newer:
        assert oldest.call(PING) == newer.call(PING) == PING
        with served.link() as newcomer:
            assert newcomer.call(PING) == newer.call(PING) == PING
            assert session.step([Entry(0, 1, 0, 1, 1)])[0].status == wire.OK
            with pytest.raises(ConnectionError):
                oldest.call(PING)
