"""The engine's side of dspark-v1. docs/client.md explains slots, phases and outcomes."""

from __future__ import annotations

import dataclasses
import json
import math
import sys
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsparkd import _core
from dsparkd._core import UsageError
from dsparkd.spec import SUPPORT_SIZE, Spec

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

# Not float16, which has the right size and the wrong bits.
ROW_DTYPES = ("bfloat16", "uint16", "int16", "uint8")
# How long Ctrl-C may have to wait.
WAIT_SLICE_MS = 100


class Ask(NamedTuple):
    """One request's part of a round. Without an anchor token its rows are stored and nothing is drafted."""

    slot: int
    anchor_token: int | None = None
    wanted: int = 0
    verified: int = 0
    sample: bool = False
    seed: int = 0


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

    A wrong call raises `UsageError` and changes nothing. Trouble with the worker or the network is an outcome.
    """

    def __init__(
        self,
        endpoint: str,
        spec: Spec,
        *,
        sampled: bool = False,
        want_margins: bool = False,
        max_model_len: int | None = None,
        name: str = "dsparkd-client",
        deadline_ms: float = 50,
        bulk_deadline_ms: float = 500,
        connect_timeout_ms: float = 1000,
        spin_ms: float = 1,
    ) -> None:
        if not isinstance(spec, Spec):
            raise _core.ConfigError(f"spec is a {type(spec).__name__}; give a dsparkd.Spec")
        self.spec = spec if max_model_len is None else dataclasses.replace(spec, max_model_len=max_model_len)
        self.sampled = sampled
        self._client = _core.Client(
            endpoint=endpoint,
            spec_json=json.dumps(self.spec.to_json()),
            sampled=sampled,
            want_margins=want_margins,
            name=name,
            deadline_ms=deadline_ms,
            bulk_deadline_ms=bulk_deadline_ms,
            connect_timeout_ms=connect_timeout_ms,
            spin_ms=spin_ms,
        )

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._client.close()

    def status(self) -> ClientStatus:
        return ClientStatus(*self._client.wait_ready(0))

    def wait_ready(self, timeout_s: float = 10) -> None:
        """Raises `ConnectionError`, with the reason, if the worker refuses for good or the time runs out."""
        deadline = time.monotonic() + timeout_s
        while True:
            left_ms = max(0, 1000 * (deadline - time.monotonic()))
            status = ClientStatus(*self._client.wait_ready(min(left_ms, WAIT_SLICE_MS)))
            if status.connected:
                return
            if status.disabled or left_ms == 0:
                raise ConnectionError(status.detail)

    def set_deadlines(self, deadline_ms: float, bulk_deadline_ms: float) -> None:
        self._client.set_deadlines(deadline_ms, bulk_deadline_ms)

    def admit(self, slot: int) -> None:
        """Gives a free slot to a new request, which starts in prefill."""
        self._client.admit(slot)

    def append(self, slot: int, first_pos: int, rows: Any) -> None:
        """Copies the rows of the positions from `first_pos` on, or the last window of them.

        `rows` is a NumPy array or a PyTorch tensor with one row per index of its first dimension, in bfloat16 or as its
        bits.
        """
        geometry = self.spec.geometry
        _check_rows(rows, geometry.row_bytes)
        if first_pos < 0:
            raise UsageError(f"first_pos is {first_pos}; positions start at 0")
        skipped = max(0, len(rows) - geometry.window)
        self._client.append(slot, first_pos + skipped, _bytes_of(rows[skipped:]).reshape(-1, geometry.row_bytes))

    def resume(self, slot: int, anchor_pos: int) -> Resumption:
        """For a request that comes back, after preemption or a restore, with its anchor at `anchor_pos`."""
        return Resumption(*self._client.resume(slot, anchor_pos))

    def release(self, slot: int) -> None:
        """For a request that has completed or been cancelled."""
        self._client.release(slot)

    def draft(self, asks: Iterable[Ask]) -> list[Drafts]:
        """A whole round. The results are in the order of the asks."""
        return _round(self._client.draft(asks))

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


def _is_tensor(rows: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(rows, torch.Tensor)


def _check_rows(rows: Any, row_bytes: int) -> None:
    if not isinstance(rows, np.ndarray) and not _is_tensor(rows):
        raise UsageError(f"the rows are a {type(rows).__name__}; give a NumPy array or a PyTorch tensor")
    if str(rows.dtype).removeprefix("torch.") not in ROW_DTYPES:
        raise UsageError(f"the rows are {rows.dtype}; give bfloat16, or its bits as uint16, int16 or uint8")
    if rows.ndim < 2 or math.prod(rows.shape[1:]) * rows.itemsize != row_bytes:
        raise UsageError(f"the rows have the shape {tuple(rows.shape)}; give [n, ...] with {row_bytes} bytes to a row")


def _bytes_of(rows: Any) -> NDArray[np.uint8]:
    if _is_tensor(rows):
        rows = rows.detach().cpu().contiguous().view(sys.modules["torch"].uint8).numpy()
    return np.ascontiguousarray(rows).view(np.uint8)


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
