"""The supervisor and the child protocol, through `exec:` children that share no code with the product."""

import ctypes
import json
import os
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from support import process, transcripts, wire
from support.children import await_drafter, child_pid, has_ended, signal_under_hammer
from support.monitor import METRICS, get, scrape
from support.streams import Engine, framed
from support.worker import DSPARKD, PATIENCE_S, SMALL, Worker, eventually, run

PLAIN, MOODY = (("--drafter", f"exec:{Path(__file__).parent / name}_child.py") for name in ("plain", "moody"))
SHORT_STEPS = ("--step-timeout-ms", 1500)
FIRST_ROW = wire.Entry(0, 1, 0, 1, 1)


@pytest.fixture(autouse=True)
def mood(tmp_path, monkeypatch):
    """Sets what the moody child does from now on."""
    monkeypatch.setenv("MOOD", str(tmp_path / "mood"))
    monkeypatch.setenv("PATH", f"{Path(os.environ['DSPARKD_PYTHON']).parent}:{os.environ['PATH']}")

    def set_mood(text):
        (tmp_path / "next").write_text(text)
        (tmp_path / "next").replace(tmp_path / "mood")

    set_mood("")
    return set_mood


def status_of_step(session):
    return wire.frame_status(session.link.call(session.step_message([FIRST_ROW])))


def check_windows_are_empty_and_refill(engine):
    """With no new HELLO, so it also shows that the new child was told of the session."""
    eventually(lambda: status_of_step(engine) == wire.OK)
    assert engine.step([wire.Entry(1, 1, 0, 0, 2)])[0].status == wire.BAD_ENTRY
    assert engine.stats()["max_model_len"] == 327680
    engine.rows.clear()
    engine.decode(3)


def engine_with_two_slots(worker):
    engine = Engine.on(worker)
    engine.decode(2)
    engine.step([wire.Entry(1, 1, 0, 2, 2)])
    return engine


@pytest.mark.parametrize("name", transcripts.NAMES)
def test_a_child_written_from_the_documentation_passes_the_transcripts(name):
    geometry, exchanges = transcripts.load(name)
    with Worker(*PLAIN, geometry=geometry) as worker, closing(worker.connect()) as link:
        transcripts.replay(link, exchanges)


def test_a_reset_reaches_the_child():
    with Worker(*PLAIN) as worker, engine_with_two_slots(worker) as engine:
        assert engine.stats()["rows_held"] == 4
        engine.call(wire.RESET, (2).to_bytes(4, "little"))
        assert engine.stats()["rows_held"] == 2


@pytest.mark.parametrize(
    ("fault", "logged"),
    [
        ("crash", "it has gone .*signal 9"),
        ("hang", "longer than the step timeout"),
        ("hang up", "it has gone"),
        ("babble", "broke the child protocol"),
        ("ramble", "over 64 KiB"),
        ("flood", "longer than the step timeout"),
        ("answer for an older child", "does not fit the call"),
        ("invent an outcome", "does not fit the call"),
        ("give up", "the GPU fell off the bus"),
        ("draft nonsense for good", "cannot go on"),
    ],
)
def test_a_child_at_fault_is_replaced(mood, fault, logged):
    with Worker(*MOODY, *SHORT_STEPS) as worker, engine_with_two_slots(worker) as engine:
        first = child_pid(worker)
        mood(fault)
        assert engine.step([FIRST_ROW])[0].status == wire.ENTRY_INTERNAL
        mood("")
        worker.wait_for_log(f"restarting the drafter: .*{logged}")
        assert has_ended(first)
        check_windows_are_empty_and_refill(engine)


@pytest.mark.parametrize(
    ("fault", "statuses"),
    [
        ("fail the step", [wire.ENTRY_INTERNAL] * 2),
        ("fail the first entry", [wire.ENTRY_INTERNAL, wire.OK]),
        ("draft nonsense", [wire.ENTRY_INTERNAL, wire.OK]),
        ("speak for an older child", [wire.OK] * 2),
    ],
)
def test_a_child_outlives_lesser_faults(mood, fault, statuses):
    with Worker(*MOODY) as worker, Engine.on(worker) as engine:
        mood(fault)
        assert [draft.status for draft in engine.step([FIRST_ROW, wire.Entry(1, 1, 0, 1, 1)])] == statuses
        mood("")
        engine.decode(3)
    assert "restarting" not in worker.log


def test_twenty_failed_steps_restart_the_child_and_log_ten_lines(mood):
    with Worker(*MOODY) as worker, worker.session() as session:
        mood("fail the step")
        for _ in range(20):
            session.step([FIRST_ROW])
        worker.wait_for_log("restarting the drafter: the drafter failed 20 steps in a row")
        assert 10 <= worker.log.count("not this time") < 20


def test_while_the_child_is_away_ping_answers_and_the_rest_is_internal(mood):
    with Worker(*MOODY, *METRICS) as worker, engine_with_two_slots(worker) as engine:
        mood("load slowly")
        os.kill(child_pid(worker), signal.SIGKILL)
        worker.wait_for_log("restarting the drafter")
        assert wire.frame_status(engine.call(wire.PING)) == wire.OK
        assert status_of_step(engine) == wire.frame_status(engine.hello()) == wire.INTERNAL
        assert engine.stats()["internal_errors"] == 2
        assert [get(worker.ready["metrics_port"], page)[0] for page in ("/healthz", "/readyz")] == [200, 503]
        mood("")
        check_windows_are_empty_and_refill(engine)
        assert get(worker.ready["metrics_port"], "/readyz")[0] == 200


@pytest.mark.parametrize(
    ("fault", "logged"),
    [("refuse to load", "no such weights"), ("exit when loaded", "status 0"), ("change geometry", "contradicts")],
)
def test_three_failed_restarts_end_the_worker(mood, fault, logged):
    with Worker(*MOODY) as worker:
        mood(fault)
        os.kill(child_pid(worker), signal.SIGKILL)
        assert worker.wait() == 3
    assert worker.log.count("restarting the drafter") == 3
    worker.wait_for_log(f"3 restarts in a row failed.*{logged}")


def test_a_child_that_has_drafted_clears_the_count_and_restarts_leak_nothing():
    with Worker(*MOODY) as worker, engine_with_two_slots(worker) as engine:
        before = process.descriptors(worker.process.pid)
        for generation in range(1, 6):
            os.kill(child_pid(worker, generation), signal.SIGKILL)
            child_pid(worker, generation + 1)
            check_windows_are_empty_and_refill(engine)
        assert process.descriptors(worker.process.pid) == before
        inherited = [os.readlink(path) for path in Path(f"/proc/{child_pid(worker, 6)}/fd").iterdir()]
        assert sum(target.startswith("socket:") for target in inherited) == 1


@pytest.mark.parametrize(
    ("fault", "flags", "message"),
    [
        ("refuse to load", [], "no such weights"),
        ("exit while loading", [], "moody_child.py` ended with status 7"),
        ("attach early", [], "out of turn"),
        ("offer nothing", [], "neither greedy nor sampled"),
        ("change geometry", ["--window", 8], "window 8 contradicts the drafter"),
        ("load slowly", ["--load-timeout-s", 0.2], "load timeout (see --load-timeout-s)"),
        ("", ["--vocab-size", 500], "its spec cannot be served: noise_token"),
        ("", ["--idle-unload", 0.5], "give at least 1"),
    ],
)
def test_a_child_that_cannot_load_is_a_config_error(mood, fault, flags, message):
    mood(fault)
    done = run("serve", "--listen", "127.0.0.1:0", "--hidden", 8, *MOODY, *flags)
    error = json.loads(done.stdout)["error"]
    assert (done.returncode, error["kind"]) == (1, "config")
    assert message in error["message"]


def test_a_missing_program_is_a_config_error(tmp_path):
    done = run("serve", "--listen", "127.0.0.1:0", "--drafter", f"exec:{tmp_path}/missing")
    assert done.returncode == 1 and "cannot run" in json.loads(done.stdout)["error"]["message"]


def test_a_child_that_hangs_in_a_step_dies_with_the_worker(mood):
    with Worker(*MOODY) as worker, worker.session() as session:
        mood("hang")
        session.link.sock.sendall(framed("tcp", session.step_message([FIRST_ROW])))
        worker.wait_for_log("hanging")
        worker.kill()
        eventually(lambda: has_ended(child_pid(worker)))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_what_a_child_started_ends_with_a_worker_that_is_still_loading(mood, number):
    mood("start a helper and load slowly")
    with subprocess.Popen([DSPARKD, "serve", "--listen=127.0.0.1:0", *MOODY], stderr=subprocess.PIPE) as worker:
        helper = int(next(line for line in worker.stderr if line.startswith(b"helper")).split()[1])
        worker.send_signal(number)
    eventually(lambda: has_ended(helper))


@pytest.mark.parametrize("reader_closes", [False, True], ids=["never read", "closed"])
def test_a_child_may_print_whatever_becomes_of_the_log(mood, reader_closes):
    reader, writer = os.pipe()
    with (
        open(reader, "rb") as log,
        open(writer, "wb") as stderr,
        Worker(*MOODY, stderr=stderr) as worker,
        Engine.on(worker) as engine,
    ):
        if reader_closes:
            log.close()
        mood("chatter")
        engine.decode(10)
        assert engine.stats()["generation"] == 1


def test_a_pause_of_the_worker_and_its_child_is_no_hang(mood):
    with (
        Worker(*MOODY, "--step-timeout-ms", 2000) as worker,
        Engine.on(worker) as engine,
        ThreadPoolExecutor(1) as pool,
    ):
        mood("wait")
        message, ids = engine.next_round()
        reply = pool.submit(engine.link.call, message)
        worker.wait_for_log("waiting")
        with process.paused(worker.process.pid), process.paused(child_pid(worker)):
            time.sleep(5.5)  # Beyond the limits of both the supervisor and the watchdog.
        mood("")
        assert wire.drafts(reply.result())[0].ids == ids


@pytest.mark.parametrize(("step_timeout_ms", "status"), [(300, 3), (1000 * PATIENCE_S, 0)], ids=["shows", "SIGTERM"])
def test_a_child_that_cannot_be_reaped_wedges_nothing(step_timeout_ms, status):
    """Its tracer keeps a killed process from its parent, as a stuck driver would."""
    ptrace_seize = 0x4206
    with Worker(*MOODY, "--step-timeout-ms", step_timeout_ms) as worker:
        pid = child_pid(worker)
        if ctypes.CDLL(None).ptrace(ptrace_seize, pid, None, None) != 0:
            pytest.skip("this machine forbids ptrace")
        os.kill(pid, signal.SIGKILL)
        if status == 0:
            worker.process.terminate()
        assert worker.wait() == status
        os.waitpid(pid, 0)
    assert ("was killed and has not exited" in worker.log) == (status == 3)


def test_the_childs_figures_show_from_the_start_and_after_a_restart(tmp_path):
    with Worker(*MOODY, *METRICS, "--status-file", tmp_path / "status") as worker:
        port, figure = worker.ready["metrics_port"], 'dsparkd_drafter_figure{name="generation"}'
        assert json.loads((tmp_path / "status").read_text())["generation"] == scrape(port)[figure] == 1
        os.kill(child_pid(worker), signal.SIGKILL)
        eventually(lambda: scrape(port).get(figure) == 2 and scrape(port)["dsparkd_drafter_restarts_total"] == 1)
        eventually(lambda: json.loads((tmp_path / "status").read_text()).get("generation") == 2)


def test_what_a_child_started_ends_with_it(mood):
    mood("start a helper")
    with Worker(*MOODY) as worker:
        helper = int(worker.wait_for_log(r"helper (\d+)")[1])
    eventually(lambda: has_ended(helper))


def test_sighup_lets_the_step_in_progress_finish_and_reloads(mood):
    with Worker(*MOODY) as worker, engine_with_two_slots(worker) as engine:
        mood("dawdle")
        message, ids = engine.next_round()
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(engine.link.call, message)
            worker.wait_for_log("dawdling")
            worker.process.send_signal(signal.SIGHUP)
            assert wire.drafts(reply.result())[0].ids == ids
        mood("")
        child_pid(worker, 2)
        check_windows_are_empty_and_refill(engine)


def test_a_reload_with_other_weights_ends_the_session(mood):
    with Worker(*MOODY) as worker, worker.session() as session:
        mood("change identity")
        worker.process.send_signal(signal.SIGHUP)
        child_pid(worker, 2)
        eventually(lambda: status_of_step(session) == wire.NO_SESSION)
        assert wire.frame_status(session.hello()) == wire.IDENTITY_MISMATCH


@pytest.mark.parametrize(
    ("mode", "fault"), [("replace", "refuse to load"), ("replace", "exit when loaded"), ("beside", "exit when loaded")]
)
def test_a_reload_onto_a_broken_model_leaves_the_worker_waiting_for_a_good_one(mood, mode, fault):
    with Worker(*MOODY, *METRICS, "--reload", mode) as worker, engine_with_two_slots(worker) as engine:
        mood(fault)
        worker.process.send_signal(signal.SIGHUP)
        worker.wait_for_log("restarting the drafter|failed permanently", count=3)
        assert [get(worker.ready["metrics_port"], page)[0] for page in ("/healthz", "/readyz")] == [200, 503]
        mood("")
        worker.process.send_signal(signal.SIGHUP)
        check_windows_are_empty_and_refill(engine)

        # The new model has worked, so from here on failures count again.
        mood("refuse to load")
        os.kill(int(re.findall(r"generation \d+, process (\d+)", worker.log)[-1]), signal.SIGKILL)
        assert worker.wait() == 3


def test_a_reload_that_is_sure_to_fail_keeps_the_child(tmp_path):
    program = tmp_path / "child"
    program.symlink_to(PLAIN[1].removeprefix("exec:"))
    with Worker(f"--drafter=exec:{program}") as worker, Engine.on(worker) as engine:
        program.unlink()
        worker.process.send_signal(signal.SIGHUP)
        worker.wait_for_log("the old one stays: cannot run")
        engine.decode(2)
        assert engine.stats()["generation"] == 1


def test_an_idle_child_is_unloaded_until_the_next_hello():
    with Worker(*MOODY, *METRICS, "--idle-unload", 1) as worker:
        worker.wait_for_log("unloaded the drafter")
        assert has_ended(child_pid(worker))
        assert get(worker.ready["metrics_port"], "/readyz")[0] == 200
        with Engine(worker.connect(), SMALL) as engine:
            assert wire.frame_status(engine.call(wire.PING)) == wire.OK
            assert wire.frame_status(engine.hello()) == wire.INTERNAL
            await_drafter(engine)
            engine.decode(2)


def test_a_silent_engine_keeps_the_child_loaded():
    with Worker(*MOODY, "--idle-unload", 2) as worker, Engine(worker.connect(), SMALL) as engine:
        await_drafter(engine)
        engine.decode(2)
        time.sleep(3)  # Nothing must happen, so there is no event to wait on.
        engine.decode(2)


def test_killing_or_freezing_the_child_under_hammer_gives_no_wrong_draft():
    with Worker(*PLAIN, *METRICS, *SHORT_STEPS) as worker:
        for number in (signal.SIGKILL, signal.SIGSTOP):
            assert signal_under_hammer(worker, number)["drafts_hashed"] > 0
