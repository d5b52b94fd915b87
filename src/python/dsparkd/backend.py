"""Serves a backend that was written for PLI Labs' production worker."""

from __future__ import annotations

from typing import Any, NamedTuple

from numpy.typing import NDArray

from dsparkd._results import checked
from dsparkd.drafter import Batch, Drafter
from dsparkd.spec import DEFAULT_MAX_MODEL_LEN, NO_IDENTITY, SUPPORT_SIZE, ConfigError, Geometry, Spec


class Range(NamedTuple):
    """A slot's valid positions: from `begin` up to, but without, `end`."""

    begin: int
    end: int

    def read_lo(self, anchor_pos: int) -> int:
        positions = self._before(anchor_pos)
        return positions.start if positions else anchor_pos

    def positions(self, anchor_pos: int) -> list[int]:
        return list(self._before(anchor_pos))

    def _before(self, anchor_pos: int) -> range:
        return range(self.begin, min(self.end, anchor_pos))


class BackendDrafter(Drafter):
    """Makes the calls that such a backend expects, in its order. docs/python.md lists them."""

    def __init__(
        self,
        backend: Any,
        geometry: Geometry,
        *,
        identity: bytes = NO_IDENTITY,
        markov_identity: bytes = NO_IDENTITY,
        max_model_len: int = DEFAULT_MAX_MODEL_LEN,
        offers_greedy: bool = True,
        offers_margins: bool = False,
        offers_sampling: bool | None = None,
    ) -> None:
        if offers_sampling is None:
            offers_sampling = callable(getattr(backend, "draft_sampled", None)) and geometry.vocab_size >= SUPPORT_SIZE
        self.spec = Spec(
            geometry,
            identity=identity,
            markov_identity=markov_identity,
            max_model_len=max_model_len,
            offers_greedy=offers_greedy,
            offers_margins=offers_margins,
            offers_sampling=offers_sampling,
        )
        needed = ["set_max_model_len", "discard", "reset", "stage", "flush", "healthy", "stats"]
        needed += ["draft"] * self.spec.offers_greedy + ["draft_sampled"] * self.spec.offers_sampling
        if missing := [name for name in needed if not callable(getattr(backend, name, None))]:
            raise ConfigError(f"the backend lacks {', '.join(missing)}; add what is missing, or offer fewer modes")
        self._backend = backend
        self._sampled = False
        # What the backend said when a step failed, until the worker has asked. False stays.
        self._verdict: bool | None = None
        self._resets_due: set[int] = set()

    def begin_session(self, max_model_len: int, sampled: bool) -> None:
        self._backend.set_max_model_len(max_model_len)
        self._sampled = sampled

    def reset(self, slot: int) -> None:
        """The backend expects it within the slot's next step."""
        self._resets_due.add(slot)

    def step(self, batch: Batch) -> None:
        try:
            self._store(batch)
            if drafting := [index for index, entry in enumerate(batch.entries) if entry.wanted]:
                self._draft(batch, drafting)
        except Exception:
            self._recover(batch)
            raise

    def healthy(self) -> bool:
        if self._verdict is None:
            return bool(self._backend.healthy())
        healthy = self._verdict
        self._verdict = None if healthy else False
        return healthy

    def stats(self) -> dict[str, Any]:
        return dict(self._backend.stats())

    def _store(self, batch: Batch) -> None:
        self._backend.discard()
        for entry in batch.entries:
            if entry.slot in self._resets_due:
                self._backend.reset(entry.slot)
                self._resets_due.remove(entry.slot)
            if entry.row_count:
                self._backend.stage(entry.slot, entry.first_pos, batch.rows_of(entry))
        self._backend.flush()

    def _draft(self, batch: Batch, indices: list[int]) -> None:
        def take(name: str, values: object, results: NDArray[Any]) -> None:
            results[indices] = checked(name, values, (len(indices), *results.shape[1:]), results.dtype.type)

        entries = [batch.entries[index] for index in indices]
        requests = [(e.slot, e.anchor_token, e.anchor_pos, Range(e.begin, e.end), e.wanted) for e in entries]
        count = self.spec.geometry.num_spec
        if self._sampled:
            keys = [(_signed(entry.sampling_key), batch.step_id, entry.anchor_pos) for entry in entries]
            masks = [int(entry.sample) for entry in entries]
            ids, confidences, support, q = self._backend.draft_sampled(requests, count, keys, masks)
            take("the support", support, batch.support)
            take("q", q, batch.q)
        else:
            ids, confidences, margins = self._backend.draft(requests, count, batch.want_margins)
            if batch.want_margins:
                take("the margins", margins, batch.margins)
        take("the ids", ids, batch.ids)
        take("the confidences", confidences, batch.confidences)

    def _recover(self, batch: Batch) -> None:
        """A backend that cannot get through this counts as unhealthy, whatever it says."""
        self._verdict = False
        healthy = bool(self._backend.healthy())
        self._backend.discard()
        for entry in batch.entries:
            self._backend.reset(entry.slot)
        self._verdict = healthy


def _signed(key: int) -> int:
    return key - 2**64 if key >= 2**63 else key
