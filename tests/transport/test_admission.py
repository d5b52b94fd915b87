"""Who gets a seat, who loses one, and the time limits."""

import socket
import struct
import time
from contextlib import ExitStack, closing

import pytest
from support import needs, wire
from support.wire import Entry
from support.worker import PATIENCE_S, Worker

PING = wire.frame(wire.PING, 1, 0)


def silent(worker):
    return socket.create_connection((worker.host, worker.port), PATIENCE_S)


def is_closed(sock):
    """Waits for the worker to close the socket or to send something."""
    try:
        return sock.recv(1) == b""
    except ConnectionResetError:
        return True


def ofl_ack(sock, backend=1, request=wire.MAX_REQUEST, reply=wire.MAX_REPLY, service=b"dspark-v1"):
    hello = wire.OFL_HELLO.pack(backend, request, reply, 4, 0, 0, b"", 0, 0, service, b"x" * 128)
    sock.sendall(wire.OFL_HEADER.pack(b"OFL1", 1, 1, 0, 0, 0, 0, 0, len(hello), 0, 0, 0, 0, 0) + hello)
    with sock.makefile("rb") as stream:
        return wire.OFL_HELLO.unpack(stream.read(304)[64:])


def ofl_request(op, payload, capacity=wire.MAX_REPLY, kind=3):
    return wire.OFL_HEADER.pack(b"OFL1", 1, kind, op, 0, 0, 77, 5, len(payload), capacity, 0, 0, 0, 0) + payload


def test_peers_that_have_not_greeted_evict_nobody_and_the_oldest_of_64_gives_way():
    with Worker("--max-connections", 2) as worker, ExitStack() as stack:
        links = [stack.enter_context(closing(worker.connect("o1tcp"))) for _ in range(2)]
        strangers = [stack.enter_context(silent(worker)) for _ in range(65)]
        assert is_closed(strangers[0])
        worker.wait_for_log("newer connections wait")
        rude = stack.enter_context(closing(worker.connect("tcp")))
        assert wire.frame_status(rude.call(b"not a header" * 9)) == wire.MALFORMED
        assert [link.call(PING) for link in links] == [PING, PING]


def test_a_session_message_makes_its_connection_the_holder():
    with Worker("--max-connections", 2) as worker, worker.session("o1tcp") as session:
        first, session.link = session.link, worker.connect("o1tcp")
        session.stats()
        with closing(first), closing(worker.connect("o1tcp")), closing(worker.connect("o1tcp")):
            assert is_closed(first.sock)
            assert session.step([Entry(0, 1, 0, 1, 1)])[0].status == wire.OK


def test_on_the_stub_an_accepted_hello_closes_the_earlier_holder_and_a_refused_one_does_not():
    with Worker() as worker, worker.session() as old, closing(worker.connect()) as link:
        assert wire.frame_status(link.call(wire.frame(wire.HELLO, 1, 8, b"short"))) == wire.MALFORMED
        assert old.stats()["session"] == old.id
        assert wire.frame_status(wire.Session(link, worker.geometry, 8).hello()) == wire.OK
        assert is_closed(old.link.sock)


@pytest.mark.parametrize("io", ["uring", "sockets"])
def test_five_seconds_to_greet_ten_for_a_frame_and_no_limit_when_idle(io):
    with Worker("--tcp-io", io) as worker, closing(worker.connect()) as idle, closing(worker.connect()) as stuck:
        assert idle.call(PING) == stuck.call(PING) == PING
        began = time.monotonic()
        stuck.sock.sendall(struct.pack("<I", 32) + PING[:9])
        with silent(worker) as stranger:
            assert is_closed(stranger)
            assert time.monotonic() - began >= 5
        stuck.sock.settimeout(PATIENCE_S)
        assert is_closed(stuck.sock)
        assert time.monotonic() - began >= 10
        worker.wait_for_log(r"within 5 s[\s\S]*stalled for 10 s")
        assert idle.call(PING) == PING


def test_a_frame_that_keeps_moving_may_take_any_time():
    frame = struct.pack("<I", 32) + PING
    with Worker() as worker, closing(worker.connect()) as slow:
        assert slow.call(PING) == PING
        for at in range(0, len(frame), 9):
            time.sleep(3.6 if at else 0)
            slow.sock.sendall(frame[at : at + 9])
        assert slow.read(len(frame)) == frame


@pytest.mark.parametrize("greeted", [False, True])
def test_a_length_over_the_limit_closes_that_connection_alone(greeted):
    with Worker() as worker, worker.session("o1tcp") as session, closing(worker.connect()) as link:
        if greeted:
            link.call(PING)
        link.sock.sendall(struct.pack("<I", wire.MAX_REQUEST + 1))
        assert is_closed(link.sock)
        assert session.stats()["session"] == session.id


@pytest.mark.parametrize(
    ("asked", "reason"),
    [
        ({"service": b"s" * 64}, b"serves dspark-v1"),
        ({"backend": 2}, b"RDMA is off"),
        ({"backend": 3}, b"backend"),
        ({"request": wire.MAX_REQUEST + 1}, b"exceed"),
        ({"reply": wire.MAX_REPLY + 1}, b"exceed"),
    ],
)
def test_an_ofl_hello_is_refused_with_its_reason(asked, reason):
    with Worker("--rdma", "off") as worker, silent(worker) as sock:
        ack = ofl_ack(sock, **asked)
        assert ack[8] == -11
        assert reason in ack[10]
        assert is_closed(sock)


def test_ofl_grants_what_was_asked_and_holds_the_peer_to_it():
    with Worker() as worker, closing(wire.StubLink(worker.host, worker.port)) as link:
        assert ofl_ack(link.sock, request=100, reply=50)[1:4] == (100, 50, 1)
        link.sock.sendall(ofl_request(0, bytes(range(100)), capacity=10))
        assert link.read(74)[64:] == bytes(range(10))
        link.sock.sendall(ofl_request(wire.PING, PING, capacity=31))
        assert wire.OFL_HEADER.unpack(link.read(64))[5:9] == (-6, 77, 5, 0)
        link.sock.sendall(ofl_request(0, bytes(101)))
        assert is_closed(link.sock)


def test_an_ofl_frame_of_the_wrong_kind_closes_its_connection():
    with Worker() as worker, closing(worker.connect("o1tcp")) as link:
        link.sock.sendall(ofl_request(wire.PING, PING, kind=4))
        assert is_closed(link.sock)


def test_allow_keeps_other_networks_out():
    with Worker("--allow", "127.0.0.0/30") as worker, closing(worker.connect()) as link:
        assert link.call(PING) == PING
        with socket.create_connection((worker.host, worker.port), PATIENCE_S, ("127.0.0.4", 0)) as outsider:
            assert is_closed(outsider)
        worker.wait_for_log(r"refused 127\.0\.0\.4")


def test_several_addresses_a_host_name_and_ipv6():
    needs.ipv6_loopback()
    with Worker("--listen", "[::1]:0", "--listen", "localhost:0", "--rdma", "off") as worker:
        endpoints = worker.ready["endpoints"]
        assert len(endpoints) >= 6
        assert any("[::1]" in endpoint for endpoint in endpoints)
        for endpoint in endpoints:
            with closing(wire.connect(endpoint)) as link:
                assert link.call(PING) == PING
