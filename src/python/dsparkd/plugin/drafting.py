"""An engine's steps on their way to the core. Of several ranks, only the first has this.

A step's rows are copied to the host while the engine goes on. If the next step needs their drafts, they are submitted
as soon as they are there. Otherwise that waits until the next step has been launched, so that the device is busy during
the host's work.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dsparkd.engine_core import MIB, EngineCore, Proposals, StepPlan
from dsparkd.plugin import log
from dsparkd.plugin.drafts_file import DraftsFile
from dsparkd.plugin.guard import Guard
from dsparkd.plugin.metrics import Metrics
from dsparkd.plugin.transfer import DeviceStep, HostCopy


class Drafting:
    def __init__(
        self,
        core: EngineCore,
        copy: HostCopy,
        guard: Guard,
        drafts_file: str | None,
        log_s: float,
        metrics_folder: str | None = None,
    ) -> None:
        self.core = core
        # The last step's, which tells the engine's scheduler what to expect.
        self.plan: StepPlan | None = None
        self._copy = copy
        self._guard = guard
        self._drafts_file = DraftsFile(Path(drafts_file), core) if drafts_file else None
        self._metrics = Metrics.open(core, metrics_folder)
        # The plan and the requests of the step that is being copied, and the changes that came after that step.
        self._pending: tuple[StepPlan, NDArray[np.int64]] | None = None
        self._changes: deque[Callable[[], None]] = deque()
        self._log_interval_s = log_s
        self._logged_at = time.monotonic()
        self._log_at = self._logged_at + log_s
        if (memory := core.memory()).slots:
            log.info(
                "dsparkd: %d slots with a window of %d at %s, with %s rows; %d MiB for windows, %d for the row cache",
                memory.slots,
                core.client.spec.geometry.window,
                core.client.status().detail,
                "projected" if core.projection() else "whole",
                memory.window_bytes // MIB,
                memory.row_cache_bytes // MIB,
            )

    def change(self, call: Callable[[], None]) -> None:
        """For the core's calls about requests and blocks, which must keep their place among the steps."""
        self._changes.append(call)
        if self._pending is None:
            self.flush()

    def collect(self, requests: NDArray[np.int64]) -> Proposals | None:
        """What they are to verify next; None after a fault."""
        if self._pending and self._pending[0].brings_drafts and np.isin(requests, self._pending[1]).any():
            self.flush()
        with self._guard:
            return self.core.collect(requests)
        return None

    def begin_step(self) -> None:
        """Just before the target is launched."""
        with self._guard:
            self._copy.start_timer()

    def end_step(self, requests: NDArray[np.int64], gather: Callable[[], DeviceStep], may_wait: bool = True) -> None:
        """Once the target and its sampling have been launched. Without `may_wait`, `collect` waits for the device."""
        if not self._guard.is_serving:
            # The warm-up's steps are only copied, which shows that this works.
            self._copy.start(gather(), self.core.projection())
            self._copy.wait(requests)
            return
        with self._guard:
            self._copy.stop_timer()
        self.flush()
        with self._guard:
            self.plan = plan = self.core.plan(requests)
            if plan.needs_rows:
                self._copy.start(gather(), self.core.projection())
                self._pending = plan, requests
                if (may_wait and plan.brings_drafts and plan.groups < 2) or self._copy.is_done():
                    self.flush()
            if self._drafts_file:
                self._drafts_file.follow()
            if self._metrics:
                self._metrics.write_if_due()
            if time.monotonic() >= self._log_at:
                self._log_figures()

    def flush(self) -> None:
        """Submits the pending step, for which it may wait."""
        if self._pending:
            (plan, requests), self._pending = self._pending, None
            with self._guard:
                self.core.submit(plan, self._copy.wait(requests))
        while self._changes:
            with self._guard:
                self._changes.popleft()()

    def idle(self) -> None:
        """The engine has nothing to run, so no step will come to finish the last one's work."""
        self.flush()
        with self._guard:
            if self._metrics:
                self._metrics.write()
            # Otherwise a lone request that is shorter than the interval would get no line.
            if time.monotonic() >= self._logged_at + self._log_interval_s:
                self._log_figures()

    def close(self) -> None:
        with self._guard, self.core.client:
            self._log_figures()
            if metrics := self._metrics:
                self._metrics = None
                metrics.close()

    def _log_figures(self) -> None:
        self._log_at = time.monotonic() + self._log_interval_s
        if (figures := self.core.take_figures()).outcomes:
            self._logged_at = time.monotonic()
            log.info("dsparkd: %s", figures.line(self.core.client.status()))
