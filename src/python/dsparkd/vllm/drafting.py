"""The engine's requests as the worker's slots: who has one, which rows it is sent, and what becomes of its drafts.

A request is known by its index in vLLM's tables. One that gets no drafts gets fillers, copies of its anchor, because
vLLM verifies the same number for every request and has no token that means "none".
"""

from __future__ import annotations

import logging
import time
from collections.abc import Container, Sequence

import numpy as np
from numpy.typing import NDArray

from dsparkd import OUTCOMES, BatchDrafts, Client, Projection
from dsparkd.spec import SUPPORT_SIZE
from dsparkd.vllm.figures import Figures
from dsparkd.vllm.row_cache import RowCache
from dsparkd.vllm.step import Proposal, Step

NO_SLOT = -1

# vLLM shows only the loggers below its own.
log = logging.getLogger("vllm.dsparkd")


class Drafting:
    def __init__(self, client: Client, max_requests: int, num_drafts: int, vocab_size: int) -> None:
        self.client = client
        self.figures = Figures()
        self.row_cache: RowCache | None = None
        self._geometry = client.spec.geometry
        self._projection = client.projection()
        self._num_drafts = num_drafts
        self._vocab_size = vocab_size
        self._free_slots = list(reversed(range(self._geometry.max_slots)))
        # For each request.
        self._slots = np.full(max_requests, NO_SLOT, np.int64)
        self._first_needed = np.zeros(max_requests, np.int64)
        self._real_drafts = np.zeros(max_requests, np.int64)

    @property
    def row_bytes(self) -> int:
        return self._geometry.projected_row_bytes if self._projection else self._geometry.row_bytes

    def follow_projection(self) -> Projection | None:
        """What this step's rows must go through. Rows that went through another are of no use to the worker."""
        if (projection := self.client.projection()) is not self._projection:
            self._projection = projection
            if self.row_cache is not None:
                self.row_cache.clear(self.row_bytes)
        return projection

    def add_request(self, request: int, prefill_tokens: int, cached_tokens: int, blocks: Sequence[int]) -> None:
        """For a new request, or one that comes back after preemption. It gets a slot with its first rows."""
        self.remove_request(request)
        # Earlier rows will have left the window before the first draft.
        self._first_needed[request] = max(0, prefill_tokens - self._geometry.window)
        if self.row_cache is not None:
            self.row_cache.add_request(request, blocks, cached_tokens)

    def remove_request(self, request: int) -> None:
        self._real_drafts[request] = 0
        if (slot := int(self._slots[request])) != NO_SLOT:
            self.client.release(slot)
            self._free_slots.append(slot)
            self._slots[request] = NO_SLOT

    def keep_only(self, requests: Container[int]) -> None:
        for request in np.flatnonzero(self._slots != NO_SLOT).tolist():
            if request not in requests:
                self.remove_request(request)

    def fillers(self, step: Step) -> Proposal:
        ids = np.repeat(step.anchors.astype(np.int32)[:, None], self._num_drafts, axis=1)
        return Proposal.certain(ids, SUPPORT_SIZE if self.client.sampled else 0)

    def propose(self, requests: NDArray[np.int64], step: Step, wanted: int) -> Proposal:
        """`wanted` is how many drafts vLLM will use this time."""
        # This comes first, since a request can hit blocks that another one fills in the same step.
        self._record_rows(requests, step)
        verified = self._count_accepted(requests, step)
        ends = self._send_rows(requests, step)

        has_slot, has_anchor = self._slots[requests] != NO_SLOT, step.sampled > 0
        in_range = (ends <= self.client.spec.max_model_len) & (~has_anchor | (step.anchors < self._geometry.vocab_size))
        self.figures.outcomes["out_of_range"] += int(np.count_nonzero(has_anchor & ~in_range))
        self.figures.outcomes["no_slot"] += int(np.count_nonzero(has_anchor & in_range & ~has_slot))
        proposal, asked = self.fillers(step), np.flatnonzero(has_slot & in_range)
        if len(asked) == 0 or wanted == 0:
            return proposal

        sample = self.client.sampled & has_anchor[asked] & (step.has_temperature[asked] != 0)
        began = time.perf_counter()
        drafts = self.client.draft_batch(
            self._slots[requests[asked]],
            np.where(has_anchor[asked], step.anchors[asked], -1),
            wanted=wanted,
            verified=verified[asked],
            sample=sample,
            seeds=step.seeds[asked],
        )
        self.figures.add_wait(1000 * (time.perf_counter() - began))
        self._count_outcomes(drafts, ends[asked])
        self._real_drafts[requests[asked]] = self._take_drafts(drafts, sample, wanted, asked, proposal)
        return proposal

    def _record_rows(self, requests: NDArray[np.int64], step: Step) -> None:
        if self.row_cache is None:
            return
        owners = np.repeat(requests, np.diff(step.starts))
        used = slice(len(owners))
        if not self.row_cache.record(owners, step.positions[used], step.kv_slots[used], step.rows[used]):
            log.warning("dsparkd: this model's KV cache has a layout that is not known; prefix hits get short windows")
            self.row_cache = None

    def _count_accepted(self, requests: NDArray[np.int64], step: Step) -> NDArray[np.int64]:
        """Gives how many real drafts of each request this step has verified."""
        verified: NDArray[np.int64] = np.minimum(self._real_drafts[requests], np.diff(step.starts) - 1)
        self._real_drafts[requests] = 0
        self.figures.verified_rounds += int(np.count_nonzero(verified))
        self.figures.accepted_drafts += int(np.clip(step.sampled - 1, 0, verified).sum())
        return verified

    def _send_rows(self, requests: NDArray[np.int64], step: Step) -> NDArray[np.int64]:
        """Gives slots to those that need one, and queues the accepted rows. Returns the positions where those end."""
        first_rows = step.starts[:-1]
        begins = step.positions[first_rows]
        ends: NDArray[np.int64] = begins + np.diff(step.starts) - step.rejected
        firsts = np.maximum(begins, self._first_needed[requests])
        sending = (firsts < ends) & (ends <= self.client.spec.max_model_len)

        for index in np.flatnonzero(sending & (self._slots[requests] == NO_SLOT))[: len(self._free_slots)]:
            self._admit(int(requests[index]), int(firsts[index]), int(ends[index]))
        slots = self._slots[requests]
        sending &= slots != NO_SLOT
        columns = (slots, firsts, ends - firsts, first_rows + firsts - begins)
        self.client.append_batch(step.rows, *(column[sending] for column in columns))
        return ends

    def _admit(self, request: int, first: int, end: int) -> None:
        """Its new rows are from `first` up to `end`. Earlier ones were cached, or came while it had no slot."""
        slot = self._slots[request] = self._free_slots.pop()
        self.client.admit(slot)
        begin = max(int(self._first_needed[request]), end - self._geometry.window)
        if self.row_cache is not None and len(rows := self.row_cache.rows_before(request, begin, first)):
            self.client.append(slot, first - len(rows), rows)

    def _count_outcomes(self, drafts: BatchDrafts, ends: NDArray[np.int64]) -> None:
        counts = np.bincount(drafts.outcomes, minlength=len(OUTCOMES)).tolist()
        self.figures.outcomes.update(dict(zip(OUTCOMES, counts, strict=True)))
        short = drafts.drafted & (drafts.window_rows < np.minimum(ends, self._geometry.window))
        self.figures.short_windows += int(np.count_nonzero(short))

    def _take_drafts(
        self, drafts: BatchDrafts, sample: NDArray[np.bool_], wanted: int, asked: NDArray[np.int64], proposal: Proposal
    ) -> NDArray[np.int64]:
        """Puts them in the place of the fillers, and gives how many each request got."""
        ids = drafts.ids[:, :wanted]
        # A drafter with a larger padded vocabulary can name a token that the target lacks. The drafts end before it.
        real = drafts.drafted[:, None] & np.logical_and.accumulate(ids < self._vocab_size, axis=1)
        rows, places = np.nonzero(real)
        proposal.ids[asked[rows], places] = ids[real]
        proposal.support[asked[rows], places] = ids[real][:, None]

        rows, places = np.nonzero(real & sample[:, None])
        if len(rows):
            support, q = drafts.support[rows, places], drafts.q[rows, places]
            # The likeliest token that the target has stands in for those it lacks. vLLM normalises what is left, which
            # is the distribution of a draft that is known to be one of the target's.
            known = support < self._vocab_size
            likeliest = np.where(known, q, -1).argmax(axis=1)[:, None]
            picks = np.where(known, np.arange(SUPPORT_SIZE), likeliest)
            proposal.support[asked[rows], places] = np.take_along_axis(support, picks, axis=1)
            proposal.q[asked[rows], places] = np.take_along_axis(q, picks, axis=1)
        counts: NDArray[np.int64] = real.sum(axis=1)
        return counts
