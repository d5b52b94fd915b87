"""TCP as it may come: with no io_uring, cut anywhere, and read slowly or never."""

import errno
import os
import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest
from support import process, wire
from support.streams import SCHEMES, TCP_IOS, Engine, dial, framed, opening, read_message
from support.worker import BUILD, SMALL, Worker


@pytest.fixture(scope="module", params=TCP_IOS)
def worker(request):
    with Worker("--tcp-io", request.param) as worker:
        yield worker


def echo(number):
    """An ofl echo of the largest size, and its payload."""
    payload = wire.filler(str(number), 64) * (wire.MAX_REPLY // 64)
    return framed("o1tcp", payload, ofl_op=0), payload


@pytest.mark.parametrize(("engines", "has_ring"), [(7, False), (8, True)])
def test_auto_takes_io_uring_for_many_engines(engines, has_ring):
    with Worker("--tcp-io", "uring"):
        pass  # Or skips the test.
    with Worker("--max-engines", engines, geometry=replace(SMALL, max_slots=8)) as worker:
        files = [os.readlink(path) for path in Path(f"/proc/{worker.process.pid}/fd").iterdir()]
    assert ("anon_inode:[io_uring]" in files) == has_ring


@pytest.mark.parametrize("error", [errno.EPERM, errno.ENOSYS])
def test_without_io_uring_sockets_serve_unless_it_was_demanded(error):
    prefix = [BUILD / "without_io_uring", str(error)]
    with Worker("--max-connections", 11, prefix=prefix) as worker, Engine.on(worker) as engine:
        engine.decode(20)
    with pytest.raises(AssertionError, match=r"did not start.*io_uring_setup.*use sockets.*--tcp-io"):
        Worker("--tcp-io", "uring", prefix=prefix)


@pytest.mark.parametrize("piece_bytes", [1, 37, 1 << 20])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_stream_means_the_same_however_it_is_cut(worker, scheme, piece_bytes):
    engine = Engine(None, worker.geometry, session_id=piece_bytes + SCHEMES.index(scheme))
    hello = engine.message(wire.HELLO, worker.geometry.hello())
    steps, expected = zip(*(engine.next_round() for _ in range(2 if piece_bytes == 1 else 40)), strict=True)
    stream = opening(scheme) + b"".join(framed(scheme, message) for message in (hello, *steps))
    with dial(worker.port) as peer, peer.makefile("rb") as replies:
        for at in range(0, len(stream), piece_bytes):
            peer.sendall(stream[at : at + piece_bytes])
            time.sleep(0.0001)  # So that the pieces mostly arrive apart.
        peer.shutdown(socket.SHUT_WR)
        replies.read(len(opening(scheme)))
        assert wire.frame_status(read_message(scheme, replies)) == wire.OK
        assert tuple(wire.drafts(read_message(scheme, replies))[0].ids for _ in steps) == expected
        assert replies.read() == b""


def test_replies_that_the_socket_takes_in_pieces_arrive_whole(worker):
    requests, payloads = zip(*map(echo, range(200)), strict=True)
    with dial(worker.port) as peer, peer.makefile("rb") as replies, ThreadPoolExecutor(1) as pool:
        peer.sendall(opening("o1tcp"))
        replies.read(len(opening("o1tcp")))
        sending = pool.submit(peer.sendall, b"".join(requests))
        # 13 MB of replies are more than the buffers between the two ends hold.
        with Engine.on(worker, session_id=99) as engine:
            # Not for longer, or a busy machine would have this peer dropped for reading nothing.
            read_at = time.monotonic() + 3
            for _ in range(50):
                engine.decode(10 if time.monotonic() < read_at else 0)
        for payload in payloads:
            assert read_message("o1tcp", replies) == payload
        sending.result()


def clog(peer):
    """Sends echoes until the worker has stopped taking them."""
    peer.sendall(opening("o1tcp"))
    request, sent = echo(0)[0], 0
    while select.select([], [peer], [], 0.3)[1]:
        sent += peer.send(request[sent % len(request) :])
        assert sent < 1 << 30, "the worker takes requests without bound"


def test_a_peer_that_never_reads_holds_up_nobody_and_is_dropped():
    with ExitStack() as stack:
        # Both at once, since each takes the 10 s of the limit.
        workers = [stack.enter_context(Worker("--tcp-io", tcp_io)) for tcp_io in TCP_IOS]
        engines = [stack.enter_context(Engine.on(worker)) for worker in workers]
        for worker, engine in zip(workers, engines, strict=True):
            clog(stack.enter_context(dial(worker.port)))
            engine.decode(20)
        busy_before = [process.cpu_seconds(worker.process.pid) for worker in workers]
        for worker, engine, before in zip(workers, engines, busy_before, strict=True):
            worker.wait_for_log("o1tcp://.* ended: the peer stalled for 10 s")
            assert process.cpu_seconds(worker.process.pid) - before < 1
            engine.decode(20)
