"""A stand-in for DeepSeek's drafter for Qwen3-8B on an H100. Its times are arithmetic, and it sleeps for them."""

import time

import dsparkd

ROW_MS = 0.001


def drafting_ms(requests: int) -> float:
    return 0.4 + max(1.59, 0.0413 * requests) + 0.0084 * requests if requests else 0


class StandIn(dsparkd.Drafter):
    def __init__(self, _: dsparkd.Geometry, slowdown: str) -> None:
        self._slowdown = float(slowdown)
        # A checkpoint's default sizes, with rows that are narrow enough for two cores.
        sizes = {"window": 2048, "num_spec": 7, "max_slots": 256, "max_rows": 2048}
        self.spec = dsparkd.Spec(dsparkd.Geometry(hidden=8, taps=(0,), **sizes))

    def step(self, batch: dsparkd.Batch) -> None:
        began = time.perf_counter()
        step_ms = drafting_ms(sum(entry.wanted > 0 for entry in batch.entries)) + ROW_MS * len(batch.rows)
        time.sleep(max(0, began + self._slowdown * step_ms / 1000 - time.perf_counter()))
