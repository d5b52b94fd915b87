"""What the device must know of a step besides the rows, which goes up in one copy, and the results that come back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsparkd import _core
from dsparkd.spec import SUPPORT_SIZE, Geometry
from dsparkd.torch_drafter.cache import TRASH_PAGE, PagedCache
from dsparkd.torch_drafter.runner import Runner
from dsparkd.torch_drafter.tables import Tables

NO_TICKET = -1


class Request(NamedTuple):
    """The context is the positions from `begin` up to `end`, where the anchor is. Its last `row_count` are new."""

    slot: int
    begin: int
    end: int
    first_row: int = 0
    row_count: int = 0
    anchor_token: int = 0
    wanted: int = 0
    # The sampling key and the step id, or None for the best tokens.
    seed: tuple[int, int] | None = None


class Plan:
    """`rows` has a record for each row of the step, and `requests` for each request. Those beyond are padding."""

    def __init__(self, geometry: Geometry, cache: PagedCache, runner: Runner) -> None:
        self._cache = cache
        self._geometry = geometry
        row = [(name, np.int64) for name in ("page", "position", "request")]
        if geometry.reads_tokens:
            # With the begin of its request's range, and the page of the position before it.
            row += [(name, np.int64) for name in ("token", "begin", "previous_page")]
        request = [
            *((name, np.int64) for name in ("begin", "end", "anchor_token", "last_position")),
            ("tickets", np.int64, (geometry.num_spec,)),
            ("page_table", np.int64, cache.page_table.shape[1:]),
        ]
        self._tables = Tables(runner, (geometry.max_rows, row), (geometry.max_slots, request))
        self.rows, self.requests = self._tables.tables

    def send(
        self,
        requests: Sequence[Request],
        tokens: NDArray[np.int32] | None,
        row_count: int,
        drafting_count: int,
        last_position: int,
    ) -> None:
        """The counts include the padding. The requests that want drafts come first, and the cache holds all ranges."""
        numbers = np.array([request[:-1] for request in requests], np.int64)
        slots, begins, ends, first_rows, row_counts, anchor_tokens, wanted = numbers.T

        rows = self.rows.host[:row_count]
        rows[:] = (TRASH_PAGE, 0, len(self.requests.host), 0, 0, TRASH_PAGE)[: len(self.rows.device)]
        owners = np.repeat(np.arange(len(requests)), row_counts)
        offsets = np.arange(len(owners)) - (row_counts.cumsum() - row_counts)[owners]
        claimed, positions = first_rows[owners] + offsets, (ends - row_counts)[owners] + offsets
        rows["page"][claimed] = self._cache.pages_of(slots[owners], positions)
        rows["position"][claimed] = positions
        rows["request"][claimed] = owners
        if self._geometry.reads_tokens:
            # An image's placeholder may lie outside the vocabulary.
            rows["token"][claimed] = 0 if tokens is None else tokens[claimed].clip(0, self._geometry.vocab_size - 1)
            rows["begin"][claimed] = begins[owners]
            previous_pages = self._cache.pages_of(slots[owners], positions - 1)
            rows["previous_page"][claimed] = np.where(positions > begins[owners], previous_pages, TRASH_PAGE)

        # Padding has an empty context, so it reads no page.
        self.requests.host[:drafting_count] = (0, 0, 0, last_position, NO_TICKET, 0)
        count = np.count_nonzero(wanted)
        records = self.requests.host[:count]
        records["begin"], records["end"], records["anchor_token"] = begins[:count], ends[:count], anchor_tokens[:count]
        self.requests.host["page_table"][: len(requests)] = self._cache.page_table[slots]
        for request, tickets in zip(requests, records["tickets"], strict=False):
            if request.seed is not None:
                _core.draw_tickets(*request.seed, request.end, tickets)
        self._tables.upload(max(drafting_count, len(requests)))


def make_results(geometry: Geometry, runner: Runner) -> Tables:
    """A record for each request, and one more to which the rows of padding are charged."""
    drafts, candidates = (geometry.num_spec,), (geometry.num_spec, SUPPORT_SIZE)
    record = [
        ("non_finite_rows", np.int32),
        ("ids", np.int32, drafts),
        ("confidences", np.float32, drafts),
        ("margins", np.float32, drafts),
        # Only in a step that samples. The support has indices of logits, which need not be tokens.
        ("support", np.int32, candidates),
        ("counts", np.int32, candidates),
    ]
    return Tables(runner, (geometry.max_slots + 1, record))
