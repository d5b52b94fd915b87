"""The tensor work of a step: one copy to the host, one copy back, and nothing for each request."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from dsparkd import Projection
from dsparkd._rows import Staging
from dsparkd.spec import SUPPORT_SIZE
from dsparkd.vllm.step import Proposal, Step


def to_host(
    staging: Staging, taps: Sequence[Tensor], numbers: Sequence[Tensor], projection: Projection | None = None
) -> Step:
    """`numbers` are the fields of a `Step` after its rows. This is the step's one wait for the device."""
    rows = torch.cat(list(taps), dim=1).to(torch.bfloat16)
    rows = (projection(rows) if projection else rows).view(torch.uint8)
    # The numbers go first, so that they are aligned.
    head = torch.cat([tensor.to(torch.int64) for tensor in numbers]).view(torch.uint8)
    host = staging.to_host(torch.cat([head, rows.view(-1)]))
    fields = np.split(host[: len(head)].view(np.int64), np.cumsum([len(tensor) for tensor in numbers[:-1]]))
    return Step(host[len(head) :].reshape(rows.shape), *fields)


def packed_width(support_size: int) -> int:
    return 1 + 2 * support_size


def pack(proposal: Proposal, device: torch.device) -> Tensor:
    """As one int32 tensor, [requests, drafts, packed_width], for one copy and one broadcast."""
    parts = [proposal.ids[..., None], proposal.support, proposal.q.view(np.int32)]
    return torch.from_numpy(np.concatenate(parts, axis=2)).to(device, non_blocking=True)


class DraftLogits:
    """Keeps vLLM's dense table of draft logits up to date, by touching only the supports.

    `values` is [request indices, drafts, vocabulary], and all -inf at first.
    """

    def __init__(self, values: Tensor) -> None:
        self._values = values
        self._supports = values.new_zeros((*values.shape[:2], SUPPORT_SIZE), dtype=torch.int64)
        self._drafts = torch.arange(values.shape[1], device=values.device)[None, :, None]
        # On the device, since assigning a number would upload it at every step.
        self._impossible = values.new_full((), -torch.inf)
        values[:, :, 0] = 0

    def write(self, indices: Tensor, packed: Tensor, temperatures: Tensor) -> None:
        support = packed[..., 1 : 1 + SUPPORT_SIZE].long()
        q = packed[..., 1 + SUPPORT_SIZE :].contiguous().view(torch.float32)
        requests = indices.long()
        self._values[requests[:, None, None], self._drafts, self._supports[requests]] = self._impossible
        # vLLM divides these by the request's temperature. A greedy request's drafts are certain, so its logits are 0.
        self._values[requests[:, None, None], self._drafts, support] = q.log() * temperatures[:, None, None]
        self._supports[requests] = support
