"""Keeps the plug-in's own faults from ending an engine that serves."""

from __future__ import annotations

import math
import time
from types import TracebackType

from dsparkd.plugin import log

LOG_INTERVAL_S = 60


class Guard:
    """A `with` block whose exceptions are logged and dropped once the engine serves. Until then they stop the start."""

    def __init__(self) -> None:
        self.is_serving = False
        self.failures = 0
        self._log_at = -math.inf

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _trace: TracebackType | None) -> bool:
        if not (self.is_serving and isinstance(error, Exception)):
            return False
        self.failures += 1
        if time.monotonic() >= self._log_at:
            self._log_at = time.monotonic() + LOG_INTERVAL_S
            log.error("dsparkd: the plug-in failed, which costs drafts (%d so far)", self.failures, exc_info=error)
        return True
