"""The worker's `Drafter` calls, on top of the pipeline."""

from __future__ import annotations

import logging
import time
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dsparkd import Batch, ConfigError, Drafter, Entry, Geometry, Projection, Spec
from dsparkd.torch_drafter import self_check
from dsparkd.torch_drafter.attention import PAGE_POSITIONS
from dsparkd.torch_drafter.kernels import PLAIN
from dsparkd.torch_drafter.network import Network
from dsparkd.torch_drafter.picking import TOTAL_COUNT
from dsparkd.torch_drafter.pipeline import Pipeline
from dsparkd.torch_drafter.plan import Request
from dsparkd.torch_drafter.runner import FastPath, Runner
from dsparkd.torch_drafter.stages import Compiler

CLIENT_DEADLINE_MS = 50
WARM_UP_STEPS = 3
# The timing grows its contexts up to the window, but not once a step is this far beyond any deadline.
FIRST_TIMED_CONTEXT = 256
TIMED_CONTEXT_GROWTH = 8
HOPELESS_STEP_MS = 1000
# It then adds requests, until they are all there or miss the deadline.
TIMED_REQUESTS_GROWTH = 4
PLAIN_PATH = FastPath(PLAIN, Compiler)

log = logging.getLogger("dsparkd")


class TorchDrafter(Drafter):
    reads_step_ids = True
    _pipeline: Pipeline

    def __init__(self, model: Network, spec: Spec, runner: Runner) -> None:
        self.spec = spec
        self._model = model
        model.join_projections()
        self._runner = runner
        tokens = model.draft_tokens
        self._draft_tokens = np.arange(model.config.vocab_size) if tokens is None else tokens.cpu().numpy()
        self._max_model_len = spec.max_model_len
        self._warm_step_ms = 0.0
        self._non_finite_entries = 0

    def row_projection(self) -> Projection | None:
        return self._model.row_projection()

    def prepare(self, arena: NDArray[np.uint8]) -> None:
        self._runner.register(arena)
        kernels, make_compiler = checked_path(self._model, self.spec.geometry, self._runner)
        with self._runner.running():
            self._pipeline = Pipeline(self._model, self.spec.geometry, self._runner, kernels, make_compiler())
        if (share := self._pipeline.cache.capacity_pages / self._pipeline.cache.page_table.size) < 1:
            raise ConfigError(
                f"{self._runner.device} has memory for only {max(share, 0):.0%} of the full windows; free some, or "
                "leave out max_slots or window, which then follow from the memory"
            )
        requests, context, self._warm_step_ms = self._time_full_windows()
        if self._warm_step_ms > CLIENT_DEADLINE_MS:
            log.warning(
                "a step of %d requests with %d positions takes %.0f ms on %s, and clients give up after %d ms by "
                "default: for so many at once, raise their deadline, or use a smaller window or a faster device",
                requests,
                context,
                self._warm_step_ms,
                self._runner.device,
                CLIENT_DEADLINE_MS,
            )

    def begin_session(self, max_model_len: int, sampled: bool) -> None:
        self._max_model_len = max_model_len

    def reset(self, slot: int) -> None:
        self._pipeline.cache.release(slot)

    def step(self, batch: Batch) -> None:
        drafting: list[int] = []
        storing: list[int] = []
        for index, entry in enumerate(batch.entries):
            self._pipeline.cache.hold(entry.slot, entry.begin, entry.end)
            (drafting if entry.wanted else storing).append(index)
        if indices := drafting + storing:
            requests = [_request(batch.entries[index]) for index in indices]
            results = self._pipeline.step(batch.rows, requests, self._max_model_len, batch.tokens)
            self._deliver(batch, np.array(indices), requests, results)

    def healthy(self) -> bool:
        try:
            with self._runner.running():
                torch.ones(1, device=self._runner.device).item()
        except RuntimeError:  # After a fault on the GPU every later call fails too, until the process ends.
            return False
        return True

    def stats(self) -> dict[str, Any]:
        return {
            "device": str(self._runner.device),
            "dtype": str(self._model.dtype).removeprefix("torch."),
            "kernels": self._pipeline.kernels.name,
            "warm_step_ms": round(self._warm_step_ms, 3),
            "non_finite_entries": self._non_finite_entries,
            "cached_positions": PAGE_POSITIONS * self._pipeline.cache.pages_in_use(),
        }

    def _deliver(
        self, batch: Batch, indices: NDArray[np.int64], requests: list[Request], results: NDArray[np.void]
    ) -> None:
        """Copies what each request asked for. The worker itself fails one whose confidences or q are not valid."""
        wanted = np.array([request.wanted for request in requests])[:, None] > np.arange(self.spec.geometry.num_spec)
        has_bad_rows = (results["non_finite_rows"] > 0) & [request.row_count > 0 for request in requests]
        self._non_finite_entries += int(has_bad_rows.sum())
        batch.failed[indices] = has_bad_rows | (wanted & ~np.isfinite(results["margins"])).any(axis=1)
        batch.ids[indices] = np.where(wanted, results["ids"], 0)
        batch.confidences[indices] = np.where(wanted, results["confidences"], 0)
        if batch.want_margins:
            batch.margins[indices] = np.where(wanted, results["margins"], 0)
        # A sampled request always wants every draft.
        if sampled := [place for place, request in enumerate(requests) if request.seed is not None]:
            batch.support[indices[sampled]] = self._draft_tokens.take(results["support"][sampled], mode="clip")
            batch.q[indices[sampled]] = results["counts"][sampled].astype(np.float32) / TOTAL_COUNT

    def _time_full_windows(self) -> tuple[int, int, float]:
        """Gives the requests and the context of the largest step that was timed, and its time in ms."""
        geometry = self.spec.geometry
        requests, context = min(TIMED_REQUESTS_GROWTH, geometry.max_slots), min(FIRST_TIMED_CONTEXT, geometry.window)
        while True:
            taken_ms = min(self._rehearse_ms(range(requests), context) for _ in range(WARM_UP_STEPS))
            if context < geometry.window and taken_ms <= HOPELESS_STEP_MS:
                context = min(context * TIMED_CONTEXT_GROWTH, geometry.window)
            elif requests < geometry.max_slots and taken_ms <= CLIENT_DEADLINE_MS:
                requests = min(requests * TIMED_REQUESTS_GROWTH, geometry.max_slots)
            else:
                return requests, context, taken_ms

    def _rehearse_ms(self, slots: range, end: int) -> float:
        """Times the largest decode round of these slots: each samples, after all of its last drafts were accepted."""
        geometry = self.spec.geometry
        count = min(1 + geometry.num_spec, end, geometry.max_rows // geometry.max_slots)
        for slot in slots:
            self._pipeline.cache.hold(slot, 0, end)
        rows = np.zeros((len(slots) * count, geometry.row_bytes), dtype=np.uint8)
        requests = [Request(slot, 0, end, slot * count, count, wanted=geometry.num_spec, seed=(0, 0)) for slot in slots]
        start = time.perf_counter()
        self._pipeline.step(rows, requests, self._max_model_len)
        taken_ms = 1000 * (time.perf_counter() - start)
        for slot in slots:
            self.reset(slot)
        return taken_ms


def checked_path(model: Network, geometry: Geometry, runner: Runner) -> FastPath:
    """The device's fast path if it has one that passes the self-check, and else plain PyTorch."""
    try:
        fast = runner.fast_path()
        if fast is not None:
            self_check.check(model, geometry, runner, fast)
    except Exception as error:  # Triton may be missing, lack a C compiler, or not know this GPU.
        log.warning(
            "the fast path failed its check on %s, so plain PyTorch serves, which is several times slower: %s: %s",
            runner.device,
            type(error).__name__,
            error,
        )
        return PLAIN_PATH
    return fast or PLAIN_PATH


def _request(entry: Entry) -> Request:
    seed = (entry.sampling_key, entry.step_id) if entry.sample and entry.wanted else None
    return Request(
        entry.slot, entry.begin, entry.end, entry.first_row, entry.row_count, entry.anchor_token, entry.wanted, seed
    )
