"""Turns options, as Python programs give them, into what the binding takes."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any


def path_or_empty(path: Any) -> Any:
    """What is no path is left as it is, for the binding to refuse by its name."""
    return os.fsdecode(path) if isinstance(path, bytes | os.PathLike) else path or ""


def listed(values: Any) -> list[str]:
    is_list = isinstance(values, Iterable) and not isinstance(values, str | bytes)
    return [str(value) for value in (values if is_list else [values])]
