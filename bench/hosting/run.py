"""What hosting a Python drafter adds to a 4x5 STEP, against the C++ null drafter. Prints Markdown.

The client has one core, and the worker another, which a child must share with it.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "build"
CLIENT_CPU, SERVER_CPU = sorted(os.sched_getaffinity(0))[-2:]
SERVE = [str(BUILD / "dsparkd"), "serve", "--listen=127.0.0.1:0", "--log-level=error"]
BASELINE = "C++ `null`"
HOSTS = {
    BASELINE: [*SERVE, "--drafter=null"],
    "Python, in process": [sys.executable, str(HERE / "idle_drafter.py")],
    "Python, as a child": [*SERVE, "--drafter=python:idle_drafter:IdleDrafter", f"--python={sys.executable}"],
}
# Back to back, and at an engine's pace, where each round finds the caches colder.
ROUNDS_BY_CADENCE_MS = {0: 2000, 40: 60}
BLOCKS = 5


class Block(NamedTuple):
    """The medians of one run of `dsparkd bench`."""

    worker_us: float
    round_trip_us: float


def on_cpu(cpu: int, command: list[str]) -> list[str]:
    return ["taskset", "--cpu-list", str(cpu), *command]


def time_block(port: int, cadence_ms: int) -> Block:
    command = [
        str(BUILD / "dsparkd"),
        "bench",
        f"tcp://127.0.0.1:{port}",
        "--shapes=4x5",
        "--json",
        "--log-level=error",
    ]
    command += [f"--rounds={ROUNDS_BY_CADENCE_MS[cadence_ms]}", f"--cadence-ms={cadence_ms}"]
    (shape,) = json.loads(subprocess.check_output(on_cpu(CLIENT_CPU, command)))["shapes"]
    return Block(shape["worker_us"]["p50"], shape["total_us"]["p50"])


def time_host(command: list[str]) -> dict[int, Block]:
    """One server at a time, since one that has just served keeps polling."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(BUILD / "python"), str(HERE)])}
    with subprocess.Popen(on_cpu(SERVER_CPU, command), stdout=subprocess.PIPE, env=environment) as server:
        try:
            assert server.stdout
            ready = json.loads(server.stdout.readline() or "{}")
            if not ready.get("ready"):
                sys.exit(f"{' '.join(command)} did not start: {ready}")
            return {cadence_ms: time_block(ready["port"], cadence_ms) for cadence_ms in ROUNDS_BY_CADENCE_MS}
        finally:
            server.terminate()


def main() -> None:
    runs = [{name: time_host(command) for name, command in HOSTS.items()} for _ in range(BLOCKS)]
    print("| drafter | rounds | in the worker, µs | added | round trip, µs | added |\n|---|---|---|---|---|---|")
    for cadence_ms in ROUNDS_BY_CADENCE_MS:
        for name in HOSTS:
            cells = [name, f"every {cadence_ms} ms" if cadence_ms else "back to back"]
            for field in range(len(Block._fields)):
                own, base = ([run[host][cadence_ms][field] for run in runs] for host in (name, BASELINE))
                cells += [f"{median(own):.0f}", "" if name == BASELINE else f"{median(own) - median(base):+.0f}"]
            print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
