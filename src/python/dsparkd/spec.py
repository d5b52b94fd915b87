"""What an engine and a drafter must agree on before any row is sent."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from dsparkd._core import ConfigError

__all__ = ["SUPPORT_SIZE", "ConfigError", "Geometry", "Spec"]

SUPPORT_SIZE = 32
IDENTITY_BYTES = 32
NO_IDENTITY = bytes(IDENTITY_BYTES)
DEFAULT_MAX_MODEL_LEN = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Geometry:
    """The shape of the model and of a step. The defaults are DeepSeek-V4.1-Flash."""

    hidden: int = 5120
    taps: tuple[int, ...] = (37, 38, 39)
    window: int = 128
    num_spec: int = 5
    vocab_size: int = 129280
    noise_token: int = 128799
    max_slots: int = 4
    max_rows: int = 512
    # Each row comes with the token id of its position. Such a drafter may have no taps.
    reads_tokens: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name not in ("taps", "reads_tokens"):
                object.__setattr__(self, name, _whole(name, value, 0))
        object.__setattr__(self, "taps", tuple(_whole("a tap", tap, -1) for tap in self.taps))
        object.__setattr__(self, "reads_tokens", bool(self.reads_tokens))

    @property
    def row_bytes(self) -> int:
        """Of a row's taps, one bf16 vector each."""
        return 2 * self.hidden * len(self.taps)

    @property
    def projected_row_bytes(self) -> int:
        return 2 * self.hidden


@dataclass(frozen=True)
class Spec:
    """What a drafter is and offers. An identity is 32 bytes that name a set of weights."""

    geometry: Geometry = dataclasses.field(default_factory=Geometry)
    _: dataclasses.KW_ONLY
    identity: bytes = NO_IDENTITY
    markov_identity: bytes = NO_IDENTITY
    max_model_len: int = DEFAULT_MAX_MODEL_LEN
    offers_greedy: bool = True
    offers_margins: bool = False
    offers_sampling: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.geometry, Geometry):
            raise ConfigError(f"geometry is a {type(self.geometry).__name__}; give a dsparkd.Geometry")
        for name in ("identity", "markov_identity"):
            value = getattr(self, name)
            if not isinstance(value, bytes) or len(value) != IDENTITY_BYTES:
                raise ConfigError(f"{name} is {value!r}; give {IDENTITY_BYTES} bytes, such as bytes.fromhex(digits)")
        object.__setattr__(self, "max_model_len", _whole("max_model_len", self.max_model_len, 1, 2**32 - 1))
        for name in ("offers_greedy", "offers_margins", "offers_sampling"):
            object.__setattr__(self, name, bool(getattr(self, name)))

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Spec:
        """From the `spec` object of a worker's ready line. Keys that a later release has added are ignored."""
        parsed: dict[str, Any] = {name: bytes.fromhex(fields[name]) for name in ("identity", "markov_identity")}
        geometry = Geometry(**_known(Geometry, fields["geometry"]))
        return cls(**{**_known(cls, fields), **parsed, "geometry": geometry})

    def to_json(self) -> dict[str, Any]:
        identities = {"identity": self.identity.hex(), "markov_identity": self.markov_identity.hex()}
        return {**dataclasses.asdict(self), **identities}


def with_fields(spec: Spec, fields: Mapping[str, Any]) -> Spec:
    """`spec` with some fields replaced, its own or its geometry's."""
    shape = _known(Geometry, fields)
    rest = {name: value for name, value in fields.items() if name not in shape}
    return dataclasses.replace(spec, geometry=dataclasses.replace(spec.geometry, **shape), **rest)


def fields_json(fields: Mapping[str, Any]) -> str:
    """Checks some fields of a spec, and gives them as C++ reads them."""
    whole = with_fields(Spec(), fields).to_json()
    return json.dumps({name: {**whole, **whole["geometry"]}[name] for name in fields})


def _known(kind: type[Geometry | Spec], fields: Mapping[str, Any]) -> dict[str, Any]:
    return {field.name: fields[field.name] for field in dataclasses.fields(kind) if field.name in fields}


def _whole(name: str, value: object, lowest: int, highest: int = 2**31 - 1) -> int:
    """A plain int, also from one of NumPy's. The worker and the client check how the numbers fit together."""
    if not isinstance(value, Integral) or not lowest <= int(value) <= highest:
        raise ConfigError(f"{name} is {value!r}; give a whole number from {lowest} to {highest}")
    return int(value)
