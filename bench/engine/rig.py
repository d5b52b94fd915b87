"""What the engine's benchmarks share: the build's package, and a real worker."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "build"
sys.path.insert(0, str(BUILD / "python"))

# Qwen3-8B with projected rows.
HIDDEN, VOCABULARY, WINDOW, NUM_SPEC, KV_BLOCK = 4096, 151_936, 1024, 7, 16


@contextmanager
def worker(command: list[str]) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    """Gives its address and its process."""
    environment = {**os.environ, "PYTHONPATH": f"{BUILD}/python"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        assert process.stdout is not None
        try:
            yield f"127.0.0.1:{json.loads(process.stdout.readline())['port']}", process
        finally:
            process.kill()


def wait_for_memory() -> None:
    """Until the core's threads have committed what its requests need, which a serving engine does once."""
    while True:
        before = time.process_time()
        time.sleep(0.3)
        if time.process_time() - before < 0.003:
            return
