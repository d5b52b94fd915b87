"""A plug-in's options: the `speculator_options` of vLLM's speculative config, or SGLang's `DSPARKD_OPTIONS`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dsparkd import ConfigError

TEXT_OPTIONS = ("endpoint", "name", "identity", "key_file", "drafter", "drafts_file", "record")
# Whole numbers that the core chooses unless they are given.
AUTO_OPTIONS = ("drafts", "groups")
FLAG_OPTIONS = ("allow_untested_vllm", "allow_untested_sglang", "pool", "projected_rows", "take_over")


@dataclass(frozen=True, kw_only=True)
class Options:
    endpoint: str
    deadline_ms: float = 50
    # By default the same, so that no step waits longer than that one deadline.
    bulk_deadline_ms: float | None = None
    connect_timeout_ms: float = 1000
    spin_ms: float = 1
    name: str = ""
    window: int | None = None
    max_slots: int | None = None
    max_rows: int | None = None
    identity: str | None = None
    key_file: str | None = None
    pool: bool = False
    take_over: bool = False
    projected_rows: bool = True
    start_timeout_s: float = 60
    drafter: str | None = None
    memory_mib: float | None = None
    row_cache_mib: float = 4096
    record: str | None = None
    record_share: float = 0.1
    record_mib: float = 1024
    drafts: int | None = None
    drafts_file: str | None = None
    groups: int | None = None
    allow_untested_vllm: bool = False
    allow_untested_sglang: bool = False

    @classmethod
    def parse(cls, given: Mapping[str, Any] | None, source: str = "speculator_options") -> Options:
        given = {name: value for name, value in (given or {}).items() if value is not None}
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := sorted(set(given) - set(known)):
            raise ConfigError(f"{source} has no {', '.join(unknown)}; the options are {', '.join(known)}")
        if "endpoint" not in given:
            raise ConfigError('there is no endpoint; add "speculator_options": {"endpoint": "HOST:PORT"}')
        if isinstance(given["endpoint"], list):
            given["endpoint"] = ",".join(map(str, given["endpoint"]))
        given = {name: value for name, value in given.items() if not (name in AUTO_OPTIONS and value == "auto")}
        for name, value in given.items():
            _check_type(name, value)
        return cls(**given)

    def core_options(self) -> dict[str, Any]:
        names = ("projected_rows", "memory_mib", "row_cache_mib", "drafts", "record", "record_share", "record_mib")
        return {name: getattr(self, name) for name in names}

    def spec_fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"window": self.window, "max_slots": self.max_slots, "max_rows": self.max_rows}
        try:
            fields["identity"] = self.identity and bytes.fromhex(self.identity)
        except ValueError:
            raise ConfigError(f"identity is {self.identity!r}; give 64 hex digits") from None
        return {name: value for name, value in fields.items() if value is not None}


def _check_type(name: str, value: object) -> None:
    if name in TEXT_OPTIONS:
        valid, wanted = isinstance(value, str), "a string"
    elif name == "groups":
        valid, wanted = type(value) is int and value in (1, 2), "1, 2 or auto"
    elif name == "drafts":
        valid, wanted = type(value) is int and value >= 0, "a whole number from 0 up, or auto"
    elif name in FLAG_OPTIONS:
        valid, wanted = isinstance(value, bool), "true or false"
    else:
        valid, wanted = (
            isinstance(value, int | float) and not isinstance(value, bool) and value >= 0,
            "a number from 0 up",
        )
    if not valid:
        raise ConfigError(f"{name} is {value!r}; give {wanted}")
