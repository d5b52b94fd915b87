"""The tensor work of a step: one copy to the host, one copy back, and nothing for each request."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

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


def to_host(
    staging: Staging, requests: NDArray[np.int64], step: DeviceStep, projection: Projection | None
) -> TargetStep:
    """This is the step's one wait for the device."""
    numbers = step[:-2]
    # The widest go first, so that all are aligned.
    parts = [torch.cat([tensor.to(torch.int64) for tensor in numbers]), step.tokens.to(torch.int32)]
    if step.taps:
        rows = torch.cat(list(step.taps), dim=1).to(torch.bfloat16)
        parts.append(projection(rows) if projection else rows)
    host = staging.to_host(torch.cat([part.view(-1).view(torch.uint8) for part in parts]))
    head, tokens, row_bytes = np.split(host, np.cumsum([part.nbytes for part in parts[:2]]))
    fields = np.split(head.view(np.int64), np.cumsum([len(tensor) for tensor in numbers[:-1]]))
    return TargetStep._make([requests, *fields, tokens.view(np.int32), row_bytes])


class DeviceDrafts(NamedTuple):
    """The arrays of `Proposals`, on the device."""

    ids: Tensor
    support: Tensor
    q: Tensor


def to_device(proposals: Proposals, device: torch.device) -> DeviceDrafts:
    parts = [proposals.ids[..., None], proposals.support, proposals.q.view(np.int32)]
    packed = torch.from_numpy(np.concatenate(parts, axis=2))
    # From pageable memory, the copy could wait for the device.
    packed = (packed.pin_memory() if device.type == "cuda" else packed).to(device, non_blocking=True)
    ids, support, q = packed.tensor_split([1, 1 + proposals.support.shape[2]], dim=2)
    return DeviceDrafts(ids[..., 0].long(), support.long(), q.view(torch.float32))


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

    def write(self, requests: Tensor, drafts: DeviceDrafts, temperatures: Tensor) -> None:
        rows = requests[:, None, None]
        self._values[rows, self._drafts, self._supports[requests]] = self._impossible
        # The engine divides these by the temperature. A greedy request's drafts are certain, so its logits are 0.
        self._values[rows, self._drafts, drafts.support] = drafts.q.log() * temperatures[:, None, None]
        self._supports[requests] = drafts.support
