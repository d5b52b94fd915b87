"""The small heads that follow the transformer, and make each draft depend on the one before it."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from dsparkd.torch_drafter.config import Config
from dsparkd.torch_drafter.picking import LowRankBias

# Never drawn and never best. Unlike minus infinity, it is not taken for a fault.
OUT_OF_REACH = -1e30


class MarkovHead(nn.Module):
    """A low-rank bias on the logits that makes each draft depend on the token before it."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        rank = config.markov_rank
        self.kind = config.markov_head_type
        self.markov_w1 = nn.Embedding(config.vocab_size, rank)
        self.markov_w2 = nn.Linear(rank, config.draft_vocab_size, bias=False)
        if self.kind == "gated":
            self.gate_proj = nn.Linear(config.hidden_size + rank, rank)
        if self.kind == "rnn":
            self.joint_proj = nn.Linear(2 * rank + config.hidden_size, 3 * rank)

    def forward(self, hidden: Tensor, previous_tokens: Tensor, state: Tensor) -> tuple[LowRankBias, Tensor]:
        """The bias, and the next position's state. Only the rnn kind uses the state, which starts a block as zeros."""
        features = self.markov_w1(previous_tokens)
        if self.kind == "gated":
            features = features * self.gate_proj(torch.cat([hidden, features], dim=-1)).sigmoid()
        if self.kind == "rnn":
            keep, candidate, output = self.joint_proj(torch.cat([state, features, hidden], dim=-1)).chunk(3, dim=-1)
            state = torch.lerp(candidate.tanh(), state, keep.sigmoid())
            features = output.tanh()
        return LowRankBias(features, self.markov_w2.weight), state


class ConfidenceHead(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        markov_width = config.markov_rank if config.confidence_head_with_markov else 0
        self.proj = nn.Linear(config.hidden_size + markov_width, 1, bias=config.family == "block")


class Selector(nn.Module):
    """DFlash 2's head. The best few logits are the candidates, and each gains a term for the token before it."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        rank, self.count = config.selector_rank, config.selector_candidates
        self.predecessor_codebook = nn.Parameter(torch.zeros(config.vocab_size, rank))
        self.successor_codebook = nn.Parameter(torch.zeros(config.vocab_size, rank))
        self.hidden_projection = nn.Linear(config.hidden_size, rank, bias=False)

    def forward(self, logits: Tensor, hidden: Tensor, previous_tokens: Tensor, draft_tokens: Tensor | None) -> Tensor:
        """Gives new logits: the candidates' scores, with all others out of reach."""
        scores, indices = logits.topk(self.count, dim=1)
        query = self.predecessor_codebook[previous_tokens] * self.hidden_projection(hidden)
        codes = self.successor_codebook[indices if draft_tokens is None else draft_tokens[indices]]
        scores = scores + (codes.float() * query[:, None]).sum(dim=2)
        return torch.full_like(logits, OUT_OF_REACH).scatter_(1, indices, scores)
