"""The engine's side: speculative decoding of a transformers model against a worker."""

from dsparkd.engine.loop import generate
from dsparkd.engine.report import Generation, Round

__all__ = ["Generation", "Round", "generate"]
