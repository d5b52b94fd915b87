"""What every engine needs between its steps and a `Client`. docs/engines.md walks through it."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dsparkd import _core
from dsparkd._core import StepPlan
from dsparkd.client import OUTCOMES, Client, ClientStatus
from dsparkd.projection import Projection
from dsparkd.spec import SUPPORT_SIZE

__all__ = ["EngineCore", "Figures", "MemoryShares", "Proposals", "StepPlan", "TargetStep"]

MIB = 1 << 20
# The outcomes of rounds that the client was not asked.
UNASKED = ("no_slot", "out_of_range", "paused")
FAILURES = ("disconnected", "timeout", "breaker_open", "worker_error", "bad_reply")


class TargetStep(NamedTuple):
    """One pass of the target. The first arrays have a value for each request, and the next three for each token."""

    requests: NDArray[np.int64]
    # Where each request's tokens start, and then where the last one's end.
    starts: NDArray[np.int64]
    first_positions: NDArray[np.int64]
    # How many of its last tokens did not stand.
    rejected: NDArray[np.int64]
    # The token that the target chose after those that stood; -1 in the middle of a prefill.
    anchors: NDArray[np.int64]
    # Not 0 to have its drafts drawn, with its seed. Only for a sampled client.
    samples: NDArray[np.int64]
    seeds: NDArray[np.int64]
    # A token's block times `kv_block_size`, plus its offset. May be empty without a row cache.
    kv_places: NDArray[np.int64]
    tokens: NDArray[np.int32]
    rows: NDArray[np.uint8]
    # How long the target took for this step alone, sampling included.
    target_ms: float


class Proposals(NamedTuple):
    """Request i is to verify the first `counts[i]` of `ids[i]`. Token 0 fills the row, and may count for a graph."""

    counts: NDArray[np.int32]
    ids: NDArray[np.int32]
    # That each stands if those before it do, by what was accepted so far.
    chances: NDArray[np.float32]
    # For a sampled client, the distribution of each draft. A token may stand in a support more than once, with the
    # same q, and the q of the distinct tokens need normalising.
    support: NDArray[np.int32]
    q: NDArray[np.float32]

    @classmethod
    def none(cls, requests: int, max_drafts: int, sampled: bool) -> Proposals:
        shape = (requests, max_drafts, SUPPORT_SIZE if sampled else 0)
        counts, ids = np.zeros(requests, np.int32), np.zeros(shape[:2], np.int32)
        return cls(counts, ids, np.zeros(shape[:2], np.float32), np.zeros(shape, np.int32), np.ones(shape, np.float32))


class MemoryShares(NamedTuple):
    slots: int
    window_bytes: int
    row_cache_bytes: int


class Figures(NamedTuple):
    """A round is one request's part of one step."""

    # By the client's outcomes, and those in `UNASKED`.
    outcomes: Counter[str]
    # Drafted rounds whose window had fewer rows than the request has positions for.
    short_windows: int
    # Rounds that verified drafts, those drafts, and how many of them stood.
    verified_rounds: int
    verified_drafts: int
    accepted_drafts: int
    waits: int
    total_wait_ms: float
    longest_wait_ms: float
    # The same drafts by their position in a round, up to the last that has any.
    verified_by_position: list[int]
    accepted_by_position: list[int]
    # What the steps that decoded took, and an estimate of what their tokens would have taken with no drafter.
    decode_ms: float
    undrafted_ms: float

    @classmethod
    def none(cls) -> Figures:
        return cls(Counter(), 0, 0, 0, 0, 0, 0, 0, [], [], 0, 0)

    def plus(self, later: Figures) -> Figures:
        def add(first: Any, second: Any) -> Any:
            return list(map(sum, zip_longest(first, second, fillvalue=0))) if type(first) is list else first + second

        longest_wait_ms = max(self.longest_wait_ms, later.longest_wait_ms)
        return Figures._make(map(add, self, later))._replace(longest_wait_ms=longest_wait_ms)

    def line(self, status: ClientStatus) -> str:
        """For an engine's log."""
        rounds = ", ".join(f"{outcome} {count}" for outcome, count in self.outcomes.most_common())
        parts = [f"rounds: {rounds or 'none'}", f"short windows: {self.short_windows}"]
        if self.verified_rounds:
            length = 1 + self.accepted_drafts / self.verified_rounds
            parts.append(f"accepted length: {length:.2f} over {self.verified_rounds} rounds")
            parts.append(f"drafts verified: {self.verified_drafts / self.verified_rounds:.1f} a round")
        if self.waits:
            parts.append(f"wait: {self.total_wait_ms / self.waits:.1f} ms a step, {self.longest_wait_ms:.1f} at most")
        if self.decode_ms:
            parts.append(f"gain: about {self.undrafted_ms / self.decode_ms:.2f}x")
        if any(self.outcomes[outcome] for outcome in FAILURES) and status.last_failure:
            parts.append(f"last failure: {status.last_failure}")
        if not status.connected:
            parts.append(f"{'disabled' if status.disabled else 'not connected'}: {status.detail}")
        return "; ".join(parts)


class EngineCore:
    """Gives an engine's requests slots and whole windows, and turns its steps into drafts. For one thread at a time.

    The client need not have a worker yet. The options and the methods are those of `dspark/engine_core.hpp`.
    """

    def __init__(
        self,
        client: Client,
        *,
        max_requests: int,
        max_drafts: int,
        vocab_size: int,
        first_slot: int = 0,
        projected_rows: bool = True,
        kv_block_size: int = 0,
        memory_mib: float | None = None,
        row_cache_mib: float = 4096,
        keep_memory: bool = True,
        max_deadline_ms: float | None = None,
        drafts: int | None = None,
        groups: int | None = 1,
        graph_requests: Sequence[int] = (),
        record: str | os.PathLike[str] | None = None,
        record_share: float = 0.1,
        record_mib: float = 1024,
    ) -> None:
        self.client = client
        self.max_drafts = max_drafts
        self._records = record is not None
        self._projection: Projection | None = None
        self._core = _core.EngineCore(
            client._client,
            max_requests=max_requests,
            max_drafts=max_drafts,
            vocab_size=vocab_size,
            first_slot=first_slot,
            projected_rows=projected_rows,
            kv_block_size=kv_block_size,
            memory_bytes=None if memory_mib is None else int(memory_mib * MIB),
            row_cache_bytes=int(row_cache_mib * MIB),
            keep_memory=keep_memory,
            max_deadline_ms=max_deadline_ms,
            drafts=drafts,
            groups=groups,
            graph_requests=list(graph_requests),
            record=None if record is None else os.fspath(record),
            record_share=float(record_share),
            record_bytes=int(record_mib * MIB),
        )
        self._total = self._untaken = Figures.none()

    def add_request(
        self,
        request: int,
        prefill_tokens: int,
        kv_blocks: ArrayLike = (),
        *,
        is_seeded: bool = False,
        tokens: ArrayLike = (),
    ) -> None:
        """For a new request, or one that comes back after preemption. It replaces whichever had that number."""
        recorded_tokens = np.ascontiguousarray(tokens if self._records else (), np.int32)
        self._core.add_request(request, prefill_tokens, np.asarray(kv_blocks, np.int64), is_seeded, recorded_tokens)

    def remove_request(self, request: int) -> None:
        self._core.remove_request(request)

    def set_kv_blocks(self, request: int, kv_blocks: ArrayLike) -> None:
        """Its first blocks, if they were not known when it was added, or are now others with the same contents."""
        self._core.set_kv_blocks(request, np.asarray(kv_blocks, np.int64))

    def copy_kv_block(self, source: int, destination: int) -> None:
        self._core.copy_kv_block(source, destination)

    def take_lost_blocks(self) -> list[int] | None:
        """The KV blocks whose rows the row cache has lost since the last call; None for all."""
        return self._core.take_lost_blocks()

    def set_drafts(self, drafts: int | None) -> None:
        """How many to verify for every request; None for as many as pay."""
        self._core.set_drafts(drafts)

    def plan(self, requests: NDArray[np.int64]) -> StepPlan:
        """Call it for every step, before its rows are made. The step uses up the drafts of its requests."""
        return self._core.plan(requests)

    def projection(self) -> Projection | None:
        """What the rows of the last plan must go through."""
        if (fields := self._core.new_projection()) is not None:
            self._projection = Projection(*fields) if fields else None
        return self._projection

    def submit(self, plan: StepPlan, step: TargetStep) -> None:
        """Stores the step's rows, begins a round and returns."""
        self._core.submit(plan, *step)

    def collect(self, requests: NDArray[np.int64]) -> Proposals:
        """What these requests are to verify next. It waits, up to the deadline, if their round is in flight."""
        proposals = Proposals.none(len(requests), self.max_drafts, self.client.sampled)
        self._core.collect(requests, *proposals)
        return proposals

    def finish_round(self) -> None:
        """Waits for any round in flight, which leaves the client free for other calls."""
        self._core.finish_round()

    def take_figures(self) -> Figures:
        """Since the last call."""
        self.total_figures()
        figures, self._untaken = self._untaken, Figures.none()
        return figures

    def total_figures(self) -> Figures:
        """Since the start."""
        outcomes, no_slot, out_of_range, paused, *rest = self._core.take_figures()
        counts = zip((*OUTCOMES, *UNASKED), (*outcomes, no_slot, out_of_range, paused), strict=True)
        new = Figures(+Counter(dict(counts)), *rest)
        self._total, self._untaken = self._total.plus(new), self._untaken.plus(new)
        return self._total

    def memory(self) -> MemoryShares:
        return MemoryShares(*self._core.memory())
