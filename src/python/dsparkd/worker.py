"""The C++ worker in this process, around a drafter written in Python."""

from __future__ import annotations

import atexit
import json
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from dsparkd import _core
from dsparkd._hosted import Hosted
from dsparkd._options import listed, path_or_empty
from dsparkd.drafter import Drafter

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class SeenEntry(NamedTuple):
    """An entry of a well-formed STEP, as it was on the wire."""

    step_id: int
    slot: int
    generation: int
    first_pos: int
    row_count: int
    anchor_token: int
    anchor_pos: int
    new_generation: bool
    need_draft: bool
    resync: bool


class Worker:
    """Serves on threads of its own until it is closed. The options are the flags of `dsparkd serve`.

    The defaults suit a test: a free port, little polling and no watchdog. With `step_timeout_ms` there is one, and a
    hung or unhealthy drafter ends the whole process with status 3.
    """

    def __init__(
        self,
        drafter: Drafter,
        *,
        listen: str | Sequence[str] = "127.0.0.1:0",
        allow: str | Sequence[str] = (),
        name: str = "dsparkd",
        rdma: Literal["auto", "require", "off"] = "auto",
        rdma_device: str = "",
        gid_index: int | None = None,
        traffic_class: int = 0,
        service_level: int = 0,
        tcp_io: Literal["auto", "uring", "sockets"] = "auto",
        max_connections: int | None = None,
        spin_ms: float = 2,
        cpu: int | None = None,
        step_timeout_ms: float | None = None,
        status_file: str | os.PathLike[str] | None = None,
        metrics: str | None = None,
        metrics_allow: str | Sequence[str] = (),
        max_engines: int = 1,
        key_file: str | os.PathLike[str] | None = None,
    ) -> None:
        self._server = _core.Server(
            Hosted(drafter),
            listen=listed(listen),
            allow=listed(allow),
            name=name,
            rdma=rdma,
            rdma_device=rdma_device,
            gid_index=gid_index,
            traffic_class=traffic_class,
            service_level=service_level,
            tcp_io=tcp_io,
            max_connections=max_connections,
            spin_ms=spin_ms,
            cpu=cpu,
            step_timeout_ms=step_timeout_ms,
            status_file=path_or_empty(status_file),
            metrics=metrics or "",
            metrics_allow=listed(metrics_allow),
            max_engines=max_engines,
            key_file=path_or_empty(key_file),
        )
        # The data thread must have stopped before the interpreter does. This also keeps the collector from closing it.
        atexit.register(self.close)
        self.spec = drafter.spec
        self.port = self._server.port()
        self.metrics_port = self._server.metrics_port() or None
        self.endpoints = self._server.endpoints()
        self.endpoint = next(endpoint for endpoint in self.endpoints if endpoint.startswith("tcp://"))

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Waits for the request in progress. Closing twice does no harm."""
        self._server.close()
        atexit.unregister(self.close)
        _core.flush_log()

    def drain(self, timeout_s: float = 5) -> None:
        """For good: /readyz fails, and the clients of a pool are told to move. Waits until they have."""
        deadline = time.monotonic() + timeout_s
        self._server.start_draining()
        while self.stats()["pooled_engines"] and time.monotonic() < deadline:
            time.sleep(0.01)

    def stats(self) -> dict[str, Any]:
        """What STATS gives, except that the drafter's own figures are from the call before."""
        return dict(json.loads(self._server.stats()))

    def inject(
        self,
        *,
        delay_ms: float = 0,
        hello_status: str | None = None,
        step_status: str | None = None,
        entry_status: str | None = None,
        slot: int | None = None,
        drop: bool = False,
        once: bool = False,
        edit_reply: Callable[[bytearray], object] | None = None,
        on_entry: Callable[[SeenEntry], object] | None = None,
    ) -> None:
        """Replaces the faults in force, from the next request on. Without arguments it clears them."""
        self._server.inject(
            delay_ms=delay_ms,
            hello_status=hello_status,
            step_status=step_status,
            entry_status=entry_status,
            slot=slot,
            drop=drop,
            once=once,
            edit_reply=edit_reply,
            on_entry=None if on_entry is None else lambda *fields: on_entry(SeenEntry(*fields)),
        )


def serve(
    drafter: Drafter,
    *,
    listen: str | Sequence[str] = "127.0.0.1:18620",
    spin_ms: float = 500,
    step_timeout_ms: float | None = 10_000,
    **options: Any,
) -> None:
    """Prints the ready line of `dsparkd serve`, and serves until Ctrl-C or SIGTERM. Takes the options of `Worker`."""
    if threading.current_thread() is not threading.main_thread():
        raise _core.UsageError("serve waits for signals, which only the main thread gets; use dsparkd.Worker here")
    worker = Worker(drafter, listen=listen, spin_ms=spin_ms, step_timeout_ms=step_timeout_ms, **options)
    handlers = {number: signal.signal(number, signal.default_int_handler) for number in STOP_SIGNALS}
    try:
        print(json.dumps(_ready_line(worker)), flush=True)
        while True:
            # Not for ever: the handler of a signal that another thread took runs only when this one wakes.
            time.sleep(1)
    except KeyboardInterrupt:
        pass
    finally:
        # Closing waits for the drafter. A second signal does not.
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        worker.drain()
        worker.close()
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _ready_line(worker: Worker) -> dict[str, Any]:
    metrics = {"metrics_port": worker.metrics_port} if worker.metrics_port else {}
    return {"ready": True, "port": worker.port, "endpoints": worker.endpoints, **metrics, "spec": worker.spec.to_json()}
