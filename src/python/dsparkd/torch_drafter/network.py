"""What the pipeline asks of every family's network."""

from __future__ import annotations

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from dsparkd.projection import Projection
from dsparkd.torch_drafter.attention import AttentionRule
from dsparkd.torch_drafter.cache import CacheShape
from dsparkd.torch_drafter.config import Config
from dsparkd.torch_drafter.stack import Stack


class Network(nn.Module, ABC):
    """Attributes carry the names that the reader gives the tensors. Buffers stay in float32 whatever `dtype` is."""

    lm_head: nn.Linear
    # The token that each logit stands for, in ascending order. None if that is its index.
    draft_tokens: Tensor | None

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        reduced = config.draft_vocab_size < config.vocab_size
        self.register_buffer("draft_tokens", torch.arange(config.draft_vocab_size) if reduced else None)

    @property
    def dtype(self) -> torch.dtype:
        return self.lm_head.weight.dtype

    @property
    @abstractmethod
    def cache_shape(self) -> CacheShape: ...

    @property
    @abstractmethod
    def attention_rules(self) -> list[AttentionRule]:
        """One for each layer."""

    def row_projection(self) -> Projection | None:
        """The first step on a row, if an engine can do it."""
        return None

    def join_projections(self) -> None:
        """For serving, once the weights are on their device: fewer and larger matrix products."""
        for module in self.modules():
            if isinstance(stack := getattr(module, "stack", None), Stack):
                stack.join()


def projection_of(matrix: Tensor, norm: Tensor, epsilon: float) -> Projection:
    bits = matrix.detach().to("cpu", torch.bfloat16).view(torch.uint16)
    return Projection(bits.numpy(), norm.detach().to("cpu", torch.float32).numpy(), epsilon)
