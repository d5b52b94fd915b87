"""One step of the engine in the host's memory, and the answer to it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Step(NamedTuple):
    # For each token that the target ran, rejected drafts included. A KV slot is its place in vLLM's KV cache.
    rows: NDArray[np.uint8]
    positions: NDArray[np.int64]
    kv_slots: NDArray[np.int64]
    # Where each request's tokens start, and then where the last one's end.
    starts: NDArray[np.int64]
    # For each request. One that sampled nothing is in the middle of its prefill, and has no anchor.
    rejected: NDArray[np.int64]
    sampled: NDArray[np.int64]
    anchors: NDArray[np.int64]
    seeds: NDArray[np.int64]
    has_temperature: NDArray[np.int64]


class Proposal(NamedTuple):
    """Each draft as [requests, drafts], and the distribution that it was drawn from as [requests, drafts, support]."""

    ids: NDArray[np.int32]
    support: NDArray[np.int32]
    q: NDArray[np.float32]

    @classmethod
    def certain(cls, ids: NDArray[np.int32], support_size: int) -> Proposal:
        """Of drafts that were not drawn. A token may stand in a support more than once, with the same q."""
        return cls(
            ids, np.repeat(ids[..., None], support_size, axis=2), np.ones((*ids.shape, support_size), np.float32)
        )
