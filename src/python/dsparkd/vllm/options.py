"""The `speculator_options` of vLLM's speculative config."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dsparkd import Client, ConfigError, Spec, fetch_spec
from dsparkd.spec import with_fields

TEXT_OPTIONS = ("endpoint", "name", "identity", "key_file")
FLAG_OPTIONS = ("allow_untested_vllm", "pool", "projected_rows", "take_over")


@dataclass(frozen=True, kw_only=True)
class Options:
    endpoint: str
    deadline_ms: float = 50
    # By default the same, so that no step waits longer than that one deadline.
    bulk_deadline_ms: float | None = None
    connect_timeout_ms: float = 1000
    spin_ms: float = 1
    name: str = "vllm"
    window: int | None = None
    max_slots: int | None = None
    max_rows: int | None = None
    identity: str | None = None
    key_file: str | None = None
    pool: bool = False
    take_over: bool = False
    projected_rows: bool = True
    start_timeout_s: float = 60
    row_cache_mib: float = 4096
    allow_untested_vllm: bool = False

    @classmethod
    def parse(cls, given: Mapping[str, Any] | None) -> Options:
        given = {name: value for name, value in (given or {}).items() if value is not None}
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := sorted(set(given) - set(known)):
            raise ConfigError(f"speculator_options has no {', '.join(unknown)}; the options are {', '.join(known)}")
        if "endpoint" not in given:
            raise ConfigError('there is no endpoint; add "speculator_options": {"endpoint": "HOST:PORT"}')
        if isinstance(given["endpoint"], list):
            given["endpoint"] = ",".join(map(str, given["endpoint"]))
        for name, value in given.items():
            _check_type(name, value)
        return cls(**given)

    def fetch_spec(self) -> Spec:
        """The worker's, with the fields that these options set. That leaves its session alone."""
        try:
            spec = fetch_spec(self.endpoint, self.start_timeout_s, key_file=self.key_file)
        except ConnectionError as error:
            raise ConfigError(
                f"no spec came from {self.endpoint} within {self.start_timeout_s:g} s ({error}); "
                "start `dsparkd serve` there first, or raise start_timeout_s"
            ) from None
        return with_fields(spec, self._fields())

    def connect(self, spec: Spec, sampled: bool) -> Client:
        """Takes a session. The client is given the spec's fields and no identity, so that it follows new weights."""
        fields = {**self._fields(), **vars(spec.geometry), "max_model_len": spec.max_model_len}
        client = Client(
            self.endpoint,
            key_file=self.key_file,
            pool=self.pool,
            take_over=self.take_over,
            sampled=sampled,
            name=self.name,
            deadline_ms=self.deadline_ms,
            bulk_deadline_ms=self.deadline_ms if self.bulk_deadline_ms is None else self.bulk_deadline_ms,
            connect_timeout_ms=self.connect_timeout_ms,
            spin_ms=self.spin_ms,
            **fields,
        )
        try:
            client.wait_ready(self.start_timeout_s)
        except ConnectionError as error:
            client.close()
            raise ConfigError(f"the worker gave no session: {error}") from None
        if self.projected_rows:
            client.prefer_projected_rows(self.start_timeout_s)
        return client

    def _fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"window": self.window, "max_slots": self.max_slots, "max_rows": self.max_rows}
        try:
            fields["identity"] = self.identity and bytes.fromhex(self.identity)
        except ValueError:
            raise ConfigError(f"identity is {self.identity!r}; give 64 hex digits") from None
        return {name: value for name, value in fields.items() if value is not None}


def _check_type(name: str, value: object) -> None:
    if name in TEXT_OPTIONS:
        valid, wanted = isinstance(value, str), "a string"
    elif name in FLAG_OPTIONS:
        valid, wanted = isinstance(value, bool), "true or false"
    else:
        valid, wanted = (
            isinstance(value, int | float) and not isinstance(value, bool) and value >= 0,
            "a number from 0 up",
        )
    if not valid:
        raise ConfigError(f"{name} is {value!r}; give {wanted}")
