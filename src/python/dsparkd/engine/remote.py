"""One request's dealings with the worker."""

from __future__ import annotations

import time
from contextlib import ExitStack
from itertools import takewhile
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from dsparkd import Ask, Client
from dsparkd.engine.deadline import Deadline
from dsparkd.engine.taps import Taps
from dsparkd.engine.verify import Draft
from dsparkd.spec import MAX_VOCABULARY_PADDING


class Proposal(NamedTuple):
    drafts: list[Draft]
    outcome: str
    wait_ms: float


NO_PROPOSAL = Proposal([], "alone", 0.0)


class RemoteDrafter(ExitStack):
    """Holds a slot of the client, and the taps on the target, for the length of a `with` block."""

    def __init__(
        self, model: PreTrainedModel, client: Client, slot: int, sampling_seed: int | None, max_deadline_ms: int
    ) -> None:
        super().__init__()
        _check_pairing(model, client)
        self._client = client
        self._vocab_size = model.config.get_text_config().vocab_size
        self._slot = slot
        self._seed = sampling_seed if client.sampled else None
        self._deadline = Deadline(max_deadline_ms)
        self._anchor_pos = 0
        self._verified = 0
        geometry = client.spec.geometry
        with ExitStack() as undo:
            self._taps = undo.enter_context(Taps(model, geometry.taps, max(geometry.window, 1 + geometry.num_spec)))
            client.admit(slot)
            undo.callback(client.release, slot)
            self.push(undo.pop_all())

    def commit(self, anchor_pos: int, unused: int) -> None:
        """Queues the rows of the target's last pass up to the new anchor. Its last `unused` rows lie beyond that."""
        self._anchor_pos = anchor_pos
        rows = self._taps.take()[0]
        kept, window = len(rows) - unused, self._client.spec.geometry.window
        if anchor_pos <= self._client.spec.max_model_len:
            for start in range(0, kept, window):
                self._client.append(self._slot, anchor_pos - kept + start, rows[start:kept][:window])

    def propose(self, anchor_token: int, limit: int) -> Proposal:
        """At most `limit` drafts to follow the anchor; none while the worker cannot be reached."""
        spec = self._client.spec
        if limit == 0 or self._anchor_pos > spec.max_model_len or anchor_token >= spec.geometry.vocab_size:
            return NO_PROPOSAL
        sample = self._seed is not None
        ask = Ask(self._slot, anchor_token, verified=self._verified, sample=sample, seed=self._seed)
        self._client.set_deadlines(self._deadline.ms, self._deadline.max_ms)
        start = time.perf_counter()
        (reply,) = self._client.draft([ask])
        wait_ms = 1000 * (time.perf_counter() - start)
        if reply.outcome == "drafted":
            self._deadline.met(wait_ms)
        else:
            self._deadline.forget()

        # A drafter with a larger padded vocabulary can name a token that the target lacks. The drafts end before it.
        tokens = list(takewhile(lambda token: token < self._vocab_size, reply.ids[:limit].tolist()))
        if sample:
            drawn = (Draft(t, torch.tensor(reply.support[i]), torch.tensor(reply.q[i])) for i, t in enumerate(tokens))
            drafts = [draft.within(self._vocab_size) for draft in drawn]
        else:
            drafts = [Draft.certain(token) for token in tokens]
        self._verified = len(drafts)
        return Proposal(drafts, reply.outcome, wait_ms)


def _check_pairing(model: PreTrainedModel, client: Client) -> None:
    target, geometry = model.config.get_text_config(), client.spec.geometry
    if geometry.hidden != target.hidden_size or abs(geometry.vocab_size - target.vocab_size) > MAX_VOCABULARY_PADDING:
        raise ValueError(
            f"the drafter is for a target of hidden size {geometry.hidden} and vocabulary {geometry.vocab_size}, but "
            f"this one has {target.hidden_size} and {target.vocab_size}; serve the drafter that was trained for it"
        )
