"""What the worker and the client do to the machine: system calls, locked memory, forks and what is left over."""

import json
import os
import random
import re
import resource
import signal
import socket
import struct
import subprocess
import time
from collections import Counter
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest
from support import wire
from support.rdma import DEVICE, GEOMETRY, GID_INDEX, HOST, PING, SCHEMES, Engine, schemes_of, start_worker
from support.worker import BUILD, DSPARKD, PATIENCE_S, ROOT, eventually, listen_flags

CYCLES = 200 if os.environ.get("DSPARK_SOAK") == "1" else 9
PEERS = {"o1rdma": BUILD / "ofl_rdma_peer", "rdma": BUILD / "cm_rdma_peer"}
# Reading anything lets nobody reach a checkout under /root, and has no bearing on the limit.
AS_NOBODY_WITH_8_MIB = [
    *["prlimit", f"--memlock={8 << 20}"],
    *["setpriv", "--reuid=nobody", "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"],
]


@pytest.fixture(scope="module")
def worker():
    with start_worker() as shared:
        yield shared


@contextmanager
def system_calls(thread_id, log):
    """Counts them by name, and by what the descriptor is if there is one."""
    counts = Counter()
    with subprocess.Popen(["strace", "-y", "-o", log, "-p", str(thread_id)], stderr=subprocess.PIPE) as strace:
        try:
            assert b"attached" in strace.stderr.readline()
            yield counts
        finally:
            strace.terminate()
    counts.update(" ".join(call).strip() for call in re.findall(r"^(\w+)\((?:\d+<([/a-z]+))?", log.read_text(), re.M))
    # If the emulator's clock has been judged unstable, the kernel stops offering it without a system call.
    if Path("/sys/devices/system/clocksource/clocksource0/current_clocksource").read_text() != "tsc\n":
        del counts["clock_gettime"]


def test_spinning_makes_no_system_call_of_ours(tmp_path):
    """Soft-RoCE's doorbell is a write to the device, where a card's is a store to memory."""
    rounds, doorbell = 10, "write /dev/infiniband/uverbs"
    with start_worker("--spin-ms", 1000 * PATIENCE_S) as worker:
        threads = Path(f"/proc/{worker.process.pid}/task").iterdir()
        [data_thread] = [thread.name for thread in threads if (thread / "comm").read_text() == "dspark-data\n"]
        for scheme in SCHEMES:
            with Engine(worker.endpoint(scheme), spin_ms=1000 * PATIENCE_S) as engine:
                engine.wait_for_drafts()
                with (
                    system_calls(data_thread, tmp_path / "worker") as served,
                    system_calls(engine.process.pid, tmp_path / "engine") as client,
                ):
                    engine.draft(rounds)
            assert served == {doorbell: rounds}
            assert {call: count for call, count in client.items() if not call.endswith("pipe")} == {doorbell: rounds}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_request_sent_the_instant_after_the_handshake_finds_a_receive(worker, scheme):
    not_ready = Path(f"/sys/class/infiniband/{DEVICE}/ports/1/hw_counters/send_rnr_err")
    before, pings = not_ready.read_text(), (struct.pack("<I", len(PING)) + PING) * 20
    for _ in range(2):
        peer = [PEERS[scheme], HOST, str(worker.port)]
        assert subprocess.run(peer, input=pings, capture_output=True, timeout=PATIENCE_S, check=True).stdout == pings
    assert not_ready.read_text() == before


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_client_that_forks_keeps_its_registered_memory(worker, scheme):
    with Engine(worker.endpoint(scheme)) as engine:
        engine.wait_for_drafts()
        for _ in range(2):
            assert int(engine.ask("fork")) > 0
            engine.draft(3, rows=GEOMETRY.window)


def test_running_out_of_descriptors_is_not_taken_for_a_removed_device(worker):
    pid, beyond_a_survey_s = worker.process.pid, 1.5
    with Engine(worker.endpoint("rdma")) as engine:
        engine.wait_for_drafts()
        first_free = min(set(range(256)) - set(map(int, os.listdir(f"/proc/{pid}/fd"))))
        soft, hard = resource.prlimit(pid, resource.RLIMIT_NOFILE)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (first_free, hard))
        try:
            end = time.monotonic() + beyond_a_survey_s
            while time.monotonic() < end:
                engine.draft()
        finally:
            resource.prlimit(pid, resource.RLIMIT_NOFILE, (soft, hard))
        engine.draft()


def test_a_worker_that_forks_keeps_its_registered_memory():
    with start_worker(env={**os.environ, "LD_PRELOAD": str(BUILD / "libfork_on_signal.so")}) as worker:
        for forks, scheme in enumerate(SCHEMES, 1):
            # The echo's reply is too long to go inline, so the device reads it from the registered buffer.
            echo = wire.connect(worker.endpoint("o1rdma"), fault="echo")
            with Engine(worker.endpoint(scheme)) as engine:
                engine.wait_for_drafts()
                worker.process.send_signal(signal.SIGUSR1)
                worker.wait_for_log("forked", forks)
                engine.draft(3, rows=GEOMETRY.window)
                assert echo.call(wire.filler(scheme, 9000)) == wire.filler(scheme, 9000)
                echo.close()


def test_a_low_memlock_limit_is_explained():
    advice = r"\.\d MiB must be locked in memory and the limit is 8.0 MiB.*LimitMEMLOCK=.*--ulimit memlock="
    serve = [DSPARKD, "serve", f"--listen={HOST}:0", f"--allow={HOST}", "--max-connections=2", "--rdma=require"]
    done = subprocess.run([*AS_NOBODY_WITH_8_MIB, *serve], capture_output=True, timeout=PATIENCE_S, check=False)
    assert done.returncode == 1
    assert re.search(
        f"cannot register memory with {DEVICE}.* 6[0-9]{advice}", json.loads(done.stdout)["error"]["message"]
    )

    with start_worker(prefix=AS_NOBODY_WITH_8_MIB) as worker:
        assert schemes_of(worker) == ["tcp", "o1tcp"]
        worker.wait_for_log(f"serving TCP only.* 33{advice}")


def test_a_bare_endpoint_takes_the_best_scheme_afresh():
    with start_worker("--rdma", "off") as worker:
        assert schemes_of(worker) == ["tcp", "o1tcp"]
        engine = Engine(f"{HOST}:{worker.port}?bind={HOST}")
        assert re.fullmatch(r"o1tcp://\S+ \(rdma://\S+ rejected.*; o1rdma://.*RDMA is off.*", engine.wait_for_link())
    with engine:
        connection_manager = Path("/dev/infiniband/rdma_cm")
        hidden = connection_manager.rename("/dev/infiniband/hidden")
        try:
            worker = start_worker(port=worker.port)
        finally:
            hidden.rename(connection_manager)
        with worker:
            assert schemes_of(worker) == ["tcp", "o1tcp", "o1rdma"]
            engine.wait_for_link(r"o1rdma://\S+ \(rdma://")
            engine.draft()
        with start_worker("--allow", HOST, host="0.0.0.0", port=worker.port):
            engine.wait_for_link("rdma://")
            engine.draft()


def test_a_starting_worker_answers_on_tcp_only_once_it_listens_for_rdma():
    """Otherwise an engine that reconnects while the buffers are being registered would settle for a worse scheme."""

    def listens_for_rdma_once_connected():
        with suppress(OSError), closing(wire.StubLink(HOST, 18620)) as link:
            worker.send_signal(signal.SIGSTOP)
            listeners = subprocess.check_output(["rdma", "resource", "show", "cm_id", "state", "LISTEN"], text=True)
            worker.send_signal(signal.SIGCONT)
            # It fails if this was the worker's early check of its port.
            link.call(PING)
            return [f"{HOST}:18620" in listeners]

    with subprocess.Popen([DSPARKD, "serve", *listen_flags(HOST, 18620), "--max-connections=16"]) as worker:
        try:
            assert eventually(listens_for_rdma_once_connected) == [True]
        finally:
            worker.kill()


def held_by(worker):
    pid = worker.process.pid
    [objects] = json.loads(subprocess.check_output(["rdma", "-j", "resource", "show", DEVICE]))
    verbs = {kind: objects[kind] for kind in ("pd", "cq", "qp", "cm_id", "mr", "ctx")}
    return Counter(verbs, descriptors=len(os.listdir(f"/proc/{pid}/fd")), pinned_kib=memory_kib(pid, "VmPin"))


def memory_kib(pid, kind):
    return int(re.search(rf"{kind}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def connect_and_kill(worker, scheme, cycle):
    """Kills the peer at once, with a request under way, or at some moment while it connects."""
    if cycle % 3 == 2:
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        with subprocess.Popen([PEERS[scheme], HOST, str(worker.port)], **pipes) as peer:
            time.sleep(random.Random(cycle).uniform(0, 0.3))
            peer.kill()
        return
    link = worker.connect(scheme)
    if cycle % 3 == 1:
        assert link.call(PING) == PING
        link.send(wire.frame(wire.PING, 1, 0, bytes(200_000)))
    link.close()


def test_connecting_and_dying_leaves_nothing_over():
    with start_worker() as worker:
        # The first line of the log starts its thread, which has a descriptor.
        with socket.create_connection((HOST, worker.port)) as stranger:
            stranger.sendall(b"junk")
            assert stranger.recv(1) == b""
        before, began = held_by(worker), time.monotonic()
        for cycle in range(CYCLES):
            for scheme in SCHEMES:
                connect_and_kill(worker, scheme, cycle)
            if cycle == 2:
                warm_kib = memory_kib(worker.process.pid, "RssAnon")
        eventually(lambda: not held_by(worker) - before)
        assert memory_kib(worker.process.pid, "RssAnon") <= warm_kib + 256
    # Each of three kinds of line passes ten times in ten seconds.
    assert worker.log.count("\n") <= 3 * 10 * (1 + (time.monotonic() - began) // 10) + 5


def test_the_launcher_finds_a_real_device():
    """Seen from inside, the guest's device is one."""
    report = "echo $ROCE_ADDR $ROCE_DEV $ROCE_GID_INDEX $ROCE_NETDEV"
    command = [ROOT / "scripts" / "roce-vm", "--unless-device", "sh", "-c", report]
    assert subprocess.check_output(command, env={"PATH": "/usr/bin"}, text=True).split() == [
        HOST,
        DEVICE,
        GID_INDEX,
        "veth0",
    ]
