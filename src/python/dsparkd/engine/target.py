"""The target model with its cache, which can take back the drafts that it rejects."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel

# Its name in newer releases of transformers, and in older ones.
CACHE_ARGUMENTS = ("cache", "past_key_values")


def unwrapped(model: nn.Module) -> PreTrainedModel:
    """The model inside wrappers such as PEFT's, torch.compile's or DataParallel. PEFT's adapters live in its layers."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            return module
        if getattr(getattr(module, "active_peft_config", None), "is_prompt_learning", False):
            raise ValueError("a model with a learned prompt is not supported; use an adapter such as LoRA")
    raise ValueError(f"{type(model).__name__} holds no transformers model")


class TargetModel:
    def __init__(self, model: PreTrainedModel, max_drafts: int) -> None:
        self._model = model
        self._max_drafts = max_drafts
        self._parameters = inspect.signature(model.forward).parameters
        # Under any other name the cache would vanish into **kwargs, and each token would be decoded without context.
        cache_argument = next((name for name in CACHE_ARGUMENTS if name in self._parameters), None)
        if model.config.is_encoder_decoder or cache_argument is None:
            raise ValueError(f"{type(model).__name__} is not a causal language model whose forward takes a `cache`")
        self._cache = DynamicCache(config=model.config)
        self._arguments: dict[str, Any] = {cache_argument: self._cache, "use_cache": True}

    def prefill(self, prompt: Sequence[int], tapped_rows: int) -> Tensor:
        """The logits after the prompt's last token, as [1, vocabulary]. Every layer runs on its last `tapped_rows`."""
        # Some families run their last layers only where logits are wanted. The output table still sees one position.
        options = {"logits_to_keep": max(tapped_rows, 1)} if "logits_to_keep" in self._parameters else {}
        with ExitStack() as hooks:
            if (head := self._model.get_output_embeddings()) is not None:  # type: ignore[no-untyped-call]
                hooks.enter_context(head.register_forward_pre_hook(lambda _, inputs: (inputs[0][:, -1:], *inputs[1:])))
            logits = self.extend(prompt, **options)[-1:]
        # Older releases of transformers know this only once the cache has been used, and keep no recurrent states.
        if self._max_drafts and not self._cache.is_croppable:
            raise ValueError(
                f"the cache of {type(self._model).__name__} cannot be rolled back, so it cannot verify drafts; "
                "a newer transformers may be able to"
            )
        # Sliding and recurrent layers now keep what a rollback needs. Any earlier, they would keep the whole prompt.
        record: Any = self._cache.activate_past_recording
        record(**{"recurrent_states_to_keep": self._max_drafts} if inspect.signature(record).parameters else {})
        return logits

    def extend(self, tokens: Sequence[int], **options: int) -> Tensor:
        """The float32 logits after each of the tokens."""
        input_ids = torch.tensor([tokens], device=self._model.device)
        logits: Tensor = self._model(input_ids, **self._arguments, **options).logits
        return logits[0].float()

    def roll_back(self, count: int) -> None:
        """Due after every `extend`, even with 0: that is when those layers drop what they kept."""
        self._cache.crop(-count)
