"""`dsparkd hammer` against a worker that is killed at random, and against one that is left to age."""

import json
import random
import subprocess
from contextlib import contextmanager, suppress
from dataclasses import replace

import pytest
from support import process, wire
from support.streams import SOAK, TCP_IOS, soak_seconds
from support.worker import DSPARKD, PATIENCE_S, SMALL, Worker, eventually

GEOMETRY = wire.Geometry() if SOAK else SMALL
MANY_SLOTS = replace(SMALL, max_slots=256, max_rows=1024)
LONG_WINDOW = replace(SMALL, window=32768, max_slots=2, max_rows=512)
SECONDS = soak_seconds(900) if SOAK else 3
LONGEST_LIFE_S = 10 if SOAK else 0.3
SLACK_KIB = 1024


class Hammer:
    def __init__(self, running):
        self.running, self.report = running, None

    def lasts(self, seconds):
        with suppress(subprocess.TimeoutExpired):
            self.running.wait(seconds)
        return self.running.poll() is None

    def outlasts_a_life_of(self, worker, seconds):
        """A life counts from the HELLO, or the client's backoff would leave no traffic to kill the worker in."""
        eventually(lambda: "began a greedy session" in worker.log or self.running.poll() is not None)
        return self.lasts(seconds)


@contextmanager
def hammering(worker, scheme, *flags):
    """Leaving it waits for the verdict, which must be clean."""
    command = [DSPARKD, "hammer", worker.endpoint(scheme), *flags, "--expect=hash", "--json"]
    command += [f"--seconds={SECONDS}", f"--idle-seconds={1 if SOAK else 0.01}", f"--timeout-ms={1000 * PATIENCE_S}"]
    with subprocess.Popen([*command, "--log-level=error"], stdout=subprocess.PIPE) as running:
        hammer = Hammer(running)
        try:
            yield hammer
            hammer.report = json.loads(running.communicate(timeout=PATIENCE_S)[0])
        finally:
            running.kill()
    assert (hammer.report["verdict"], running.returncode) == ("clean", 0), hammer.report
    assert hammer.report["drafts_hashed"] > 0


def assert_flat(name, samples_kib):
    """From when every buffer has been touched, which a short run never reaches, until just before the end."""
    if SOAK:
        settled = samples_kib[len(samples_kib) // 4 : -1]
        print(f"{name}: {min(settled)} to {max(settled)} KiB resident in {len(settled)} samples")
        assert max(settled) - min(settled) < SLACK_KIB


@pytest.mark.parametrize("geometry", [GEOMETRY, MANY_SLOTS, LONG_WINDOW], ids=["usual", "many-slots", "long-window"])
def test_no_draft_is_wrong_whenever_the_worker_dies(geometry):
    chance, kills, client_kib = random.Random(8), 0, []
    worker = Worker(geometry=geometry)
    try:
        with hammering(worker, "o1tcp") as hammer:
            while hammer.outlasts_a_life_of(worker, chance.uniform(0, LONGEST_LIFE_S)):
                client_kib.append(process.resident_kib(hammer.running.pid))
                assert worker.process.poll() is None, worker.log
                worker.kill()
                kills += 1
                worker = Worker("--tcp-io", chance.choice(TCP_IOS), geometry=geometry, port=worker.port)
    finally:
        worker.kill()
    print(f"{kills} kills: {hammer.report}")
    assert hammer.report["outages"] > 0
    assert_flat("the client", client_kib)


def test_a_worker_that_is_left_alone_stays_right_and_the_same_size():
    worker_kib = []
    with Worker(geometry=GEOMETRY) as worker, hammering(worker, "tcp", "--sampled") as hammer:
        while hammer.lasts(1):
            worker_kib.append(process.resident_kib(worker.process.pid))
    print(hammer.report)
    assert hammer.report["outages"] == 0
    assert_flat("the worker", worker_kib)
