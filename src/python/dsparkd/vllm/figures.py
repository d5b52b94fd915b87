"""What the plug-in counts, and its line in vLLM's log."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from dsparkd import ClientStatus

FAILURES = ("disconnected", "timeout", "breaker_open", "worker_error", "bad_reply")


@dataclass
class Figures:
    """Since the last line. A round is one request's part of one step."""

    # The client's outcomes, and "no_slot" and "out_of_range" for rounds that it was not asked.
    outcomes: Counter[str] = field(default_factory=Counter)
    # Drafted rounds whose window had fewer rows than the request has positions for.
    short_windows: int = 0
    # Rounds that verified real drafts, and how many of those stood. Fillers count for nothing here.
    verified_rounds: int = 0
    accepted_drafts: int = 0
    waits: int = 0
    wait_ms_total: float = 0
    wait_ms_longest: float = 0

    def add_wait(self, wait_ms: float) -> None:
        self.waits += 1
        self.wait_ms_total += wait_ms
        self.wait_ms_longest = max(self.wait_ms_longest, wait_ms)

    def line(self, status: ClientStatus) -> str:
        rounds = ", ".join(f"{outcome} {count}" for outcome, count in self.outcomes.most_common() if count)
        parts = [f"rounds: {rounds or 'none'}", f"short windows: {self.short_windows}"]
        if self.verified_rounds:
            length = 1 + self.accepted_drafts / self.verified_rounds
            parts.append(f"accepted length: {length:.2f} over {self.verified_rounds} rounds")
        if self.waits:
            parts.append(f"wait: {self.wait_ms_total / self.waits:.1f} ms a step, {self.wait_ms_longest:.1f} at most")
        if any(self.outcomes[outcome] for outcome in FAILURES) and status.last_failure:
            parts.append(f"last failure: {status.last_failure}")
        if not status.connected:
            parts.append(f"{'disabled' if status.disabled else 'not connected'}: {status.detail}")
        return "; ".join(parts)
