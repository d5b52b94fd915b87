"""Serve a speculative-decoding drafter written in Python, or call one from an engine."""

from typing import TYPE_CHECKING, Any

from dsparkd._core import ConfigError, Entry, UsageError, sample, set_log_level
from dsparkd.backend import BackendDrafter
from dsparkd.client import OUTCOMES, Ask, BatchDrafts, Client, ClientStatus, Drafts, Resumption, fetch_spec
from dsparkd.drafter import Batch, Drafter
from dsparkd.function import FunctionDrafter
from dsparkd.projection import Projection
from dsparkd.spec import Geometry, Spec
from dsparkd.worker import SeenEntry, Worker, serve

if TYPE_CHECKING:
    from dsparkd.engine import generate as generate
else:

    def __getattr__(name: str) -> Any:
        """`generate` needs PyTorch, which nothing else here does. That is also why `__all__` leaves it out."""
        if name != "generate":
            raise AttributeError(f"module 'dsparkd' has no attribute {name!r}")
        from dsparkd.engine import generate

        return generate


__all__ = [
    "OUTCOMES",
    "Ask",
    "BackendDrafter",
    "Batch",
    "BatchDrafts",
    "Client",
    "ClientStatus",
    "ConfigError",
    "Drafter",
    "Drafts",
    "Entry",
    "FunctionDrafter",
    "Geometry",
    "Projection",
    "Resumption",
    "SeenEntry",
    "Spec",
    "UsageError",
    "Worker",
    "fetch_spec",
    "sample",
    "serve",
    "set_log_level",
]
