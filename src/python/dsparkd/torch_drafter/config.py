"""The description of a drafter's network. The reader in C++ makes it from any publisher's config.json."""

from __future__ import annotations

import json
from types import SimpleNamespace
from typing import Any

from dsparkd import _core
from dsparkd.spec import ConfigError


class Config:
    """Its attributes are the fields of `Model` in src/drafter/checkpoint/model.hpp, as the binding names them."""

    _keys: dict[str, Any] | None = None

    def __init__(self, **keys: Any) -> None:
        """A new network of DeepSeek's kind, from the keys of DeepSpec's config.json."""
        if "rope_theta" in keys:
            keys["rope_parameters"] = {"rope_type": "default", "rope_theta": keys.pop("rope_theta")}
        usual = {
            "architectures": ["Qwen3DSparkModel"],
            "model_type": "qwen3",
            "hidden_act": "silu",
            "layer_types": ["full_attention"] * keys.get("num_hidden_layers", 0),
            "attention_bias": False,
            "markov_rank": 0,
            "markov_head_type": "vanilla",
            "enable_confidence_head": False,
            "confidence_head_with_markov": False,
        }
        self._keys = usual | keys
        vars(self).update(_fields(_core.parse_config(json.dumps(self._keys))))

    def __getattr__(self, name: str) -> Any:
        """Tells type checkers that the attributes come from the reader."""
        raise AttributeError(f"a Config has no {name}")

    @classmethod
    def from_reader(cls, model_json: str) -> Config:
        config = cls.__new__(cls)
        vars(config).update(_fields(model_json))
        return config

    def to_json(self) -> dict[str, Any]:
        if self._keys is None:
            raise ConfigError("a loaded model cannot be saved; load its state into one made from a Config")
        return self._keys


def _fields(model_json: str) -> dict[str, Any]:
    model: SimpleNamespace = json.loads(model_json, object_hook=lambda fields: SimpleNamespace(**fields))
    return vars(model)
