"""A peer that breaks a rule loses its connection, and the engine beside it loses nothing."""

from contextlib import closing

import pytest
from support import wire
from support.rdma import GEOMETRY, PING, SCHEMES, Engine

SMALL_GRANT = 4096


@pytest.fixture(scope="module")
def engine(worker):
    with Engine(worker.endpoint("rdma")) as beside:
        beside.wait_for_drafts()
        yield beside


def ping_of(size):
    return wire.frame(wire.PING, 1, 0, bytes(size - wire.HEADER.size))


def expect_the_end(link, request):
    """The peer may see its work fail before the worker hangs up."""
    with pytest.raises(ConnectionError, match=r"hung up|remote|Flushed"):
        link.call(request)


@pytest.mark.parametrize("fault", ["bad-rkey", "bad-header-rkey", "bad-range-sum", "bad-length", "bad-magic"])
def test_a_bad_ofl_request(worker, engine, fault):
    with closing(wire.connect(worker.endpoint("o1rdma"), fault=fault)) as link:
        expect_the_end(link, PING)
    engine.draft()


@pytest.mark.parametrize("excess", [1, 1 << 20])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_send_larger_than_granted(worker, engine, scheme, excess):
    with closing(wire.connect(worker.endpoint(scheme), fault="small-grant")) as link:
        assert link.call(ping_of(SMALL_GRANT)) == PING
        expect_the_end(link, ping_of(SMALL_GRANT + excess))
    engine.draft()


@pytest.mark.parametrize(
    ("scheme", "fault", "answer"),
    [("o1rdma", "bad-mtu", "not an ibv_mtu"), ("rdma", "bad-mtu", "REJECTED"), ("rdma", "bad-magic", "REJECTED")],
)
def test_a_bad_handshake(worker, engine, scheme, fault, answer):
    with pytest.raises(ConnectionRefusedError, match=answer):
        wire.connect(worker.endpoint(scheme), fault=fault)
    engine.draft()


def test_a_reply_over_the_capacity_is_an_error_status(worker, engine):
    link = wire.connect(worker.endpoint("o1rdma"), fault="small-capacity")
    with closing(link), pytest.raises(ConnectionError, match="exceeds the capacity"):
        link.call(PING)
    engine.draft()


@pytest.mark.parametrize("ranges", [1, 16])
def test_an_echo_is_cut_to_the_capacity(worker, engine, ranges):
    payload = wire.filler("echo", wire.MAX_REPLY + 1)
    with closing(wire.connect(worker.endpoint("o1rdma"), ranges, "echo")) as link:
        for size in (0, 25, wire.MAX_REPLY, len(payload)):
            assert link.call(payload[:size]) == payload[: min(size, wire.MAX_REPLY)]
    engine.draft()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_two_requests_in_flight_are_served_in_order(worker, scheme):
    """The peer sends each message twice and gives the second reply. This takes the session, so it comes last."""
    with wire.Session(wire.connect(worker.endpoint(scheme), fault="two-in-flight"), GEOMETRY, len(scheme)) as session:
        assert wire.frame_status(session.hello()) == wire.STALE_SEQ
        for position in range(10):
            step = session.step_message([wire.Entry(0, 1, position, 1, position + 1)])
            assert wire.frame_status(session.link.call(step)) == wire.STALE_SEQ
        session.link.close()
        session.link = worker.connect("tcp")
        assert session.step([wire.Entry(0, 1, 10, 1, 11)])[0].window_rows == 11
