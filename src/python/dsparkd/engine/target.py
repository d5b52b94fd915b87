"""The target model with its cache, which can take back the drafts that it rejects."""

from __future__ import annotations

import inspect
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel


class Target:
    def __init__(self, model: PreTrainedModel, max_drafts: int) -> None:
        self._model = model
        self._max_drafts = max_drafts
        self._parameters = inspect.signature(model.forward).parameters
        # Under any other name the cache would vanish into **kwargs, and each token would be decoded without context.
        if model.config.is_encoder_decoder or "cache" not in self._parameters:
            raise ValueError(f"{type(model).__name__} is not a causal language model whose forward takes a `cache`")
        self._cache = DynamicCache(config=model.config)
        if max_drafts and not self._cache.is_croppable:
            raise ValueError(f"the cache of {type(model).__name__} cannot be rolled back, so it cannot verify drafts")

    def prefill(self, prompt: Sequence[int]) -> Tensor:
        """The logits after the prompt's last token, as [1, vocabulary]."""
        logits = self.extend(prompt, **({"logits_to_keep": 1} if "logits_to_keep" in self._parameters else {}))[-1:]
        # Sliding and recurrent layers now keep what a rollback needs. Any earlier, they would keep the whole prompt.
        self._cache.activate_past_recording(recurrent_states_to_keep=self._max_drafts)  # type: ignore[no-untyped-call]
        return logits

    def extend(self, tokens: Sequence[int], **options: int) -> Tensor:
        """The float32 logits after each of the tokens."""
        input_ids = torch.tensor([tokens], device=self._model.device)
        logits: Tensor = self._model(input_ids, cache=self._cache, use_cache=True, **options).logits
        return logits[0].float()

    def roll_back(self, count: int) -> None:
        """Due after every `extend`, even with 0: that is when those layers drop what they kept."""
        self._cache.crop(-count)
