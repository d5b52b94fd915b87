"""`dsparkd.Worker` and `dsparkd.serve`."""

import ctypes
import gc
import json
import re
import shlex
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from support import python_drafters as drafters
from support import wire
from support.monitor import get, scrape
from support.streams import framed
from support.worker import DSPARKD, PATIENCE_S, SMALL, eventually

import dsparkd

GEOMETRY = drafters.geometry_of()
FIRST_ROW = wire.Entry(0, 1, 0, 1, 1)
PRELUDE = "import dsparkd, os, sys\nfrom support.python_drafters import *\ndrafter = Moody(geometry_of())\n"


class Recorder(drafters.Moody):
    def __init__(self):
        super().__init__(GEOMETRY)
        self.calls, self.local = [], threading.local()

    def prepare(self, arena):
        self.arena = arena

    def begin_session(self, max_model_len, sampled):
        self.local.value = "kept"
        self.calls.append(("begin_session", max_model_len, sampled))

    def reset(self, slot):
        self.calls.append(("reset", slot))

    def step(self, batch):
        self.batch = batch
        self.calls.append(("step", self.local.value, batch.ids.any() or batch.failed.any()))
        super().step(batch)


def session_on(endpoint, session_id=7):
    session = wire.Session(wire.connect(endpoint), SMALL, session_id)
    assert wire.frame_status(session.hello()) == wire.OK
    return session


@contextmanager
def serving(options=""):
    script = PRELUDE + f"dsparkd.serve(drafter, listen='127.0.0.1:0', spin_ms=0, {options})\nprint('returned')"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], text=True, **pipes) as process:
        try:
            ready = json.loads(process.stdout.readline())
            assert dsparkd.Spec.from_json(ready["spec"]) == drafters.Moody(GEOMETRY).spec
            with session_on(f"tcp://127.0.0.1:{ready['port']}") as session:
                yield process, session
        finally:
            process.kill()


def send_without_waiting(session, token):
    session.link.sock.sendall(framed("tcp", session.step_message([wire.Entry(0, 1, 0, 1, 1, token)])))


def test_the_calls_come_in_order_with_fresh_results_and_one_thread_state():
    drafter = Recorder()
    with dsparkd.Worker(drafter) as worker, session_on(worker.endpoint) as session:
        session.step([wire.Entry(2, 1, 0, 1, 1, drafters.FAIL)])
        session.step([wire.Entry(2, 1, 0, 1, 1)])
    step = ("step", "kept", False)
    resets = [("reset", slot) for slot in range(4)]
    assert drafter.calls == [*resets, ("begin_session", 327680, False), ("reset", 2), step, ("reset", 2), step]


def test_a_batch_describes_the_step_and_its_rows_lie_in_the_arena():
    drafter, rows = Recorder(), wire.filler("rows", 6 * SMALL.row_bytes)
    entries = [wire.Entry(3, 1, 10, 2, 12, flags=0), wire.Entry(0, 1, 0, 1, 9), wire.Entry(1, 1, 4, 3, 7, 42, n_out=2)]
    with dsparkd.Worker(drafter) as worker, session_on(worker.endpoint) as session:
        session.step(entries, rows, wire.WANT_MARGIN)
        batch = drafter.batch
        assert (batch.step_id, batch.want_margins, batch.rows.tobytes()) == (1, True, rows)
        assert np.shares_memory(np.from_dlpack(batch.rows), drafter.arena)
    assert (batch.rows.shape, batch.ids.shape, batch.q.shape) == ((6, SMALL.row_bytes), (2, 4), (2, 4, 32))
    fields = ["slot", "first_row", "row_count", "first_pos", "begin", "end", "anchor_token", "anchor_pos", "wanted"]
    assert [[getattr(entry, field) for field in fields] for entry in batch.entries] == [
        [3, 0, 2, 10, 10, 12, 7, 12, 0],
        [1, 3, 3, 4, 4, 7, 42, 7, 2],
    ]


def test_arrays_outlive_the_worker_and_the_last_one_frees_the_arena():
    def arenas():
        gc.collect()
        with open("/proc/self/maps") as maps:
            return maps.read().count("dspark-arena")

    before, drafter = arenas(), Recorder()
    with dsparkd.Worker(drafter) as worker, session_on(worker.endpoint) as session:
        session.step([FIRST_ROW])
    batch = drafter.batch
    del drafter, worker
    assert arenas() == before + 1
    batch.rows[:] = batch.ids[:] = 1
    assert batch.rows.all() and batch.entries[0].anchor_token == 7
    del batch
    assert arenas() == before


def test_the_worker_answers_ping_while_python_holds_the_gil():
    """The thread that holds the GIL here does not give it up until the probe has its answer."""
    # A worker asks for the drafter's stats as it starts. Once it has answered a HELLO, that is over.
    with dsparkd.Worker(Recorder()) as worker, session_on(worker.endpoint):
        probe = shlex.join([str(DSPARKD), "probe", worker.endpoint, f"--timeout-ms={1000 * PATIENCE_S}"])
        assert ctypes.PyDLL(None).system(probe.encode()) == 0


@pytest.mark.parametrize(
    ("returned", "reason"),
    [
        (([1, 2, 3], [0] * 4), r"the ids must have the shape \(4,\)"),
        (([1] * 4, 0.5), r"the confidences must have the shape \(4,\)"),
        (([1.5] * 4, [0] * 4), "the ids must be numbers that fit int32, not float64"),
        (([2**32 + 1] * 4, [0] * 4), "the ids do not fit int32"),
        (None, "TypeError"),
    ],
)
def test_a_functions_bad_result_fails_its_entry_alone(capfd, returned, reason):
    def fn(window, token, *rest):
        return returned if token == 1 else (np.arange(4), np.ones(4))

    drafter = dsparkd.FunctionDrafter(fn, GEOMETRY, identity=drafters.IDENTITY)
    with dsparkd.Worker(drafter) as worker, session_on(worker.endpoint) as session:
        bad, good = session.step([wire.Entry(0, 1, 0, 1, 1, 1), wire.Entry(1, 1, 0, 1, 1)])
    assert (bad.status, good.status, good.ids) == (wire.ENTRY_INTERNAL, wire.OK, (0, 1, 2, 3))
    assert re.search(reason, capfd.readouterr().err)


def test_a_failing_drafter_is_logged_ten_times_in_ten_seconds(capfd):
    with dsparkd.Worker(Recorder()) as worker, session_on(worker.endpoint) as session:
        for _ in range(100):
            session.step([wire.Entry(0, 1, 0, 1, 1, drafters.RAISE)])
    assert 10 <= capfd.readouterr().err.count("Traceback") < 50


def test_faults_are_injected_and_cleared():
    with dsparkd.Worker(Recorder()) as worker, session_on(worker.endpoint) as session:
        worker.inject(step_status="capacity", hello_status="internal", once=True)
        assert wire.frame_status(session.link.call(session.step_message([FIRST_ROW]))) == wire.CAPACITY
        assert [wire.frame_status(session.hello()) for _ in range(2)] == [wire.INTERNAL, wire.OK]

        seen = []
        worker.inject(entry_status="bad_entry", slot=1, on_entry=seen.append, delay_ms=20)
        reply = session.link.call(session.step_message([FIRST_ROW, wire.Entry(1, 5, 2, 3, 5, flags=wire.NEW_GEN)]))
        assert [draft.status for draft in wire.drafts(reply)] == [wire.OK, wire.BAD_ENTRY]
        assert int.from_bytes(reply[52:56], "little") >= 20_000
        assert seen[1][1:] == (1, 5, 2, 3, 7, 5, True, False, False)

        worker.inject(edit_reply=lambda reply: reply.extend(b"more"))
        assert session.link.call(session.step_message([FIRST_ROW])).endswith(b"more")
        worker.inject(drop=True)
        with pytest.raises(ConnectionError):
            session.step([FIRST_ROW])
        worker.inject()
        with session_on(worker.endpoint, session_id=8) as again:
            assert again.step([FIRST_ROW])[0].status == wire.OK
        with pytest.raises(dsparkd.ConfigError, match="give one of partial_window"):
            worker.inject(entry_status="fine")


def test_a_callback_that_raises_or_closes_the_worker_does_no_harm(monkeypatch):
    raised = []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: raised.append(report.exc_type))
    with dsparkd.Worker(Recorder()) as worker, session_on(worker.endpoint) as session:
        worker.inject(on_entry=lambda _: worker.close())
        assert session.step([FIRST_ROW])[0].status == wire.OK
    assert raised == [dsparkd.UsageError]


def test_figures_are_published_until_the_worker_closes(tmp_path):
    with dsparkd.Worker(Recorder(), name="mine", metrics="127.0.0.1:0", status_file=tmp_path / "status") as worker:
        assert eventually(lambda: worker.stats().get("load")) == 0.5
        assert get(worker.metrics_port, "/readyz")[0] == 200
        assert json.loads((tmp_path / "status").read_text())["worker"] == "mine"
    worker.close()
    with pytest.raises(dsparkd.UsageError, match="closed"):
        worker.stats()


def test_different_figures_never_share_a_series():
    names = ['a"', r"a\x22", "a/x22", "a\\", "a/", "é", r"\xc3\xa9", "a\n"]
    drafter = Recorder()
    drafter.stats = lambda: {name: number for number, name in enumerate(names)}
    with dsparkd.Worker(drafter, metrics="127.0.0.1:0") as worker:
        eventually(lambda: names[0] in worker.stats())
        figures = {name: value for name, value in scrape(worker.metrics_port).items() if "drafter_figure" in name}
    assert sorted(figures.values()) == list(range(len(names)))
    assert all(re.fullmatch(r'\w+{name="([^"\\]|\\\\)*"}', name) for name in figures)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dsparkd.Worker(wire.hash_drafts), "not a drafter"),
        (lambda: dsparkd.Worker(drafters.Moody.__new__(drafters.Moody)), "has no spec"),
        (lambda: dsparkd.Worker(drafters.Moody(dsparkd.Geometry(max_slots=2**31 - 1))), "from 1 to 256"),
        (lambda: dsparkd.Worker(Recorder(), listen="nonsense"), "nonsense"),
        (lambda: dsparkd.Worker(Recorder(), listen="192.0.2.1:0"), "give it a key"),
        (lambda: dsparkd.Worker(Recorder(), max_engines=4, max_connections=4), "leave no room"),
        (lambda: dsparkd.Worker(Recorder(), rdma="yes"), "give one of auto, require, off"),
        (lambda: dsparkd.Worker(Recorder(), spin_ms=float("nan")), "spin_ms is nan"),
        (lambda: dsparkd.Worker(Recorder(), cpu=-1), "cpu is -1"),
        (lambda: dsparkd.Geometry(window=1.5), "window is 1.5"),
        (lambda: dsparkd.Spec(identity="ab" * 32), "bytes.fromhex"),
    ],
)
def test_bad_settings_are_config_errors(make, message):
    with pytest.raises(dsparkd.ConfigError, match=message):
        make()


def test_what_prepare_raises_reaches_the_caller():
    with pytest.raises(MemoryError, match="no room"):
        dsparkd.Worker(drafters.Unprepared(GEOMETRY))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_serve_returns_on_a_signal(number):
    with serving() as (process, session):
        assert session.step([FIRST_ROW])[0].status == wire.OK
        process.send_signal(number)
        assert (process.communicate(timeout=PATIENCE_S)[0], process.returncode) == ("returned\n", 0)


def test_a_second_ctrl_c_does_not_wait_for_the_drafter():
    with serving("step_timeout_ms=None") as (process, session):
        send_without_waiting(session, drafters.SLEEP)
        next(line for line in process.stderr if "asleep" in line)
        eventually(lambda: process.send_signal(signal.SIGINT) or process.poll() is not None)
        assert process.returncode == -signal.SIGINT


@pytest.mark.parametrize(("token", "reason"), [(drafters.HOLD_THE_GIL, "has hung"), (drafters.FALL_ILL, "unhealthy")])
def test_a_drafter_beyond_use_ends_serve_with_3(token, reason):
    with serving("step_timeout_ms=1500") as (process, session):
        send_without_waiting(session, token)
        assert reason in process.communicate(timeout=PATIENCE_S)[1]
        assert process.returncode == 3


def test_the_interpreter_and_a_fork_of_it_exit_with_a_busy_worker_left_open():
    script = """
from support.streams import framed
worker = dsparkd.Worker(drafter)
client = dsparkd.Client(worker.endpoint, drafter.spec)
client.wait_ready(60)
if os.fork() == 0:
    sys.exit()
assert os.wait()[1] == 0
client.close()
session = wire.Session(wire.connect(worker.endpoint), SMALL)
session.hello()
session.step([wire.Entry(0, 1, 0, 1, 1)])
session.link.sock.sendall(b"".join(framed("tcp", session.message(wire.STATS)) for _ in range(1000)))
"""
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + script], capture_output=True, timeout=PATIENCE_S, check=False
    )
    assert done.returncode == 0, done.stderr
