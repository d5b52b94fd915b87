"""Dead connections, held open or killed by the thousand, and running out of descriptors."""

import random
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress

import pytest
from support import process, wire
from support.monitor import METRICS, get, scrape
from support.streams import SCHEMES, SOAK, TCP_IOS, Engine, dial, framed, kill, opening
from support.worker import BUILD, Worker, eventually

SMALLEST_ALLOCATION_BYTES = 32
PING = wire.frame(wire.PING, 1, 1)
LONG_PING = wire.frame(wire.PING, 1, 1, bytes(3000))
# To the worker, a peer whose machine died after the handshake is one that goes silent there.
LAST_WORDS = {
    "silent": [b""],
    "mid-handshake": [opening("o1tcp")[:100], framed("tcp", PING)[:10]],
    "half-open": [opening("o1tcp"), framed("tcp", PING)],
    "mid-frame": [opening(scheme) + framed(scheme, LONG_PING)[:1000] for scheme in SCHEMES],
}
LAST_WORDS["mixed"] = [words for kind in LAST_WORDS.values() for words in kind]


@pytest.fixture(autouse=True, scope="module")
def room_for_a_crowd():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(4096, hard)), hard))


@contextmanager
def decoding(engine):
    """Keeps the engine at work on a thread. Leaving raises what went wrong there."""
    stop = threading.Event()

    def work():
        while not stop.wait(0.002):
            engine.decode()

    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(work)
        try:
            yield
        finally:
            stop.set()
        working.result()
    engine.decode()


@pytest.mark.parametrize("tcp_io", TCP_IOS)
@pytest.mark.parametrize("kind", LAST_WORDS if SOAK else ["half-open", "mixed"])
def test_a_thousand_dead_connections_lock_nobody_out(kind, tcp_io):
    chance = random.Random(6)
    with Worker("--tcp-io", tcp_io) as worker, Engine.on(worker) as engine, ExitStack() as crowd:
        before = process.descriptors(worker.process.pid)
        with decoding(engine):
            for _ in range(1000):
                peer = crowd.enter_context(dial(worker.port))
                with suppress(ConnectionError):
                    peer.sendall(chance.choice(LAST_WORDS[kind]))
        for session_id, scheme in enumerate(SCHEMES, 8):
            with Engine.on(worker, scheme, session_id) as newcomer:
                newcomer.decode(20)
        assert process.descriptors(worker.process.pid) <= before + 64 + 3


def test_a_newcomer_gets_time_to_greet_while_a_flood_waits_for_seats():
    with Worker(*METRICS, "--inject", "delay=1000") as worker, Engine.on(worker) as engine, ExitStack() as crowd:
        # Seats come free only between steps.
        engine.link.sock.sendall(framed("tcp", engine.next_round()[0]))
        eventually(lambda: scrape(worker.ready["metrics_port"])["dsparkd_steps_total"] == 1)
        for _ in range(200):
            crowd.enter_context(dial(worker.port)).sendall(opening("o1tcp"))
        newcomer = crowd.enter_context(closing(worker.connect()))
        time.sleep(0.2)  # As over a network, its first bytes come after it has been accepted.
        assert wire.frame_status(newcomer.call(PING)) == wire.OK


@pytest.mark.release_only  # The sanitizers need descriptors of their own.
@pytest.mark.parametrize(("spare", "max_connections"), [(0, 4), (3, 4), (0, 24)])
def test_with_no_descriptor_left_it_neither_spins_nor_ends(spare, max_connections):
    flags = (*METRICS, "--max-connections", max_connections)
    with Worker(*flags) as worker, Engine.on(worker) as engine, ExitStack() as crowd:
        pid, http_port = worker.process.pid, worker.ready["metrics_port"]
        limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (process.descriptors(pid) + spare, limits[1]))
        for port in [worker.port] * 30 + [http_port] * 5:
            crowd.enter_context(dial(port))
        worker.wait_for_log("cannot accept: Too many open files; raise")
        before = process.cpu_seconds(pid)
        time.sleep(1)
        assert process.cpu_seconds(pid) - before < 0.1
        engine.decode(20)

        resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
        assert get(http_port, "/healthz")[0] == 200
        with Engine.on(worker, session_id=8) as newcomer:
            newcomer.decode(20)


@pytest.mark.parametrize("tcp_io", TCP_IOS)
def test_connections_killed_at_any_point_leave_nothing_behind(tcp_io):
    cycles = 10_000 if SOAK else 1_000
    chance = random.Random(7)

    def churn(count):
        for _ in range(count):
            scheme = chance.choice(SCHEMES)
            stream = opening(scheme) + framed(scheme, PING) + framed(scheme, LONG_PING)
            peer = dial(worker.port)
            with suppress(ConnectionError):
                sent = peer.send(stream[: chance.choice([chance.randrange(500), len(stream)])])
                if sent == len(stream):
                    peer.recv(1)
            kill(peer)
        eventually(lambda: process.descriptors(pid) == descriptors)
        return process.resident_kib(pid)

    began = time.monotonic()
    with Worker("--tcp-io", tcp_io) as worker, Engine.on(worker, "o1tcp") as engine:
        pid = worker.process.pid
        descriptors = process.descriptors(pid)
        with decoding(engine):
            warm_kib, final_kib = churn(300), churn(cycles)
    print(f"{tcp_io}: {cycles} cycles, {warm_kib} then {final_kib} KiB resident, {worker.log.count(chr(10))} log lines")
    # A sanitizer holds on to freed memory, and reports leaks by itself.
    if "DSPARK_SANITIZE:STRING=\n" in (BUILD / "CMakeCache.txt").read_text():
        assert 1024 * (final_kib - warm_kib) < SMALLEST_ALLOCATION_BYTES * cycles
    # Three kinds of line, each with ten in ten seconds.
    assert worker.log.count("\n") <= 30 * (1 + (time.monotonic() - began) // 10)
