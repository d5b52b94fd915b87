"""The servers that are compared, and a run of rounds against them."""

import json
import os
import re
import socket
import struct
import subprocess
import threading
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

BUILD = Path(__file__).resolve().parents[2] / "build"
CLIENT_CPU, SERVER_CPU = sorted(os.sched_getaffinity(0))[-2:]
ON_SERVER_CPU = ["taskset", "--cpu-list", str(SERVER_CPU)]


@dataclass(frozen=True)
class Shape:
    name: str
    requests: int
    rows: int
    # Back to back, this many take a few milliseconds.
    rounds_per_turn: int
    hidden: int = 5120
    taps: int = 3


PING, DECODE = Shape("PING", 0, 0, 200), Shape("4x5", 4, 5, 40)
DECODE_SHAPES = [Shape("1x1", 1, 1, 200), Shape("1x6", 1, 6, 100), DECODE]
SHAPES = [PING, *DECODE_SHAPES, Shape("1x128", 1, 128, 8), Shape("4x128", 4, 128, 3)]
SHAPES_4B = [Shape("4x5", 4, 5, 40, 2560, 5), Shape("1x128", 1, 128, 8, 2560, 5)]


@dataclass(frozen=True)
class Contender:
    name: str
    endpoint: str
    pid: int
    client: str
    metrics_port: int


def time_us(contenders: list[Contender], shape: Shape, turns: int, rounds: int, gap_ms: int = 0) -> list[list[float]]:
    """Each contender's round times. They take turns of so many rounds, on new connections."""
    words: list[object] = [
        BUILD / "timing_client",
        CLIENT_CPU,
        shape.hidden,
        shape.taps,
        shape.requests,
        shape.rows,
        turns,
        rounds,
        1000 * gap_ms,
    ]
    for contender in contenders:
        words += [contender.client, contender.endpoint, contender.pid]
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=300, check=False)
    if done.returncode != 0:
        raise RuntimeError(f"{shape.name}: {done.stderr}")
    return [[int(time_ns) / 1000 for time_ns in line.split()] for line in done.stdout.splitlines()]


@contextmanager
def running(command: list[str]) -> Iterator["subprocess.Popen[str]"]:
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


class Servers(ExitStack):
    def worker(self, name: str, *flags: str, scheme: str = "tcp", client: str = "bare") -> Contender:
        serve = [str(BUILD / "dsparkd"), "serve", "--drafter=null", "--listen=127.0.0.1:0", "--log-level=error"]
        return self._start(name, [*serve, f"--cpu={SERVER_CPU}", *flags], scheme, client)

    def floor(self, name: str, waiting: str = "spin") -> Contender:
        return self._start(name, [*ON_SERVER_CPU, str(BUILD / "floor_server"), waiting], "tcp", "bare")

    def projecting(self, name: str, client: str) -> Contender:
        return self._start(name, [*ON_SERVER_CPU, str(BUILD / "projecting_worker")], "tcp", client)

    def crowded(self, name: str, engines: int, *flags: str) -> Contender:
        """A worker whose other engines are connected, and between their rounds."""
        worker = self.worker(name, f"--max-connections={engines + 3}", *flags)
        ping = struct.pack("<I4sHH24x", 32, b"DSP1", 1, 5)
        for _ in range(engines - 1):
            other = self.enter_context(socket.create_connection(("127.0.0.1", int(worker.endpoint.split(":")[-1]))))
            other.sendall(ping)
            other.recv(len(ping))
        return worker

    def _start(self, name: str, command: list[str], scheme: str, client: str) -> Contender:
        server = self.enter_context(running(command))
        assert server.stdout
        ready = json.loads(server.stdout.readline())
        if "port" not in ready:
            raise RuntimeError(f"{name} did not start: {ready}")
        return Contender(
            name, f"{scheme}://127.0.0.1:{ready['port']}", server.pid, client, ready.get("metrics_port", 0)
        )


@contextmanager
def monitored(worker: Contender) -> Iterator[None]:
    """Probes the worker and scrapes its metrics ten times a second, far more often than a monitor would."""
    stop = threading.Event()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def monitor() -> None:
        while True:
            probe = [str(BUILD / "dsparkd"), "probe", worker.endpoint]
            subprocess.run(probe, capture_output=True, timeout=60, check=True)
            direct.open(f"http://127.0.0.1:{worker.metrics_port}/metrics", timeout=60).read()
            if stop.wait(0.1):
                return

    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(monitor)
        try:
            yield
        finally:
            stop.set()
        outcome.result()


def sockperf_us() -> float:
    """The median round trip of a PING's 36 bytes between two spinning sockperf processes."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        common = ["--tcp", "--nonblocked", "--ip", "127.0.0.1", "--port", str(free.getsockname()[1])]
    with running([*ON_SERVER_CPU, "stdbuf", "-oL", "sockperf", "server", *common]) as server:
        next(line for line in server.stdout or () if "to block on socket" in line)
        client = ["taskset", "--cpu-list", str(CLIENT_CPU), "sockperf", "ping-pong", *common]
        report = subprocess.check_output([*client, "--full-rtt", "--msg-size", "36", "--time", "1"], text=True)
    return float(re.findall(r"percentile 50.000 = *([\d.]+)", report)[0])
