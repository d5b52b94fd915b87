"""Decides whether a sampled draft stands, in a way that leaves the target's distribution as it was."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Draft(NamedTuple):
    """A token, and the distribution that it was drawn from: probabilities `q` on the ids `support`."""

    token: int
    support: Tensor
    q: Tensor

    @classmethod
    def certain(cls, token: int) -> Draft:
        """A greedy draft, which is a draw from a distribution with one outcome."""
        return cls(token, torch.tensor([token]), torch.ones(1))

    @classmethod
    def drawn(cls, token: int, support: NDArray[np.int32], q: NDArray[np.float32]) -> Draft:
        """From a distribution as the core gives it, which may be padded, repeat a token and need normalising."""
        support, q = support[q > 0], q[q > 0]
        distinct, firsts = np.unique(support, return_index=True)
        return cls(token, torch.tensor(distinct), torch.tensor(q[firsts] / q[firsts].sum()))


def draws_at(seed: int, position: int) -> np.random.Generator:
    """The random numbers for one token. They do not depend on how many were used for the tokens before it."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(position,)))


def choose_sampled(logits: Tensor, draft: Draft | None, draws: np.random.Generator) -> int:
    """A token distributed as softmax(logits) that equals the draft as often as any such token can.

    This is the rejection rule of Leviathan et al. (arXiv 2211.17192): keep the draft with probability p / q, or else
    draw from what p has in excess of q. The draft itself has no excess then, so equality tells acceptance.

    A certain draft stands just as often if the token is drawn without regard to it, and so it cannot change the text.
    """
    p = logits.softmax(dim=0).to("cpu", torch.float64)
    if draft is not None and len(draft.support) > 1:
        q = torch.zeros_like(p).index_add_(0, draft.support, draft.q.double())
        if draws.random() * q[draft.token] < p[draft.token]:
            return draft.token
        excess = (p - q).clamp_(min=0)
        if not excess.any():  # p and q differ by rounding alone.
            return draft.token
        p = excess
    return int(draws.choice(len(p), p=(p / p.sum()).numpy()))
