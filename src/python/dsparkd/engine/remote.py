"""One request's dealings with the engine core."""

from __future__ import annotations

import time
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from transformers import PreTrainedModel

from dsparkd import OUTCOMES, Client
from dsparkd._rows import bytes_of
from dsparkd._target_shape import TargetShape
from dsparkd.engine.taps import Taps
from dsparkd.engine.verify import Draft
from dsparkd.engine_core import EngineCore, TargetStep

# The core's number for the only request.
REQUESTS = np.zeros(1, np.int64)


class Pass(NamedTuple):
    """The tokens that the target ran, and how many of the last lie beyond the new anchor."""

    tokens: list[int]
    rejected: int
    target_ms: float


class Proposal(NamedTuple):
    drafts: list[Draft]
    outcome: str
    wait_ms: float


NO_PROPOSAL = Proposal([], "alone", 0.0)


class RemoteDrafter(ExitStack):
    """Holds a slot of the client, and the taps on the target, for the length of a `with` block."""

    def __init__(
        self, model: PreTrainedModel, client: Client, seed: int | None, is_seeded: bool, **options: Any
    ) -> None:
        """`seed` is None for greedy decoding, and `is_seeded` if the user gave it. The options are the core's."""
        super().__init__()
        target, geometry = model.config.get_text_config(), client.spec.geometry
        TargetShape(target.hidden_size, target.num_hidden_layers, target.vocab_size).check(geometry)
        self._seed = seed if client.sampled else None
        self._max_positions = max(geometry.window, 1 + geometry.num_spec)
        self._core = EngineCore(
            client,
            max_requests=1,
            max_drafts=geometry.num_spec,
            vocab_size=target.vocab_size,
            projected_rows=False,
            keep_memory=False,
            **options,
        )
        # Only drawn drafts can change the text.
        self._core.add_request(0, 0, is_seeded=is_seeded and self._seed is not None)
        self._taps = self.enter_context(Taps(model, geometry.taps, self._max_positions))
        self.callback(self._core.remove_request, 0)
        self.callback(self._core.finish_round)

    def propose(self, text: list[int], last: Pass, limit: int) -> Proposal:
        """At most `limit` drafts to follow the text, which the last pass has just extended."""
        if limit == 0:
            return NO_PROPOSAL
        start = time.perf_counter()
        plan, rows = self._core.plan(REQUESTS), self._taps.take()[0]
        if plan.needs_rows:
            projection = self._core.projection()
            self._core.submit(plan, self._step(text, last, projection(rows) if projection else rows))
        counts, ids, _, support, q = self._core.collect(REQUESTS)
        outcome = next((each for each in self._core.take_figures().outcomes if each in OUTCOMES), "alone")

        chosen = enumerate(ids[0, : min(limit, counts[0])].tolist())
        if self._seed is None:
            drafts = [Draft.certain(token) for _, token in chosen]
        else:
            drafts = [Draft.drawn(token, support[0, index], q[0, index]) for index, token in chosen]
        return Proposal(drafts, outcome, 1000 * (time.perf_counter() - start))

    def end_round(self) -> float:
        """Frees the client of a probe that ran beside the target's pass. Gives the wait in ms."""
        self._core.finish_round()
        return self._core.take_figures().total_wait_ms

    def _step(self, text: list[int], last: Pass, rows: Tensor) -> TargetStep:
        tokens = np.array(last.tokens[-self._max_positions :], np.int32)
        first_position = len(text) - 1 + last.rejected - len(tokens)
        numbers = np.array([first_position, last.rejected, text[-1], self._seed is not None, self._seed or 0], np.int64)
        by_token = REQUESTS[:0], tokens, bytes_of(rows, rows.shape[1] * rows.itemsize)
        return TargetStep._make([REQUESTS, np.array([0, len(tokens)]), *numbers[:, None], *by_token, last.target_ms])
