"""Keeps the plug-in's own faults from ending an engine that serves."""

from __future__ import annotations

import logging
import math
import sys
import time
import traceback
from types import TracebackType

LOG_INTERVAL_S = 60

log = logging.getLogger("vllm.dsparkd")


class Guard:
    """A `with` block whose exceptions are logged and dropped once the engine serves. Until then they stop the start."""

    def __init__(self) -> None:
        self.is_serving = False
        self.failures = 0
        self._log_at = -math.inf

    def note_request(self) -> None:
        """Call it as vLLM adds a request. The first that vLLM's warm-up has not made up ends the start, for good.

        Those look real, and whatever could tell them apart, their ids too, a caller can choose. The call stack cannot.
        """
        if not self.is_serving:
            modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
            self.is_serving = not any(name.startswith("vllm.") and "warmup" in name for name in modules)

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
