"""A stand-in for two GPUs, by arithmetic for Qwen3-8B in bfloat16 on an H100, at a context of 1,024.

Each token of a text is one more than the last. The drafter gets a fixed, random fifth of the vocabulary wrong.
"""

from __future__ import annotations

import sys
import time

import numpy as np
from numpy.typing import NDArray
from rig import HIDDEN, NUM_SPEC, VOCABULARY, WINDOW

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


def spin_until(moment: float) -> None:
    """As CUDA does by default when it waits for a GPU."""
    while time.perf_counter() < moment:
        pass


class Good(dsparkd.Drafter):
    slowdown, is_useless = 1, False

    def __init__(self, geometry: dsparkd.Geometry) -> None:
        self.spec = dsparkd.Spec(geometry)

    def step(self, batch: dsparkd.Batch) -> None:
        began = time.perf_counter()
        anchors = np.array([entry.anchor_token if entry.wanted else -1 for entry in batch.entries])
        batch.ids[:] = 0 if self.is_useless else drafts_after(anchors)
        batch.confidences[:] = CHANCE
        spin_until(began + self.slowdown * drafter_s(np.count_nonzero(anchors >= 0), len(batch.rows)))


class Slow(Good):
    slowdown = 20


class Useless(Good):
    is_useless = True


if __name__ == "__main__":
    # In the worker's own process. As a child it would be a third polling thread, which two cores cannot run.
    dsparkd.set_log_level("error")
    sizes = {"window": WINDOW, "num_spec": NUM_SPEC, "max_slots": int(sys.argv[2]), "max_rows": 4096}
    shape = dsparkd.Geometry(hidden=HIDDEN, taps=(0,), vocab_size=VOCABULARY, noise_token=0, **sizes)
    dsparkd.serve({"good": Good, "slow": Slow, "useless": Useless}[sys.argv[1]](shape), listen="127.0.0.1:0")
