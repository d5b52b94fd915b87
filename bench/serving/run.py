"""How well one worker keeps drafting while prompts arrive, below its drafter's capacity and above it."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "build"
sys.path.insert(0, str(BUILD / "python"))

from stand_in import ROW_MS, drafting_ms  # noqa: E402

REQUESTS, WINDOW, ANSWER_TOKENS = 256, 2048, 256
TOKENS_A_ROUND = sum(0.8**drafts for drafts in range(8))
PROMPT_ROWS = statistics.fmean(min(length, WINDOW) for length in range(256, 8193))
# The least that a round of every request can take, with its share of the prompts: all in one batch.
ROUND_MS = drafting_ms(REQUESTS) + ROW_MS * REQUESTS * TOKENS_A_ROUND * (1 + PROMPT_ROWS / ANSWER_TOKENS)
SECONDS = 10


class Setup(NamedTuple):
    engines: int
    # Engines wait for their drafts, so they can ask for more than the capacity only of a drafter that is too slow.
    slowdown: int

    @property
    def capacity_per_s(self) -> float:
        return 1000 * REQUESTS / (self.slowdown * ROUND_MS)


def serve_and_bench(setup: Setup, step_ms: float, seconds: float) -> Any:
    environment = {**os.environ, "PYTHONPATH": f"{BUILD}/python:{HERE}", "DSPARKD_PYTHON": sys.executable}
    flags = ["--listen=127.0.0.1:0", "--drafter=python:stand_in:StandIn", f"--max-engines={setup.engines}"]
    command = [str(BUILD / "dsparkd"), "serve", "--log-level=error", f"--drafter-option=slowdown={setup.slowdown}"]
    with subprocess.Popen([*command, *flags], stdout=subprocess.PIPE, env=environment) as worker:
        assert worker.stdout is not None
        try:
            endpoint = f"127.0.0.1:{json.loads(worker.stdout.readline())['port']}"
            traffic = ["--serving", f"--engines={setup.engines}", f"--step-ms={step_ms}", f"--seconds={seconds}"]
            bench = [str(BUILD / "dsparkd"), "bench", endpoint, "--json", "--log-level=error", *traffic]
            return json.loads(subprocess.check_output(bench))
        finally:
            worker.kill()


def step_ms_for(setup: Setup, load: float) -> float:
    """The time between rounds at which the engines ask for that share of the capacity, their waits included."""
    wanted_period_ms = setup.slowdown * ROUND_MS / load
    step_ms = wanted_period_ms / 2
    for _ in range(2):
        period_ms = 1000 * REQUESTS * 2 / serve_and_bench(setup, step_ms, 2)["total"]["asks"]
        step_ms = max(1, step_ms + wanted_period_ms - period_ms)
    return step_ms


def main() -> None:
    print(f"The stand-in's capacity is {Setup(1, 1).capacity_per_s:,.0f} drafted asks a second.\n")
    print("| engines | slowdown | asked | served | drafted | least engine | first draft, p99 | wait p50, p99, ms |")
    print("| ---: |" + " ---: |" * 7)
    for engines in (1, 8, 32):
        for setup, load in ((Setup(engines, 1), 0.7), (Setup(engines, 4), 1), (Setup(engines, 4), 1.5)):
            report = serve_and_bench(setup, step_ms_for(setup, load), SECONDS)
            total, least = report["total"], min(engine["drafted_share"] for engine in report["engines"])
            asked, served = (rate / setup.capacity_per_s for rate in (total["asks"] / SECONDS, total["drafted_per_s"]))
            waits = ", ".join(f"{total['wait_us'][quantile] / 1000:.0f}" for quantile in ("p50", "p99"))
            print(
                f"| {engines} | {setup.slowdown} | {asked:.0%} | {served:.0%} | {total['drafted_share']:.1%} "
                f"| {least:.1%} | round {total['first_draft_round']['p99']} | {waits} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
