"""What sharing a worker gains, how soon a client finds another worker, and what a key costs."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "build"
sys.path.insert(0, str(BUILD / "python"))

import dsparkd  # noqa: E402

ENGINES, RUN_S, NEW_ROWS = 8, 3, 4
ENVIRONMENT = {**os.environ, "PYTHONPATH": f"{BUILD}/python:{HERE}", "DSPARKD_PYTHON": sys.executable}


@contextmanager
def worker(*flags: str) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    command = [str(BUILD / "dsparkd"), "serve", "--listen=127.0.0.1:0", "--log-level=error", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=ENVIRONMENT) as process:
        assert process.stdout is not None
        try:
            yield f"tcp://127.0.0.1:{json.loads(process.stdout.readline())['port']}", process
        finally:
            process.kill()


class Engine(dsparkd.Client):
    def __init__(self, endpoint: str, requests: int = 1, new_rows: int = NEW_ROWS, **options: Any) -> None:
        super().__init__(endpoint, deadline_ms=10_000, **options)
        self.wait_ready()
        self._slots, self._new_rows, self._position = np.arange(requests), new_rows, 0
        self._rows = np.zeros((new_rows, self.spec.geometry.row_bytes), np.uint8)
        for slot in range(requests):
            self.admit(slot)

    def round(self) -> float | None:
        """The time of the call, if it drafted."""
        for slot in self._slots.tolist():
            self.append(slot, self._position, self._rows)
        self._position += self._new_rows
        began = time.perf_counter()
        drafted = self.draft_batch(self._slots, 1).drafted.all()
        return time.perf_counter() - began if drafted else None


def rounds_per_s(teams: list[list[Engine]]) -> float:
    """The teams run side by side, and the engines of a team take turns."""
    end = time.monotonic() + RUN_S

    def play(team: list[Engine]) -> int:
        rounds = 0
        while time.monotonic() < end:
            rounds += sum(engine.round() is not None for engine in team)
        return rounds

    with ThreadPoolExecutor(len(teams)) as threads:
        return sum(threads.map(play, teams)) / RUN_S


def sharing() -> str:
    flags = ("--drafter=python:stand_in:StandIn", f"--max-engines={ENGINES}", f"--max-slots={ENGINES}", "--spin-ms=0")
    with worker(*flags) as (endpoint, _), ExitStack() as stack:
        engines = [stack.enter_context(Engine(endpoint, spin_ms=0)) for _ in range(ENGINES)]
        in_turn, together = rounds_per_s([engines]), rounds_per_s([[engine] for engine in engines])
    return f"{together:.0f} in merged batches, {in_turn:.0f} taking turns ({together / in_turn:.2f} times)"


def failover() -> str:
    with worker("--drafter=null") as one, worker("--drafter=null") as two, Engine(f"{one[0]},{two[0]}") as engine:
        for _ in range(100):
            engine.round()
        dict([one, two])[engine.status().detail].kill()
        began = time.perf_counter()
        while engine.round() is not None:
            pass
        while engine.round() is None:
            time.sleep(0.001)
        return f"{1000 * (time.perf_counter() - began):.0f} ms"


def cost_of_a_key(key: Path, requests: int, new_rows: int) -> str:
    times_s: list[list[float]] = [[], []]
    for _ in range(3):
        for times, key_file in zip(times_s, ("", str(key)), strict=True):
            flags = ["--drafter=null", *([f"--key-file={key}"] if key_file else [])]
            with worker(*flags) as (endpoint, _), Engine(endpoint, requests, new_rows, key_file=key_file) as engine:
                times += filter(None, (engine.round() for _ in range(2000 // new_rows)))
    clear_us, keyed_us = (1e6 * statistics.median(times) for times in times_s)
    return f"{keyed_us:.0f} µs with a key, {clear_us:.0f} without ({keyed_us / clear_us:.1f} times)"


def main() -> None:
    dsparkd.set_log_level("error")
    print("| what | measured |\n| --- | ---: |")
    print(f"| Rounds a second of {ENGINES} engines | {sharing()} |")
    print(f"| From a worker's SIGKILL to a draft from another | {failover()} |")
    with tempfile.TemporaryDirectory() as folder:
        key = Path(folder, "key")
        key.write_text(os.urandom(32).hex())
        for requests, new_rows in ((1, 1), (4, 5), (1, 128)):
            cost = cost_of_a_key(key, requests, new_rows)
            print(f"| A {requests}x{new_rows} round | {cost} |")


if __name__ == "__main__":
    main()
