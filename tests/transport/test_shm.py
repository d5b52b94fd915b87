"""What is particular to shm://: who gets it, what it costs, and what a peer can do to its memory."""

import fcntl
import json
import os
import random
import signal
import socket
import struct
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress

import pytest
from support import needs, process, wire
from support.wire import Entry
from support.worker import DSPARKD, PATIENCE_S, SMALL, Worker, eventually, run

PING = wire.frame(wire.PING, 1, 0)
F_SEAL_FUTURE_WRITE = 0x10


def probed_endpoint(*arguments, prefix=()):
    command = [*prefix, DSPARKD, "probe", "--json", "--count=3", *map(str, arguments)]
    report = json.loads(subprocess.run(command, capture_output=True, timeout=PATIENCE_S, check=False).stdout)
    return report.get("endpoint") or report["error"]


def test_a_bare_endpoint_takes_it_unless_it_chooses_an_address():
    with Worker() as worker:
        bare = f"127.0.0.1:{worker.port}"
        assert probed_endpoint(bare) == worker.endpoint("shm")
        assert probed_endpoint(f"{bare}?bind=127.0.0.1").startswith("o1tcp://")


def test_it_needs_only_the_network_namespace_in_common():
    apart = [
        *needs.mount_namespace(),
        "--ipc",
        "--pid",
        "--fork",
        "sh",
        "-c",
        'mount -t tmpfs none /dev/shm && "$@"',
        "-",
    ]
    with Worker() as worker:
        assert probed_endpoint(f"127.0.0.1:{worker.port}", prefix=apart) == worker.endpoint("shm")


def test_allow_and_the_key_apply(tmp_path):
    key = tmp_path / "key"
    key.write_text("5" * 64)
    key.chmod(0o600)
    with Worker("--key-file", key, "--allow", "127.0.0.1") as worker:
        endpoint = worker.endpoint("shm")
        assert probed_endpoint(endpoint, "--key-file", key) == endpoint
        assert run("probe", endpoint).returncode == 1
        assert run("probe", f"{endpoint}?bind=127.0.0.4", "--key-file", key).returncode == 1
        worker.wait_for_log(r"refused 127\.0\.0\.4")


def invite(worker, socket_name):
    """Gives the text of the answer."""
    hello = wire.OFL_HELLO.pack(0x101, 4096, 4096, 1, 0, 0, b"", 0, 0, b"dspark-v1", socket_name)
    with closing(worker.connect()) as link:
        link.sock.sendall(wire.OFL_HEADER.pack(b"OFL1", 1, 1, 0, 0, 0, 0, 0, len(hello), 0, 0, 0, 0, 0) + hello)
        return wire.OFL_HELLO.unpack(link.read(304)[64:])[10]


def test_a_peer_whose_unix_socket_is_elsewhere_is_told_why():
    with Worker() as worker:
        assert b"one network namespace" in invite(worker, b"nobody has this name")


def leave_memory_unread(worker, stack):
    """Gives how many hellos it took to be refused."""
    for count in range(200):
        name = os.urandom(16)
        stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)).bind("\0dsparkd-" + name.hex())
        if b"do not take it" in invite(worker, name):
            return count
    raise AssertionError("there is no bound")


def test_a_user_who_never_takes_the_memory_shuts_out_nobody_else():
    with Worker(prefix=["prlimit", "--nofile=512"]) as worker, ExitStack() as unread:
        idle_descriptors = process.descriptors(worker.process.pid)
        for user, share in ((65534, 64), (65533, 32)):
            with needs.acting_as(user):
                assert leave_memory_unread(worker, unread) == share
            assert probed_endpoint(f"127.0.0.1:{worker.port}") == worker.endpoint("shm")
        unread.close()
        with needs.acting_as(65534), closing(worker.connect("shm")) as link:
            assert link.call(PING) == PING
        eventually(lambda: process.descriptors(worker.process.pid) == idle_descriptors)


def test_memory_that_was_never_used_keeps_no_page():
    with Worker() as worker, closing(worker.connect("shm")) as link:
        link.sock.close()
        eventually(lambda: os.fstat(link.memory_fd).st_blocks == 0)


def test_a_peer_cannot_hand_the_worker_descriptors():
    with Worker() as worker, closing(worker.connect("shm")) as link:
        for bell in (link.request_bell, link.reply_bell):
            with pytest.raises(BrokenPipeError):
                socket.send_fds(bell, [b"!"], [link.memory_fd])
        assert link.call(PING) == PING


def test_a_peer_that_keeps_the_memory_does_not_keep_its_pages():
    with Worker() as worker, closing(worker.connect("shm")) as link:
        with pytest.raises(PermissionError):
            fcntl.fcntl(link.memory_fd, fcntl.F_ADD_SEALS, F_SEAL_FUTURE_WRITE)
        assert link.call(PING) == PING
        assert 512 * os.fstat(link.memory_fd).st_blocks > 1 << 20
        link.sock.close()
        eventually(lambda: 512 * os.fstat(link.memory_fd).st_blocks < 256 << 10)


SPINNING_ENGINE = """
import os, sys, numpy, dsparkd
with dsparkd.Client(sys.argv[1], spin_ms=1000, deadline_ms=60_000) as client:
    client.wait_ready(60)
    client.admit(0)
    client.append(0, 0, numpy.zeros((1, client.spec.geometry.row_bytes), "uint8"))
    os.getppid()
    assert all(client.draft([dsparkd.Ask(0, 1)])[0].outcome == "drafted" for _ in range(int(sys.argv[2])))
    os.getppid()
"""


@pytest.mark.release_only
def test_no_system_call_while_both_ends_spin(tmp_path):
    """Both poll for far longer than a busy machine keeps the other waiting."""
    rounds, served, asked = 3000, tmp_path / "worker", tmp_path / "client"
    with Worker("--drafter=null", "--spin-ms=1000", prefix=["strace", "-f", "-o", served]) as worker:
        engine = [sys.executable, "-c", SPINNING_ENGINE, worker.endpoint("shm"), str(rounds)]
        subprocess.run(["strace", "-o", asked, *engine], timeout=5 * PATIENCE_S, check=True)
        os.kill(int(served.read_text().split()[0]), signal.SIGTERM)
        assert worker.wait() == 0
    # Starting takes some, and so do the worker's other threads.
    assert 100 < len(served.read_text().splitlines()) < rounds
    assert len(asked.read_text().split("getppid")[-2].splitlines()) < 30


def test_an_idle_connection_keeps_no_core_busy_and_still_wakes_the_worker():
    with Worker() as worker, closing(worker.connect("shm")) as link:
        data_thread = process.thread(worker.process.pid, "dspark-data")
        for _ in range(3):
            assert link.call(PING) == PING
            eventually(lambda: (data_thread / "stat").read_text().rpartition(")")[2].split()[0] == "S")
        before = process.status_field(data_thread, "voluntary_ctxt_switches")
        time.sleep(0.2)
        assert process.status_field(data_thread, "voluntary_ctxt_switches") <= before + 1


def test_the_memory_cannot_shrink_and_is_never_anothers():
    row = b"a row of theirs".ljust(SMALL.row_bytes, b"!")
    with Worker() as worker, worker.session("shm") as session:
        session.step([Entry(0, 1, 0, 1, 1)], row)
        assert session.link.memory.find(row) > 0
        with pytest.raises(PermissionError):
            os.ftruncate(session.link.memory_fd, 0)
        with closing(worker.connect("shm")) as beside:
            assert beside.memory.find(row) < 0
        session.link.close()
        with closing(worker.connect("shm")) as successor:
            assert successor.call(PING) == PING
            assert successor.memory.find(row) < 0


def test_rows_that_are_rewritten_in_mid_step_do_not_reach_the_drafter():
    rows = wire.filler("rows", 2 * SMALL.row_bytes)
    with Worker("--inject", "delay=200") as worker, worker.session("shm") as session:
        link, message = session.link, session.step_message([Entry(0, 1, 0, 2, 2)], rows)
        link.send(struct.pack("<I", len(message)) + message)
        eventually(lambda: link.words[link.REQUESTS[1] // 8] == link.written)
        link.memory[4096:8192] = bytes(4096)
        [draft] = wire.drafts(link.read(struct.unpack("<I", link.read(4))[0]))
    window = [(0, rows[: SMALL.row_bytes]), (1, rows[SMALL.row_bytes :])]
    assert list(draft.ids) == wire.hash_drafts(window, 7, 2, SMALL.num_spec, SMALL.vocab_size)[0]


def test_whoever_has_the_memory_but_not_the_grant_is_not_served():
    with Worker() as worker, closing(worker.connect("shm")) as link:
        link.memory[512:528] = bytes(16)
        with pytest.raises(ConnectionError):
            link.call(PING)
        worker.wait_for_log("another process than the one that asked")


def test_a_peer_that_scribbles_or_dies_harms_only_itself():
    chance = random.Random(5)
    with Worker() as worker, worker.session("shm") as session:
        idle_descriptors = process.descriptors(worker.process.pid)
        for position in range(60):
            with closing(worker.connect("shm")) as link:
                assert link.call(PING) == PING
                link.memory[4096 : 4096 + 256] = chance.randbytes(256)
                for cursor in chance.sample(range(0, 512, 64), 3):
                    link.words[cursor // 8] = chance.choice([0, 35, 37, 200, 1 << 20, 1 << 21, 2**64 - 1])
                with suppress(OSError):
                    link.sock.sendall(b"!") if position % 2 else link.reply_bell.shutdown(socket.SHUT_RDWR)
                assert session.step([Entry(0, 1, position, 1, position + 1)])[0].status == wire.OK
        worker.wait_for_log("broke the rules of the shared memory|the peer closed it")
        eventually(lambda: process.descriptors(worker.process.pid) <= idle_descriptors)
