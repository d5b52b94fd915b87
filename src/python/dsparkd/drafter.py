"""The interface between the worker and a model. The worker owns generations and ranges, and keeps no rows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsparkd._core import Entry
from dsparkd.projection import Projection
from dsparkd.spec import Spec


class Batch(NamedTuple):
    """One step. The results have a row for each entry and start as zeros; write into them.

    Every array is reused by a later step, so copy what must last. `rows` and `tokens` lie in the arena,
    and are for reading only.
    """

    step_id: int
    want_margins: bool
    entries: list[Entry]
    rows: NDArray[np.uint8]
    ids: NDArray[np.int32]
    confidences: NDArray[np.float32]
    margins: NDArray[np.float32]
    support: NDArray[np.int32]
    q: NDArray[np.float32]
    failed: NDArray[np.uint8]
    # Whether the rows have been through the drafter's `row_projection`.
    projected: bool
    # Each row's token id. Empty unless the geometry has `reads_tokens`.
    tokens: NDArray[np.int32]

    def rows_of(self, entry: Entry) -> NDArray[np.uint8]:
        """The entry's new rows, for the positions from `entry.first_pos` up to its anchor."""
        return self.rows[entry.first_row : entry.first_row + entry.row_count]

    def tokens_of(self, entry: Entry) -> NDArray[np.int32]:
        """The token ids of the same positions."""
        return self.tokens[entry.first_row : entry.first_row + entry.row_count]


class Drafter(ABC):
    """Set `spec` and write `step`. After `prepare`, all calls come from one thread."""

    spec: Spec
    # Whether a session may have a smaller window than the spec. Its ranges are then shorter, and nothing else changes.
    accepts_smaller_window: bool = False
    # Whether it seeds its draws with each entry's `step_id`. If not, sampled steps of different engines are not merged.
    reads_step_ids: bool = False

    def row_projection(self) -> Projection | None:
        """Asked once, before `prepare`. Giving one offers sessions whose rows have been through it."""
        return None

    def prepare(self, arena: NDArray[np.uint8]) -> None:  # noqa: B027
        """Called once before listening: the time to register the memory that rows arrive in, and to warm up."""

    def begin_session(self, max_model_len: int, sampled: bool) -> None:  # noqa: B027
        """Called after each accepted HELLO, and before a step of an engine whose settings differ from the last."""

    def reset(self, slot: int) -> None:  # noqa: B027
        """The slot is free or starts again, so its memory can go."""

    @abstractmethod
    def step(self, batch: Batch) -> None:
        """Store the new rows, and draft. Raising fails every entry; `batch.failed[i] = 1` fails one."""

    def healthy(self) -> bool:
        """Asked after a failure. False says that only a new process can help."""
        return True

    def stats(self) -> dict[str, Any]:
        """Figures that join the worker's own in STATS."""
        return {}
