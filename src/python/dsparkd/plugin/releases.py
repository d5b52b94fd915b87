"""Which releases of an engine a plug-in runs on. Its interface is internal, and moves between them."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from dsparkd import ConfigError
from dsparkd.plugin import log


class Releases(NamedTuple):
    engine: str
    oldest: str
    newest_tested: str

    def check(self, installed: str, allow_older: bool, interface_changes: Callable[[], list[str]]) -> None:
        package = self.engine.lower()
        advice = f"install {package}=={self.newest_tested}"
        if _numbers(installed) < _numbers(self.oldest) and not allow_older:
            raise ConfigError(
                f"{self.engine} {installed} is older than {self.oldest}; {advice}, or set allow_untested_{package}"
            )
        if changes := interface_changes():
            raise ConfigError(
                f"{self.engine} {installed} has changed what the plug-in uses ({'; '.join(changes)}); "
                f"{advice}, or a newer dsparkd"
            )
        # Patch releases leave the interface alone.
        if _numbers(installed)[:2] > _numbers(self.newest_tested)[:2]:
            log.warning(
                "dsparkd: %s %s is newer than %s, the newest that was tested, but has all that the plug-in uses",
                self.engine,
                installed,
                self.newest_tested,
            )


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
