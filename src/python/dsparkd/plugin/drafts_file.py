"""Lets an operator change the number of drafts in a running engine."""

from __future__ import annotations

import time
from pathlib import Path

from dsparkd.engine_core import EngineCore
from dsparkd.plugin import log

READ_INTERVAL_S = 1
LONGEST_TEXT = 32


class DraftsFile:
    """It holds a number or `auto`. While it is absent or empty, the last setting stays."""

    def __init__(self, path: Path, core: EngineCore) -> None:
        self._path, self._core = path, core
        self._text = ""
        self._read_at = 0.0

    def follow(self) -> None:
        if time.monotonic() < self._read_at:
            return
        self._read_at = time.monotonic() + READ_INTERVAL_S
        try:
            with self._path.open(encoding="utf-8-sig", errors="replace") as file:
                text = file.read(LONGEST_TEXT).strip()
        except FileNotFoundError:
            return
        if text in ("", self._text):
            return
        self._text = text
        if text == "auto" or (text.isdecimal() and int(text) <= self._core.max_drafts):
            self._core.set_drafts(None if text == "auto" else int(text))
            log.info("dsparkd: drafts is now %s", text)
        else:
            log.warning("dsparkd: %s holds %r; write auto, or 0 to %d", self._path, text, self._core.max_drafts)
