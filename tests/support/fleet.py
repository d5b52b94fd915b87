"""An engine on the Python client, which checks each of its drafts against the hash rule."""

import threading
import time
from collections import Counter

import numpy as np

import dsparkd
from support import wire
from support.worker import PATIENCE_S, eventually


class Engine:
    def __init__(self, endpoint, name="engine", **options):
        patience = {"deadline_ms": 1000 * PATIENCE_S, "spin_ms": 0}
        self.client, self._name = dsparkd.Client(endpoint, name=name, **patience | options), name
        self.outcomes, self._rows, self._position = Counter(), [], 0

    def __enter__(self):
        self.client.wait_ready(PATIENCE_S)
        self.client.admit(0)
        return self

    def __exit__(self, *_):
        self.client.close()

    def round(self):
        geometry = self.client.spec.geometry
        row = wire.filler(f"{self._name} {self._position}", geometry.row_bytes)
        self.client.append(0, self._position, np.frombuffer(row, np.uint8)[None])
        self._rows = [*self._rows, (self._position, row)][-geometry.window :]
        self._position += 1
        (drafts,) = self.client.draft([dsparkd.Ask(0, 7, verified=1)])
        if drafts.outcome == "drafted":
            # After its drafter has restarted, a worker drafts once from the rows that it has.
            window = self._rows[-drafts.window_rows :]
            expected = wire.hash_drafts(window, 7, self._position, geometry.num_spec, geometry.vocab_size)[0]
            assert drafts.ids.tolist() == list(expected)
        self.outcomes[drafts.outcome] += 1
        return drafts.outcome == "drafted" and drafts.window_rows == len(self._rows)

    def draft_on(self, worker):
        """Runs rounds until one is drafted there, from the whole window."""
        eventually(lambda: self.round() and self.is_on(worker))

    def is_on(self, worker):
        return f"{worker.host}:{worker.port}" in self.client.status().detail.partition(" ")[0]

    def run(self, pace_s, stop: threading.Event):
        while not stop.is_set():
            self.round()
            time.sleep(pace_s)
