"""A drafter as the C++ worker calls it, in this process or as a child."""

from __future__ import annotations

import functools
import json
import traceback
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsparkd._core import ConfigError, Entry
from dsparkd.drafter import Batch, Drafter
from dsparkd.projection import Projection
from dsparkd.spec import SUPPORT_SIZE, Spec

CACHED_SHAPES = 1024


class Results(NamedTuple):
    ids: NDArray[np.int32]
    confidences: NDArray[np.float32]
    margins: NDArray[np.float32]
    support: NDArray[np.int32]
    q: NDArray[np.float32]
    failed: NDArray[np.uint8]


class Hosted:
    def __init__(self, drafter: Drafter) -> None:
        if not isinstance(drafter, Drafter):
            raise ConfigError(
                f"a {type(drafter).__name__} is not a drafter; subclass dsparkd.Drafter, "
                "or wrap it in dsparkd.FunctionDrafter or dsparkd.BackendDrafter"
            )
        if not isinstance(getattr(drafter, "spec", None), Spec):
            raise ConfigError(f"the {type(drafter).__name__} has no spec; set its `spec` attribute to a dsparkd.Spec")
        self.drafter = drafter
        self.spec_json = json.dumps(drafter.spec.to_json())
        self._geometry = drafter.spec.geometry
        self.projection = drafter.row_projection()
        if not isinstance(self.projection, Projection | None):
            raise ConfigError(f"row_projection gave a {type(self.projection).__name__}; give a dsparkd.Projection")

    def make_results(self) -> None:
        """The worker zeroes these before each step, and copies them out after it."""
        slots = self._geometry.max_slots
        drafts = (slots, self._geometry.num_spec)
        self.results = Results(
            ids=np.zeros(drafts, np.int32),
            confidences=np.zeros(drafts, np.float32),
            margins=np.zeros(drafts, np.float32),
            support=np.zeros((*drafts, SUPPORT_SIZE), np.int32),
            q=np.zeros((*drafts, SUPPORT_SIZE), np.float32),
            failed=np.zeros(slots, np.uint8),
        )

    def prepare(self, arena: NDArray[np.uint8]) -> None:
        results, geometry = self.results, self._geometry

        # Steps come in few shapes, and after a pause NumPy's slicing costs more than all the rest of the hosting.
        @functools.lru_cache(CACHED_SHAPES)
        def fields(entry_count: int, offset: int, size: int, states_bytes: int, row_bytes: int) -> tuple[Any, ...]:
            rows = arena[offset : offset + size].reshape(-1, row_bytes)
            tokens = rows[:, states_bytes:].view(np.int32)[:, 0] if geometry.reads_tokens else np.empty(0, np.int32)
            projected = states_bytes != geometry.row_bytes
            return rows[:, :states_bytes], *(array[:entry_count] for array in results), projected, tokens

        self._fields = fields
        self.drafter.prepare(arena)

    def step(self, step_id: int, want_margins: bool, entries: list[Entry], *rows: int) -> None:
        """`rows` are their offset in the arena, their bytes, and the bytes of one row's states and of one row."""
        self.drafter.step(tuple.__new__(Batch, (step_id, want_margins, entries, *self._fields(len(entries), *rows))))

    def stats_json(self) -> str:
        return json.dumps(dict(self.drafter.stats()), default=_plain, allow_nan=False)


def _plain(value: Any) -> Any:
    """For what JSON does not know: the numbers and arrays of NumPy and PyTorch by value, anything else as text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def traceback_of(error: BaseException) -> str:
    return printable("".join(traceback.format_exception(error)).rstrip())


def printable(text: str) -> str:
    """A file name that is not UTF-8 leaves characters in a message that C++ cannot be given."""
    return text.encode(errors="backslashreplace").decode()
