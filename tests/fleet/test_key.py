"""With a key, nothing but the handshake is served to a peer without it."""

import json
import socket
import threading
from contextlib import ExitStack, suppress
from dataclasses import replace

import pytest
from support import wire
from support.worker import PATIENCE_S, SMALL, Worker, run

OLD, NEW = "0a" * 32, "1B" * 32


@pytest.fixture
def key(tmp_path):
    def flag(*lines):
        path = tmp_path / str(len(list(tmp_path.iterdir())))
        path.write_text("".join(line + "\n" for line in lines))
        return f"--key-file={path}"

    return flag


def probe(endpoint, *flags):
    return run("probe", endpoint, "--count=1", *flags)


@pytest.mark.parametrize("scheme", ["tcp", "o1tcp"])
def test_large_rounds_are_right_inside_tls(scheme, key):
    with Worker(key(OLD), geometry=replace(SMALL, hidden=4096, window=64, max_rows=256)) as worker:
        flags = ("--expect=hash", "--rounds=5", "--skip=idle", "--json", f"--timeout-ms={1000 * PATIENCE_S}")
        report = json.loads(run("hammer", worker.endpoint(scheme), key(OLD), *flags, timeout=5 * PATIENCE_S).stdout)
    assert (report.get("verdict"), report.get("outages")) == ("clean", 0), report


def test_a_peer_without_the_key_gets_nothing_on_any_scheme(key):
    with Worker(key(OLD)) as worker:
        for endpoint in (worker.endpoint("tcp"), worker.endpoint("o1tcp"), f"127.0.0.1:{worker.port}"):
            refused = probe(endpoint, key(NEW))
            assert probe(endpoint).returncode == refused.returncode == 1 and "another key" in refused.stderr
        worker.wait_for_log("did not prove that it has the key")
    assert " connected" not in worker.log and OLD not in worker.log


def test_a_client_with_a_key_does_not_fall_back_to_a_worker_without(key):
    with Worker() as worker:
        assert probe(f"127.0.0.1:{worker.port}", key(OLD), "--timeout-ms=500").returncode == 1
    assert " connected" not in worker.log


@pytest.mark.parametrize(("workers", "clients"), [((NEW, OLD), (OLD,)), ((OLD,), (NEW, OLD)), ((NEW.lower(),), (NEW,))])
def test_one_key_in_common_is_enough(workers, clients, key):
    with Worker(key(*workers)) as worker:
        assert probe(worker.endpoint(), key(*clients)).returncode == 0


@pytest.mark.parametrize(
    ("lines", "cause"),
    [((OLD[:62],), "too short"), ((OLD + "xy",), "not pairs of hex"), ((), "0 keys"), ((OLD,) * 3, "3 keys")],
)
def test_a_bad_key_file_is_refused_without_showing_it(lines, cause, key):
    result = run("serve", "--listen=127.0.0.1:0", key(*lines))
    assert cause in result.stderr and OLD[:16] not in result.stderr + result.stdout
    assert OLD not in run("serve", f"--key-file={OLD}").stderr


def record_a_probe(worker, key_flag):
    """Gives all that the client sent, through a relay."""
    recorded = []

    def carry(source, sink, kept):
        with suppress(OSError):
            while piece := source.recv(1 << 16):
                kept.append(piece)
                sink.sendall(piece)

    def relay():
        with listener.accept()[0] as near, socket.create_connection(("127.0.0.1", worker.port)) as far:
            threading.Thread(target=carry, args=(far, near, []), daemon=True).start()
            carry(near, far, recorded)
            far.shutdown(socket.SHUT_RDWR)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=relay)
        thread.start()
        assert probe(f"tcp://127.0.0.1:{listener.getsockname()[1]}", key_flag).returncode == 0
        thread.join()
    return b"".join(recorded)


def test_replayed_and_half_finished_handshakes_get_no_seat(key):
    with Worker(key(OLD), "--max-connections=2") as worker, ExitStack() as stack:
        sent = record_a_probe(worker, key(OLD))
        assert wire.frame(wire.PING, 1, 0)[:4] not in sent
        client_hello = sent[: 5 + int.from_bytes(sent[3:5], "big")]
        for content in [sent, *[client_hello] * 100]:
            stack.enter_context(socket.create_connection(("127.0.0.1", worker.port))).sendall(content)
        worker.wait_for_log("did not prove that it has the key")
        assert probe(worker.endpoint(), key(OLD)).returncode == 0
    assert worker.log.count(" connected") == 2
