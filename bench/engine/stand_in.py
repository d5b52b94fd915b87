"""A stand-in for two GPUs, by arithmetic for Qwen3-8B in bfloat16 on an H100, at a context of 1,024. It sleeps.

Each token of a text is one more than the last. The drafter gets a fixed, random fifth of the vocabulary wrong.
"""

from __future__ import annotations

import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from rig import NUM_SPEC, VOCABULARY

import dsparkd

CHANCE = 0.8
IS_MISSED = np.random.default_rng(0).random(VOCABULARY) > CHANCE
AHEAD = np.arange(1, 1 + NUM_SPEC)


def target_s(requests: int, tokens: int) -> float:
    return (1 + max(6.06, 0.0252 * tokens) + 0.0604 * requests) / 1000


def drafter_s(requests: int, stored_rows: int) -> float:
    return ((0.4 + max(1.59, 0.0413 * requests) + 0.0084 * requests if requests else 0) + 0.001 * stored_rows) / 1000


def drafts_after(anchors: NDArray[np.int64]) -> NDArray[np.int64]:
    tokens = anchors[:, None] + AHEAD
    return np.where(IS_MISSED[tokens], 0, tokens)


def sleep_until(moment: float) -> None:
    if (left := moment - time.perf_counter()) > 0:
        time.sleep(left)


def sleep_precisely() -> None:
    """For this thread and those that it starts. The kernel would let each sleep run 50 µs over."""
    Path("/proc/self/timerslack_ns").write_text("1")


class Good(dsparkd.Drafter):
    slowdown, is_useless = 1, False

    def __init__(self, geometry: dsparkd.Geometry) -> None:
        self.spec = dsparkd.Spec(geometry)
        sleep_precisely()

    def step(self, batch: dsparkd.Batch) -> None:
        began = time.perf_counter()
        anchors = np.array([entry.anchor_token if entry.wanted else -1 for entry in batch.entries])
        batch.ids[:] = 0 if self.is_useless else drafts_after(anchors)
        batch.confidences[:] = CHANCE
        sleep_until(began + self.slowdown * drafter_s(np.count_nonzero(anchors >= 0), len(batch.rows)))


class Slow(Good):
    slowdown = 20


class Useless(Good):
    is_useless = True
