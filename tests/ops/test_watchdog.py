import json
import struct
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
from support import process, wire
from support.monitor import get, scrape
from support.streams import framed
from support.worker import BUILD, PATIENCE_S, Worker, eventually

WELL, HANG, THROW, SICKEN, FAIL_ENTRY, REFUSE_SESSIONS, SICKEN_AT_SESSION, RESTART_AND_REFUSE_ONCE = range(8)
REFUSED_MODEL_LEN = 13
OK = (200, "ok\n")


@dataclass
class Moody:
    process: subprocess.Popen
    engine: wire.Session
    http_port: int
    status_file: Path

    def step(self, mood):
        status = self.engine.step([wire.Entry(0, 1, 0, 1, 1, anchor_token=mood)])[0].status
        # The worker replies before it judges the drafter's health, and has done both when it reads the next message.
        self.engine.call(wire.PING)
        return status

    def assert_dead_of(self, cause):
        reason = self.process.stdout.readline()
        assert cause in reason
        assert get(self.http_port, "/healthz") == (503, reason)
        assert get(self.http_port, "/readyz")[0] == 503
        assert scrape(self.http_port)["dsparkd_ready"] == 0


@contextmanager
def moody(folder, *traits, step_timeout_ms=1000 * PATIENCE_S):
    """On the way out it checks that the watchdog said no more than the test has read."""
    command = [BUILD / "moody_worker", str(step_timeout_ms), folder / "status", *traits]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as served:
        port, http_port = map(int, served.stdout.readline().split())
        with wire.Session(wire.StubLink("127.0.0.1", port), wire.Geometry(identity="00" * 32)) as engine:
            assert wire.frame_status(engine.hello()) == wire.OK
            yield Moody(served, engine, http_port, folder / "status")
        served.stdin.close()
        assert served.stdout.read() == ""
    assert served.returncode == 0


def test_a_hang_is_reported_while_it_lasts_and_the_status_file_goes_on(tmp_path):
    with moody(tmp_path, step_timeout_ms=1000) as worker:
        worker.engine.link.sock.sendall(framed("tcp", worker.engine.step_message([wire.Entry(0, 1, 0, 1, 1, HANG)])))
        worker.assert_dead_of("hung for longer than the step timeout of 1000 ms")
        eventually(lambda: json.loads(worker.status_file.read_text())["steps"] == 1)


def test_a_pause_in_a_step_is_no_hang(tmp_path):
    with moody(tmp_path, step_timeout_ms=3000) as worker, ThreadPoolExecutor(1) as pool:
        status = pool.submit(worker.step, HANG)
        eventually(lambda: scrape(worker.http_port)["dsparkd_steps_total"] == 1)
        with process.paused(worker.process.pid):
            time.sleep(3.5)
        time.sleep(0.2)  # For the watchdog to look.
        assert get(worker.http_port, "/healthz") == OK
        print(file=worker.process.stdin, flush=True)
        assert status.result() == wire.OK


def test_a_drafter_that_refuses_twenty_sessions_is_reported(tmp_path):
    with moody(tmp_path) as worker:
        worker.step(REFUSE_SESSIONS)
        for _ in range(20):
            assert get(worker.http_port, "/healthz") == OK
            assert wire.frame_status(worker.engine.hello()) == wire.INTERNAL
        worker.assert_dead_of("failed to begin 20 sessions in a row")


def test_one_engine_that_is_refused_again_and_again_does_not_end_a_healthy_drafter(tmp_path):
    with moody(tmp_path) as worker:
        refused = bytearray(worker.engine.geometry.hello())
        struct.pack_into("<I", refused, 56, REFUSED_MODEL_LEN)
        for _ in range(45):
            assert wire.frame_status(worker.engine.call(wire.HELLO, bytes(refused))) == wire.INTERNAL
        assert get(worker.http_port, "/healthz") == OK
        assert wire.frame_status(worker.engine.hello()) == wire.OK
        assert worker.step(WELL) == wire.OK


def test_a_drafter_that_says_it_is_unhealthy_is_reported(tmp_path):
    with moody(tmp_path) as worker:
        assert worker.step(SICKEN) == wire.ENTRY_INTERNAL
        worker.assert_dead_of("unhealthy")


def test_a_drafter_that_begins_no_session_is_not_ready(tmp_path):
    with moody(tmp_path) as worker:
        worker.step(REFUSE_SESSIONS)
        assert wire.frame_status(worker.engine.hello()) == wire.INTERNAL
        assert get(worker.http_port, "/readyz") == (503, "the drafter failed to begin a session\n")
        assert get(worker.http_port, "/healthz") == OK


def test_a_drafter_that_dies_between_sessions_is_reported(tmp_path):
    with moody(tmp_path) as worker:
        worker.step(SICKEN_AT_SESSION)
        assert wire.frame_status(worker.engine.hello()) == wire.INTERNAL
        worker.assert_dead_of("unhealthy")


def test_a_session_that_a_restarted_drafter_refuses_gives_way_to_the_next(tmp_path):
    with moody(tmp_path, "restartable") as worker:
        worker.step(RESTART_AND_REFUSE_ONCE)
        step = worker.engine.step_message([wire.Entry(0, 1, 0, 1, 1, WELL)])
        assert wire.frame_status(worker.engine.link.call(step)) == wire.NO_SESSION
        assert wire.frame_status(worker.engine.hello()) == wire.OK
        assert worker.step(WELL) == wire.OK
        assert get(worker.http_port, "/readyz") == OK


def test_it_takes_twenty_whole_failures_in_a_row(tmp_path):
    with moody(tmp_path) as worker:
        for mood in [THROW] * 19 + [WELL] + [THROW] * 19:
            assert worker.step(mood) == (wire.OK if mood == WELL else wire.ENTRY_INTERNAL)
        assert get(worker.http_port, "/healthz") == OK
        worker.step(THROW)
        # A success before the watchdog next looks does not hide them.
        worker.step(WELL)
        worker.assert_dead_of("failed 20 steps in a row")


def test_a_drafter_that_fails_every_entry_is_alive_but_not_ready(tmp_path):
    with moody(tmp_path) as worker:
        for failures in range(1, 26):
            worker.step(FAIL_ENTRY)
            assert get(worker.http_port, "/readyz")[0] == (200 if failures < 3 else 503)
        assert get(worker.http_port, "/healthz") == OK
        assert scrape(worker.http_port)['dsparkd_failures_total{reason="failed_entries"}'] == 25
        worker.step(WELL)
        assert get(worker.http_port, "/readyz") == OK


def test_it_is_ready_again_once_the_engine_has_left(tmp_path):
    """An orchestrator sends no traffic to a worker that is not ready, so no step could ever clear it."""
    with moody(tmp_path) as worker:
        for _ in range(3):
            worker.step(FAIL_ENTRY)
        assert get(worker.http_port, "/readyz")[0] == 503
        worker.engine.link.close()
        eventually(lambda: get(worker.http_port, "/readyz") == OK)


def test_the_program_ends_with_status_3():
    geometry = wire.Geometry()
    entries = [wire.Entry(slot, 1, 0, 128, 128) for slot in range(4)]
    rollbacks = [wire.Entry(slot, 1, 0, 0, 128) for slot in range(4)]
    with Worker("--step-timeout-ms", 2, geometry=geometry) as worker:
        # Hashing four whole windows takes many times the limit, and the watchdog soon looks during one such step.
        with pytest.raises(ConnectionError), wire.Session(worker.connect(), geometry) as engine:
            engine.hello()
            engine.step(entries, rows=bytes(512 * geometry.row_bytes))
            for _ in range(2000):
                engine.step(rollbacks)
        assert worker.wait() == 3
        assert "hung for longer than the step timeout of 2 ms" in worker.log
