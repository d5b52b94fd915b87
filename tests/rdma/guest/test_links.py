"""Trouble on the wire. The engine is on the guest's first device, and the worker on a second one across a veth pair."""

import json
import os
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import pytest
from support import process, wire
from support.rdma import GEOMETRY, HOST, SCHEMES, Engine, refusal_to_start, start_worker
from support.streams import framed
from support.worker import PATIENCE_S, Worker, eventually, run

FAR_HOST, SPARE_HOST = "192.0.2.2", "192.0.2.3"
FAR_GID = "0000:0000:0000:0000:0000:ffff:c000:0202"
WORKER_CLASS, ENGINE_CLASS = 104, 72


def shell(command):
    return subprocess.run(command, shell=True, check=True, capture_output=True, text=True, timeout=PATIENCE_S).stdout


@contextmanager
def changed(change, undo):
    shell(change)
    try:
        yield
    finally:
        shell(undo)


def losing(percent):
    return changed(
        f"for end in veth0 veth1; do tc qdisc add dev $end root netem loss {percent}% || exit; done",
        "for end in veth0 veth1; do tc qdisc del dev $end root || exit; done",
    )


def link_down():
    return changed("ip link set veth1 down", "ip link set veth1 up")


def far_gid_index():
    """Waits for it, since the kernel fills the table in the background."""
    gids = Path("/sys/class/infiniband/rxe1/ports/1/gids")
    return eventually(lambda: [index for index in range(16) if (gids / str(index)).read_text().strip() == FAR_GID])[0]


def add_far_device():
    shell("rdma link add rxe1 type rxe netdev veth1")
    far_gid_index()


@pytest.fixture(scope="module")
def far_device():
    shell(f"ip addr add {FAR_HOST}/24 dev veth1")
    add_far_device()
    yield
    shell(f"rdma link delete rxe1; ip addr del {FAR_HOST}/24 dev veth1")


@pytest.fixture(scope="module")
def worker(far_device):
    with start_worker("--traffic-class", WORKER_CLASS, host=FAR_HOST) as far:
        yield far


@contextmanager
def drafting(worker, scheme, options=""):
    with Engine(f"{worker.endpoint(scheme)}?bind={HOST}{options}") as engine:
        engine.wait_for_drafts()
        yield engine


@pytest.fixture(params=SCHEMES)
def engine(request, worker):
    with drafting(worker, request.param) as connected:
        yield connected


def interrupt_a_request(worker, engine, outage):
    def delivered():
        return int(Path("/sys/class/net/veth1/statistics/rx_bytes").read_text())

    engine.ask("deadline 2000")
    before = delivered()
    worker.process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, worker.process.pid, os.WSTOPPED)
    engine.begin_round(GEOMETRY.window)
    eventually(lambda: delivered() > before + GEOMETRY.row_bytes)
    with outage():
        worker.process.send_signal(signal.SIGCONT)
        assert engine.end_round() in ("timeout", "disconnected")
    engine.wait_for_drafts()


# Soft-RoCE's connection manager never recovers from sending on an interface that is down. So the tests that take one
# down come first, while it has nothing to repeat, and for rdma:// the link fails as it would at a switch.
def test_a_port_that_is_down_is_refused_at_the_start(worker):
    with link_down():
        assert "rxe1 port 1 (down)" in refusal_to_start("--rdma", "require", host=FAR_HOST)


def test_a_wildcard_address_needs_an_active_port(far_device):
    with link_down():
        flags = ["--allow", HOST, "--rdma-device", "rxe1"]
        assert "no port of rxe1 is active" in refusal_to_start(*flags, host="0.0.0.0")
    far_gid_index()


def test_the_link_goes_down_in_the_middle_of_an_o1rdma_request(worker):
    with drafting(worker, "o1rdma") as engine:
        interrupt_a_request(worker, engine, link_down)


def test_a_link_flap_moves_the_gid(engine):
    engine.ask("deadline 2000")
    before = far_gid_index()
    # The spare address takes the first free index, unless the worker's queue pair still holds the old one.
    with changed(
        f"ip link set veth1 down && ip addr del {FAR_HOST}/24 dev veth1 && ip link set veth1 up"
        f" && ip addr add {SPARE_HOST}/32 dev veth1 && ip addr add {FAR_HOST}/24 dev veth1",
        f"ip addr del {SPARE_HOST}/32 dev veth1",
    ):
        assert far_gid_index() != before
        engine.wait_for_drafts()
        engine.draft(3)


def test_the_link_goes_dead_in_the_middle_of_an_rdma_request(worker):
    with drafting(worker, "rdma") as engine:
        interrupt_a_request(worker, engine, lambda: losing(100))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_end_sends_in_its_traffic_class(worker, scheme):
    all_protocols, udp, roce_port = socket.htons(3), 17, 4791
    classes = {HOST: set(), FAR_HOST: set()}
    with (
        drafting(worker, scheme, f"&tclass={ENGINE_CLASS}") as engine,
        socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, all_protocols) as tap,
    ):
        tap.bind(("veth1", 0))
        tap.settimeout(PATIENCE_S)
        engine.draft()
        while not all(classes.values()):
            packet = tap.recv(64)
            is_roce = packet[0] == 0x45 and packet[9] == udp and int.from_bytes(packet[22:24], "big") == roce_port
            # Queue pair 1 is the connection manager's.
            if is_roce and int.from_bytes(packet[33:36], "big") != 1:
                classes[socket.inet_ntoa(packet[12:16])].add(packet[1])
    assert classes == {HOST: {ENGINE_CLASS}, FAR_HOST: {WORKER_CLASS}}


@pytest.mark.parametrize("narrow", ["veth0", "veth1"], ids=["engine", "worker"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_one_end_has_a_smaller_mtu(worker, scheme, narrow):
    with (
        changed(f"ip link set {narrow} mtu 1500", f"ip link set {narrow} mtu 9000"),
        drafting(worker, scheme) as engine,
    ):
        engine.draft(2, rows=GEOMETRY.window)


def test_one_percent_of_packets_are_lost(engine):
    def dropped(device):
        return json.loads(shell(f"tc -j -s qdisc show dev {device}"))[0]["drops"]

    with losing(1):
        while dropped("veth0") < 3 or dropped("veth1") < 1:
            engine.draft(25, rows=GEOMETRY.window)


def test_a_bare_endpoint_falls_back_to_tcp_on_a_fabric_that_drops_roce(worker):
    """TCP between the guest's own addresses does not cross the pair."""
    with losing(100):
        done = run("probe", f"{FAR_HOST}:{worker.port}?bind={HOST}", "--timeout-ms", 10_000, "--count", 1, "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["endpoint"].startswith("o1tcp://")


def test_a_wildcard_address_registers_only_with_the_device_that_a_peer_uses(far_device):
    with start_worker("--allow", HOST, "--rdma", "require", host="0.0.0.0") as wildcard:
        pinned_kib = partial(process.status_field, f"/proc/{wildcard.process.pid}", "VmPin")
        assert pinned_kib() == 0
        with Engine(f"rdma://{FAR_HOST}:{wildcard.port}?bind={HOST}") as engine:
            engine.wait_for_drafts()
            assert 32 << 10 < pinned_kib() < 64 << 10


def test_a_bare_endpoint_falls_back_to_tcp_on_a_path_that_drops_large_packets(worker):
    with changed("tc qdisc add dev veth0 root tbf rate 1gbit burst 1600 limit 1mb", "tc qdisc del dev veth0 root"):
        assert run("probe", f"{worker.endpoint('rdma')}?bind={HOST}", "--count", 1).returncode == 0
        with Engine(f"{FAR_HOST}:{worker.port}?bind={HOST}") as engine:
            assert engine.wait_for_link("o1tcp").count("a full packet does not pass") == 2
            engine.draft(2, rows=GEOMETRY.window)


def test_a_reply_that_comes_after_the_deadline_reaches_no_later_round(worker, engine):
    engine.ask("deadline 300")
    with process.paused(worker.process.pid):
        os.waitid(os.P_PID, worker.process.pid, os.WSTOPPED)
        assert engine.round(3) == "timeout"
    engine.ask("deadline 60000")
    engine.wait_for_drafts()
    engine.draft(3)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_an_ipv6_address_and_a_name_whose_first_address_fails(far_device, scheme, tmp_path):
    near, far = "2001:db8::1", "2001:db8::2"
    (tmp_path / "hosts").write_text(f"::1 worker\n{far} worker\n")
    addresses = f"ip addr {{0}} {near}/64 dev veth0 nodad && ip addr {{0}} {far}/64 dev veth1 nodad"
    with (
        changed(addresses.format("add"), addresses.format("del")),
        changed(f"mount --bind {tmp_path}/hosts /etc/hosts", "umount /etc/hosts"),
    ):
        eventually(lambda: run("doctor", far, "--max-connections", 2).returncode == 0)
        with start_worker("--rdma", "require", "--allow", f"{near},{far}", host=f"[{far}]") as worker:
            with Engine(worker.endpoint(scheme)) as engine:
                engine.wait_for_drafts()
            done = run("probe", f"{scheme}://worker:{worker.port}", "--count", 1)
            assert done.returncode == 0, done.stderr


def test_peers_that_vanish_are_noticed(far_device):
    """One in mid-round over TCP, and an idle one over rdma://, at once since each takes a while."""
    with ExitStack() as stack:
        idle = stack.enter_context(start_worker(host=FAR_HOST))
        stack.enter_context(drafting(idle, "rdma"))
        busy = stack.enter_context(Worker("--max-connections", 2, "--delay-ms", 2000))
        session = stack.enter_context(busy.session())
        session.link.sock.sendall(framed("tcp", session.step_message([wire.Entry(0, 1, 0, 1, 1)])))
        with losing(100), changed("tc qdisc add dev lo root netem loss 100%", "tc qdisc del dev lo root"):
            idle.wait_for_log(r"rdma://.* ended: (transport retry|the peer stalled)")
            busy.wait_for_log(r"tcp://.* ended")


def test_an_idle_rdma_peer_that_lives_stays_connected(worker):
    with drafting(worker, "rdma") as engine:
        time.sleep(10.5)  # Until it has been probed.
        engine.draft(2)


def test_the_address_moves_to_another_device(worker, engine):
    engine.ask("deadline 2000")
    for source, target in [("veth1", "veth0"), ("veth0", "veth1")]:
        moves = worker.log.count("is served again")
        shell(f"ip addr del {FAR_HOST}/24 dev {source} && ip addr add {FAR_HOST}/24 dev {target}")
        worker.wait_for_log("is served again", moves + 1)
        engine.wait_for_drafts()


def test_the_device_is_removed_and_comes_back(worker):
    """This ends the worker, so it comes last."""

    def remove(engine):
        engine.ask("deadline 2000")
        removal = subprocess.Popen(["rdma", "link", "delete", "rxe1"])
        eventually(lambda: engine.round() != "drafted")
        return removal

    with drafting(worker, "o1rdma") as engine:
        # With Soft-RoCE, it ends only when the worker has let go of the device.
        assert remove(engine).wait(PATIENCE_S) == 0
        add_far_device()
        engine.wait_for_drafts()
    # A second removal is what can deadlock librdmacm.
    with drafting(worker, "rdma") as engine:
        outages = worker.log.count("is not served for now")
        removal = remove(engine)
        worker.wait_for_log("is not served for now", outages + 1)
        with worker.session("tcp") as session:
            assert session.stats()["steps"] > 0
    worker.process.terminate()
    assert worker.wait() == removal.wait(PATIENCE_S) == 0
