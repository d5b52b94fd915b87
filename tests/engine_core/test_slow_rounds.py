"""A slow or lost round leaves a line on each side, and the two name the cause."""

import re
import select
import signal
import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import process, wire
from support.fleet import Engine
from support.worker import PATIENCE_S, Worker, eventually

import dsparkd

DEADLINE_MS = 600


@pytest.fixture
def engine_line(capfd):
    """Waits for the client's line about a round."""
    dsparkd.set_log_level("info")
    return lambda round_number: eventually(lambda: re.search(about(round_number), process.captured_stderr()))[0]


def about(round_number):
    return rf'round {round_number} of "engine" \(1 requests, \d+ rows\) .*\n'


def parts_ms(line):
    return {part: float(ms) for part, ms in re.findall(r"(host|link|queue|drafter) ([\d.]+) ms", line)}


def largest_part(line):
    parts = parts_ms(line)
    return max(parts, key=parts.get)


@contextmanager
def warm_engine(worker):
    """Its next round is the third."""
    with Engine(worker.endpoint()) as engine:
        assert engine.round() and engine.round()
        engine.client.set_deadlines(DEADLINE_MS, DEADLINE_MS)
        yield engine


def freeze(worker):
    worker.process.send_signal(signal.SIGSTOP)
    threads = list(Path(f"/proc/{worker.process.pid}/task").iterdir())
    eventually(lambda: all("T (stopped)" in (thread / "status").read_text() for thread in threads))


def test_a_frozen_worker_says_that_it_lost_the_round(engine_line):
    with Worker() as worker, warm_engine(worker) as engine:
        freeze(worker)
        assert not engine.round()
        worker.process.send_signal(signal.SIGCONT)
        assert re.search("was lost after .* missed its deadline", engine_line(3))
        line = worker.wait_for_log(about(3))[0]
    assert "was late" in line and "this worker was stopped" in line
    assert largest_part(line) == "queue" and parts_ms(line)["queue"] > DEADLINE_MS / 2


def test_a_round_that_outlasts_a_freeze_has_the_same_split_on_both_sides(engine_line):
    with Worker() as worker, warm_engine(worker) as engine:
        engine.client.append(0, 2, np.zeros((1, worker.geometry.row_bytes), np.uint8))
        freeze(worker)
        engine.client.submit([dsparkd.Ask(0, 7)])
        time.sleep(DEADLINE_MS / 1000)
        worker.process.send_signal(signal.SIGCONT)
        theirs = worker.wait_for_log(about(3))[0]
        assert engine.client.wait()[0].outcome in ("drafted", "deferred")
        ours = engine_line(3)
    assert largest_part(ours) == "queue" and parts_ms(ours).keys() == {"host", "link", "queue", "drafter"}
    assert parts_ms(ours)["queue"] == pytest.approx(parts_ms(theirs)["queue"], abs=0.11)


@contextmanager
def relay_to(worker, holds_requests):
    """Gives its endpoint. While the event is set, it keeps each request for most of a deadline."""

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection((worker.host, worker.port)) as theirs, suppress(ConnectionError):
                other = {self.request: theirs, theirs: self.request}
                while data := (source := select.select(other, [], [])[0][0]).recv(1 << 16):
                    if source is self.request and holds_requests.is_set():
                        time.sleep(0.9 * DEADLINE_MS / 1000)
                    other[source].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield SimpleNamespace(endpoint=lambda: f"tcp://127.0.0.1:{server.server_address[1]}")
        finally:
            server.shutdown()


def test_a_slow_link_is_named(engine_line):
    holds_requests = threading.Event()
    with Worker() as worker, relay_to(worker, holds_requests) as relay, warm_engine(relay) as engine:
        holds_requests.set()
        engine.round()
        holds_requests.clear()
        assert largest_part(worker.wait_for_log(about(3))[0]) == "link"
        assert "was lost" in (line := engine_line(3)) or largest_part(line) == "link"


def test_a_slow_drafter_is_named(engine_line):
    with Worker(f"--inject=delay={DEADLINE_MS // 2 + 10}") as worker, warm_engine(worker) as engine:
        engine.round()
        assert largest_part(worker.wait_for_log(about(3))[0]) == "drafter"
        assert engine_line(3)


def test_the_worker_also_logs_a_round_that_only_the_engine_knows_was_lost(engine_line):
    with Worker("--inject=drop:once") as worker, Engine(worker.endpoint()) as engine:
        assert not engine.round()
        assert "was lost" in engine_line(1)
        engine.client.wait_ready(PATIENCE_S)
        assert engine.round()
        assert "for its engine, but here took" in worker.wait_for_log(about(1))[0]


def test_a_reply_that_is_collected_late_is_not_slow(capfd):
    with Worker() as worker, warm_engine(worker) as engine:
        engine.client.set_deadlines(3000, 3000)
        engine.client.append(0, 2, np.zeros((1, worker.geometry.row_bytes), np.uint8))
        engine.client.submit([dsparkd.Ask(0, 7)])
        time.sleep(1.6)
        assert engine.client.poll()[0].outcome == "drafted"
        engine.client.draft([dsparkd.Ask(0, 7)])
    assert "round 3" not in worker.log + capfd.readouterr().err


def test_the_lines_have_a_bounded_rate():
    began = time.monotonic()
    with Worker("--inject=delay=26") as worker, worker.session() as engine:
        for _ in range(30):
            engine.step([wire.Entry(0, 1, 0, 1, 1)])
    assert 10 <= worker.log.count("was slow") <= 10 * (1 + (time.monotonic() - began) // 10)
