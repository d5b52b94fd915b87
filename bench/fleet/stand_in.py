"""A stand-in for a GPU: a step takes 2.5 ms, and 0.3 ms for each request."""

import time

import dsparkd

STEP_S, REQUEST_S = 2.5e-3, 0.3e-3


class StandIn(dsparkd.Drafter):
    def __init__(self, geometry: dsparkd.Geometry) -> None:
        self.spec = dsparkd.Spec(geometry)

    def step(self, batch: dsparkd.Batch) -> None:
        time.sleep(STEP_S + REQUEST_S * len(batch.entries))
