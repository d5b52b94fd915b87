"""What `generate` tells its caller."""

from __future__ import annotations

from dataclasses import dataclass
from statistics import fmean

from torch import Tensor


@dataclass(frozen=True)
class Round:
    """One pass of the target."""

    tokens: tuple[int, ...]
    """The accepted drafts, then the target's own token unless a draft ended the text."""
    drafted: int
    accepted: int
    outcome: str
    """The client's word on the drafts, such as "drafted" or "disconnected"; "alone" if none were asked for."""
    draft_ms: float
    """The wait for the worker, network included."""
    target_ms: float


@dataclass(frozen=True)
class Generation:
    """The figures cover decoding alone, without the prefill. They are 0 if the first token was also the last."""

    sequences: Tensor
    """[1, length]: the prompt and the new tokens, as transformers' `generate` returns them."""
    prefill: Round
    rounds: tuple[Round, ...]

    @property
    def accepted_length(self) -> float:
        """Tokens per round, counting the target's own: 1 means that drafting gained nothing."""
        return fmean([len(each.tokens) for each in self.rounds] or [0])

    @property
    def round_ms(self) -> float:
        return fmean([each.draft_ms + each.target_ms for each in self.rounds] or [0])

    @property
    def tokens_per_s(self) -> float:
        return 1000 * self.accepted_length / self.round_ms if self.rounds else 0.0
