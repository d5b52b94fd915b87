"""How well one worker keeps drafting while prompts arrive, below its drafter's capacity and above it."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "build"
sys.path.insert(0, str(BUILD / "python"))

from stand_in import ROW_MS, drafting_ms  # noqa: E402

REQUESTS, WINDOW, ANSWER_TOKENS = 256, 2048, 256
TOKENS_A_ROUND = sum(0.8**drafts for drafts in range(8))
PROMPT_ROWS = statistics.fmean(min(length, WINDOW) for length in range(256, 8193))
# The least that a round of every request can take, with its share of the prompts: all in one batch.
ROUND_MS = drafting_ms(REQUESTS) + ROW_MS * REQUESTS * TOKENS_A_ROUND * (1 + PROMPT_ROWS / ANSWER_TOKENS)
CAPACITY_PER_S = 1000 * REQUESTS / ROUND_MS


def serve_and_bench(engines: int, step_ms: float, seconds: float) -> Any:
    environment = {**os.environ, "PYTHONPATH": f"{BUILD}/python:{HERE}", "DSPARKD_PYTHON": sys.executable}
    flags = ["--listen=127.0.0.1:0", "--drafter=python:stand_in:StandIn", f"--max-engines={engines}"]
    command = [str(BUILD / "dsparkd"), "serve", "--log-level=error", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as worker:
        assert worker.stdout is not None
        try:
            endpoint = f"127.0.0.1:{json.loads(worker.stdout.readline())['port']}"
            traffic = ["--serving", f"--engines={engines}", f"--step-ms={step_ms}", f"--seconds={seconds}"]
            bench = [str(BUILD / "dsparkd"), "bench", endpoint, "--json", "--log-level=error", *traffic]
            return json.loads(subprocess.check_output(bench))
        finally:
            worker.kill()


def step_ms_for(engines: int, load: float) -> float:
    """The time between rounds at which the engines ask for that share of the capacity, their waits included."""
    step_ms = ROUND_MS / load / 2
    for _ in range(2):
        period_ms = 1000 * REQUESTS * 2 / serve_and_bench(engines, step_ms, 2)["total"]["asks"]
        step_ms += ROUND_MS / load - period_ms
    return step_ms


def main() -> None:
    print(f"The stand-in's capacity is {CAPACITY_PER_S:,.0f} drafted asks a second.\n")
    print("| engines | load | step, ms | drafted | least engine | of capacity | first draft, p99 | wait p50, p99, ms |")
    print("| ---: |" + " ---: |" * 7)
    for engines in (1, 8, 32):
        # Past the capacity the waits grow instead, so the load is what the engines would ask for if they never waited.
        for load, step_ms in ((0.7, step_ms_for(engines, 0.7)), (1.5, ROUND_MS / 1.5), (4, ROUND_MS / 4)):
            report = serve_and_bench(engines, step_ms, 10)
            total, least = report["total"], min(engine["drafted_share"] for engine in report["engines"])
            waits = ", ".join(f"{total['wait_us'][quantile] / 1000:.0f}" for quantile in ("p50", "p99"))
            first_draft = total["first_draft_round"]["p99"]
            print(
                f"| {engines} | {load:.0%} | {step_ms:.0f} | {total['drafted_share']:.1%} | {least:.1%} "
                f"| {total['drafted_per_s'] / CAPACITY_PER_S:.0%} | round {first_draft} | {waits} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
