"""The worker under real cgroups, on a machine whose default huge page has 1 GiB."""

import json
import subprocess
from pathlib import Path

import pytest
from support import process
from support.rdma import GEOMETRY, start_worker
from support.streams import Engine
from support.worker import DSPARKD, PATIENCE_S, eventually

CGROUPS = Path("/sys/fs/cgroup")


@pytest.fixture(scope="module", autouse=True)
def cgroups():
    subprocess.run(["mount", "-t", "cgroup2", "none", CGROUPS], check=True)
    (CGROUPS / "cgroup.subtree_control").write_text("+memory +cpu")


def limited(name, setting, value):
    """The prefix of a command that runs in a cgroup below the one with the limit."""
    inner = CGROUPS / name / "inner"
    inner.mkdir(parents=True, exist_ok=True)
    (inner.parent / setting).write_text(value)
    return ["sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', inner]


def run_in(prefix, *arguments):
    return subprocess.run([*prefix, DSPARKD, *arguments], capture_output=True, timeout=PATIENCE_S, check=False)


def test_buffers_beyond_the_cgroups_memory_are_refused_with_a_message():
    small = limited("small", "memory.max", "60M")
    done = run_in(small, "serve", "--listen=127.0.0.1:0", "--drafter=null")
    assert done.returncode == 1
    assert "but its cgroup has" in json.loads(done.stdout)["error"]["message"]

    done = run_in(small, "doctor", "--json")
    assert done.returncode == 1
    assert [each["subject"] for each in json.loads(done.stdout) if each["verdict"] == "fail"] == ["memory"]


def test_what_fits_serves_and_windows_that_may_not_get_a_warning():
    flags = ["--drafter=hash", *GEOMETRY.flags(), "--window=65535", "--max-rows=128"]
    with start_worker(*flags, prefix=limited("small", "memory.max", "60M"), geometry=None) as worker:
        worker.wait_for_log("full windows would take 256.0 MiB and its cgroup has")


def test_under_a_cpu_quota_the_worker_sleeps_between_rounds():
    quarter = limited("quarter", "cpu.max", "25000 100000")
    with start_worker("--spin-ms=600000", prefix=quarter) as worker, Engine.on(worker) as engine:
        engine.decode(2)
        data_thread = process.thread(worker.process.pid, "dspark-data")
        eventually(lambda: "S (sleeping)" in (data_thread / "status").read_text())
    assert "the CPU quota of 0.25 cores" in worker.log
    assert b"warn  CPU quota: 0.25 cores" in run_in(quarter, "doctor", "--max-connections=2").stdout


@pytest.mark.parametrize("small_pages", [0, 32])
def test_the_arena_takes_huge_pages_of_2_mib_or_none(small_pages):
    if "1048576 kB" not in Path("/proc/meminfo").read_text():
        pytest.skip("the guest was not booted as tests/rdma/test_rdma.py boots it")
    pool = Path("/sys/kernel/mm/hugepages/hugepages-2048kB")
    (pool / "nr_hugepages").write_text(str(small_pages))
    # The pool is no part of a cgroup's memory, so with it the buffers fit a limit that is below their size.
    prefix = limited("tiny", "memory.max", "30M") if small_pages else ()
    with start_worker(prefix=prefix) as worker, Engine.on(worker) as engine:
        engine.decode(2)
        assert int((pool / "free_hugepages").read_text()) == max(0, small_pages - 17)
    (pool / "nr_hugepages").write_text("0")
