"""The decoding loop: ask for drafts, verify them in one pass of the target, keep what it agrees with."""

from __future__ import annotations

import math
import secrets
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor
from transformers import PreTrainedModel

from dsparkd import Client
from dsparkd.engine.policy import LogitsProcessor, Policy, make_processors
from dsparkd.engine.remote import NO_PROPOSAL, Pass, RemoteDrafter
from dsparkd.engine.report import Generation, Round
from dsparkd.engine.target import TargetModel, unwrapped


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
    drafts: int | None = None,
) -> Generation:
    """Continues one prompt with a causal language model, faster where the worker's drafts are right.

    The text is the target's own: the same tokens at temperature 0, and the same distribution above it. Rounds without
    drafts decode one token, so a worker that goes away costs only speed, and `client=None` is the baseline.

    The model's generation config applies as in transformers, except that `temperature` alone decides on sampling.
    `logits_processor` runs after the config's penalties and the temperature, and before its top-k and the like. The
    client's deadlines are refitted every round, up to `max_deadline_ms`. `on_round` sees the prefill and each round.
    With `projected_rows`, it calls the client's `prefer_projected_rows`, if the client is connected.
    It verifies as many drafts as pay, down to none, unless `drafts` fixes their number.
    """
    model = unwrapped(model)
    text = _prompt_tokens(input_ids, model.config.get_text_config().vocab_size)
    if max_new_tokens < 1 or max_deadline_ms < 1 or not 0 <= temperature < math.inf:
        raise ValueError("max_new_tokens and max_deadline_ms must be at least 1, and temperature finite and 0 or more")
    eos_tokens = _eos_tokens(model, eos_token_id)
    processors = make_processors(model, text, max_new_tokens, temperature, eos_tokens, logits_processor)
    is_seeded, seed = seed is not None, secrets.randbits(63) if seed is None else int(seed) % 2**63
    policy = Policy(processors, eos_tokens, seed if temperature else None)
    target = TargetModel(model, client.spec.geometry.num_spec if client else 0)
    end = len(text) + max_new_tokens
    rounds: list[Round] = []
    last = Pass(list(text), 0, 0)

    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode())
        remote = None
        if client:
            options = {"first_slot": slot, "max_deadline_ms": max_deadline_ms, "drafts": drafts}
            remote = stack.enter_context(RemoteDrafter(model, client, policy.seed, is_seeded, **options))
            # A projection that came later would drop the prompt's rows.
            if projected_rows and client.status().connected:
                client.prefer_projected_rows()

        while not rounds or (len(text) < end and text[-1] not in policy.eos_tokens):
            known = len(text)
            chosen, outcome, draft_ms = (
                remote.propose(text, last, end - known - 1) if remote and rounds else NO_PROPOSAL
            )
            start = time.perf_counter()
            if rounds:
                ran = [text[-1], *(draft.token for draft in chosen)]
                logits = target.extend(ran)
            else:
                ran, logits = last.tokens, target.prefill(text, client.spec.geometry.window if client else 0)
            accepted = policy.verify(text, logits, chosen)
            # The newest token is the next anchor and has no row yet, even if it is a draft that ended the text.
            unused = len(chosen) - (len(text) - 1 - known)
            target.roll_back(unused)
            last = Pass(ran, unused, 1000 * (time.perf_counter() - start))
            if remote:
                draft_ms += remote.end_round()
            rounds.append(Round(tuple(text[known:]), len(chosen), accepted, outcome, draft_ms, last.target_ms))
            if on_round:
                on_round(rounds[-1])
    return Generation(torch.tensor([text], device=model.device), rounds[0], tuple(rounds[1:]))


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
