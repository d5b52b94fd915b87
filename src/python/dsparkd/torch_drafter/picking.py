"""From logits to a draft, on the device: the best token, or one drawn as docs/protocol.md prescribes."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from dsparkd.spec import SUPPORT_SIZE

TEMPERATURE = 0.7
# Every q is a whole count out of this many.
TOTAL_COUNT = 1 << 24
TILE_LOGITS = 128


class LowRankBias(NamedTuple):
    """The term `features @ weight.T` of the logits, left unmultiplied so that a kernel need not store it."""

    features: Tensor
    weight: Tensor


class Tiles(NamedTuple):
    """Logits rounded to bfloat16, as [requests, tiles, TILE_LOGITS] with -inf at the end, and each tile's highest."""

    logits: Tensor
    highest: Tensor


class Scores(NamedTuple):
    # For each request, the index of the highest logit, the lowest on a tie.
    best: Tensor
    # Its lead over the second. Not finite if a logit is NaN or +inf, or all are -inf.
    margin: Tensor
    # Only if they were asked for.
    tiles: Tiles | None


class Draw(NamedTuple):
    # For each request, the index of the logit that was drawn.
    drawn: Tensor
    # Each [requests, SUPPORT_SIZE]: the candidates' indices, ascending, and their shares of TOTAL_COUNT.
    support: Tensor
    counts: Tensor


def with_bias(logits: Tensor, bias: LowRankBias | None) -> Tensor:
    """In float32."""
    return logits.float() if bias is None else linear(*bias).float().add_(logits)


def best_and_margin(logits: Tensor) -> tuple[Tensor, Tensor]:
    highest, best = logits.max(dim=1)  # Unlike topk, it promises the lowest index on a tie.
    return best, highest - logits.scatter(1, best[:, None], -torch.inf).amax(dim=1)


def draw(tiles: Tiles, tickets: Tensor) -> Draw:
    """`dsparkd.sample` for a batch. The host makes the `tickets`, its random numbers, before the step begins."""
    logits, indices = _candidates(tiles)
    weights = ((logits - logits[:, :1]) / TEMPERATURE).exp().double()
    counts = (weights / weights.sum(dim=1, keepdim=True) * TOTAL_COUNT).long()
    counts[:, 0] += TOTAL_COUNT - counts.sum(dim=1)
    support, order = indices.sort(dim=1)
    counts = counts.gather(1, order)
    # The last count is left out so that the place stays in range even if a NaN has made nonsense of the counts.
    place = (counts[:, :-1].cumsum(dim=1) <= tickets[:, None]).sum(dim=1, keepdim=True)
    return Draw(support.gather(1, place)[:, 0], support, counts)


def _candidates(tiles: Tiles) -> tuple[Tensor, Tensor]:
    """The SUPPORT_SIZE highest logits and their indices, in falling order, with ties to the lower index.

    They lie in the SUPPORT_SIZE highest tiles, so the rest is never read. The sorts are stable, which topk is not.
    """
    chosen = tiles.highest.sort(dim=1, descending=True, stable=True).indices[:, :SUPPORT_SIZE].sort(dim=1).values
    shortlist = tiles.logits.gather(1, chosen[:, :, None].expand(-1, -1, TILE_LOGITS)).flatten(1)
    logits, places = (part[:, :SUPPORT_SIZE] for part in shortlist.sort(dim=1, descending=True, stable=True))
    return logits.float(), chosen.gather(1, places // TILE_LOGITS) * TILE_LOGITS + places % TILE_LOGITS
