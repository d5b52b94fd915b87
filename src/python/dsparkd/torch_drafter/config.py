"""The description of a drafter's network. The reader in C++ makes it from any publisher's config.json."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from dsparkd import _core
from dsparkd.spec import ConfigError


class Mask(NamedTuple):
    """What a layer's block rows see: at most `reach` positions before the anchor, and if `causal` no later row."""

    reach: int | None = None
    causal: bool = False


@dataclass(frozen=True, kw_only=True)
class Variant:
    """How the network differs from DeepSeek's own. src/drafter/checkpoint/model.hpp explains each field."""

    # 0 for the whole vocabulary.
    draft_vocab_size: int = 0
    first_row: int = 0
    # One for each layer, or none if every row sees everything.
    masks: tuple[Mask, ...] = ()
    window_moves: bool = True
    # None for 1 / sqrt(head_dim).
    score_scale: float | None = None
    value_norm: bool = False
    rope_scales: tuple[float, ...] = ()
    rope_amplitude: float = 1
    gelu: bool = False
    output_norms: bool = False
    conv_length: int = 0
    conv_group: int = 1
    embedding_scale: float = 1
    logit_scale: float = 1
    logit_cap: float = 0
    selector_rank: int = 0
    selector_candidates: int = 0


@dataclass(frozen=True, kw_only=True)
class Config:
    """Fields carry the names of their keys in DeepSpec's config.json."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int
    rms_norm_eps: float
    rope_theta: float
    target_layer_ids: tuple[int, ...]
    block_size: int
    mask_token_id: int
    attention_bias: bool = False
    markov_rank: int = 0
    markov_head_type: str = "vanilla"
    enable_confidence_head: bool = False
    confidence_head_with_markov: bool = False
    variant: Variant = field(default_factory=Variant)

    @property
    def logit_count(self) -> int:
        return self.variant.draft_vocab_size or self.vocab_size

    @classmethod
    def from_json(cls, raw: Mapping[str, Any]) -> Config:
        return from_reader(_core.parse_config(json.dumps(dict(raw))))

    def to_json(self) -> dict[str, Any]:
        if self.variant != Variant():
            raise ConfigError("only DeepSeek's own network can be saved, since DeepSpec's format describes no other")
        settings = asdict(self)
        del settings["variant"]
        return {
            "architectures": ["Qwen3DSparkModel"],
            "model_type": "qwen3",
            "hidden_act": "silu",
            "layer_types": ["full_attention"] * self.num_hidden_layers,
            "rope_parameters": {"rope_type": "default", "rope_theta": settings.pop("rope_theta")},
            **settings,
        }


def from_reader(model_json: str) -> Config:
    fields = json.loads(model_json)
    variant = fields["variant"]
    masks = tuple(Mask(*mask) for mask in variant["masks"])
    variant |= {"masks": () if set(masks) == {Mask()} else masks, "rope_scales": tuple(variant["rope_scales"])}
    return Config(**fields | {"target_layer_ids": tuple(fields["target_layer_ids"]), "variant": Variant(**variant)})
