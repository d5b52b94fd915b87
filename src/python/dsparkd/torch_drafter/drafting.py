"""The two ways from a request's context to the logits of its drafts: one block for all of them, or a step for each.

The methods are parts of the pipeline's stages, and work on the first so many rows or requests of the plan.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import partial
from typing import Generic, TypeVar

import torch
from torch import Tensor

from dsparkd.spec import Geometry
from dsparkd.torch_drafter.attention import BLANK_PAGE, PAGE_POSITIONS, Contexts, KeysValues
from dsparkd.torch_drafter.autoregressive import Autoregressive
from dsparkd.torch_drafter.cache import PagedCache
from dsparkd.torch_drafter.kernels import Kernels
from dsparkd.torch_drafter.model import Attend, Model
from dsparkd.torch_drafter.network import Network
from dsparkd.torch_drafter.picking import LowRankBias, with_bias
from dsparkd.torch_drafter.plan import Plan

AnyNetwork = TypeVar("AnyNetwork", bound=Network)


class Drafting(ABC, Generic[AnyNetwork]):
    def __init__(self, model: AnyNetwork, geometry: Geometry, cache: PagedCache, plan: Plan, kernels: Kernels) -> None:
        self._model = model
        self._cache = cache
        self._plan = plan
        self._kernels = kernels
        self._logits = model.lm_head.weight.new_empty(
            geometry.max_slots, geometry.num_spec, model.config.draft_vocab_size
        )
        self._make_buffers(geometry.max_slots, geometry.num_spec)

    @abstractmethod
    def _make_buffers(self, slots: int, drafts: int) -> None: ...

    @abstractmethod
    def store(self, rows: Tensor, projected: bool) -> Tensor:
        """Puts the rows in the cache, and says which were finite."""

    @abstractmethod
    def begin(self, size: int) -> None:
        """What comes before the first draft."""

    @abstractmethod
    def logits(self, position: int, previous_tokens: Tensor) -> tuple[Tensor, LowRankBias | None]: ...

    @abstractmethod
    def confidences(self, tokens: Tensor) -> Tensor:
        """`tokens` are the anchors and then the drafts."""

    def _attends(self, contexts: Contexts) -> list[Attend]:
        return [
            partial(self._kernels.attend, cached=cached, contexts=contexts, rule=rule)
            for cached, rule in zip(self._cache.layers, self._model.attention_rules, strict=True)
        ]


class Blocks(Drafting[Model]):
    def _make_buffers(self, slots: int, drafts: int) -> None:
        self._hidden = self._logits.new_empty(slots, drafts, self._model.config.hidden_size)
        self._markov_state = self._logits.new_empty(slots, self._model.config.markov_rank)

    def store(self, rows: Tensor, projected: bool) -> Tensor:
        plan = self._plan.rows.first(len(rows))
        context = self._model.projected_context if projected else self._model.context
        return self._cache.write(plan["page"], plan["position"], context(rows, plan["position"], self._kernels))

    def begin(self, size: int) -> None:
        plan, model, config = self._plan.requests.first(size), self._model, self._model.config
        attends = self._attends(Contexts(plan["begin"], plan["end"], plan["page_table"]))
        # The whole block runs even for fewer drafts: its rows see each other.
        rows = torch.arange(config.block_size, device=self._logits.device)
        positions = torch.minimum(plan["end"][:, None] + rows, plan["last_position"][:, None])
        hidden = model.run_blocks(plan["anchor_token"][:, None], positions[:, None], attends, self._kernels)
        self._hidden[:size] = hidden[:, 0].narrow(1, config.first_row, self._hidden.shape[1])
        inputs = model.head_inputs(self._hidden[:size].flatten(0, 1))
        torch.mm(inputs, model.lm_head.weight.T, out=self._logits[:size].flatten(0, 1))
        self._markov_state[:size].zero_()

    def logits(self, position: int, previous_tokens: Tensor) -> tuple[Tensor, LowRankBias | None]:
        """With the terms of the heads that read the draft before."""
        model, size = self._model, len(previous_tokens)
        hidden, logits, bias = self._hidden[:size, position], model.scale_logits(self._logits[:size, position]), None
        if model.markov_head is not None:
            bias, self._markov_state[:size] = model.markov_head(hidden, previous_tokens, self._markov_state[:size])
        if model.candidate_selector is None:
            return logits, bias
        return model.candidate_selector(with_bias(logits, bias), hidden, previous_tokens, model.draft_tokens), None

    def confidences(self, tokens: Tensor) -> Tensor:
        return self._model.confidence(self._hidden[: len(tokens)], tokens[:, :-1])


class Steps(Drafting[Autoregressive]):
    """A position's key and value depend on the token after it, so they are stored when the next row brings that token.

    The newest position goes with the anchor, and like those of the drafts it is never stored. The cache keeps every
    position's state, so nothing in it goes stale, wherever a request is rolled back to.
    """

    def _make_buffers(self, slots: int, drafts: int) -> None:
        shape = self._model.cache_shape
        self._states = self._logits.new_zeros(slots, 1, shape.state_width)
        # The keys and values of this round's steps.
        self._own = self._logits.new_zeros(shape.layers, 2, slots, drafts, shape.heads, shape.head_dim)

    def store(self, rows: Tensor, projected: bool) -> Tensor:
        plan, cache, model = self._plan.rows.first(len(rows)), self._cache, self._model
        finite = [cache.write_states(plan["page"], plan["position"], rows if projected else model.states(rows))]
        pages, positions = plan["previous_page"], torch.maximum(plan["position"] - 1, plan["begin"])

        def write(layer: int, own: KeysValues) -> None:
            finite.append(cache.write(pages, positions, [KeysValues(*(part[:, 0] for part in own))], layer))

        def write_and_attend(layer: int, attend: Attend, queries: Tensor, own: KeysValues) -> Tensor:
            write(layer, own)
            return attend(queries, own)

        attends: list[Attend] = []
        if last := len(cache.layers) - 1:
            # Each row attends as a request of its own.
            tables = self._plan.requests.device["page_table"]
            contexts = Contexts(plan["begin"], positions, tables[plan["request"].clamp(max=len(tables) - 1)])
            attends = [partial(write_and_attend, *each) for each in enumerate(self._attends(contexts)[:last])]
        # A window's first row has none before it. What is made of the blank page goes to the trash.
        states = cache.states[torch.where(plan["position"] > positions, pages, BLANK_PAGE), positions % PAGE_POSITIONS]
        inputs = states[:, None], plan["token"][:, None], positions[:, None]
        write(last, model.last_keys_values(*inputs, attends, self._kernels))
        return torch.stack(finite).all(dim=0)

    def begin(self, size: int) -> None:
        plan = self._plan.requests.first(size)
        newest = self._newest(plan)
        pages = plan["page_table"].gather(1, (newest // PAGE_POSITIONS % plan["page_table"].shape[1])[:, None])[:, 0]
        pages = torch.where(plan["end"] > newest, pages, BLANK_PAGE)
        self._states[:size, 0] = self._cache.states[pages, newest % PAGE_POSITIONS]

    def logits(self, position: int, previous_tokens: Tensor) -> tuple[Tensor, None]:
        size = len(previous_tokens)
        plan = self._plan.requests.first(size)
        newest = self._newest(plan)

        def attend_after(earlier: Tensor, attend: Attend, queries: Tensor, own: KeysValues) -> Tensor:
            earlier[:, :, position:] = torch.stack(own)
            return attend(queries, KeysValues(*earlier))

        layers = (
            self._own[:, :, :size, : position + 1],
            self._attends(Contexts(plan["begin"], newest, plan["page_table"])),
        )
        attends = [partial(attend_after, *layer) for layer in zip(*layers, strict=True)]
        positions = torch.minimum(newest + position, plan["last_position"])
        inputs = self._states[:size], previous_tokens[:, None], positions[:, None]
        hidden, self._states[:size] = self._model.step(*inputs, attends, self._kernels)
        self._logits[:size, position] = self._model.lm_head(hidden[:, 0])
        return self._logits[:size, position], None

    def confidences(self, tokens: Tensor) -> Tensor:
        """Each draft's own probability."""
        drafts, draft_tokens = tokens[:, 1:, None].contiguous(), self._model.draft_tokens
        indices = drafts if draft_tokens is None else torch.searchsorted(draft_tokens, drafts)
        return self._logits[: len(tokens)].softmax(dim=2, dtype=torch.float32).gather(2, indices)[:, :, 0]

    @staticmethod
    def _newest(plan: dict[str, Tensor]) -> Tensor:
        """For a request with no rows it is the anchor's position."""
        return torch.maximum(plan["end"] - 1, plan["begin"])


def drafting_for(model: Network, geometry: Geometry, cache: PagedCache, plan: Plan, kernels: Kernels) -> Blocks | Steps:
    if isinstance(model, Autoregressive):
        return Steps(model, geometry, cache, plan, kernels)
    assert isinstance(model, Model)
    return Blocks(model, geometry, cache, plan, kernels)
