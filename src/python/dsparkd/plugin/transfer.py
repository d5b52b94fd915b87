"""The tensor work of a step: one copy to the host, one copy back, and nothing for each request."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dsparkd import Projection
from dsparkd._rows import Staging
from dsparkd.engine_core import Proposals, TargetStep
from dsparkd.spec import SUPPORT_SIZE


class DeviceStep(NamedTuple):
    """The fields of a `TargetStep` that lie on the device, in any integer type, and the taps that make its rows."""

    starts: Tensor
    first_positions: Tensor
    rejected: Tensor
    anchors: Tensor
    samples: Tensor
    seeds: Tensor
    kv_places: Tensor
    tokens: Tensor
    taps: Sequence[Tensor]


class HostCopy:
    """Times each step and brings it to the host. On CUDA only `wait` waits, and the copy has its own stream."""

    def __init__(self, device: torch.device) -> None:
        self._staging = Staging()
        self._cuda: Any = torch.cuda if device.type == "cuda" else None
        self._stream: Any = self._cuda and self._cuda.Stream(device)
        self._began = self._ended = self._mark()
        # Of the step that is being copied.
        self._marks = self._began, self._ended
        self._fields: list[NDArray[Any]] = []

    def start_timer(self) -> None:
        self._began = self._mark()

    def stop_timer(self) -> None:
        self._ended = self._mark()

    def start(self, step: DeviceStep, projection: Projection | None) -> None:
        numbers = step[:-2]
        # The widest go first, so that all are aligned.
        parts = [torch.cat([tensor.to(torch.int64) for tensor in numbers]), step.tokens.to(torch.int32)]
        if step.taps:
            rows = torch.cat(list(step.taps), dim=1).to(torch.bfloat16)
            parts.append(projection(rows) if projection else rows)
        host = self._start_copy(torch.cat([part.view(-1).view(torch.uint8) for part in parts]))
        head, tokens, row_bytes = np.split(host, np.cumsum([part.nbytes for part in parts[:2]]))
        fields = np.split(head.view(np.int64), np.cumsum([len(tensor) for tensor in numbers[:-1]]))
        self._marks, self._fields = (self._began, self._ended), [*fields, tokens.view(np.int32), row_bytes]

    def is_done(self) -> bool:
        return not self._cuda or bool(self._stream.query())

    def wait(self, requests: NDArray[np.int64]) -> TargetStep:
        began, ended = self._marks
        if self._cuda:
            self._stream.synchronize()
        target_ms = began.elapsed_time(ended) if self._cuda else 1000 * (ended - began)
        return TargetStep._make([requests, *self._fields, target_ms])

    def _mark(self) -> Any:
        if not self._cuda:
            return time.perf_counter()
        return self._cuda.current_stream().record_event(self._cuda.Event(enable_timing=True))

    def _start_copy(self, packed: Tensor) -> NDArray[np.uint8]:
        if not self._cuda:
            return self._staging.to_host(packed)
        self._stream.wait_stream(self._cuda.current_stream())
        packed.record_stream(self._stream)
        with self._cuda.stream(self._stream):
            return self._staging.to_host(packed, wait=False)


class DeviceDrafts(NamedTuple):
    """Some requests' `Proposals`, on the device."""

    requests: Tensor
    is_verified: Tensor
    ids: Tensor
    chances: Tensor
    support: Tensor
    q: Tensor


def to_device(requests: NDArray[np.int64], proposals: Proposals, device: torch.device) -> DeviceDrafts:
    counts, ids, chances, support, q = proposals
    is_verified = np.arange(ids.shape[1]) < counts[:, None]
    by_draft = np.stack(np.broadcast_arrays(requests[:, None], is_verified, ids, chances.view(np.int32)), axis=2)
    packed = torch.from_numpy(np.concatenate([by_draft, support, q.view(np.int32)], axis=2, dtype=np.int32))
    # From pageable memory, the copy could wait for the device.
    packed = (packed.pin_memory() if device.type == "cuda" else packed).to(device, non_blocking=True)
    q_start = by_draft.shape[2] + support.shape[2]
    return DeviceDrafts(
        requests=packed[:, 0, 0].long(),
        is_verified=packed[..., 1].bool(),
        ids=packed[..., 2].long(),
        chances=packed[..., 3].view(torch.float32),
        support=packed[..., 4:q_start].long(),
        q=packed[..., q_start:].view(torch.float32),
    )


class DraftLogits:
    """Keeps an engine's dense table of draft logits up to date, by touching only the supports.

    `values` is [requests, drafts, vocabulary], and all -inf at first.
    """

    def __init__(self, values: Tensor) -> None:
        self._values = values
        self._supports = values.new_zeros((*values.shape[:2], SUPPORT_SIZE), dtype=torch.int64)
        self._drafts = torch.arange(values.shape[1], device=values.device)[None, :, None]
        # On the device, since assigning a number would upload it at every step.
        self._impossible = values.new_full((), -torch.inf)
        values[:, :, 0] = 0

    def write(self, drafts: DeviceDrafts, temperatures: Tensor) -> None:
        requests, rows = drafts.requests, drafts.requests[:, None, None]
        self._values[rows, self._drafts, self._supports[requests]] = self._impossible
        # The engine divides these by the temperature. A greedy request's drafts are certain, so its logits are 0.
        self._values[rows, self._drafts, drafts.support] = drafts.q.log() * temperatures[:, None, None]
        self._supports[requests] = drafts.support
