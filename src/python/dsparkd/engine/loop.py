"""The decoding loop: ask for drafts, verify them in one pass of the target, keep what it agrees with."""

from __future__ import annotations

import math
import secrets
import time
import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from dsparkd import Client
from dsparkd.engine.remote import NO_PROPOSAL, RemoteDrafter
from dsparkd.engine.report import Generation, Round
from dsparkd.engine.target import Target, unwrapped
from dsparkd.engine.verify import Draft, choose_sampled

LogitsProcessor = Callable[[Tensor, Tensor], Tensor]

# Settings of a generation config that change transformers' text, each with the value at which it does nothing.
TEXT_SETTINGS: dict[str, object] = {
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "num_beams": 1,
    "guidance_scale": 1,
    **dict.fromkeys(["bad_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens", "stop_strings"]),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"]),
}
SAMPLING_SETTINGS: dict[str, object] = {"top_k": 0, "top_p": 1, "min_p": 0, "typical_p": 1}


@dataclass(frozen=True)
class Policy:
    """How the target's logits become tokens."""

    temperature: float
    logits_processor: LogitsProcessor | None
    generator: torch.Generator
    eos_tokens: Collection[int]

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
        if self.temperature:
            logits = logits / self.temperature
        if self.logits_processor:
            logits = self.logits_processor(torch.tensor([text], device=logits.device), logits[None])[0]
        return choose_sampled(logits, draft, self.generator) if self.temperature else int(logits.argmax())


def generate(
    model: PreTrainedModel,
    input_ids: Tensor | Sequence[int],
    client: Client | None,
    *,
    max_new_tokens: int = 256,
    temperature: float = 0.0,
    logits_processor: LogitsProcessor | None = None,
    seed: int | None = None,
    eos_token_id: int | Collection[int] | None = None,
    slot: int = 0,
    max_deadline_ms: int = 5000,
    on_round: Callable[[Round], None] | None = None,
    projected_rows: bool = True,
) -> Generation:
    """Continues one prompt with a causal language model, faster where the worker's drafts are right.

    The text is the target's own: the same tokens at temperature 0, and the same distribution above it. Rounds without
    drafts decode one token, so a worker that goes away costs only speed, and `client=None` is the baseline.

    Of the model's generation config only `eos_token_id` is used, as the default. Top-k, penalties and the like go in
    `logits_processor`, which runs after the temperature; without one, a warning names those that are left out. The
    client's deadlines are refitted every round, up to `max_deadline_ms`. `on_round` sees the prefill and each round.
    With `projected_rows`, it calls the client's `prefer_projected_rows`, if the client is connected.
    """
    model = unwrapped(model)
    if logits_processor is None:
        _warn_of_unused_settings(model, TEXT_SETTINGS | (SAMPLING_SETTINGS if temperature else {}))
    text = _prompt_tokens(input_ids, model.config.get_text_config().vocab_size)
    if max_new_tokens < 1 or max_deadline_ms < 1 or not 0 <= temperature < math.inf:
        raise ValueError("max_new_tokens and max_deadline_ms must be at least 1, and temperature finite and 0 or more")
    generator = torch.Generator().manual_seed(secrets.randbits(63) if seed is None else seed)
    policy = Policy(temperature, logits_processor, generator, _eos_tokens(model, eos_token_id))
    target = Target(model, client.spec.geometry.num_spec if client else 0)
    end = len(text) + max_new_tokens
    rounds: list[Round] = []

    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode())
        remote = None
        if client:
            draft_seed = int(torch.randint(1 << 62, (), generator=generator)) if temperature else None
            remote = stack.enter_context(RemoteDrafter(model, client, slot, draft_seed, max_deadline_ms))
            # A projection that came later would drop the prompt's rows.
            if projected_rows and client.status().connected:
                client.prefer_projected_rows()

        while not rounds or (len(text) < end and text[-1] not in policy.eos_tokens):
            known = len(text)
            drafts, outcome, draft_ms = remote.propose(text[-1], end - known - 1) if remote and rounds else NO_PROPOSAL
            start = time.perf_counter()
            if rounds:
                logits = target.extend([text[-1], *(draft.token for draft in drafts)])
            else:
                logits = target.prefill(text, client.spec.geometry.window if client else 0)
            accepted = policy.verify(text, logits, drafts)
            # The newest token is the next anchor and has no row yet, even if it is a draft that ended the text.
            unused = len(drafts) - (len(text) - 1 - known)
            target.roll_back(unused)
            if remote:
                remote.commit(len(text) - 1, unused)
            target_ms = 1000 * (time.perf_counter() - start)
            rounds.append(Round(tuple(text[known:]), len(drafts), accepted, outcome, draft_ms, target_ms))
            if on_round:
                on_round(rounds[-1])
    return Generation(torch.tensor([text], device=model.device), rounds[0], tuple(rounds[1:]))


def _warn_of_unused_settings(model: PreTrainedModel, settings: dict[str, object]) -> None:
    config = model.generation_config
    if unused := [name for name, neutral in settings.items() if getattr(config, name, None) not in (None, [], neutral)]:
        warnings.warn(
            f"dsparkd.generate leaves out {', '.join(unused)} of the model's generation config; "
            "give a logits_processor to apply them",
            stacklevel=3,
        )


def _prompt_tokens(input_ids: Tensor | Sequence[int], vocab_size: int) -> list[int]:
    ids = torch.as_tensor(input_ids)
    if ids.numel() == 0 or ids.is_floating_point() or ids.shape not in ((ids.numel(),), (1, ids.numel())):
        raise ValueError(f"input_ids must be the token ids of one prompt, [n] or [1, n], not {ids.dtype}{[*ids.shape]}")
    if ids.min() < 0 or ids.max() >= vocab_size:
        raise ValueError(f"input_ids has tokens outside the model's vocabulary of {vocab_size}; use its own tokenizer")
    return ids.flatten().tolist()


def _eos_tokens(model: PreTrainedModel, given: int | Collection[int] | None) -> Collection[int]:
    eos = model.generation_config.eos_token_id if given is None else given
    return [eos] if isinstance(eos, int) else eos or []
