"""Reads context rows out of a transformers model while it runs."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

EMBEDDING_TAP = -1


def decoder_layers(model: PreTrainedModel) -> nn.ModuleList:
    """The stack of decoder layers, whatever this family calls it (`layers`, `h`, `blocks`)."""
    depth = model.config.get_text_config().num_hidden_layers
    for module in model.get_decoder().modules():  # type: ignore[no-untyped-call]
        if isinstance(module, nn.ModuleList) and len(module) == depth:
            return module
    raise ValueError(f"{type(model).__name__} has no list of {depth} decoder layers to tap")


class Taps(ExitStack):
    """Hooks on the residual stream as it leaves the given layers, for the length of a `with` block.

    `output_hidden_states` would keep every layer alive, and would hand over the last one after the final norm.
    That one is the tap whose id is the model's depth.
    Of each pass only the last `max_positions` are kept, so that a long prompt costs no more than a short one.
    """

    def __init__(self, model: PreTrainedModel, layer_ids: Sequence[int], max_positions: int | None = None) -> None:
        super().__init__()
        layers, decoder = decoder_layers(model), model.get_decoder()  # type: ignore[no-untyped-call]
        if not all(EMBEDDING_TAP <= layer_id <= len(layers) for layer_id in layer_ids):
            raise ValueError(f"the drafter taps layers {list(layer_ids)}, but the target has only {len(layers)}")
        self._kept = slice(-max_positions if max_positions else None, None)
        self._passes: list[list[Tensor]] = [[] for _ in layer_ids]
        for states, layer_id in zip(self._passes, layer_ids, strict=True):
            if layer_id == EMBEDDING_TAP:
                hook = layers[0].register_forward_pre_hook(partial(self._keep_input, states), with_kwargs=True)
            else:
                module = layers[layer_id] if layer_id < len(layers) else decoder
                hook = module.register_forward_hook(partial(self._keep_output, states))
            self.callback(hook.remove)

    def take(self) -> Tensor:
        """The rows of all positions run since the last call: bfloat16 [batch, positions, taps * hidden] on the CPU."""
        taps = [torch.cat(states, dim=1).cpu() for states in self._passes]
        for states in self._passes:
            states.clear()
        return torch.cat(taps, dim=-1) if taps else torch.empty((1, 0, 0), dtype=torch.bfloat16)

    def _keep_input(self, states: list[Tensor], _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._keep(states, args[0] if args else kwargs["hidden_states"])

    def _keep_output(self, states: list[Tensor], _: nn.Module, _args: tuple[Any, ...], output: Any) -> None:
        self._keep(states, output if isinstance(output, Tensor) else output[0])

    def _keep(self, states: list[Tensor], hidden: Tensor) -> None:
        kept = hidden.detach()[:, self._kept]
        if kept.ndim == 4:  # Hyper-connections, as in DeepSeek-V4: its drafter reads the mean of the streams.
            kept = kept.mean(dim=2)
        # A copy even in bfloat16, since some families add to the residual stream in place.
        states.append(kept.to(torch.bfloat16, copy=True))
