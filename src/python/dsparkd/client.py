"""The engine's side of dspark-v1. docs/client.md explains slots, phases and outcomes."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dsparkd import _core, _rows
from dsparkd._core import UsageError
from dsparkd._options import listed, path_or_empty
from dsparkd.projection import Projection
from dsparkd.spec import SUPPORT_SIZE, Spec, fields_json, with_fields

if TYPE_CHECKING:
    from dsparkd._core import _Drafts

Outcome = Literal[
    "drafted",
    "stored",
    "disconnected",
    "timeout",
    "breaker_open",
    "deferred",
    "worker_error",
    "bad_reply",
    "released",
    "disabled",
]

OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)

# How long Ctrl-C may have to wait.
WAIT_SLICE_MS = 100
NO_TOKENS = np.empty(0, np.int32)


class Ask(NamedTuple):
    """One request's part of a round. Without an anchor token its rows are stored and nothing is drafted."""

    slot: int
    anchor_token: int | None = None
    wanted: int = 0
    verified: int = 0
    sample: bool = False
    seed: int | None = None
    awaited: bool = False


class Drafts(NamedTuple):
    """The arrays are the caller's to keep, and empty unless the outcome is "drafted"."""

    outcome: Outcome
    ids: NDArray[np.int32]
    confidences: NDArray[np.float32]
    margins: NDArray[np.float32]
    support: NDArray[np.int32]
    q: NDArray[np.float32]
    window_rows: int
    worker_us: int


@dataclass(frozen=True)
class BatchDrafts:
    """A round's results, with a row for each ask. They are the caller's to keep, and zero where nothing was drafted."""

    # Indices into `OUTCOMES`.
    outcomes: NDArray[np.uint8]
    window_rows: NDArray[np.int32]
    ids: NDArray[np.int32]
    confidences: NDArray[np.float32]
    # These three have no columns unless the client wants margins, or is sampled.
    margins: NDArray[np.float32]
    support: NDArray[np.int32]
    q: NDArray[np.float32]
    worker_us: int

    @property
    def drafted(self) -> NDArray[np.bool_]:
        drafted: NDArray[np.bool_] = self.outcomes == OUTCOMES.index("drafted")
        return drafted


class Resumption(NamedTuple):
    """Either the slot is decoding again, or it needs the rows from `prefill_from` on."""

    anchored: bool
    prefill_from: int


class ClientStatus(NamedTuple):
    connected: bool
    disabled: bool
    detail: str
    last_failure: str


class Client:
    """Connects in the background. For one thread at a time; other threads run while it waits.

    Without a `spec` it asks the worker for one. `fields` are any of a spec's or a geometry's, such as `max_slots`, and
    take the place of those.

    A wrong call raises `UsageError` and changes nothing. Trouble with the worker or the network is an outcome.
    """

    def __init__(
        self,
        endpoint: str | Sequence[str],
        spec: Spec | None = None,
        *,
        sampled: bool = False,
        want_margins: bool = False,
        max_model_len: int | None = None,
        name: str = "",
        deadline_ms: float = 50,
        bulk_deadline_ms: float = 500,
        connect_timeout_ms: float = 1000,
        spin_ms: float = 1,
        key_file: str | os.PathLike[str] | None = None,
        pool: bool = False,
        take_over: bool = False,
        **fields: Any,
    ) -> None:
        if spec is not None and not isinstance(spec, Spec):
            raise _core.ConfigError(f"spec is a {type(spec).__name__}; give a dsparkd.Spec, or leave it out")
        fields = {
            name: value for name, value in {**fields, "max_model_len": max_model_len}.items() if value is not None
        }
        if spec is not None:
            self.spec = with_fields(spec, fields)
        self.sampled = sampled
        self._wants_margins = bool(want_margins)
        self._prefers_projection = False
        self._projection: Projection | None = None
        self._staging = _rows.Staging()
        self._client = _core.Client(
            endpoint=",".join(listed(endpoint)),
            key_file=path_or_empty(key_file),
            pool=pool,
            take_over=take_over,
            spec_json=None if spec is None else json.dumps(self.spec.to_json()),
            fields_json=fields_json(fields),
            sampled=sampled,
            want_margins=want_margins,
            name=name,
            deadline_ms=deadline_ms,
            bulk_deadline_ms=bulk_deadline_ms,
            connect_timeout_ms=connect_timeout_ms,
            spin_ms=spin_ms,
        )

    @functools.cached_property
    def spec(self) -> Spec:
        """That of the session. If the worker was asked for it, it is there once the client is ready.

        `status` and `wait_ready` bring its identities up to date, where the client follows new weights.
        """
        spec_json = self._client.spec_json()
        if spec_json is None:
            raise UsageError(f"the client has no spec ({self.status().detail}); wait until it is ready")
        return Spec.from_json(json.loads(spec_json))

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._client.close()

    def status(self) -> ClientStatus:
        return self._wait_for_status(0)

    def wait_ready(self, timeout_s: float = 10) -> None:
        """Raises `ConnectionError`, with the reason, if the worker refuses for good or the time runs out."""
        for slice_ms in _wait_slices_ms(timeout_s):
            status = self._wait_for_status(slice_ms)
            if status.connected:
                return
            if status.disabled:
                break
        raise ConnectionError(status.detail)

    def outcome_counts(self) -> dict[Outcome, int]:
        """How many asks have ended in each way."""
        return dict(zip(OUTCOMES, self._client.outcome_counts(), strict=True))

    def set_deadlines(self, deadline_ms: float, bulk_deadline_ms: float) -> None:
        self._client.set_deadlines(deadline_ms, bulk_deadline_ms)

    def prefer_projected_rows(self, timeout_s: float = 10) -> None:
        """From now on rows are projected before they are sent, for any worker that offers that. Between rounds only.

        Windows that are held are dropped, and refill. It waits for the projection, but no longer than the timeout.
        """
        self._prefers_projection = True
        if self._client.prefer_projected_rows():
            with contextlib.suppress(ConnectionError):
                self.wait_ready(timeout_s)
        self.projection()

    def projection(self) -> Projection | None:
        """What whole rows go through now, if anything. `append` sees to that, but also takes rows that it has made.

        When the worker's weights change, this call or an `append` of whole rows finds a new one, and drops every
        window.
        """
        if self._prefers_projection and (fields := self._client.new_projection()) is not None:
            self._projection = Projection(*fields) if fields else None
        return self._projection

    def admit(self, slot: int) -> None:
        """Gives a free slot to a new request, which starts in prefill."""
        self._client.admit(slot)

    def append(self, slot: int, first_pos: int, rows: Any, *, tokens: ArrayLike | None = None) -> None:
        """Copies the rows of the positions from `first_pos` on, or the last window of them.

        `rows` is a NumPy array or a PyTorch tensor with one row per index of its first dimension, in bfloat16 or as its
        bits. `tokens` are those positions' ids, for a drafter that reads them. If it has no taps, `rows` may be None.
        """
        rows, ids = self._with_tokens(rows, tokens)
        projection, row_bytes = self._check_rows(rows)
        if first_pos < 0:
            raise UsageError(f"first_pos is {first_pos}; positions start at 0")
        skipped = max(0, len(rows) - self.spec.geometry.window)
        rows = projection(rows[skipped:]) if projection else rows[skipped:]
        self._client.append(slot, first_pos + skipped, _rows.bytes_of(rows, row_bytes), ids[skipped:])

    def append_batch(
        self,
        rows: Any,
        slots: ArrayLike,
        first_pos: ArrayLike,
        row_counts: ArrayLike,
        first_rows: ArrayLike | None = None,
        *,
        tokens: ArrayLike | None = None,
    ) -> None:
        """`append` for many requests. Request i has `row_counts[i]` of `rows`, from `first_rows[i]` on.

        By default their rows follow each other. A tensor on a device comes over in one copy, through pinned memory.
        """
        rows, ids = self._with_tokens(rows, tokens)
        projection, row_bytes = self._check_rows(rows)
        rows = projection(rows) if projection else rows
        table = _table(
            slots=slots, first_pos=first_pos, first_rows=0 if first_rows is None else first_rows, row_counts=row_counts
        )
        if first_rows is None:
            table[2] = np.cumsum(table[3]) - table[3]
        if _rows.is_on_device(rows) and len(rows) * row_bytes <= _rows.MAX_STAGING_BYTES:
            rows = self._staging.to_host(rows).reshape(-1, row_bytes)
        self._client.append_batch(_rows.bytes_of(rows, row_bytes), ids, table)

    def resume(self, slot: int, anchor_pos: int) -> Resumption:
        """For a request that comes back, after preemption or a restore, with its anchor at `anchor_pos`."""
        return Resumption(*self._client.resume(slot, anchor_pos))

    def release(self, slot: int) -> None:
        """For a request that has completed or been cancelled."""
        self._client.release(slot)

    def draft(self, asks: Iterable[Ask]) -> list[Drafts]:
        """A whole round. The results are in the order of the asks."""
        return _round(self._client.draft(asks))

    def draft_batch(
        self,
        slots: ArrayLike,
        anchor_tokens: ArrayLike,
        *,
        wanted: ArrayLike = 0,
        verified: ArrayLike = 0,
        sample: ArrayLike = False,
        seeds: ArrayLike | None = None,
        awaited: ArrayLike = False,
    ) -> BatchDrafts:
        """`draft`, with the fields of the asks as arrays or one value for all. An anchor token of -1 only stores."""
        seeded = {} if seeds is None else {"seeds": seeds}
        table = _table(
            slots=slots,
            anchor_tokens=anchor_tokens,
            wanted=wanted,
            verified=verified,
            sample=sample,
            awaited=awaited,
            **seeded,
        )
        count, num_spec = table.shape[1], self.spec.geometry.num_spec
        distributions = (count, num_spec if self.sampled else 0, SUPPORT_SIZE)
        arrays = (
            np.zeros(count, np.uint8),
            np.zeros(count, np.int32),
            np.zeros((count, num_spec), np.int32),
            np.zeros((count, num_spec), np.float32),
            np.zeros((count, num_spec if self._wants_margins else 0), np.float32),
            np.zeros(distributions, np.int32),
            np.zeros(distributions, np.float32),
        )
        return BatchDrafts(*arrays, self._client.draft_batch(table, arrays))

    def submit(self, asks: Iterable[Ask]) -> None:
        """Begins a round and returns at once. Collect it with `poll` or `wait` before the next."""
        self._client.submit(asks)

    def poll(self) -> list[Drafts] | None:
        """None while the round is in flight."""
        finished = self._client.poll()
        return None if finished is None else _round(finished)

    def wait(self) -> list[Drafts]:
        return _round(self._client.wait())

    def worker_stats(self) -> dict[str, Any] | None:
        """None if the worker does not answer by the bulk deadline. Between rounds only."""
        text = self._client.worker_stats()
        return None if text is None else dict(json.loads(text))

    def _wait_for_status(self, timeout_ms: float) -> ClientStatus:
        status = ClientStatus(*self._client.wait_ready(timeout_ms))
        if status.connected and (spec_json := self._client.spec_json()):
            self.spec = Spec.from_json(json.loads(spec_json))
        return status

    def _with_tokens(self, rows: Any, tokens: Any) -> tuple[Any, NDArray[np.int32]]:
        """Leaves out what the drafter does not read: the tokens, or the rows' states."""
        geometry = self.spec.geometry
        if not geometry.reads_tokens:
            return rows, NO_TOKENS
        if tokens is None:
            raise UsageError("this drafter reads token ids; give the id of each row's position as tokens=")
        ids = np.asarray(tokens.cpu() if _rows.is_on_device(tokens) else tokens)
        if not geometry.taps:
            rows = np.empty((ids.size, 0), np.uint8)
        narrowed = ids.astype(np.int32) if ids.dtype.kind in "iu" or ids.size == 0 else None
        if narrowed is None or ids.shape != np.shape(rows)[:1] or not np.array_equal(narrowed, ids):
            raise UsageError(f"tokens is {ids.dtype} of the shape {ids.shape}; give one token id for each row")
        return rows, np.ascontiguousarray(narrowed)

    def _check_rows(self, rows: Any) -> tuple[Projection | None, int]:
        """Gives what the rows must still go through, and the bytes that each has after that."""
        whole, projected = self.spec.geometry.row_bytes, self.spec.geometry.projected_row_bytes
        if _rows.checked_row_bytes(rows, whole, projected if self._projection else whole) != whole:
            return None, projected
        projection = self.projection()
        return projection, projected if projection else whole


def fetch_spec(
    endpoint: str | Sequence[str], timeout_s: float = 10, *, key_file: str | os.PathLike[str] | None = None
) -> Spec:
    """Asks a worker for its spec, with one engine's share of the slots, and leaves its sessions alone.

    Raises `ConnectionError` with the reason.
    """
    fetcher = _core.OfferFetcher(",".join(listed(endpoint)), path_or_empty(key_file))
    for slice_ms in _wait_slices_ms(timeout_s):
        cannot_tell, spec_json, detail = fetcher.wait(slice_ms)
        if spec_json is not None:
            return Spec.from_json(json.loads(spec_json))
        if cannot_tell:
            break
    raise ConnectionError(detail)


def _wait_slices_ms(timeout_s: float) -> Iterator[float]:
    """Short waits that add up to the timeout, so that Ctrl-C gets through. The last is 0."""
    deadline = time.monotonic() + timeout_s
    while (left_ms := 1000 * (deadline - time.monotonic())) > 0:
        yield min(left_ms, WAIT_SLICE_MS)
    yield 0


def _table(**columns: ArrayLike) -> NDArray[np.int64]:
    """A row for each argument. The first has a value for each request; the others may have one for all."""
    arrays = {name: np.asarray(values) for name, values in columns.items()}
    count = next(iter(arrays.values())).size
    table = np.empty((len(arrays), count), np.int64)
    for index, (name, values) in enumerate(arrays.items()):
        if (values.size and values.dtype.kind not in "biu") or values.shape not in ((), (count,)):
            raise UsageError(f"{name} is {values.dtype} of the shape {values.shape}; give {count} whole numbers")
        table[index] = values
    return table


def _round(finished: list[_Drafts]) -> list[Drafts]:
    return [
        Drafts(
            outcome,
            np.frombuffer(ids, np.int32),
            np.frombuffer(confidences, np.float32),
            np.frombuffer(margins, np.float32),
            np.frombuffer(support, np.int32).reshape(-1, SUPPORT_SIZE),
            np.frombuffer(q, np.float32).reshape(-1, SUPPORT_SIZE),
            window_rows,
            worker_us,
        )
        for outcome, ids, confidences, margins, support, q, window_rows, worker_us in finished
    ]
