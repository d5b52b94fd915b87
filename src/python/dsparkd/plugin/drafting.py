"""An engine's steps on their way to the core. Of several ranks, only the first has this."""

from __future__ import annotations

import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from dsparkd._rows import Staging
from dsparkd.engine_core import MIB, EngineCore, Proposals
from dsparkd.plugin import log, transfer
from dsparkd.plugin.guard import Guard


class Drafting:
    def __init__(self, core: EngineCore, guard: Guard, log_interval_s: float) -> None:
        self.core = core
        self._guard = guard
        self._staging = Staging()
        self._log_interval_s = log_interval_s
        self._log_at = time.monotonic() + log_interval_s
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

    def submit(self, requests: NDArray[np.int64], gather: Callable[[], transfer.DeviceStep]) -> None:
        """For each step that the target has run. The warm-up's are only copied, which shows that this works."""
        with self._guard:
            plan = self.core.plan(requests)
            if plan.needs_rows or not self._guard.is_serving:
                step = transfer.to_host(self._staging, requests, gather(), self.core.projection())
                if self._guard.is_serving:
                    self.core.submit(plan, step)
            if time.monotonic() >= self._log_at:
                self._log_figures()

    def collect(self, requests: NDArray[np.int64]) -> Proposals | None:
        with self._guard:
            return self.core.collect(requests)
        return None

    def close(self) -> None:
        with self._guard, self.core.client:
            self._log_figures()

    def _log_figures(self) -> None:
        self._log_at = time.monotonic() + self._log_interval_s
        figures, status = self.core.take_figures(), self.core.client.status()
        if figures.outcomes or not status.connected:
            log.info("dsparkd: %s", figures.line(status))
