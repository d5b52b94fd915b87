"""Fits the client's deadline to the worker at hand, which may take a millisecond or a second for a step."""

from __future__ import annotations

import math
from collections import deque

SLACK_MS = 50
HEADROOM = 4
REMEMBERED_ROUNDS = 32


class Deadline:
    """Generous, because a miss costs the connection and a resync, while slack costs only when a worker hangs."""

    def __init__(self, max_ms: int) -> None:
        self.max_ms = max_ms
        self._waits_ms: deque[float] = deque(maxlen=REMEMBERED_ROUNDS)

    @property
    def ms(self) -> int:
        if not self._waits_ms:
            return self.max_ms
        return min(self.max_ms, SLACK_MS + math.ceil(HEADROOM * max(self._waits_ms)))

    def met(self, wait_ms: float) -> None:
        self._waits_ms.append(wait_ms)

    def forget(self) -> None:
        """After a round without drafts: the worker has slowed down, or the next one may be another machine."""
        self._waits_ms.clear()
