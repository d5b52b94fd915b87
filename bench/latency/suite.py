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
from pathlib import Path

import numpy as np
import report
from contenders import BUILD, DECODE, DECODE_SHAPES, SHAPES, Contender, Servers, Shape, monitored, sockperf_us, time_us
from tqdm import tqdm

BENCH = Path(__file__).resolve().parents[1]
CADENCE_MS = 42
SILENCE_MS = 3000
TURNS = 10
PARTS = ["core", "tcp", "client", "sizes", "rdma"]

Run = Callable[[list[Contender], Shape], list[list[float]]]


def back_to_back(contenders: list[Contender], shape: Shape) -> list[list[float]]:
    return time_us(contenders, shape, TURNS, shape.rounds_per_turn)


def at_cadence(contenders: list[Contender], shape: Shape) -> list[list[float]]:
    return time_us(contenders, shape, TURNS, 1, CADENCE_MS)


def after_silence(contenders: list[Contender], shape: Shape) -> list[list[float]]:
    return time_us(contenders, shape, 1, 1, SILENCE_MS)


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


def measure_tcp(servers: Servers, repeats: int, plot: Path) -> None:
    floor = servers.floor(report.FLOOR)
    everyone = [floor, servers.floor("floor again"), servers.floor("blocking", "block")]
    for io, scheme in itertools.product(["sockets", "uring"], ["tcp", "o1tcp"]):
        everyone.append(servers.worker(f"{io}, {scheme}", f"--tcp-io={io}", scheme=scheme))

    fast = interleave(back_to_back, everyone, SHAPES, repeats)
    outside = np.median([sockperf_us() for _ in range(3)])
    section(
        "Back to back",
        report.table(fast, 50),
        f"sockperf's p50 for a PING's 36 bytes is {outside:.1f} µs.\n",
        report.table(fast, 99, [shape.name for shape in DECODE_SHAPES]),
    )
    paced = interleave(at_cadence, everyone, SHAPES, repeats)
    section(f"One round every {CADENCE_MS} ms", report.table(paced, 50))
    report.plot({"Back to back": fast, f"One round every {CADENCE_MS} ms": paced}, plot)

    few = (repeats + 1) // 2
    section(
        "The first round after 3 s of silence", report.table(interleave(after_silence, everyone, [DECODE], few), 50)
    )
    workers = [servers.worker("worker"), servers.worker("worker, probed and scraped", "--metrics=127.0.0.1:0")]
    section("Beside monitors", report.table(interleave(beside_monitors, [floor, *workers], DECODE_SHAPES, few), 99))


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
    parser.add_argument("--only", choices=PARTS, action="append", help="run just this part")
    parser.add_argument("--repeats", type=int, default=6, help="runs of each kind over TCP (default: 6)")
    parser.add_argument("--plot", type=Path, default=BUILD / "latency.svg", help="default: build/latency.svg")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    parts = options.only or PARTS
    if "core" in parts:
        measure_core()
    if "tcp" in parts:
        with Servers() as servers:
            measure_tcp(servers, options.repeats, options.plot)
    if "client" in parts:
        with Servers() as servers:
            measure_client(servers, options.repeats)
    if "sizes" in parts:
        section("Real sizes", output_of(sys.executable, BENCH / "sizes" / "run.py"))
    if "rdma" in parts:
        section("RDMA", output_of(sys.executable, BENCH / "rdma" / "run.py"))


if __name__ == "__main__":
    main()
