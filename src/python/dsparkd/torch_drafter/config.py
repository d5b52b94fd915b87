"""The settings in a checkpoint's config.json. Whatever this model cannot compute exactly is refused by name."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any

from dsparkd.spec import ConfigError

ARCHITECTURE = "Qwen3DSparkModel"
MARKOV_HEAD_TYPES = ("vanilla", "gated", "rnn")
MAX_SIZE = 1 << 24
MAX_LAYERS = 256
MAX_BLOCK_SIZE = 1024
FLOAT32_RANGE = (1.2e-38, 3.4e38)

# Keys that may be absent, and the one value of each that the model implements.
FIXED_SETTINGS = {"hidden_act": "silu", "rope_scaling": None, "rope_is_neox_style": True, "sample_from_anchor": True}

Json = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Config:
    """Fields carry the names of their keys in config.json."""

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

    @classmethod
    def from_json(cls, raw: Json) -> Config:
        _check_format(raw)
        hidden_size = _integer(raw, "hidden_size")
        heads = _integer(raw, "num_attention_heads")
        vocab_size = _integer(raw, "vocab_size", lowest=2)
        markov_rank = _integer(raw, "markov_rank", lowest=0, default=0)
        config = cls(
            hidden_size=hidden_size,
            intermediate_size=_integer(raw, "intermediate_size"),
            num_hidden_layers=_integer(raw, "num_hidden_layers", highest=MAX_LAYERS),
            num_attention_heads=heads,
            num_key_value_heads=_integer(raw, "num_key_value_heads"),
            head_dim=_integer(raw, "head_dim", default=hidden_size // heads),
            vocab_size=vocab_size,
            rms_norm_eps=_positive(raw, "rms_norm_eps"),
            rope_theta=_rope_theta(raw),
            target_layer_ids=_taps(raw),
            block_size=_integer(raw, "block_size", highest=MAX_BLOCK_SIZE),
            mask_token_id=_integer(raw, "mask_token_id", lowest=0, highest=vocab_size - 1),
            attention_bias=_flag(raw, "attention_bias"),
            markov_rank=markov_rank,
            markov_head_type=_markov_head_type(raw) if markov_rank else "vanilla",
            enable_confidence_head=_flag(raw, "enable_confidence_head"),
            confidence_head_with_markov=_flag(raw, "confidence_head_with_markov"),
        )
        if heads % config.num_key_value_heads:
            raise _refusal(raw, "num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
        if config.head_dim % 2:
            raise _refusal({"head_dim": config.head_dim}, "head_dim", "even, since RoPE turns pairs")
        _check_attention(raw, config.num_hidden_layers)
        return config

    def to_json(self) -> dict[str, Any]:
        settings = asdict(self)
        return {
            "architectures": [ARCHITECTURE],
            "model_type": "qwen3",
            "hidden_act": "silu",
            "layer_types": ["full_attention"] * self.num_hidden_layers,
            "rope_parameters": {"rope_type": "default", "rope_theta": settings.pop("rope_theta")},
            **settings,
        }


def _refusal(raw: Json, key: str, expected: str) -> ConfigError:
    found = json.dumps(raw[key]) if key in raw else "missing"
    return ConfigError(f"{key} is {found}, but must be {expected}")


def _check_format(raw: Json) -> None:
    # Both hold tensors of the same names as DeepSpec's and mean something else by them.
    if "speculators_model_type" in raw or "speculators_config" in raw:
        raise ConfigError("speculators_model_type marks the speculators format; only DeepSpec's format is supported")
    if raw.get("architectures") != [ARCHITECTURE]:
        raise _refusal(raw, "architectures", f'["{ARCHITECTURE}"]; no other drafter family is supported')
    if "dflash_config" in raw:
        raise ConfigError("dflash_config marks the original DFlash format; only DeepSpec's format is supported")
    for key, value in FIXED_SETTINGS.items():
        if raw.get(key, value) != value:
            raise _refusal(raw, key, json.dumps(value))


def _check_attention(raw: Json, layers: int) -> None:
    if raw.get("layer_types") is None:
        if _flag(raw, "use_sliding_window"):
            raise _refusal(raw, "use_sliding_window", "false")
    elif raw["layer_types"] != ["full_attention"] * layers:
        raise _refusal(raw, "layer_types", f'"full_attention" for each of the {layers} num_hidden_layers')


def _integer(raw: Json, key: str, *, lowest: int = 1, highest: int = MAX_SIZE, default: int | None = None) -> int:
    value = default if raw.get(key) is None else raw[key]
    if type(value) is not int or not lowest <= value <= highest:
        raise _refusal(raw, key, f"an integer from {lowest} to {highest}")
    return value


def _positive(raw: Json, key: str) -> float:
    value, (lowest, highest) = raw.get(key), FLOAT32_RANGE
    if isinstance(value, bool) or not isinstance(value, int | float) or not lowest <= value <= highest:
        raise _refusal(raw, key, "a positive number that fits float32")
    return float(value)


def _flag(raw: Json, key: str) -> bool:
    if not isinstance(raw.get(key), bool | None):
        raise _refusal(raw, key, "true or false")
    return bool(raw.get(key))


def _rope_theta(raw: Json) -> float:
    rope = raw.get("rope_parameters") or {}
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        raise _refusal(raw, "rope_parameters", "one object for all layers")
    for key in ("rope_type", "type"):
        if rope.get(key, "default") != "default":
            raise _refusal(rope, key, '"default"; no other kind of RoPE is supported')
    return _positive(rope if "rope_theta" in rope else raw, "rope_theta")


def _taps(raw: Json) -> tuple[int, ...]:
    depth = _integer(raw, "num_target_layers", default=MAX_SIZE)
    taps = raw.get("target_layer_ids")
    if not isinstance(taps, list) or not taps or any(type(tap) is not int for tap in taps):
        raise _refusal(raw, "target_layer_ids", "a list of layer numbers")
    if any(low >= high for low, high in pairwise([-2, *taps, depth])):
        raise _refusal(raw, "target_layer_ids", "strictly increasing, from -1 up and below num_target_layers")
    return tuple(taps)


def _markov_head_type(raw: Json) -> str:
    kind = str(raw.get("markov_head_type")).lower()
    if kind not in MARKOV_HEAD_TYPES:
        raise _refusal(raw, "markov_head_type", "one of " + ", ".join(MARKOV_HEAD_TYPES))
    return kind
