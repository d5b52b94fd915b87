"""One request's dealings with the engine core."""

from __future__ import annotations

import time
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedModel

from dsparkd import OUTCOMES, Client
from dsparkd._rows import bytes_of
from dsparkd._target_shape import TargetShape
from dsparkd.engine.taps import Taps
from dsparkd.engine.verify import Draft
from dsparkd.engine_core import EngineCore, TargetStep

# The core's number for the only request.
REQUESTS = np.zeros(1, np.int64)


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
        target, geometry = model.config.get_text_config(), client.spec.geometry
        TargetShape(target.hidden_size, target.num_hidden_layers, target.vocab_size).check(geometry)
        self._seed = sampling_seed if client.sampled else None
        self._max_positions = max(geometry.window, 1 + geometry.num_spec)
        self._core = EngineCore(
            client,
            max_requests=1,
            max_drafts=geometry.num_spec,
            vocab_size=target.vocab_size,
            first_slot=slot,
            projected_rows=False,
            keep_memory=False,
            max_deadline_ms=max_deadline_ms,
        )
        self._taps = self.enter_context(Taps(model, geometry.taps, self._max_positions))
        self.callback(self._core.remove_request, 0)
        self.callback(self._core.finish_round)

    def propose(self, text: list[int], ran: list[int], rejected: int, limit: int) -> Proposal:
        """At most `limit` drafts to follow the text. The target's last pass `ran` the tokens up to its anchor, and then
        `rejected` more.
        """
        if limit == 0:
            return NO_PROPOSAL
        start = time.perf_counter()
        plan, tokens = self._core.plan(REQUESTS), np.array(ran[-self._max_positions :], np.int32)
        rows = self._taps.take()[0]
        if projection := self._core.projection():
            rows = projection(rows)
        first_position = len(text) - 1 + rejected - len(tokens)
        numbers = np.array([first_position, rejected, text[-1], self._seed is not None, self._seed or 0], np.int64)
        fields = [REQUESTS, np.array([0, len(tokens)]), *numbers[:, None], REQUESTS[:0], tokens]
        self._core.submit(plan, TargetStep._make([*fields, bytes_of(rows, rows.shape[1] * rows.itemsize)]))
        counts, ids, support, q = self._core.collect(REQUESTS)
        outcome = next((each for each in self._core.take_figures().outcomes if each in OUTCOMES), "alone")

        chosen = enumerate(ids[0, : min(limit, counts[0])].tolist())
        if self._seed is None:
            drafts = [Draft.certain(token) for _, token in chosen]
        else:
            drafts = [Draft.drawn(token, support[0, index], q[0, index]) for index, token in chosen]
        return Proposal(drafts, outcome, 1000 * (time.perf_counter() - start))
