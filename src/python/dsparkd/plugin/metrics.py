"""The core's figures as series on the engine's own /metrics, which another process usually serves.

They go through a file in the format of prometheus_client's multiprocess mode. An engine in that mode reads the file
along with its own; for any other, `serve_from_here` adds a reader. The engines bring prometheus_client.
"""

from __future__ import annotations

import functools
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from dsparkd import OUTCOMES
from dsparkd.engine_core import UNASKED, EngineCore, Figures
from dsparkd.plugin import log

ENGINES_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
WRITE_INTERVAL_S = 1
# All are counters, and named dsparkd_plugin_NAME_total.
SERIES = {
    "rounds": "Rounds of one request, by outcome.",
    "short_windows": "Drafted rounds that lacked rows.",
    "verified_rounds": "Rounds that verified drafts.",
    "verified_drafts": "Drafts verified, without fillers.",
    "accepted_drafts": "Drafts accepted.",
    "position_verified": "Drafts verified at a position, from 1.",
    "position_accepted": "Drafts accepted at a position, from 1.",
    "waits": "Steps that waited for the worker.",
    "wait_seconds": "How long they waited.",
    "decode_seconds": "The time of the steps that decoded.",
    "undrafted_seconds": "An estimate of what their tokens would have taken with no drafter.",
}


def serve_from_here() -> str:
    """Call it in the process that serves /metrics. Gives the folder for `Metrics`."""
    return os.environ.get(ENGINES_FOLDER) or _own_folder().name


@functools.cache
def _own_folder() -> tempfile.TemporaryDirectory[str]:
    from prometheus_client import REGISTRY, multiprocess

    folder = tempfile.TemporaryDirectory(prefix="dsparkd-metrics-")
    multiprocess.MultiProcessCollector(REGISTRY, folder.name)
    return folder


class Metrics:
    def __init__(self, core: EngineCore, folder: str) -> None:
        from prometheus_client.mmap_dict import MmapedDict, mmap_key

        self._core, self._key = core, functools.cache(mmap_key)
        self._write_at = 0.0
        # A reader would fail on the file while it is empty, so it gets its suffix last.
        descriptor, path = tempfile.mkstemp(prefix="counter_dsparkd", dir=folder)
        os.close(descriptor)
        self._file = MmapedDict(path)
        self.write()
        Path(path).rename(f"{path}.db")

    @classmethod
    def open(cls, core: EngineCore, folder: str | None) -> Metrics | None:
        """Without a folder, it takes that of the engine's multiprocess mode. None if there is neither."""
        folder = folder or os.environ.get(ENGINES_FOLDER)
        try:
            return cls(core, folder) if folder else None
        except OSError as error:
            log.warning("dsparkd: /metrics will lack the drafts' series; is it served on another machine? %s", error)
            return None

    def write_if_due(self) -> None:
        if time.monotonic() >= self._write_at:
            self.write()

    def write(self) -> None:
        self._write_at = time.monotonic() + WRITE_INTERVAL_S
        for series, labels, value in _samples(self._core.total_figures(), self._core.max_drafts):
            name = f"dsparkd_plugin_{series}"
            key = self._key(name, f"{name}_total", tuple(labels), tuple(labels.values()), SERIES[series])
            self._file.write_value(key, value, 0)

    def close(self) -> None:
        self.write()
        self._file.close()


def _samples(figures: Figures, max_drafts: int) -> Iterator[tuple[str, dict[str, str], float]]:
    """Zeros too, since Prometheus misses the first rise of a series that is new."""
    for outcome in (*OUTCOMES, *UNASKED):
        yield "rounds", {"outcome": outcome}, figures.outcomes[outcome]
    for series in ("short_windows", "verified_rounds", "verified_drafts", "accepted_drafts", "waits"):
        yield series, {}, getattr(figures, series)
    for series, counts in (
        ("position_verified", figures.verified_by_position),
        ("position_accepted", figures.accepted_by_position),
    ):
        for place in range(max_drafts):
            yield series, {"position": str(place + 1)}, counts[place] if place < len(counts) else 0
    yield "wait_seconds", {}, figures.total_wait_ms / 1000
    yield "decode_seconds", {}, figures.decode_ms / 1000
    yield "undrafted_seconds", {}, figures.undrafted_ms / 1000
