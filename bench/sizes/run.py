"""What real sizes cost: the Python batch path, a long window that is mostly empty, and an idle client."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

BUILD = Path(__file__).resolve().parents[2] / "build"
sys.path.insert(0, str(BUILD / "python"))

import dsparkd  # noqa: E402

PATIENT_MS = 60_000
IDLE_CLIENT = """
import dsparkd
def resident_kib(): return int(open("/proc/self/status").read().split("VmRSS:")[1].split()[0])
before = resident_kib()
client = dsparkd.Client("{endpoint}")
client.wait_ready()
assert (client.spec.geometry.row_bytes, client.spec.geometry.max_slots) == (25600, 256)
print(resident_kib() - before, resident_kib())
"""
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(BUILD / "python"), "DSPARKD_PYTHON": sys.executable}


@contextmanager
def worker(*flags: object) -> Iterator[str]:
    command = [str(word) for word in (BUILD / "dsparkd", "serve", "--listen=127.0.0.1:0", "--log-level=error", *flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=ENVIRONMENT) as process:
        assert process.stdout is not None
        try:
            yield f"tcp://127.0.0.1:{json.loads(process.stdout.readline())['port']}"
        finally:
            process.terminate()


def connect(endpoint: str) -> dsparkd.Client:
    client = dsparkd.Client(endpoint, deadline_ms=PATIENT_MS)
    client.wait_ready()
    return client


def medians_us(rounds: int, *contenders: Callable[[], object]) -> list[float]:
    """They take turns, so that a change in the machine's load falls on all alike."""
    times: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds):
        for taken, contender in zip(times, contenders, strict=True):
            start = time.perf_counter()
            contender()
            taken.append(1e6 * (time.perf_counter() - start))
    return [statistics.median(taken) for taken in times]


def batch_round() -> str:
    """With rows of two bytes there is next to nothing to copy or send, so a whole round bounds all the rest."""
    shape = ("--hidden=1", "--taps=0", "--window=2048", "--max-slots=256", "--max-rows=2048")
    slots, rows = np.arange(256), np.zeros((1024, 1), np.uint16)
    with worker("--drafter=null", *shape) as endpoint, connect(endpoint) as client:
        for slot in range(256):
            client.admit(slot)
        first_pos, counts, anchors = np.zeros(256, np.int64), np.full(256, 4), np.ones(256, np.int32)

        def one_round() -> None:
            client.append_batch(rows, slots, first_pos, counts)
            assert client.draft_batch(slots, anchors).drafted.all()
            first_pos[:] += 4

        return f"{medians_us(3000, one_round)[0]:.0f} µs"


def window_ratio(kind: str, checkpoint: str) -> str:
    with ExitStack() as stack:

        def stepper(window: int) -> Callable[[], None]:
            flags = (f"--window={window}", "--max-rows=512", "--max-slots=4", "--threads=1", "--spin-ms=0")
            client = stack.enter_context(connect(stack.enter_context(worker(f"--drafter={kind}:{checkpoint}", *flags))))
            rows = np.full((200, client.spec.geometry.row_bytes // 2), 0x3C00, np.uint16)
            client.admit(0)
            client.append(0, 0, rows)

            def step() -> None:
                client.append(0, 196, rows[:4])
                assert client.draft_batch([0], 1).drafted.all()

            return step

        long_us, short_us = medians_us(300, stepper(32768), stepper(256))
    return f"{long_us / 1000:.1f} and {short_us / 1000:.1f} ms ({long_us / short_us:.2f})"


def save_checkpoint(folder: Path) -> None:
    """Small beside its attention heads, so that any cost of the window would show."""
    from dsparkd.torch_drafter.checkpoint import save
    from dsparkd.torch_drafter.config import Config
    from dsparkd.torch_drafter.model import Model

    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": 1024}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
    rest = {"rms_norm_eps": 1e-6, "rope_theta": 1e6, "target_layer_ids": (1, 2), "block_size": 7, "mask_token_id": 0}
    save(Model(Config(**sizes, **heads, **rest)), folder)


def idle_client() -> str:
    shape = ("--hidden=2560", "--taps=1,2,3,4,5", "--window=2048", "--max-slots=256", "--max-rows=2048")
    with worker("--drafter=null", *shape) as endpoint:
        script = IDLE_CLIENT.format(endpoint=endpoint)
        added, whole = map(int, subprocess.check_output([sys.executable, "-c", script], env=ENVIRONMENT).split())
    return f"{added / 1024:.1f} MiB, of {whole / 1024:.0f} MiB for the whole process"


def main() -> None:
    print("| what | measured |\n| --- | ---: |")
    print(f"| A whole round of 256 requests of 4 two-byte rows, from Python | {batch_round()} |")
    with tempfile.TemporaryDirectory() as folder:
        save_checkpoint(Path(folder))
        for kind in ("dspark", "torch"):
            print(f"| `{kind}:` with 200 rows, in windows of 32,768 and of 256 | {window_ratio(kind, folder)} |")
    print(f"| A connected client for 256 slots of 2,048 rows of 25,600 bytes, with no request | {idle_client()} |")


if __name__ == "__main__":
    main()
