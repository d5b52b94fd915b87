"""`serve --check`, and the same checks before a model loads."""

import json

import pytest
from support.monitor import METRICS
from support.worker import DATA, Worker, run

CHECKPOINT = DATA / "checkpoints" / "vanilla"


def test_it_passes_beside_the_worker_that_has_the_ports_and_touches_nothing(tmp_path):
    with Worker(*METRICS) as worker:
        ports = [f"--listen=127.0.0.1:{worker.port}", f"--metrics=127.0.0.1:{worker.ready['metrics_port']}"]
        done = run("serve", "--check", *ports, f"--drafter=dspark:{CHECKPOINT}", "--status-file", tmp_path / "status")
    assert (done.returncode, json.loads(done.stdout)) == (0, {"valid": True})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("check", [[], ["--check"]], ids=["serve", "check"])
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--metrics nonsense", "nonsense"),
        ("--metrics-allow nonsense", "nonsense"),
        ("--status-file /no/such/folder/status", "cannot write the status file"),
        ("--rdma require", "cannot serve RDMA"),
        ("--max-engines 8 --max-connections 5", "leave no room"),
        ("--max-engines 8 --max-slots 2", "cannot share"),
        ("--idle-unload 0.5", "under a second"),
        ("--dtype float16", "not supported"),
        ("--device tpu", "not available"),
        ("--hidden 3", "contradicts"),
        ("--drafter-option a=1", "is for --drafter python"),
        ("--python /no/such/python", "cannot run"),
    ],
)
def test_a_bad_flag_is_found_before_the_child_starts(tmp_path, check, flags, cause):
    python = tmp_path / "python"
    python.write_text(f"#!/bin/sh\ntouch {tmp_path}/started\n")
    python.chmod(0o755)
    drafter = [f"--drafter=torch:{CHECKPOINT}", f"--python={python}"]
    done = run("serve", *check, "--listen=127.0.0.1:0", *drafter, *flags.split())
    assert done.returncode == 1
    assert cause in json.loads(done.stdout)["error"]["message"]
    assert not (tmp_path / "started").exists()


@pytest.mark.parametrize("drafter", ["python:module:make", "exec:/bin/true", "torch:owner/name"])
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--max-engines 8 --max-slots 2", "cannot share"),
        ("--max-rows 0", "max_rows"),
        ("--max-slots 100000", "max_slots"),
        ("--max-engines 64 --vocab-size 20 --max-rows 100000", None),
    ],
)
def test_given_sizes_are_checked_although_only_the_child_knows_the_rest(drafter, flags, cause):
    report = json.loads(run("serve", "--check", "--listen=127.0.0.1:0", "--drafter", drafter, *flags.split()).stdout)
    assert cause in report["error"]["message"] if cause else report["valid"]


def test_a_folder_is_no_program(tmp_path):
    assert "cannot run" in run("serve", "--check", "--listen=127.0.0.1:0", f"--drafter=exec:{tmp_path}").stdout


@pytest.mark.parametrize(("flags", "warned"), [([], True), (["--drafter=hash"], False)])
def test_the_hash_drafter_gets_a_warning_unless_it_is_asked_for(flags, warned):
    with Worker(*flags) as worker:
        pass
    assert ("no --drafter is given" in worker.log) == warned
