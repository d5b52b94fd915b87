"""Fetches the files of a Hugging Face repository, one at a time, as the reader of checkpoints asks for them.

The worker runs this as a program for `--drafter dspark:`, and reads one line of JSON from descriptor 3.
"""

from __future__ import annotations

import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dsparkd.spec import ConfigError

ANSWER_FD = 3
HEARTBEAT_S = 0.25
PROGRESS_LINE_S = 5

# Called while a download runs. A child drafter uses it to keep the time off its load clock.
heartbeats: list[Callable[[], None]] = []


def download(repository: str, commit: str, name: str, required: bool) -> str | None:
    """The file's path in the hub's cache. None if it is absent, or if it is not required and nobody can tell."""
    # Imported late: a worker that serves a folder starts faster without it.
    try:
        from huggingface_hub import constants, hf_hub_download
        from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"{repository} is not a folder, and {sys.executable} cannot fetch it; install huggingface-hub there"
        ) from error

    blobs = Path(constants.HF_HUB_CACHE, "models--" + repository.replace("/", "--"), "blobs")
    try:
        with _showing_progress(f"{repository}/{name}", blobs):
            return str(hf_hub_download(repository, name, revision=commit or None))
    except RemoteEntryNotFoundError:
        return None
    except Exception as error:  # The hub's errors share no base class.
        if isinstance(error, LocalEntryNotFoundError) and not required:
            return None
        raise ConfigError(f"{repository} is not a folder, and the hub did not deliver its {name}: {error}") from error


def _partial_files(blobs: Path) -> Iterator[tuple[Path, os.stat_result]]:
    for path in blobs.glob("*.incomplete"):
        with suppress(OSError):
            yield path, path.stat()


@contextmanager
def _showing_progress(what: str, blobs: Path) -> Iterator[None]:
    """The hub's own bars show only on a terminal."""
    done = threading.Event()
    # Other programs share the cache, and what they left there is no progress.
    idle = {path: status.st_mtime_ns for path, status in _partial_files(blobs)}

    def watch() -> None:
        line_at = 0.0
        while not done.wait(HEARTBEAT_S):
            for heartbeat in heartbeats:
                heartbeat()
            sizes = [status.st_size for path, status in _partial_files(blobs) if idle.get(path) != status.st_mtime_ns]
            if sizes and time.monotonic() >= line_at:
                line_at = time.monotonic() + PROGRESS_LINE_S
                print(f"downloading {what}: {sum(sizes) >> 20} MiB so far", file=sys.stderr, flush=True)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def main() -> None:
    repository, commit, name, need = sys.argv[1:]
    try:
        answer = {"path": download(repository, commit, name, required=need == "required")}
    except ConfigError as error:
        answer = {"error": str(error)}
    os.write(ANSWER_FD, json.dumps(answer).encode() + b"\n")


if __name__ == "__main__":
    main()
