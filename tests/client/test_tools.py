"""probe, bench and hammer, run as users run them."""

import contextlib
import itertools
import json
import os
import pty
import select
import socket
import socketserver
import subprocess
import threading
import time

import pytest
from support import needs, wire
from support.worker import BUILD, DSPARKD, PATIENCE_S, SMALL, Worker, run

TOOLS = ["probe", "bench", "hammer"]
ONE_CYCLE = ["--rounds", 6, "--idle-seconds", 0.01]


def arguments(name, endpoint, *flags):
    return [name, endpoint, *SMALL.flags(), "--timeout-ms", 1000 * PATIENCE_S, *flags]


def tool(name, endpoint, *flags, status=0):
    """Gives the JSON report."""
    result = run(*arguments(name, endpoint, "--json", *flags))
    assert result.returncode == status, result.stdout + result.stderr
    return json.loads(result.stdout)


@contextlib.contextmanager
def hammering(endpoint, *flags):
    command = [DSPARKD, *map(str, arguments("hammer", endpoint, "--json", "--expect", "hash", *flags))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def buggy_worker(bug):
    with subprocess.Popen([BUILD / "buggy_worker", bug], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield f"o1tcp://127.0.0.1:{int(process.stdout.readline())}"


def steps_of(worker):
    return tool("probe", worker.endpoint(), "--count", 1, "--hello")["stats"]["steps"]


@pytest.fixture(scope="module")
def worker():
    with Worker("--drafter", "hash", "--rdma", "off") as started:
        yield started


@pytest.mark.parametrize("name", TOOLS)
def test_a_tool_says_why_it_cannot_connect(name):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        patience = ["--timeout-ms", 2000] if name == "hammer" else []
        report = tool(name, f"tcp://127.0.0.1:{closed.getsockname()[1]}", *patience, status=1)
    assert "Connection refused" in report["error"]


@pytest.mark.parametrize("name", TOOLS)
def test_a_tool_says_why_it_is_refused(worker, name):
    flags = {"probe": ["--hello", "--count", 1], "bench": ["--shapes", "1x1"], "hammer": []}[name]
    result = run(*arguments(name, worker.endpoint(), *flags, "--identity", "cd" * 32))
    assert (result.returncode, result.stdout) == (1, "")
    assert "identity_mismatch" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("name", "flags", "status", "complaint"),
    [
        ("probe", ["--count", 0], 2, "from 1 to"),
        ("bench", ["--shapes", "4by5"], 2, "such as 4x5"),
        ("bench", ["--shapes", "5x1"], 1, "does not fit 4 slots"),
        ("bench", ["--shapes", "1x1", "--max-model-len", 8], 1, "at least 9"),
        ("bench", ["--open-loop"], 1, "needs --cadence-ms"),
        ("bench", ["--serving", "--plot", "times.svg"], 1, "are for shapes"),
        ("bench", ["--baseline", "/nonexistent"], 1, "No such file"),
        ("hammer", ["--skip", "nap"], 2, "prefix, burst"),
        ("hammer", ["--skip", "prefix,burst,cut,oversubscribe,idle,rollback"], 1, "skip fewer (see --skip)"),
        ("hammer", ["--rounds", 0], 2, "from 1 to"),
        ("hammer", ["--max-model-len", 7], 1, "at least the window"),
    ],
)
def test_bad_flags_name_the_fix(worker, name, flags, status, complaint):
    result = run(*arguments(name, worker.endpoint(), *flags))
    assert result.returncode == status
    assert complaint in result.stderr


@pytest.mark.parametrize(("scheme", "session_id"), [("tcp", 1), ("o1tcp", 2)])
def test_probe_leaves_an_engine_its_session(worker, scheme, session_id):
    with worker.session(scheme, session_id=session_id) as engine:
        report = tool("probe", worker.endpoint(scheme), "--count", 7)
        assert wire.frame_status(engine.call(wire.STATS)) == wire.OK
    assert report["pings"] == 7
    assert 0 < report["ping_us"]["p50"] <= report["ping_us"]["max"]


def test_probe_with_hello_drafts_and_prints_stats(worker):
    report = tool("probe", worker.endpoint(), "--count", 1, "--hello")
    assert len(report["draft"]["ids"]) == SMALL.num_spec
    text = run(*arguments("probe", worker.endpoint(), "--count", 1, "--hello")).stdout
    assert f"drafted {report['draft']['ids']}" in text
    assert f'"steps": {report["stats"]["steps"] + 1}' in text
    assert "needs a session" in run("probe", "--help").stdout


def test_bench_splits_each_round_into_the_workers_time_and_the_rest():
    with Worker("--drafter", "null", "--inject", "delay=3") as slow:
        ping, *steps = tool("bench", slow.endpoint(), "--rounds", 5, "--warmup", 0)["shapes"]
    assert [shape["shape"] for shape in [ping, *steps]] == ["ping", "1x1", "1x6", "4x5", "1x8", "4x8"]
    assert ping["worker_us"] is None
    assert steps[-1]["bytes"] == 32 * SMALL.row_bytes
    for shape in steps:
        total = shape["total_us"]
        assert 3000 <= shape["worker_us"]["p50"] < total["p50"] <= total["p99"] == total["p99.9"] == total["max"]
        assert 0 < shape["rest_us"]["max"] <= total["max"] - 3000
        assert sum(bin["count"] for bin in shape["histogram"]) == shape["rounds"] == 5
        assert shape["histogram"][-1]["below_us"] / 1.5 <= total["max"] < shape["histogram"][-1]["below_us"]


def test_bench_keeps_a_cadence_and_starts_over_at_the_position_limit(worker):
    before, began = steps_of(worker), time.monotonic()
    flags = ["--shapes", "1x4", "--rounds", 6, "--warmup", 0, "--cadence-ms", 50, "--max-model-len", 16, "--sampled"]
    tool("bench", worker.endpoint(), *flags)
    assert time.monotonic() - began >= 0.3
    prefills, probes = 3, 1
    assert steps_of(worker) - before == 6 + prefills + probes


def test_bench_draws_a_histogram_and_shows_progress_on_a_terminal(worker):
    ours, theirs = pty.openpty()
    command = [DSPARKD, *map(str, arguments("bench", worker.endpoint(), "--shapes", "2x2", "--rounds", 3))]
    text = subprocess.run(command, stdout=subprocess.PIPE, stderr=theirs, text=True, check=True).stdout
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while more := terminal.read(4096):
            shown += more
    assert b"2x2: round 1 of 3" in shown
    assert "p99.9" in text
    assert "#" * 40 in text


@contextlib.contextmanager
def relay(worker, dropped):
    """Gives a port that leads to the worker, but closes the connections whose numbers are in `dropped`."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            if next(numbers) in dropped:
                return
            with socket.create_connection(("127.0.0.1", worker.port)) as far, contextlib.suppress(ConnectionError):
                other = {self.request: far, far: self.request}
                while piece := (source := select.select(other, [], [])[0][0]).recv(1 << 16):
                    other[source].sendall(piece)

    numbers = itertools.count()
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def test_bench_stays_on_the_transport_that_it_names(worker):
    """It connects once for the spec and once for each shape. A bare endpoint tries shm:// first."""
    with relay(worker, dropped={0}) as port:
        report = tool("bench", f"127.0.0.1:{port}", "--shapes=1x1", "--rounds=2")
    assert report["endpoint"].startswith(f"o1tcp://127.0.0.1:{port} (shm://")
    with relay(worker, dropped={1}) as port:
        assert "shm://" in tool("bench", f"127.0.0.1:{port}", "--shapes=ping", status=1)["error"]


def test_bench_keeps_the_shapes_that_finished():
    with Worker("--drafter", "null", "--inject", "entry=internal") as failing:
        report = tool("bench", failing.endpoint(), "--shapes", "ping,1x1,1x2", "--rounds", 3, status=1)
    assert [shape["shape"] for shape in report["shapes"]] == ["ping"]
    assert report["error"].startswith("at the shape 1x1: a round ended in worker_error")


def test_bench_gives_no_figures_for_rounds_that_failed():
    with Worker("--drafter", "null", "--inject", "entry=internal") as failing:
        assert "worker_error" in tool("bench", failing.endpoint(), "--shapes", "1x1", status=1)["error"]


@pytest.mark.parametrize(("prefix", "mode"), [("tcp://", []), ("o1tcp://", ["--sampled"]), ("", [])])
def test_hammer_passes_a_sound_worker(worker, prefix, mode):
    report = tool("hammer", f"{prefix}127.0.0.1:{worker.port}", *ONE_CYCLE, "--expect", "hash", *mode)
    assert (report["verdict"], report["rounds_checked"], report["outages"]) == ("clean", 6, 0)
    assert report["drafts_hashed"] == report["drafts"] > 100


@pytest.mark.parametrize("limits", [["--max-slots", 1, "--max-model-len", 8], ["--max-rows", 8]])
def test_hammer_fits_tight_limits(limits):
    with Worker("--drafter", "hash", *limits) as tight:
        assert tool("hammer", tight.endpoint(), *ONE_CYCLE, "--expect", "hash", *limits)["outages"] == 0


def test_hammer_runs_for_a_duration(worker):
    began = time.monotonic()
    report = tool("hammer", worker.endpoint(), "--seconds", 0.3, "--skip", "idle")
    assert time.monotonic() - began >= 0.3
    assert report["rounds_checked"] > 0
    assert report["drafts_hashed"] == 0


def test_hammer_finds_a_window_bug_and_the_seed_replays_it():
    flags = [*ONE_CYCLE, "--expect", "hash", "--seed", 5]
    with buggy_worker("keeps-rolled-back-rows") as endpoint:
        report = tool("hammer", endpoint, *flags, status=42)
        again = run(*arguments("hammer", endpoint, *flags))
        tool("hammer", endpoint, *flags, "--skip", "rollback")
    assert (report["verdict"], report["stage"], report["rounds_checked"]) == ("corrupt", "round 6 (rollback)", 5)
    assert any("resume at" in action for action in report["actions"])
    assert again.returncode == 42
    assert "\n  ".join(report["actions"]) + "\nIn round 6 (rollback) of seed 5: slot" in again.stdout


def test_hammers_canary_finds_lasting_damage_without_the_hash():
    with buggy_worker("stops-storing-after-a-rollback") as endpoint:
        assert "the canary gave" in tool("hammer", endpoint, *ONE_CYCLE, status=42)["error"]


def test_hammer_tells_a_bad_baseline_apart():
    with buggy_worker("stores-nothing-in-slot-3") as endpoint:
        assert "in slot 3" in tool("hammer", endpoint, status=43)["error"]
    with Worker("--drafter", "null") as null:
        assert tool("hammer", null.endpoint(), "--expect", "hash", status=43)["verdict"] == "bad_baseline"


@pytest.mark.parametrize("fault", ["drop", "status=internal", "entry=stale_generation", "entry=partial_window"])
def test_hammer_rides_out_a_passing_fault(fault):
    with Worker("--drafter", "hash", "--inject", f"{fault}:once") as shaky:
        report = tool("hammer", shaky.endpoint(), "--rounds", 1)
    assert (report["verdict"], report["outages"]) == ("clean", 1)


def test_hammer_does_not_pass_a_worker_that_fails_every_entry():
    with Worker("--drafter", "hash", "--inject", "entry=internal") as failing:
        report = tool("hammer", failing.endpoint(), "--timeout-ms", 2000, status=1)
    assert (report["verdict"], report["rounds_checked"]) == ("worker_lost", 0)


def kill_in_mid_run(worker):
    """After the connections for the spec and the session, only the cut makes one, in the middle of a round."""
    worker.wait_for_log(r" connected", count=3)
    worker.kill()


def test_hammer_rides_out_a_restart():
    """With no idle gap, in which the client would reconnect before any round had failed."""
    only_cuts = ["--skip", "prefix,burst,oversubscribe,idle,rollback", "--seconds", 3]
    with Worker("--drafter", "hash") as first, hammering(first.endpoint("o1tcp"), *only_cuts) as hammer:
        kill_in_mid_run(first)
        with Worker("--drafter", "hash", port=first.port):
            report = json.loads(hammer.communicate(timeout=PATIENCE_S)[0])
    assert (hammer.returncode, report["verdict"], report["outages"]) == (0, "clean", 1)


def test_hammer_does_not_pass_a_worker_that_went_away():
    flags = ["--seconds", PATIENCE_S, "--skip", "idle", "--timeout-ms", 2000]
    with Worker("--drafter", "hash") as doomed, hammering(doomed.endpoint("o1tcp"), *flags) as hammer:
        kill_in_mid_run(doomed)
        report = json.loads(hammer.communicate(timeout=PATIENCE_S)[0])
    assert (hammer.returncode, report["verdict"]) == (1, "worker_lost")
    assert report["rounds_checked"] >= 2
    assert "refused" in report["error"]


def test_of_a_names_addresses_the_one_that_answered_gives_the_error(tmp_path):
    (tmp_path / "hosts").write_text("127.0.0.1 worker\n2001:db8::1 worker\n")
    script = 'mount --bind "$0" /etc/hosts && ip link set lo up && exec "$@"'
    alone = [*needs.mount_namespace(), "--net", "sh", "-c", script, tmp_path / "hosts"]
    done = subprocess.run([*alone, DSPARKD, "probe", "tcp://worker:1"], capture_output=True, text=True, check=False)
    assert "Connection refused (is the worker running there?) at 127.0.0.1:1" in done.stderr
    assert "unreachable" not in done.stderr
