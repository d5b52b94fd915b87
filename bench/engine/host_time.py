"""What a step costs the engine's thread outside the round, against 200 µs plus three times a memcpy of its rows.

It runs the engine core through its Python binding, with a real worker and a row cache. Times are the thread's CPU
time, once the slots have their memory.
"""

from __future__ import annotations

import argparse
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from rig import BUILD, HIDDEN, KV_BLOCK, NUM_SPEC, VOCABULARY, WINDOW, wait_for_memory, worker

import dsparkd
from dsparkd.engine_core import EngineCore, TargetStep

REQUESTS, PREFILL_TOKENS, ROW_BYTES = 256, 8192, 2 * HIDDEN
# So small that it is full, and evicts, during most of the run.
ROW_CACHE_MIB = 256


def thread_us(work: Callable[[], object]) -> float:
    start = time.thread_time_ns()
    work()
    return (time.thread_time_ns() - start) / 1000


class Sample(NamedTuple):
    host_us: float
    memcpy_us: float


class Engine:
    def __init__(self, client: dsparkd.Client) -> None:
        sizes = {"max_requests": REQUESTS, "max_drafts": NUM_SPEC, "vocab_size": VOCABULARY}
        self.core = EngineCore(
            client, **sizes, drafts=NUM_SPEC, kv_block_size=KV_BLOCK, row_cache_mib=ROW_CACHE_MIB, memory_mib=8192
        )
        self._rows, self._copies = np.ones((2, PREFILL_TOKENS, ROW_BYTES), np.uint8)
        self._positions, self._first_places = np.zeros((2, REQUESTS), np.int64)
        self._next_place = itertools.cycle(range(0, 1 << 22, 2 * PREFILL_TOKENS))

    def replace(self, request: int, prompt_tokens: int) -> float:
        self._positions[request], self._first_places[request] = 0, next(self._next_place)
        blocks = self._first_places[request] // KV_BLOCK + np.arange(prompt_tokens // KV_BLOCK)
        return thread_us(lambda: self.core.add_request(request, prompt_tokens, blocks))

    def step(self, counts: np.ndarray, rejected: np.ndarray, host_us: float = 0) -> Sample:
        """For the first requests."""
        requests, starts = np.arange(len(counts)), np.cumsum([0, *counts])
        firsts, zeros, tokens = self._positions[requests], np.zeros_like(requests), int(starts[-1])
        places = np.arange(tokens) + np.repeat(self._first_places[requests] + firsts - starts[:-1], counts)
        by_token = places, np.zeros(tokens, np.int32), self._rows[:tokens]
        step = TargetStep(requests, starts, firsts, rejected, zeros, zeros, zeros, *by_token, 30.0)
        self._positions[requests] += counts - rejected
        host_us += thread_us(lambda: self.core.submit(self.core.plan(requests), step))
        # The round is the client's, and lies within the deadline. Meanwhile its thread sends the rows.
        time.sleep(0.02)
        host_us += thread_us(lambda: self.core.collect(requests))
        return Sample(host_us, thread_us(lambda: np.copyto(self._copies[:tokens], self._rows[:tokens])))


def decoding(engine: Engine, prompt_tokens: int = 64) -> Iterator[Sample]:
    """Each request verifies seven drafts and keeps three, and in each step two requests make way for new ones."""
    for request in range(REQUESTS):
        engine.replace(request, 1)
    engine.step(np.ones(REQUESTS, np.int64), np.zeros(REQUESTS, np.int64))
    wait_for_memory()
    for first in itertools.cycle(range(0, REQUESTS, 2)):
        counts, rejected = np.full(REQUESTS, 1 + NUM_SPEC), np.full(REQUESTS, 4)
        counts[first : first + 2], rejected[first : first + 2] = prompt_tokens, 0
        yield engine.step(counts, rejected, sum(engine.replace(each, prompt_tokens) for each in (first, first + 1)))


def prefilling(engine: Engine, prompts: int) -> Iterator[Sample]:
    while True:
        host_us = sum(engine.replace(request, PREFILL_TOKENS // prompts) for request in range(prompts))
        yield engine.step(np.full(prompts, PREFILL_TOKENS // prompts), np.zeros(prompts, np.int64), host_us)


def releasing(engine: Engine) -> Iterator[Sample]:
    while True:
        engine.replace(0, WINDOW)
        engine.step(np.array([WINDOW]), np.array([0]))
        yield Sample(thread_us(lambda: engine.core.remove_request(0)), 0)


def serve_command() -> list[str]:
    command = [str(BUILD / "dsparkd"), "serve", "--listen=127.0.0.1:0", "--log-level=error", "--drafter=null"]
    command += [f"--hidden={HIDDEN}", "--taps=0", f"--vocab-size={VOCABULARY}", "--noise-token=0", "--spin-ms=0"]
    return [*command, f"--window={WINDOW}", f"--num-spec={NUM_SPEC}", f"--max-slots={REQUESTS}", "--max-rows=4096"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=40, help="for each line (default: 40)")
    steps = parser.parse_args().steps
    cases = {
        f"{REQUESTS} requests decode": decoding,
        f"a prompt of {PREFILL_TOKENS}": lambda engine: prefilling(engine, 1),
        f"8 prompts of {PREFILL_TOKENS // 8}": lambda engine: prefilling(engine, 8),
        "a release": releasing,
    }
    print(f"{'':20}{'median µs':>10}{'p90 µs':>10}{'memcpy µs':>11}{'median ÷ bound':>16}")
    with (
        worker(serve_command()) as (address, _),
        dsparkd.Client(f"tcp://{address}", deadline_ms=10_000, spin_ms=0) as client,
    ):
        client.wait_ready()
        engine = Engine(client)
        for name, case in cases.items():
            host_us, memcpy_us = zip(*itertools.islice(case(engine), steps), strict=True)
            host, memcpy = statistics.median(host_us), statistics.median(memcpy_us)
            print(
                f"{name:20}{host:10.0f}{np.quantile(host_us, 0.9):10.0f}{memcpy:11.0f}{host / (200 + 3 * memcpy):16.2f}"
            )


if __name__ == "__main__":
    main()
