"""An engine's start, which needs the drafter's spec but no worker."""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path
from typing import NamedTuple

from dsparkd import Client, ConfigError, Spec, _core, _hub, fetch_spec
from dsparkd.plugin import log
from dsparkd.plugin.options import Options
from dsparkd.spec import with_fields

# How long a start that can do without the worker waits for it.
PATIENCE_S = 5
# The engine is built around these. The rest of the spec may differ on a worker that it meets later.
BINDING_FIELDS = ("hidden", "taps", "vocab_size", "reads_tokens")


class KnownSpec(NamedTuple):
    spec: Spec
    is_from_worker: bool


class SavedSpec:
    """The spec of a model's last start with an endpoint, in a file."""

    def __init__(self, folder: Path, model: str, endpoint: str) -> None:
        self.path = folder / f"{hashlib.sha256(json.dumps([model, endpoint]).encode()).hexdigest()[:32]}.json"

    def read(self) -> Spec | None:
        try:
            return Spec.from_json(json.loads(self.path.read_text()))
        except (OSError, ValueError, LookupError, TypeError, ConfigError):
            return None

    def write(self, spec: Spec) -> None:
        partial = self.path.with_suffix(f".{os.getpid()}")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_text(json.dumps(spec.to_json()))
            partial.replace(self.path)
        except OSError as error:
            log.warning("dsparkd: cannot save the spec (%s); to start without the worker, give `drafter`", error)


def find_spec(options: Options, saved: SavedSpec) -> KnownSpec:
    """The worker's, else that of the `drafter` option, else the saved one. It leaves the worker's sessions alone."""
    last = saved.read()
    timeout_s = min(options.start_timeout_s, PATIENCE_S) if options.drafter or last else options.start_timeout_s
    try:
        spec = fetch_spec(options.endpoint, timeout_s, key_file=options.key_file)
        return KnownSpec(with_fields(spec, options.spec_fields()), is_from_worker=True)
    except ConnectionError as error:
        absence = f"no spec came from {options.endpoint} within {timeout_s:g} s ({error})"
    if options.drafter:
        checkpoint = _core.Checkpoint(options.drafter, "", _hub.download, None)
        spec, source = Spec.from_json(json.loads(checkpoint.spec_json("{}"))), options.drafter
    elif last:
        spec, source = last, str(saved.path)
    else:
        raise ConfigError(
            f"{absence}, and none is saved from an earlier start; start `dsparkd serve` there first, "
            "or name its checkpoint in the option `drafter`"
        )
    log.warning("dsparkd: %s; the engine starts with the spec of %s, and drafts once the worker is up", absence, source)
    return KnownSpec(with_fields(spec, options.spec_fields()), is_from_worker=False)


def connect(options: Options, known: KnownSpec, *, max_requests: int, max_model_len: int, sampled: bool) -> Client:
    """The client is given no identity unless the options name one, so that it follows new weights."""
    spec = known.spec
    fields = options.spec_fields() | {name: getattr(spec.geometry, name) for name in BINDING_FIELDS}
    if known.is_from_worker:
        fields["max_slots"] = min(spec.geometry.max_slots, max_requests)
        fields["max_model_len"] = min(spec.max_model_len, max_model_len)
    client = Client(
        options.endpoint,
        key_file=options.key_file,
        pool=options.pool,
        take_over=options.take_over,
        sampled=sampled,
        name=options.name,
        deadline_ms=options.deadline_ms,
        bulk_deadline_ms=options.deadline_ms if options.bulk_deadline_ms is None else options.bulk_deadline_ms,
        connect_timeout_ms=options.connect_timeout_ms,
        spin_ms=options.spin_ms,
        **fields,
    )
    try:
        client.wait_ready(min(options.start_timeout_s, PATIENCE_S) if known.is_from_worker else 0)
    except ConnectionError as error:
        log.warning("dsparkd: the engine has no drafts until the worker gives it a session: %s", error)
        return client
    if options.projected_rows and options.record is None:
        client.prefer_projected_rows(options.start_timeout_s)
    return client
