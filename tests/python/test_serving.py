"""A worker under an engine's traffic: the harness for it, its figures, and what a client does with late replies."""

import json
import struct
import threading
import time
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
from support import wire
from support.fleet import Engine
from support.monitor import scrape
from support.python_drafters import geometry_of
from support.worker import PATIENCE_S, SMALL, Worker, eventually, run

import dsparkd


class Gated(dsparkd.Drafter):
    """Steps only while `go` is set."""

    def __init__(self):
        self.spec = dsparkd.Spec(geometry_of())
        self.entered, self.go = threading.Event(), threading.Event()

    def step(self, _):
        self.entered.set()
        assert self.go.wait(PATIENCE_S)


def connect(stack, worker, **options):
    client = stack.enter_context(dsparkd.Client(worker.endpoint, **options))
    client.wait_ready(PATIENCE_S)
    client.admit(0)
    client.append(0, 0, np.zeros((1, SMALL.row_bytes), np.uint8))
    return client


def test_the_harness_reports_each_engine():
    with Worker("--max-engines=2") as worker:
        traffic = ["--engines=2", "--requests=2", "--prompt-tokens=4-40", "--answer-tokens=64", "--step-ms=1"]
        patience = f"--deadline-ms={1000 * PATIENCE_S}"
        done = run("bench", worker.endpoint(), "--serving", "--seconds=0.5", "--json", patience, *traffic)
        assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert len(report["engines"]) == 2
    assert report["total"]["asks"] == sum(engine["asks"] for engine in report["engines"]) > 0
    assert all(engine["drafted_share"] > 0.5 and engine["wait_us"]["p50"] > 0 for engine in report["engines"])


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [(["--engines=2"], "is for --serving"), (["--serving", "--prompt-tokens=9-3"], "--prompt-tokens")],
)
def test_the_harness_names_a_wrong_flag(flags, complaint):
    done = run("bench", "127.0.0.1:1", *flags)
    assert done.returncode != 0 and complaint in done.stderr


def test_a_late_reply_keeps_the_connection_and_is_counted(capfd):
    drafter = Gated()
    drafter.go.set()
    with dsparkd.Worker(drafter, metrics="127.0.0.1:0") as worker, ExitStack() as stack:
        client = connect(stack, worker, name="late", deadline_ms=500, bulk_deadline_ms=500)
        worker.inject(delay_ms=700)
        assert client.draft([dsparkd.Ask(0, 1)])[0].outcome == "timeout"
        worker.inject()
        eventually(lambda: client.draft([dsparkd.Ask(0, 1)])[0].outcome == "drafted")
        assert capfd.readouterr().err.count("connected to") == 1
        assert scrape(worker.metrics_port)['dsparkd_engine_late_rounds_total{place="0",engine="late"}'] == 1


def test_rows_dropped_with_a_connection_are_not_blamed_on_the_drafter(capfd):
    shape, deadlines_extension, internal = replace(SMALL, window=1024, max_rows=1024), 128, 4

    class Slow(dsparkd.Drafter):
        spec = dsparkd.Spec(geometry_of(shape), identity=bytes.fromhex(shape.identity))

        def step(self, batch):
            time.sleep(0.02 * len(batch.rows))

    def step(entry):
        message = bytearray(session.step_message([entry]))
        struct.pack_into("<HH", message, wire.HEADER.size + 28, 2000, 50)
        return wire.drafts(session.link.call(bytes(message)))[0].status

    hello = bytearray(shape.hello())
    struct.pack_into("<I", hello, 76, deadlines_extension)
    with dsparkd.Worker(Slow()) as worker, wire.Session(wire.StubLink("127.0.0.1", worker.port), shape) as session:
        session.call(wire.HELLO, bytes(hello))
        assert step(wire.Entry(0, 1, 0, 1000, 1000, flags=0)) == 0
        session.call(wire.HELLO, bytes(hello))
        assert step(wire.Entry(0, 1, 1000, 1, 1001)) == internal
    log = capfd.readouterr().err
    assert "waiting rows were dropped" in log and "the drafter failed" not in log


def test_the_time_that_a_step_waits_for_another_engines_is_the_workers():
    drafter, wait_s = Gated(), 0.2
    with dsparkd.Worker(drafter, max_engines=2) as worker, ExitStack() as stack:
        first, second = (connect(stack, worker, deadline_ms=1000 * PATIENCE_S) for _ in range(2))
        drafter.go.set()
        second.draft([dsparkd.Ask(0, 1)])
        drafter.go.clear()
        drafter.entered.clear()
        first.submit([dsparkd.Ask(0, 1)])
        assert drafter.entered.wait(PATIENCE_S)
        second.submit([dsparkd.Ask(0, 1)])
        threading.Timer(wait_s, drafter.go.set).start()
        first.wait()
        assert second.wait()[0].worker_us > 0.9e6 * wait_s


def test_a_client_follows_a_worker_that_comes_back_with_other_limits():
    with ExitStack() as stack:
        with Worker() as first:
            engine = stack.enter_context(Engine(first.endpoint()))
            engine.draft_on(first)
        with Worker(port=first.port, geometry=replace(SMALL, max_slots=64, max_rows=SMALL.max_rows * 16)) as second:
            engine.draft_on(second)
