"""Measures the worker against the floor, and prints the tables of docs/performance.md."""

import argparse
import itertools
import json
import random
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import report
from contenders import (
    BUILD,
    DECODE,
    DECODE_SHAPES,
    PING,
    SHAPES,
    SHAPES_4B,
    Contender,
    Servers,
    Shape,
    monitored,
    sockperf_us,
    time_us,
)
from tqdm import tqdm

BENCH = Path(__file__).resolve().parents[1]
CADENCE_MS = 42
TURNS = 10
PARTS = ["core", "latency", "projected", "uring", "client", "hosting", "sizes", "serving", "native", "gpu", "rdma"]

SCRIPTS = {
    "hosting": ("Python drafters", "run.py"),
    "sizes": ("Real sizes", "run.py"),
    "serving": ("Serving traffic", "run.py"),
    "native": ("The native drafter", "side_by_side.py"),
    "gpu": ("The PyTorch drafter", "run.py"),
    "rdma": ("RDMA", "run.py"),
}
Run = Callable[[list[Contender], Shape], list[list[float]]]


def back_to_back(contenders: list[Contender], shape: Shape) -> list[list[float]]:
    return time_us(contenders, shape, TURNS, shape.rounds_per_turn)


def at_cadence(contenders: list[Contender], shape: Shape) -> list[list[float]]:
    return time_us(contenders, shape, TURNS, 1, CADENCE_MS)


def beside_monitors(contenders: list[Contender], shape: Shape) -> list[list[float]]:
    """One long turn each, so that the monitors disturb only the worker that they watch."""
    times = []
    for contender in contenders:
        with monitored(contender) if contender.metrics_port else nullcontext():
            times += time_us([contender], shape, 1, 100 * shape.rounds_per_turn)
    return times


def interleave(run: Run, contenders: list[Contender], shapes: list[Shape], repeats: int) -> report.Times:
    times: report.Times = {contender.name: defaultdict(list) for contender in contenders}
    order = random.Random(1)
    for shape in tqdm(shapes * repeats, desc=run.__name__, leave=False, disable=None):
        shuffled = order.sample(contenders, len(contenders))
        for contender, rounds in zip(shuffled, run(shuffled, shape), strict=True):
            times[contender.name][shape.name] += rounds
    return times


def section(title: str, *parts: str) -> None:
    print(f"### {title}\n", *parts, sep="\n", flush=True)


def measure_latency(servers: Servers, repeats: int, plot: Path) -> None:
    floor, again = servers.floor(report.FLOOR), servers.floor("floor again")
    tcp = [servers.worker(f"{scheme}://", scheme=scheme) for scheme in ("tcp", "o1tcp")]
    shm = servers.worker("shm://", scheme="shm", client="draft")
    fast = interleave(back_to_back, [floor, again, servers.floor("blocking", "block"), *tcp, shm], SHAPES, repeats)
    outside = np.median([sockperf_us() for _ in range(3)])
    section(
        "Back to back",
        report.table(fast, 50),
        f"sockperf's p50 for a PING's 36 bytes is {outside:.1f} µs.\n",
        report.table(fast, 99, [shape.name for shape in DECODE_SHAPES]),
    )
    # A cold round varies far more than a hot one, so this takes many.
    paced = interleave(at_cadence, [floor, again, tcp[0], shm], [PING, *DECODE_SHAPES[1:]], 5 * repeats)
    section(f"One round every {CADENCE_MS} ms", report.table(paced, 50))
    report.plot({"Back to back": fast, f"One round every {CADENCE_MS} ms": paced}, plot)

    workers = [tcp[0], servers.worker("probed and scraped", "--metrics=127.0.0.1:0")]
    watched = interleave(beside_monitors, [floor, *workers], DECODE_SHAPES, (repeats + 2) // 3)
    section("Beside monitors", report.table(watched, 99))


def measure_projected(servers: Servers, repeats: int) -> None:
    rows = [servers.projecting("whole rows", "draft"), servers.projecting("projected rows", "projected")]
    times = interleave(back_to_back, [servers.floor("floor, whole rows"), *rows], SHAPES_4B, repeats)
    section("Projected rows", report.table(times, 50), output_of(sys.executable, BENCH / "latency" / "projection.py"))


def measure_uring(servers: Servers, repeats: int) -> None:
    for engines, (waiting, spin_ms) in itertools.product([1, 4, 8, 32], [("polling", 500), ("asleep", 0)]):
        pair = [servers.crowded(io, engines, f"--tcp-io={io}", f"--spin-ms={spin_ms}") for io in ("sockets", "uring")]
        times = interleave(back_to_back, pair, [PING, *DECODE_SHAPES], repeats)
        section(f"io_uring with {engines} connected, {waiting}", report.table(times, 50))
        servers.close()


def measure_client(servers: Servers, repeats: int) -> None:
    clients = [servers.worker("bare client"), servers.worker("`draft`", client="draft")]
    # A worker is meant to be on another machine. Here it must leave a core free for the library's thread.
    submit = servers.worker("`submit` alone", "--spin-ms=0", client="submit")
    drafts = interleave(back_to_back, clients, [DECODE], 2 * repeats)
    submits = interleave(at_cadence, [submit], [DECODE, SHAPES[-1]], repeats)
    section("The client library", report.table(drafts, 50), report.table(submits, 50))


def output_of(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)


def measure_core() -> None:
    options = ["--benchmark_filter=-^counted", "--benchmark_repetitions=5", "--benchmark_min_time=0.1"]
    shuffled = ["--benchmark_enable_random_interleaving", "--benchmark_format=json"]
    runs = json.loads(output_of(BUILD / "core_bench", *options, *shuffled))["benchmarks"]
    rows = [
        [
            run["run_name"],
            f"{1e9 / run['items_per_second']:.1f} a row" if "items_per_second" in run else f"{run['real_time']:.0f}",
        ]
        for run in runs
        if run.get("aggregate_name") == "median"
    ]
    footprint = output_of(sys.executable, BENCH / "worker" / "footprint.py")
    section("Without a network", report.markdown([["median of 5", "ns"], *sorted(rows)]), footprint)


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run", description=__doc__)
    parser.add_argument("--only", choices=[*PARTS, "tcp"], action="append", help="run just this part")
    parser.add_argument("--repeats", type=int, default=6, help="runs of each kind over TCP (default: 6)")
    parser.add_argument("--plot", type=Path, default=BUILD / "latency.svg", help="default: build/latency.svg")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    parts = {"latency" if part == "tcp" else part for part in options.only or PARTS}
    if "core" in parts:
        measure_core()
    with_servers = {
        "latency": partial(measure_latency, plot=options.plot),
        "projected": measure_projected,
        "uring": measure_uring,
        "client": measure_client,
    }
    for part in filter(parts.__contains__, with_servers):
        with Servers() as servers:
            with_servers[part](servers, options.repeats)
    for part in filter(parts.__contains__, SCRIPTS):
        title, script = SCRIPTS[part]
        section(title, output_of(sys.executable, BENCH / part / script))


if __name__ == "__main__":
    main()
