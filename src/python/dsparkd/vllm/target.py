"""Whether a drafter suits the engine's target model, and where its rows are found there."""

from __future__ import annotations

from typing import NamedTuple

from dsparkd import ConfigError, Geometry
from dsparkd.spec import MAX_VOCABULARY_PADDING


class Target(NamedTuple):
    model_type: str
    hidden: int
    layers: int
    vocab_size: int

    def check(self, geometry: Geometry) -> None:
        differences = []
        if geometry.hidden != self.hidden:
            differences.append(f"its hidden size is {geometry.hidden} and the target's is {self.hidden}")
        if abs(geometry.vocab_size - self.vocab_size) > MAX_VOCABULARY_PADDING:
            differences.append(
                f"its vocabulary has {geometry.vocab_size} tokens and the target's has {self.vocab_size}"
            )
        if max(geometry.taps) >= self.layers:
            differences.append(f"it reads layer {max(geometry.taps)} and the target has {self.layers} layers")
        if differences:
            raise ConfigError(
                f"the worker's drafter was made for another target: {', '.join(differences)}; "
                "serve the drafter that was trained for this model"
            )

    def layer_ids(self, taps: tuple[int, ...]) -> list[int]:
        """vLLM's ids for the taps, in the ascending order in which it gives their tensors.

        It names a layer's input where a tap names its output. DeepSeek-V4.1's drafter names inputs too.
        """
        shift = 0 if self.model_type == "deepseek_v41" else 1
        return [tap + shift for tap in sorted(set(taps))]


def tap_order(taps: tuple[int, ...]) -> list[int]:
    """Where each tap of a row is among the tensors that vLLM gives."""
    return [sorted(set(taps)).index(tap) for tap in taps]
