"""Where a drafter's taps are among the hidden states that vLLM gives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from dsparkd import Geometry


class TapLayout:
    """vLLM gives the inner layers that it is asked for in ascending order, and the final states apart from those."""

    def __init__(self, geometry: Geometry, model_config: Any) -> None:
        self._geometry = geometry
        self._depth = model_config.hf_text_config.num_hidden_layers
        self._inner_taps = sorted(set(geometry.taps) - {self._depth})
        # vLLM names a layer's input where a tap names its output. DeepSeek-V4.1's drafter names inputs too.
        shift = 0 if model_config.hf_config.model_type == "deepseek_v41" else 1
        self.layer_ids = [tap + shift for tap in self._inner_taps]

    def select(self, inner: Sequence[Tensor] | None, final: Tensor, num_tokens: int) -> list[Tensor]:
        """In the order of a row. A model that skipped a layer would have the others taken for the wrong ones."""
        taps, hidden = self._geometry.taps, self._geometry.hidden
        layers = sorted(set(taps))
        states = [each[:num_tokens] for each in [*(inner or []), *([final] if self._depth in taps else [])]]
        if (shapes := [tuple(each.shape) for each in states]) != [(num_tokens, hidden)] * len(layers):
            raise ValueError(
                f"dsparkd: the drafter reads {len(layers)} layers of size {hidden}, but vLLM gives hidden states of "
                f"the shapes {shapes}; serve a drafter whose taps this model can give"
            )
        return [states[layers.index(tap)] for tap in taps]
