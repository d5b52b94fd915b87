import json
import resource
import signal
import subprocess
from contextlib import closing

import pytest
from support import wire
from support.wire import Entry
from support.worker import DSPARKD, SMALL, Worker, run


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--frobnicate", "--frobnicate"),
        ("--window many", "--window: 'many' is not valid: give a number"),
        ("--window -1", "give a number"),
        ("--window", "--window"),
        ("--taps 1,x", "such as 37,38,39"),
        ("--identity abc", "64 hex digits"),
        ("--rdma maybe", "auto|off|require"),
        ("--traffic-class 256", "0 to 255"),
        ("--spin-ms nan", "give a number"),
        ("--log-level loud", "debug, info"),
        ("--inject status=ok", "stale_seq"),
        ("--inject entry=internal@256", "0 to 255"),
        ("--inject drop:twice", "drop[:once]"),
    ],
)
def test_bad_usage_is_one_line_and_status_2(flags, cause):
    done = run("serve", *flags.split())
    [line] = done.stderr.splitlines()
    assert cause in line
    assert "--help" in line
    assert done.returncode == 2


def refusal(*flags):
    done = run("serve", "--listen", "127.0.0.1:0", "--log-level", "error", *flags)
    error = json.loads(done.stdout)["error"]
    assert (done.returncode, error["kind"], done.stderr) == (1, "config", f"dsparkd: {error['message']}\n")
    return error["message"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--max-rows 0", "at least 1"),
        ("--max-slots 257", "from 1 to 256"),
        ("--max-rows 100000", "lower max_rows (see --max-rows)"),
        ("--vocab-size 1000", "--noise-token"),
        ("--max-model-len 0", "--max-model-len"),
        ("--max-connections 1", "give 2 to"),
        ("--cpu 100000", "--cpu"),
        ("--name " + "n" * 41, "shorten"),
        ("--listen 0.0.0.0:0", "--allow"),
        ("--listen [::]:0", "--allow"),
        ("--check --listen 192.0.2.1:0", "(see --key-file, --allow)"),
        ("--check --listen [2001:db8::1]:0", "(see --key-file, --allow)"),
        ("--check --metrics 0.0.0.0:0", "--metrics-allow"),
        ("--check --metrics 192.0.2.1:0 --allow 192.0.2.2", "--metrics-allow"),
        ("--max-engines 4 --max-connections 4", "leave no room"),
        ("--listen 127.0.0.1", "HOST:PORT"),
        ("--listen 127.0.0.1:65536", "HOST:PORT"),
        ("--allow 127.0.0.1/33", "--allow"),
        ("--drafter dspark:/nowhere --listen 0.0.0.0:0", "--allow"),
        ("--drafter dspark:/nowhere --cpu 100000", "--cpu"),
        ("--drafter gpt", "hash, null"),
        ("--drafter dspark:", "dspark:DIR"),
        ("--device cuda", "is for --drafter torch"),
        ("--no-rdma --rdma require", "contradicts"),
        ("--listen 127.0.0.1:0 --rdma require", "RDMA"),
    ],
)
def test_bad_configuration_is_one_line_and_status_1(flags, cause):
    assert cause in refusal(*flags.split())


@pytest.mark.parametrize("guard", ["--allow=127.0.0.1", "--key-file=key"])
def test_off_loopback_a_key_or_a_list_of_networks_will_do(guard, tmp_path):
    (tmp_path / "key").write_text("3" * 64)
    flags = ["--listen=0.0.0.0:0", guard, "--metrics=0.0.0.0:0", "--metrics-allow=127.0.0.1"]
    assert json.loads(run("serve", "--check", *flags, cwd=tmp_path).stdout) == {"valid": True}


def test_a_port_in_use_is_named():
    with Worker() as worker:
        assert f"{worker.port}: Address already in use; stop" in refusal("--listen", f"127.0.0.1:{worker.port}")


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_it_with_0_and_sighup_does_not(stop):
    with Worker() as worker, worker.session() as session:
        worker.process.send_signal(signal.SIGHUP)
        worker.wait_for_log("SIGHUP")
        assert session.stats()["worker"] == "dsparkd"
        worker.process.send_signal(stop)
        assert worker.wait() == 0


def test_the_defaults_are_those_of_the_deployed_client():
    with Worker("--identity", "AB" * 32, "--name", "spare", geometry=None) as worker:
        with wire.Session(worker.connect(), wire.Geometry()) as session:
            reply = session.hello()
        assert wire.frame_status(reply) == wire.OK
        assert reply[120:].rstrip(b"\0") == b"spare"
        assert worker.ready["spec"]["max_model_len"] == 1 << 20


def test_pli_labs_spellings():
    flags = "--ofl 127.0.0.1:0 --tcp-stub 127.0.0.2:0 --no-rdma --ofl-dir /nowhere --delay-ms 20"
    with Worker(*flags.split()) as worker, worker.session() as session:
        assert len(worker.ready["endpoints"]) == 9
        session.step([Entry(0, 1, 0, 1, 1)])
        assert session.stats()["worker_us_p50"] >= 19_000
    assert "TCP only" not in worker.log


def test_without_a_device_one_line_says_why_and_tcp_serves():
    with Worker() as worker, closing(worker.connect()) as link:
        assert wire.frame_status(link.call(wire.frame(wire.PING, 1, 0))) == wire.OK
    assert worker.log.count("serving TCP only") == 1


@pytest.mark.release_only
def test_failing_to_lock_memory_is_one_warning():
    # Root ignores the limit unless it gives up the capability.
    can_drop = (
        subprocess.run(["setpriv", "--bounding-set=-ipc_lock", DSPARKD, "--version"], check=False).returncode == 0
    )
    prefix = ["setpriv", "--bounding-set=-ipc_lock"] if can_drop else []
    limit = lambda: resource.setrlimit(resource.RLIMIT_MEMLOCK, (1 << 16, 1 << 16))  # noqa: E731
    with Worker("--drafter=hash", "--rdma", "off", prefix=prefix, preexec_fn=limit) as worker, worker.session():
        pass
    [warning] = [line for line in worker.log.splitlines() if "warning" in line]
    assert "LimitMEMLOCK" in warning


def test_rows_and_tokens_are_never_logged():
    with Worker("--log-level", "debug") as worker, worker.session() as session:
        rows = b"private!" * (SMALL.row_bytes // 8)
        assert session.step([Entry(0, 1, 0, 1, 1, anchor_token=987654321)], rows)[0].status == wire.BAD_ENTRY
        assert wire.frame_status(session.call(wire.STEP, rows)) != wire.OK
    assert "began" in worker.log
    assert not any(secret in worker.log for secret in ("private!", b"private!".hex(), "987654321"))
