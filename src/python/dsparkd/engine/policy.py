"""How the target's logits become tokens: as in transformers' `generate`, by its own processors."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import GenerationMixin, LogitsProcessorList, PreTrainedModel, TemperatureLogitsWarper

from dsparkd.engine.verify import Draft, choose_sampled, draws_at

LogitsProcessor = Callable[[Tensor, Tensor], Tensor]

# These need other passes of the target, or a tokenizer. Each stands with the value at which it does nothing.
UNSUPPORTED_SETTINGS: dict[str, object] = {
    "num_beams": 1,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "token_healing": False,
    **dict.fromkeys(["stop_strings", "dola_layers", "constraints", "force_words_ids"]),
}


@dataclass(frozen=True)
class Policy:
    processors: LogitsProcessorList
    eos_tokens: Collection[int]
    # None is greedy.
    seed: int | None

    def verify(self, text: list[int], logits: Tensor, drafts: Sequence[Draft]) -> int:
        """Appends the drafts that stand and then the target's own token to `text`. Returns how many stood."""
        for index, draft in enumerate([*drafts, None]):
            text.append(self._choose(text, logits[index], draft))
            if draft is None or text[-1] != draft.token:
                break
            if text[-1] in self.eos_tokens:
                return index + 1
        return index

    def _choose(self, text: list[int], logits: Tensor, draft: Draft | None) -> int:
        if self.processors:
            process: LogitsProcessor = self.processors  # type: ignore[assignment]
            logits = process(torch.tensor([text], device=logits.device), logits[None])[0]
        if self.seed is None:
            return int(logits.argmax())
        return choose_sampled(logits, draft, draws_at(self.seed, len(text)))


def make_processors(
    model: PreTrainedModel,
    prompt: list[int],
    max_new_tokens: int,
    temperature: float,
    eos_tokens: Collection[int],
    given: LogitsProcessor | None,
) -> LogitsProcessorList:
    """The generation config's penalties, then the temperature, then `given`, then the config's top-k and the like."""
    _refuse_unsupported_settings(model)
    ours: list[object] = [TemperatureLogitsWarper(float(temperature))] if temperature not in (0, 1) else []
    if given is not None:
        # One by one, since transformers lets each take the place of the config's own of that class.
        ours += given if isinstance(given, list) else [given]
    input_ids = torch.tensor([prompt], device=model.device)
    # transformers prepares everything for a decoding loop of the caller's, and this one just hands the processors back.
    processors: LogitsProcessorList = GenerationMixin.generate(
        model,
        input_ids,
        attention_mask=torch.ones_like(input_ids),
        custom_generate=lambda _model, _input_ids, logits_processor, **_: logits_processor,
        logits_processor=LogitsProcessorList(ours),
        do_sample=temperature > 0,
        temperature=1.0,
        max_length=len(prompt) + max_new_tokens,
        max_new_tokens=None,
        eos_token_id=list(eos_tokens) or None,
        num_return_sequences=1,
        use_cache=False,
        cache_implementation=None,
    )
    return processors


def _refuse_unsupported_settings(model: PreTrainedModel) -> None:
    for name, neutral in UNSUPPORTED_SETTINGS.items():
        if getattr(model.generation_config, name, None) not in (None, [], neutral):
            raise ValueError(
                f"dsparkd.generate cannot apply the generation config's {name}; "
                f"set model.generation_config.{name} = None to decode without it"
            )
