"""The process that `dsparkd serve --drafter python:...` or `torch:...` starts. See docs/child-protocol.md."""

from __future__ import annotations

import argparse
import importlib
import inspect
import json
import logging
import os
import sys
from typing import Any

from dsparkd import _core, _hub
from dsparkd._hosted import Hosted, printable, traceback_of
from dsparkd.drafter import Drafter
from dsparkd.spec import ConfigError, Spec

CONTROL_FD = 3
PROTOCOL = 1
LOG_LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "warn": logging.WARNING, "error": logging.ERROR}


def main() -> int:
    parser = argparse.ArgumentParser(description="Started by `dsparkd serve`, and of no use by hand.")
    parser.add_argument("drafter")
    parser.add_argument("--option", action="append", default=[])
    parser.add_argument("--target")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()

    os.set_inheritable(CONTROL_FD, False)
    with open(CONTROL_FD, "rb", closefd=False) as control:
        load = json.loads(control.readline())
    _send_output_to_log(load["log_level"])
    _hub.heartbeats.append(lambda: _core.report_progress(load["generation"]))
    try:
        _core.host_drafter(Hosted(_load(arguments, load)), load["generation"], load["spin_ms"])
    except Exception as error:
        message = printable(str(error)) if isinstance(error, ConfigError) else traceback_of(error)
        _core.report_config_error(load["generation"], message)
        return 1
    finally:
        _core.flush_log()
    return 0


def _send_output_to_log(level: Any) -> None:
    # Standard output is the worker's log already, but what waits in a buffer is lost if this process is killed.
    sys.stdout = sys.stderr
    _core.set_log_level(level)
    logging.getLogger().setLevel(LOG_LEVELS.get(level, logging.CRITICAL))
    # A handler on the root logger would turn a drafter's own `logging.basicConfig` into nothing.
    logging.lastResort = logging.StreamHandler()
    # The hub's library logs every request through one of these, depending on its release.
    for name in ("httpx", "httpx2"):
        logging.getLogger(name).setLevel(logging.WARNING)


def _load(arguments: argparse.Namespace, load: dict[str, Any]) -> Drafter:
    if load["protocol"] != PROTOCOL:
        raise ConfigError(f"the dsparkd package of {sys.executable} is not the worker's version; install that one")
    spec = Spec.from_json(load["spec"])
    kind, _, source = arguments.drafter.partition(":")
    if kind == "torch":
        return _load_torch(source, arguments, spec, load["given"])
    return _call_factory(source, spec, dict(map(_parse_option, arguments.option)))


def _parse_option(option: str) -> tuple[str, Any]:
    key, _, text = option.partition("=")
    name = key.strip().replace("-", "_")
    try:
        return name, json.loads(text)
    except ValueError:
        return name, text.strip()


def _call_factory(source: str, spec: Spec, options: dict[str, Any]) -> Drafter:
    module_name, _, factory_name = source.partition(":")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise ConfigError(
            f"{sys.executable} finds no module {module_name}; put its folder in PYTHONPATH, or check --python"
        ) from error
    factory = getattr(module, factory_name, None)
    if not callable(factory):
        raise ConfigError(f"{module_name} has no function {factory_name}; name one that takes a dsparkd.Geometry")
    try:
        inspect.signature(factory).bind(spec.geometry, **options)
    except TypeError as error:
        raise ConfigError(f"{factory_name} cannot be called: {error}; check --drafter-option") from error
    except ValueError:
        pass  # A compiled function may have no signature.
    drafter: Drafter = factory(spec.geometry, **options)
    return drafter


def _load_torch(source: str, arguments: argparse.Namespace, spec: Spec, given: list[str]) -> Drafter:
    try:
        import torch

        from dsparkd import torch_drafter
    except ModuleNotFoundError as error:
        raise ConfigError(f"{sys.executable} lacks {error.name}; install dsparkd[torch], or check --python") from error
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    values = {**vars(spec.geometry), "identity": spec.identity}
    flags = {
        name: values[name]
        for name in ("taps", "window", "num_spec", "max_slots", "max_rows", "identity")
        if name in given
    }
    return torch_drafter.load(source, target=arguments.target, device=arguments.device, dtype=arguments.dtype, **flags)


if __name__ == "__main__":
    sys.exit(main())
