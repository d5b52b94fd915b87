import os
import socket

import pytest
from support import wire
from support.worker import PATIENCE_S, Worker, run


@pytest.fixture
def manager():
    """Stands where systemd listens."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind("")
        listener.settimeout(PATIENCE_S)
        yield listener


def environment(manager, **more):
    return {**os.environ, "NOTIFY_SOCKET": "@" + manager.getsockname()[1:].decode(), **more}


def test_ready_then_watchdog_then_stopping(manager):
    with Worker(env=environment(manager, WATCHDOG_USEC="2000000")) as worker:
        assert manager.recv(64) == b"READY=1"
        with worker.session() as engine:
            assert wire.frame_status(engine.call(wire.PING)) == wire.OK
        assert [manager.recv(64) for _ in range(2)] == [b"WATCHDOG=1"] * 2
        worker.process.terminate()
        assert set(iter(lambda: manager.recv(64), b"STOPPING=1")) <= {b"WATCHDOG=1"}
        assert worker.wait() == 0


def test_a_worker_that_cannot_listen_never_says_ready(manager):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run("serve", "--listen", f"127.0.0.1:{taken.getsockname()[1]}", env=environment(manager))
    assert result.returncode == 1
    manager.setblocking(False)
    with pytest.raises(BlockingIOError):
        manager.recv(64)
