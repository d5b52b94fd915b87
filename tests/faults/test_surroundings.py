"""Trouble around the worker: its log, its disk, and being stopped and started."""

import fcntl
import json
import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest
from support import needs, wire
from support.monitor import METRICS, get, scrape
from support.streams import SCHEMES, TCP_IOS, Engine, dial, framed
from support.worker import Worker, eventually


def serve_while_logging(worker):
    for session_id in range(1, 30):
        with Engine.on(worker, SCHEMES[session_id % 2], session_id) as engine:
            engine.decode(3)


@pytest.mark.parametrize("state", ["closed", "full"])
def test_a_log_pipe_that_nobody_reads_stops_neither_serving_nor_stopping(state):
    read_end, write_end = os.pipe()
    with open(read_end, "rb") as reader, open(write_end, "wb", buffering=0) as writer:
        if state == "closed":
            reader.close()
        else:
            writer.write(bytes(fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)))
        with Worker(stderr=writer) as worker:
            serve_while_logging(worker)


def test_with_no_standard_error_the_log_does_not_go_to_whatever_is_opened_next():
    with Worker(prefix=["sh", "-c", 'exec "$@" <&- 2>&-', "sh"]) as worker:
        serve_while_logging(worker)
        assert [os.readlink(f"/proc/{worker.process.pid}/fd/{fd}") for fd in (0, 2)] == ["/dev/null"] * 2


def fill(path):
    with suppress(OSError), path.open("wb", buffering=0) as file:
        for _ in range(100):
            file.write(bytes(4096))


def on_a_small_disk(folder, full):
    """A command prefix that mounts 16 KiB there, in a namespace."""
    filling = 'head -c 16384 /dev/zero >"$0/filler" && ' if full else ""
    script = f'mount -t tmpfs -o size=16k tmpfs "$0" && {filling}exec "$@"'
    return [*needs.mount_namespace(), "sh", "-c", script, folder]


def test_a_full_disk_costs_only_the_updates_of_the_status_file(tmp_path):
    flags = ("--status-file", tmp_path / "status")
    with (
        Worker(*flags, prefix=on_a_small_disk(tmp_path, full=False)) as running,
        Worker(*flags, prefix=on_a_small_disk(tmp_path, full=True)) as starting,
    ):
        disk, full_disk = (Path(f"/proc/{worker.process.pid}/root{tmp_path}") for worker in (running, starting))
        fill(disk / "filler")
        starting.wait_for_log("cannot update .*status: No space left")
        (full_disk / "filler").unlink()

        running.wait_for_log("cannot update .*status: No space left")
        serve_while_logging(running)
        assert json.loads((disk / "status").read_text())["pid"] == running.process.pid
        eventually(lambda: sorted(os.listdir(disk)) == ["filler", "status"])

        starting.wait_for_log("status is updated again")
        assert json.loads((full_disk / "status").read_text())["pid"] == starting.process.pid


@pytest.mark.parametrize("tcp_io", TCP_IOS)
def test_sigterm_lets_the_step_in_progress_finish_and_waits_for_no_half_frame(tcp_io):
    with (
        Worker(*METRICS, "--tcp-io", tcp_io, "--inject", "delay=600000") as worker,
        Engine.on(worker) as engine,
        dial(worker.port) as stuck,
        dial(worker.ready["metrics_port"]),
    ):
        stuck.sendall(framed("tcp", wire.frame(wire.PING, 1, 1, bytes(100)))[:50])
        worker.wait_for_log("tcp://.* connected", count=2)
        message, ids = engine.next_round()
        engine.link.sock.sendall(framed("tcp", message))
        eventually(lambda: scrape(worker.ready["metrics_port"])["dsparkd_steps_total"] == 1)
        worker.process.terminate()
        assert wire.drafts(engine.link.read(int.from_bytes(engine.link.read(4), "little")))[0].ids == ids
        assert worker.wait() == 0


@pytest.mark.parametrize("tcp_io", TCP_IOS)
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_restart_gets_its_ports_back_at_once(stop, tcp_io):
    port = http_port = 0
    for _ in range(3):
        flags = ("--tcp-io", tcp_io, "--metrics", f"127.0.0.1:{http_port}")
        with Worker(*flags, port=port) as worker, Engine.on(worker) as engine:
            port, http_port = worker.port, worker.ready["metrics_port"]
            engine.decode(3)
            assert get(http_port, "/readyz")[0] == 200
            # The worker closes first, so its side of each connection lingers on the port.
            worker.process.send_signal(stop)
            assert worker.wait() == (0 if stop == signal.SIGTERM else -stop)
