"""Decides which drafts stand, for a whole batch on the device, and leaves the target's distribution as it was.

A block has a row for each request: its anchor, then its drafts. Each function gives how many of them stand, and the
token that follows those.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad


def by_picks(block: Tensor, picks: Tensor) -> tuple[Tensor, Tensor]:
    """`picks` are the target's own tokens after each of the block's, so the text does not depend on the drafts."""
    stood = (picks[:, :-1] == block[:, 1:]).cumprod(1).sum(1)
    return stood, picks.gather(1, stood[:, None])[:, 0]


def by_rejection(block: Tensor, p: Tensor, support: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
    """Keeps a draft with the probability p / q, or else draws from what p has in excess of q.

    `p` is [requests, block, vocabulary]. The drafts' distributions are as the core gives them, and stay that sparse.
    """
    is_repeat = (support[..., :, None] == support[..., None, :]).tril(-1).any(-1)
    q = q.masked_fill(is_repeat, 0)
    q = q / q.sum(-1, keepdim=True)
    drafts = block[:, 1:, None]
    p_of_draft, q_of_draft = p[:, :-1].gather(2, drafts)[..., 0], (q * (support == drafts)).sum(-1)
    stood = (torch.rand_like(q_of_draft) * q_of_draft < p_of_draft).cumprod(1).sum(1)

    # If all stand, there is no draft at the next place and so nothing to subtract.
    at_next = torch.arange(len(block), device=block.device), stood
    support, q, whole = pad(support, (0, 0, 0, 1))[at_next], pad(q, (0, 0, 0, 1))[at_next], p[at_next].float()
    excess = whole.scatter_add(1, support, -q).clamp_(min=0)
    # It is empty if p and q differ by rounding alone.
    return stood, torch.multinomial(excess.where(excess.any(1, keepdim=True), whole), 1)[:, 0]
