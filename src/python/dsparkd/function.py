"""The simplest drafter: one function of a request's whole window."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dsparkd import _core
from dsparkd._results import converted
from dsparkd.drafter import Batch, Drafter
from dsparkd.spec import DEFAULT_MAX_MODEL_LEN, NO_IDENTITY, Geometry, Spec

DraftFunction = Callable[[list[tuple[int, bytes]], int, int, int, int], Sequence[Any]]


class FunctionDrafter(Drafter):
    """Calls `fn(window, anchor_token, anchor_pos, num_spec, vocab) -> (ids, confidences)` for each request.

    `window` is a list of `(position, row bytes)`, oldest first. With `offers_margins`, `fn` returns margins as well.
    """

    def __init__(
        self,
        fn: DraftFunction,
        geometry: Geometry,
        *,
        identity: bytes = NO_IDENTITY,
        markov_identity: bytes = NO_IDENTITY,
        max_model_len: int = DEFAULT_MAX_MODEL_LEN,
        offers_margins: bool = False,
    ) -> None:
        self.spec = Spec(
            geometry,
            identity=identity,
            markov_identity=markov_identity,
            max_model_len=max_model_len,
            offers_margins=offers_margins,
        )
        self._fn = fn
        # By slot, and then by position modulo the window.
        self._rings: dict[int, dict[int, bytes]] = {}

    def reset(self, slot: int) -> None:
        self._rings.pop(slot, None)

    def step(self, batch: Batch) -> None:
        size = self.spec.geometry.window
        for index, entry in enumerate(batch.entries):
            ring = self._rings.setdefault(entry.slot, {})
            for position, row in enumerate(batch.rows_of(entry), entry.first_pos):
                ring[position % size] = row.tobytes()
            if not entry.wanted:
                continue
            window = [(position, ring[position % size]) for position in range(entry.begin, entry.end)]
            try:
                self._draft(batch, index, window)
            except Exception as error:
                batch.failed[index] = 1
                _core.log_failed_entry(entry.slot, error)

    def _draft(self, batch: Batch, index: int, window: list[tuple[int, bytes]]) -> None:
        entry, count = batch.entries[index], self.spec.geometry.num_spec
        returned = self._fn(window, entry.anchor_token, entry.anchor_pos, count, self.spec.geometry.vocab_size)
        if self.spec.offers_margins:
            ids, confidences, margins = returned
            batch.margins[index] = converted("the margins", margins, count, np.float32)
        else:
            ids, confidences = returned
        batch.ids[index] = converted("the ids", ids, count, np.int32)
        batch.confidences[index] = converted("the confidences", confidences, count, np.float32)
