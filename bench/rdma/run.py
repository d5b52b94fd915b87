"""Times o1rdma:// and rdma:// beside a bare verbs loop and ib_send_lat, and prints Markdown tables.

Both ends are on one port of this machine's RoCE device, or else of the Soft-RoCE guest's.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
CLIENT_CPU, SERVER_CPU = sorted(os.sched_getaffinity(0))[-2:]
REPEATS, CADENCE_MS, SILENCE_MS = 3, 42, 3000
# Requests, and rows in each.
SHAPES = {"PING": (0, 0), "1x1": (1, 1), "1x6": (1, 6), "4x5": (4, 5), "1x128": (1, 128), "4x128": (4, 128)}
# As rdma_rounds knows them, and as the tables show them. Each table's ratios are to its first.
CONTENDERS = {"send": "bare verbs loop", "rdma": "`rdma://`", "o1rdma": "`o1rdma://`"}
REPLIES = {
    "send": "one SEND, inline and signalled, as `rdma://`",
    "send-not-inline": "... not inline",
    "send-signal-seldom": "... one in 16 signalled",
    "writes": "two WRITEs, chained, the last signalled, as `o1rdma://`",
    "writes-not-chained": "... posted apart",
    "writes-signal-both": "... both signalled",
}

# In microseconds, by contender and then by shape.
Times = dict[str, dict[str, list[float]]]


@contextmanager
def running(*command: object) -> Iterator["subprocess.Popen[str]"]:
    with subprocess.Popen(list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


class Bench:
    def __init__(self, worker: "subprocess.Popen[str]", rounds: "subprocess.Popen[str]") -> None:
        self.worker, self.rounds = worker, rounds
        self.request_bytes: dict[str, int] = {}

    def interleave(self, times: Times, names: dict[str, str], shapes: list[str], gap_ms: int, span_ms: int) -> None:
        assert self.rounds.stdout
        for shape in shapes:
            for name, title in names.items():
                # The other servers spin on the worker's core.
                self.worker.send_signal(signal.SIGCONT if "rdma" in name else signal.SIGSTOP)
                print(name, *SHAPES[shape], gap_ms, span_ms, file=self.rounds.stdin, flush=True)
                self.request_bytes[shape], *times_ns = map(int, self.rounds.stdout.readline().split())
                times.setdefault(title, defaultdict(list))[shape] += [each / 1000 for each in times_ns]

    def ib_send_lat_us(self, shape: str, iterations: int) -> float:
        self.worker.send_signal(signal.SIGSTOP)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        settings = {"d": os.environ["ROCE_DEV"], "x": os.environ["ROCE_GID_INDEX"], "p": port, "n": iterations}
        command = ["ib_send_lat", "-F", f"-s{self.request_bytes[shape]}", *(f"-{k}{v}" for k, v in settings.items())]
        with running("taskset", "-c", SERVER_CPU, *command) as server:
            while server.poll() is None and f":{port:04X} 00000000:0000 0A" not in Path("/proc/net/tcp").read_text():
                time.sleep(0.05)
            client = ["taskset", "-c", str(CLIENT_CPU), *command, "127.0.0.1"]
            lines = subprocess.check_output(client, text=True, timeout=120).splitlines()
        head = next(index for index, line in enumerate(lines) if "t_typical" in line)
        return float(lines[head + 1].split()[4])


def figure(value_us: float) -> str:
    return f"{value_us:.1f}" if value_us < 100 else f"{value_us:.0f}"


def table(title: str, times: Times, outside: Times | None = None) -> str:
    """Each cell is a median, and its ratio to the first row's. Those of `outside` get no ratio."""
    first, *others = times
    floor = {shape: median(rounds) for shape, rounds in times[first].items()}
    rows = [[f"{title}: p50, µs", *floor], ["---", *["---:"] * len(floor)], [first, *map(figure, floor.values())]]
    for name in others:
        values = {shape: median(rounds) for shape, rounds in times[name].items()}
        rows.append([name, *(f"{figure(values[shape])} ({values[shape] / floor[shape]:.2f})" for shape in floor)])
    for name, by_shape in (outside or {}).items():
        rows.append([name, *(figure(median(by_shape[shape])) for shape in floor)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def measure(bench: Bench) -> list[str]:
    back_to_back: Times = {}
    at_cadence: Times = {}
    after_silence: Times = {}
    replies: Times = {}
    outside: dict[str, list[float]] = {}
    for repeat in range(REPEATS):
        print(f"RDMA: pass {repeat + 1} of {REPEATS}", file=sys.stderr, flush=True)
        for _ in range(3):
            bench.interleave(back_to_back, CONTENDERS, list(SHAPES), 0, 80)
        typical_us = {shape: median(rounds) for shape, rounds in back_to_back[CONTENDERS["send"]].items()}
        keeping_up = [shape for shape in SHAPES if typical_us[shape] < 1000 * CADENCE_MS]
        bench.interleave(at_cadence, CONTENDERS, keeping_up, CADENCE_MS, 12 * CADENCE_MS)
        bench.interleave(after_silence, CONTENDERS, ["4x5"], SILENCE_MS, 0)
        for _ in range(8):
            bench.interleave(replies, REPLIES, ["PING"], 0, 30)
        for shape in list(SHAPES)[repeat::REPEATS]:
            outside[shape] = [bench.ib_send_lat_us(shape, max(5, min(1000, int(200_000 / typical_us[shape]))))]
    return [
        table("back to back", back_to_back, {"`ib_send_lat`, half a round trip": outside}),
        table(f"a round every {CADENCE_MS} ms", at_cadence),
        table(f"after {SILENCE_MS // 1000} s of silence", after_silence),
        table("the bare loop's reply", replies),
    ]


def main() -> None:
    if "ROCE_ADDR" not in os.environ:
        os.chdir(ROOT)
        os.environ.setdefault("ROCE_VM_TIMEOUT", "900")
        os.execl("scripts/roce-vm", "roce-vm", "--unless-device", sys.executable, str(ROOT / "bench/rdma/run.py"))
    host, device = os.environ["ROCE_ADDR"], os.environ["ROCE_DEV"]
    serve = ["serve", "--drafter=null", "--rdma=require", "--max-connections=2", "--log-level=error"]
    serve.append(f"--allow={host}")
    with running(BUILD / "dsparkd", *serve, f"--listen={host}:0", f"--cpu={SERVER_CPU}") as worker:
        assert worker.stdout
        ready = json.loads(worker.stdout.readline())
        if not ready["ready"]:
            sys.exit(f"the worker did not start: {ready['error']['message']}")
        with running(BUILD / "rdma_rounds", host, ready["port"], CLIENT_CPU, SERVER_CPU) as rounds:
            if not rounds.stdout or not rounds.stdout.readline():
                sys.exit("rdma_rounds could not connect")
            tables = measure(Bench(worker, rounds))
    emulated = "**Emulated**: Soft-RoCE under QEMU. The times say nothing about a card.\n"
    print(emulated if "ROCE_EMULATED" in os.environ else f"Both ends on {device}.\n", *tables, sep="\n", end="")


if __name__ == "__main__":
    main()
