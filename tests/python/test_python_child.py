import json
import os
import signal
import subprocess
import sys

import pytest
from support import python_drafters as drafters
from support import wire
from support.children import await_drafter, child_pid, has_ended, signal_under_hammer
from support.monitor import METRICS
from support.streams import framed
from support.worker import PATIENCE_S, Worker, eventually, run

FACTORY = "python:support.python_drafters:"


@pytest.mark.parametrize(
    ("drafter", "message"),
    [
        ("python:absent:make", "finds no module absent"),
        ("python:needy:make", "No module named 'absent'"),
        ("python:needy", "python:MODULE:FACTORY"),
        (FACTORY + "absent", "has no function absent"),
        (FACTORY + "raising", "OSError: the weights are gone"),
        (FACTORY + "not_a_drafter", "a function is not a drafter"),
        (FACTORY + "Unprepared", "MemoryError: no room on the GPU"),
    ],
)
def test_a_drafter_that_cannot_load_is_a_config_error(tmp_path, drafter, message):
    (tmp_path / "needy.py").write_text("import absent")
    done = run("serve", "--listen", "127.0.0.1:0", "--hidden", 8, "--drafter", drafter, cwd=tmp_path)
    error = json.loads(done.stdout)["error"]
    assert (done.returncode, error["kind"]) == (1, "config")
    assert message in error["message"]


def test_an_interpreter_without_the_package_is_named():
    flags = ["--listen", "127.0.0.1:0", "--drafter", FACTORY + "Moody", "--python", sys.executable]
    done = run("serve", *flags, env={"DSPARKD_PYTHON": "overruled"})
    assert done.returncode == 1 and "No module named 'dsparkd'" in done.stderr
    assert f"{sys.executable} -m dsparkd._child" in json.loads(done.stdout)["error"]["message"]


def test_print_goes_to_the_log_and_a_crash_or_illness_costs_a_restart():
    with Worker("--drafter", FACTORY + "chatty") as worker, worker.session() as session:
        worker.wait_for_log("not for the worker")
        for generation, token in enumerate([drafters.CRASH, drafters.FALL_ILL], 2):
            assert session.step([wire.Entry(0, 1, 0, 1, 1, token)])[0].status == wire.ENTRY_INTERNAL
            child_pid(worker, generation)
            await_drafter(session)
            assert session.step([wire.Entry(0, 1, 0, 1, 1)])[0].ids == (7,) * 4
    assert "ended with status 9" in worker.log and "says that it is unhealthy" in worker.log


def test_a_child_that_hangs_in_a_step_dies_with_the_worker():
    with Worker("--drafter", FACTORY + "Moody") as worker, worker.session() as session:
        session.link.sock.sendall(framed("tcp", session.step_message([wire.Entry(0, 1, 0, 1, 1, drafters.SLEEP)])))
        worker.wait_for_log("asleep")
        worker.kill()
        eventually(lambda: has_ended(child_pid(worker)))


@pytest.mark.parametrize(("level", "shown"), [("info", True), ("warn", False)])
def test_a_drafters_own_logger_follows_the_workers_level(level, shown):
    with Worker("--drafter", FACTORY + "chatty", "--log-level", level) as worker:
        pass
    assert ("weights are loaded" in worker.log) == shown


def test_killing_or_freezing_the_child_under_hammer_gives_no_wrong_draft():
    with Worker("--drafter", FACTORY + "hash_function", *METRICS, "--step-timeout-ms", 1500) as worker:
        for number in (signal.SIGKILL, signal.SIGSTOP):
            assert signal_under_hammer(worker, number)["drafts_hashed"] > 0


@pytest.mark.release_only
def test_the_packages_command_gives_the_child_its_own_interpreter():
    command = [sys.executable, "-m", "dsparkd", "serve", "--listen=127.0.0.1:0", f"--drafter={FACTORY}raising"]
    environment = {"PYTHONPATH": os.environ["PYTHONPATH"], "PATH": "/nowhere"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PATIENCE_S, check=False)
    assert done.returncode == 1 and "the weights are gone" in done.stdout


def test_options_reach_the_factory_as_keywords(tmp_path):
    (tmp_path / "conf").write_text("drafter-option = root=/srv/a,b\ndrafter-option = tp-size = 2\n")
    with Worker("--drafter", FACTORY + "optioned", "--config", tmp_path / "conf") as worker:
        worker.wait_for_log("'/srv/a,b' 2")
    done = run("serve", "--listen=127.0.0.1:0", "--drafter", FACTORY + "optioned", "--drafter-option", "rot=a")
    assert "optioned cannot be called" in done.stdout
