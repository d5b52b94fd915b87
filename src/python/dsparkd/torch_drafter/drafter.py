"""The worker's `Drafter` calls, on top of the pipeline."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dsparkd import Batch, Drafter, Projection, Spec, sample
from dsparkd.torch_drafter.cache import PAGE_POSITIONS
from dsparkd.torch_drafter.model import Model
from dsparkd.torch_drafter.pipeline import NewRows, Pipeline, Request
from dsparkd.torch_drafter.runner import Runner

CLIENT_DEADLINE_MS = 50
WARM_UP_STEPS = 3
REHEARSED_CONTEXT = 256

log = logging.getLogger("dsparkd")


class TorchDrafter(Drafter):
    reads_step_ids = True
    _pipeline: Pipeline

    def __init__(self, model: Model, spec: Spec, runner: Runner) -> None:
        self.spec = spec
        self._model = model
        self._runner = runner
        tokens = model.draft_tokens
        self._draft_tokens = np.arange(model.config.vocab_size) if tokens is None else tokens.cpu().numpy()
        self._warm_step_ms = 0.0
        self._non_finite_entries = 0
        self._cache_full_entries = 0

    def row_projection(self) -> Projection:
        matrix = self._model.fc.weight.detach().to("cpu", torch.bfloat16).view(torch.int16).numpy().view(np.uint16)
        norm = self._model.hidden_norm.weight.detach().to("cpu", torch.float32).numpy()
        return Projection(matrix, norm, self._model.config.rms_norm_eps)

    def prepare(self, arena: NDArray[np.uint8]) -> None:
        self._runner.register(arena)
        with self._runner.running():
            self._pipeline = Pipeline(self._model, self.spec.geometry, self._runner)
            self._pipeline.limit_positions(self.spec.max_model_len)
            self._warm_step_ms = min(self._rehearse_ms() for _ in range(WARM_UP_STEPS))
        if self._warm_step_ms > CLIENT_DEADLINE_MS:
            log.warning(
                "a warmed-up step with every slot in use takes %.0f ms on %s, and clients give up after %d ms by "
                "default: raise their deadline, use fewer slots or use a faster device",
                self._warm_step_ms,
                self._runner.device,
                CLIENT_DEADLINE_MS,
            )

    def begin_session(self, max_model_len: int, sampled: bool) -> None:
        with self._runner.running():
            self._pipeline.limit_positions(max_model_len)

    def reset(self, slot: int) -> None:
        self._pipeline.cache.release(slot)

    def step(self, batch: Batch) -> None:
        entries = batch.entries
        for index, entry in enumerate(entries):
            if not self._pipeline.cache.hold(entry.slot, entry.begin, entry.end):
                batch.failed[index] = 1
                self._cache_full_entries += 1
        served = [index for index in range(len(entries)) if not batch.failed[index]]
        storing = {index: entries[index] for index in served if entries[index].row_count}
        drafting = [index for index in served if entries[index].wanted]
        with self._runner.running():
            runs = [NewRows(e.slot, e.first_row, e.row_count, e.first_pos) for e in storing.values()]
            self._pipeline.store(batch.rows, runs)
            for group in self._pipeline.groups([entries[index].slot for index in drafting]):
                self._draft(batch, [drafting[place] for place in group])
            finite = self._pipeline.finite_rows()
        for index, entry in storing.items():
            if not finite[entry.first_row : entry.first_row + entry.row_count].all():
                batch.failed[index] = 1
                self._non_finite_entries += 1

    def healthy(self) -> bool:
        try:
            with self._runner.running():
                self._pipeline.finite_rows()
        except RuntimeError:  # After a fault on the GPU every later call fails too, until the process ends.
            return False
        return True

    def stats(self) -> dict[str, Any]:
        return {
            "device": str(self._runner.device),
            "dtype": str(self._model.fc.weight.dtype).removeprefix("torch."),
            "warm_step_ms": round(self._warm_step_ms, 3),
            "non_finite_entries": self._non_finite_entries,
            "cached_positions": PAGE_POSITIONS * self._pipeline.cache.pages_in_use(),
            "cache_full_entries": self._cache_full_entries,
        }

    def _draft(self, batch: Batch, indices: Sequence[int]) -> None:
        """Drafts for the entries at `indices`. The worker itself fails one whose results are not finite."""
        entries = [batch.entries[index] for index in indices]
        self._pipeline.begin_blocks([Request(e.slot, e.begin, e.anchor_token, e.anchor_pos) for e in entries])
        for position in range(max(entry.wanted for entry in entries)):
            self._pipeline.pick(position)
            if any(entry.sample for entry in entries):
                self._draw(batch, indices, position)
        picks = self._pipeline.picks()
        for request, (index, entry) in enumerate(zip(indices, entries, strict=True)):
            batch.ids[index, : entry.wanted] = picks.ids[request, : entry.wanted]
            batch.confidences[index, : entry.wanted] = picks.confidences[request, : entry.wanted]
            if batch.want_margins:
                batch.margins[index, : entry.wanted] = picks.margins[request, : entry.wanted]

    def _draw(self, batch: Batch, indices: Sequence[int], position: int) -> None:
        """Swaps the best token for a drawn one, before the next position's heads read it."""
        for request, (index, logits) in enumerate(zip(indices, self._pipeline.logits(position), strict=True)):
            entry = batch.entries[index]
            if not entry.sample or position >= entry.wanted:
                continue
            support, q = batch.support[index, position], batch.q[index, position]
            drawn = sample(logits, entry.sampling_key, entry.step_id, entry.anchor_pos + position, support, q)
            if drawn is None:
                batch.failed[index] = 1
            else:
                support[:] = self._draft_tokens[support]
                self._pipeline.replace_pick(position, request, int(self._draft_tokens[drawn]))

    def _rehearse_ms(self) -> float:
        """Times a large decode round: every slot drafts, after all of its last drafts were accepted."""
        geometry, pipeline = self.spec.geometry, self._pipeline
        end = min(geometry.window, REHEARSED_CONTEXT)
        count = min(1 + geometry.num_spec, end, geometry.max_rows // geometry.max_slots)
        slots = [slot for slot in range(geometry.max_slots) if pipeline.cache.hold(slot, 0, end)]
        rows = np.zeros((len(slots) * count, geometry.row_bytes), dtype=np.uint8)
        start = time.perf_counter()
        pipeline.store(rows, [NewRows(slot, place * count, count, end - count) for place, slot in enumerate(slots)])
        for group in pipeline.groups(slots):
            pipeline.begin_blocks([Request(slots[place], 0, 0, end) for place in group])
            for position in range(geometry.num_spec):
                pipeline.pick(position)
            pipeline.picks()
        taken_ms = 1000 * (time.perf_counter() - start)
        for slot in slots:
            self.reset(slot)
        return taken_ms
