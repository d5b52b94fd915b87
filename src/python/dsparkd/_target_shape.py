"""Whether a drafter suits a target model."""

from __future__ import annotations

from typing import NamedTuple

from dsparkd.spec import Geometry

# Publishers pad one tokenizer's vocabulary to different sizes. Two tokenizers differ by far more.
MAX_VOCABULARY_PADDING = 1024


class TargetShape(NamedTuple):
    hidden: int
    layers: int
    vocab_size: int

    def check(self, geometry: Geometry) -> None:
        """Raises `ValueError`. A drafter without taps may serve many targets, and needs only this one's tokens."""
        differences = []
        if geometry.taps and geometry.hidden != self.hidden:
            differences.append(f"its hidden size is {geometry.hidden} and the target's is {self.hidden}")
        spare_tokens = geometry.vocab_size - self.vocab_size
        if spare_tokens < -MAX_VOCABULARY_PADDING or (geometry.taps and spare_tokens > MAX_VOCABULARY_PADDING):
            differences.append(
                f"its vocabulary has {geometry.vocab_size} tokens and the target's has {self.vocab_size}"
            )
        if max(geometry.taps, default=0) > self.layers:
            differences.append(f"it reads layer {max(geometry.taps)} and the target has {self.layers} layers")
        if differences:
            raise ValueError(
                f"the worker's drafter was made for another target: {', '.join(differences)}; "
                "serve the drafter that was trained for this model"
            )
