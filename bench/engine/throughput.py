"""Simulated tokens a second of an engine that drafts through dsparkd, against one with a local drafter or with none.

The engine core, the plug-ins' `Drafting`, the worker and the link are real, and so is the time that they take. Only
the GPUs are a stand-in. The other two engines decode the same texts on a fake clock, and their hosts take no time.
"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from rig import HERE, HIDDEN, KV_BLOCK, NUM_SPEC, VOCABULARY, wait_for_memory, worker
from stand_in import AHEAD, drafter_s, drafts_after, spin_until, target_s

import dsparkd
from dsparkd.engine_core import EngineCore, TargetStep
from dsparkd.plugin.drafting import Drafting
from dsparkd.plugin.guard import Guard

PROMPT_TOKENS, LONGEST_ANSWER, WARM_UP_S = 1024, 768, 3
PLACES_PER_REQUEST = 2048
# What the core commits at its start. A larger cache would still be growing, as a serving engine's does only at first.
ROW_CACHE_MIB = 128
WORKERS = ("good", "dead", "slow", "useless")


class Traffic:
    """So many requests. Each that ends is followed by a prompt of 1,024 tokens, with an answer of 256 to 768."""

    def __init__(self, size: int) -> None:
        self._randoms = [np.random.default_rng(request) for request in range(size)]
        self.positions, self.anchors, self.ends, self.prompts = np.zeros((4, size), np.int64)
        self.written = 0
        # The first are short, and end at different times.
        for request in range(size):
            self.replace(request, KV_BLOCK, 1)

    def replace(self, request: int, prompt_tokens: int = PROMPT_TOKENS, shortest_answer: int = 256) -> None:
        random = self._randoms[request]
        self.positions[request], self.prompts[request] = 0, prompt_tokens
        self.anchors[request] = random.integers(1, VOCABULARY - 2 * LONGEST_ANSWER)
        self.ends[request] = self.anchors[request] + random.integers(shortest_answer, LONGEST_ANSWER)

    def run(self, batch: NDArray[np.int64], counts: NDArray[Any], drafts: NDArray[Any]) -> NDArray[np.int64]:
        """Gives how many rows of each request stand."""
        stands = (drafts == self.anchors[batch, None] + AHEAD) & (counts[:, None] >= AHEAD)
        accepted = np.logical_and.accumulate(stands, axis=1).sum(axis=1)
        kept: NDArray[np.int64] = np.maximum(self.prompts[batch], 1) + accepted
        self.written += int(np.minimum(1 + accepted, self.ends[batch] - self.anchors[batch]).sum())
        self.anchors[batch] += 1 + accepted
        self.positions[batch] += kept
        self.prompts[batch] = 0
        return kept

    def ended(self) -> list[int]:
        return list(np.flatnonzero(self.anchors >= self.ends).tolist())


class Progress(NamedTuple):
    seconds: float
    written: int


def local_engine(size: int, drafts: int) -> Iterator[Progress]:
    traffic, batch, now = Traffic(size), np.arange(size), 0.0
    while True:
        counts = np.where(traffic.prompts > 0, 0, drafts)
        now += target_s(size, int((np.maximum(traffic.prompts, 1) + counts).sum()))
        kept = traffic.run(batch, counts, drafts_after(traffic.anchors))
        now += drafter_s(size, int(kept.sum())) if drafts else 0
        yield Progress(now, traffic.written)
        for request in traffic.ended():
            traffic.replace(request)


class Gpu:
    """Runs the steps that it is given in order, and stands in for their `HostCopy`."""

    def __init__(self) -> None:
        self.free_at = 0.0
        self._copy: tuple[float, Any] = 0.0, None

    def launch(self, seconds: float) -> None:
        self.free_at = max(self.free_at, time.perf_counter()) + seconds

    def stop_timer(self) -> None:
        pass

    def start(self, step: TargetStep, _projection: None) -> None:
        self._copy = self.free_at, step

    def is_done(self) -> bool:
        return time.perf_counter() >= self._copy[0]

    def wait(self, _requests: object) -> Any:
        spin_until(self._copy[0])
        return self._copy[1]


def remote_engine(size: int, client: dsparkd.Client) -> Iterator[Progress]:
    """It plans one step ahead and forms its groups as the vLLM plug-in does."""
    sizes = {"max_requests": size, "max_drafts": NUM_SPEC, "vocab_size": VOCABULARY, "kv_block_size": KV_BLOCK}
    core, gpu, guard = (
        EngineCore(client, **sizes, groups=None, memory_mib=8192, row_cache_mib=ROW_CACHE_MIB),
        Gpu(),
        Guard(),
    )
    drafting, traffic = Drafting(core, gpu, guard, None, log_s=np.inf), Traffic(size)
    guard.is_serving = True
    rows = np.ones((size * (1 + NUM_SPEC) + 16 * PROMPT_TOKENS, 2 * HIDDEN), np.uint8)
    steps_to_skip = np.zeros(size, np.int64)
    while not guard.failures:
        batch = np.flatnonzero(steps_to_skip == 0)
        steps_to_skip = np.maximum(steps_to_skip - 1, 0)
        if len(batch) == 0:
            drafting.flush()
            continue
        is_decoding, last_ends_at = traffic.prompts[batch] == 0, gpu.free_at
        prompt_tokens, decoding = int(traffic.prompts[batch].sum()), batch[is_decoding]
        proposals = drafting.collect(decoding)
        seconds = target_s(len(batch), prompt_tokens + len(decoding) + int(proposals.counts.sum()))
        gpu.launch(seconds)

        counts, ids = np.zeros(len(batch), np.int64), np.zeros((len(batch), NUM_SPEC), np.int64)
        counts[is_decoding], ids[is_decoding] = proposals.counts, proposals.ids
        for request in batch[~is_decoding].tolist():
            drafting.change(partial(core.add_request, request, int(traffic.prompts[request])))
        ran, firsts = np.maximum(traffic.prompts[batch], 1) + counts, traffic.positions[batch]
        starts, zeros = np.cumsum([0, *ran]), np.zeros_like(batch)
        places = np.arange(starts[-1]) + np.repeat(batch * PLACES_PER_REQUEST + firsts - starts[:-1], ran)
        by_request = firsts, ran - traffic.run(batch, counts, ids), traffic.anchors[batch], zeros, zeros
        by_token = places, np.zeros(len(places), np.int32), rows[: len(places)]
        step = TargetStep(batch, starts, *by_request, *by_token, 1000 * seconds)
        if drafting.plan and drafting.plan.groups == 2:
            steps_to_skip[batch] = 1 + (np.arange(len(batch)) >= (size + 1) // 2)
        yield Progress(gpu.free_at, traffic.written)
        for request in traffic.ended():
            traffic.replace(request)
        drafting.end_step(batch, lambda step=step: step)
        spin_until(last_ends_at)
    raise RuntimeError("the plug-in failed")


def reach(engine: Iterator[Progress], seconds: float = 0, written: int = 0) -> Progress:
    return next(each for each in engine if each.seconds >= seconds and each.written >= written)


def rate(first: Progress, last: Progress) -> float:
    return (last.written - first.written) / (last.seconds - first.seconds)


class Result(NamedTuple):
    """Tokens a second, over the same stretch of the texts."""

    remote: float
    plain: float
    local: float
    local_drafts: int


def measure(size: int, kind: str, seconds: float, scheme: str) -> Result:
    command = [sys.executable, str(HERE / "stand_in.py"), "good" if kind == "dead" else kind, str(size)]
    with (
        worker(command) as (address, process),
        dsparkd.Client(scheme + address, bulk_deadline_ms=50) as client,
    ):
        client.wait_ready()
        engine = remote_engine(size, client)
        reach(engine, written=size + 1)
        wait_for_memory()
        began = next(engine).seconds
        if kind == "dead":
            process.kill()
        first = reach(engine, began + WARM_UP_S)
        last = reach(engine, first.seconds + seconds)
    others = [local_engine(size, drafts) for drafts in range(1 + NUM_SPEC)]
    plain, *local = (rate(reach(each, written=first.written), reach(each, written=last.written)) for each in others)
    return Result(rate(first, last), plain, max(local), 1 + int(np.argmax(local)))


def plot(results: dict[tuple[int, str], Result], sizes: list[int], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.switch_backend("svg")
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "dsparkd"})
    good = [results[size, "good"] for size in sizes]
    bars = {
        "a local drafter, at its best": [each.local / each.plain for each in good],
        "dsparkd": [each.remote / each.plain for each in good],
        "dsparkd, with its worst worker": [
            min(results[size, kind].remote / results[size, kind].plain for kind in WORKERS) for size in sizes
        ],
    }
    figure, axes = plt.subplots(figsize=(7, 3.2), layout="constrained")
    for place, (label, ratios) in enumerate(bars.items()):
        axes.bar_label(axes.bar(np.arange(len(sizes)) + (place - 1) * 0.28, ratios, 0.28, label=label), fmt="%.2f")
    axes.set(xticks=range(len(sizes)), xticklabels=sizes, xlabel="requests", ylabel="tokens a second ÷ no drafter's")
    axes.set_title("Simulated: Qwen3-8B on an H100")
    axes.margins(y=0.1)
    axes.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 8, 64, 256], help="the numbers of requests")
    parser.add_argument(
        "--workers", choices=WORKERS, nargs="+", default=WORKERS, help="a slow one takes 20 times as long"
    )
    parser.add_argument("--seconds", type=float, default=10, help=f"for each line, after {WARM_UP_S} s (default: 10)")
    parser.add_argument("--scheme", default="shm://", help="default: shm://")
    parser.add_argument("--plot", type=Path, help="an SVG file; it needs all the workers")
    arguments = parser.parse_args()
    dsparkd.set_log_level("error")
    results = {}
    print("requests  worker   tokens/s  no drafter  local (drafts)  ÷ no drafter  ÷ local")
    for kind in arguments.workers:
        for size in arguments.sizes:
            results[size, kind] = measure(size, kind, arguments.seconds, arguments.scheme)
            remote, plain, local, drafts = results[size, kind]
            line = f"{size:8}  {kind:8}{remote:9.0f}{plain:12.0f}{local:12.0f} ({drafts}){remote / plain:14.3f}"
            print(line + (f"{remote / local:9.3f}" if kind == "good" else ""), flush=True)
    if arguments.plot:
        plot(results, arguments.sizes, arguments.plot)


if __name__ == "__main__":
    main()
