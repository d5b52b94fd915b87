"""Has SGLang's model keep the hidden states that a drafter reads, and finds them in its output."""

from __future__ import annotations

from typing import Any

from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.model_executor.forward_mode import CaptureHiddenMode
from sglang.srt.runtime_context import get_context
from torch import Tensor

from dsparkd import Geometry


class Taps:
    """SGLang gives the inner layers side by side in ascending order, and the final states apart from those."""

    def __init__(self, geometry: Geometry, runner: Any) -> None:
        """Before SGLang captures its graphs."""
        self._geometry = geometry
        self._depth = runner.model_config.hf_text_config.num_hidden_layers
        self._inner_taps = sorted(set(geometry.taps) - {self._depth})
        self.capture_mode = CaptureHiddenMode.FULL if geometry.taps else CaptureHiddenMode.NULL
        if geometry.taps:
            # Otherwise a prefill's graph would have no hidden states, and SGLang would do without it.
            get_context().override("dsparkd", return_hidden_states_mode="full")
        if self._inner_taps:
            self._capture_inner_layers(runner)

    def _capture_inner_layers(self, runner: Any) -> None:
        """Each of SGLang's three ways numbers the layers as taps do."""
        model, capture = runner.model, runner.spec_aux_config
        if hasattr(model, "set_dspark_layers_to_capture") or hasattr(model, "set_dflash_layers_to_capture"):
            capture.is_dspark = hasattr(model, "set_dspark_layers_to_capture")
            capture.dflash_use_aux_hidden_state, capture.dflash_target_layer_ids = True, self._inner_taps
        elif hasattr(model, "set_eagle3_layers_to_capture"):
            capture.eagle_use_aux_hidden_state, capture.eagle_aux_hidden_state_layer_ids = True, self._inner_taps
        else:
            raise ValueError(
                f"dsparkd: SGLang cannot give the hidden states of {type(model).__name__}; "
                "use a model with EAGLE-3, DFlash or DSpark support"
            )
        for module in model.modules():
            if isinstance(module, LogitsProcessor):
                module.keep_last_hidden_states = self._depth in self._geometry.taps

    def select(self, output: Any, num_tokens: int) -> list[Tensor]:
        """In the order of a row. A model that skipped a layer would have the others taken for the wrong ones."""
        taps, hidden = self._geometry.taps, self._geometry.hidden
        if not taps:
            return []
        layers = sorted(set(taps))
        given = [each for each in (output.hidden_states, output.last_hidden_states) if each is not None]
        states = [part for each in given for part in each[:num_tokens].split(hidden, dim=-1)]
        if (shapes := [tuple(each.shape) for each in states]) != [(num_tokens, hidden)] * len(layers):
            raise ValueError(
                f"dsparkd: the drafter reads {len(layers)} layers of size {hidden}, but SGLang gives hidden states of "
                f"the shapes {shapes}; serve a drafter whose taps this model can give"
            )
        return [states[layers.index(tap)] for tap in taps]
