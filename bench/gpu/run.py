"""What a step of `torch:` costs, as far as that can be told without a GPU. step_times.py is for a machine with one."""

from __future__ import annotations

import statistics
import sys
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "build" / "python"))

import workload
from counting import META, count_step

from dsparkd.torch_drafter.kernels import PLAIN
from dsparkd.torch_drafter.pipeline import Pipeline
from dsparkd.torch_drafter.runner import Runner
from dsparkd.torch_drafter.stages import Compiler

SHORT, LONG = [32] * 31, [2000]
ROUNDS = 15


def print_counts() -> None:
    model = workload.random_model(META, torch.bfloat16)
    print("| full windows | GB moved | of weights and live cache | of the least | bytes to the host, each | launches |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for batch in workload.BATCHES:
        for sampled in (False, True):
            counts = count_step(model, [workload.WINDOW] * batch, sampled)
            held = workload.weight_bytes(model) + counts.live_cache_bytes
            least = workload.needed_weight_bytes(model) + counts.live_cache_bytes
            print(
                f"| {batch}, {'sampled' if sampled else 'greedy'} | {counts.device_bytes / 1e9:.1f} "
                f"| {counts.device_bytes / held:.2f} | {counts.device_bytes / least:.2f} "
                f"| {sum(counts.downloads) // batch} | {counts.launches} |"
            )


def print_mixed_step() -> None:
    """The 4B drafter's attention in a model that is otherwise small, so that any cost of padding would show."""
    torch.set_num_threads(1)
    runner = Runner(torch.device("cpu"))
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 1024}
    model = workload.random_model(runner.device, torch.float32, **sizes)
    geometry = workload.geometry_for(model, len(SHORT + LONG))
    with runner.running():
        pipeline = Pipeline(model, geometry, runner, PLAIN, Compiler())
    rows, requests = workload.random_rows(geometry), workload.decode_round(pipeline, SHORT + LONG)
    parts = (requests[:-1], [requests[-1]._replace(first_row=0)], requests)
    times_ms: list[list[float]] = [[] for _ in parts]
    for _ in range(ROUNDS):
        for taken, part in zip(times_ms, parts, strict=True):
            start = time.process_time()
            pipeline.step(rows[: workload.NEW_ROWS * len(part)], part, workload.MAX_MODEL_LEN)
            taken.append(1000 * (time.process_time() - start))
    short, long, both = map(statistics.median, times_ms)
    print(
        f"\nOn the CPU, {len(SHORT)} requests of {SHORT[0]} positions take {short:.0f} ms, one of {LONG[0]:,} takes "
        f"{long:.0f} ms, and both in one step take {both:.0f} ms, which is {both / (short + long):.2f} of the sum."
    )


if __name__ == "__main__":
    print_counts()
    print_mixed_step()
