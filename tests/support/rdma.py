"""For the tests that run beside an RDMA device, with the variables that scripts/roce-vm sets."""

import json
import os
import re
import subprocess

from support import wire
from support.worker import BUILD, PATIENCE_S, Worker, eventually, listen_flags, run

HOST, DEVICE, GID_INDEX = (os.environ[f"ROCE_{name}"] for name in ("ADDR", "DEV", "GID_INDEX"))
SCHEMES = ["o1rdma", "rdma"]
PING = wire.frame(wire.PING, 1, 0)
# rdma_engine has the same built in.
GEOMETRY = wire.Geometry(hidden=512, taps=(1,), window=32, identity="00" * 32)
SPIED_ON = {**os.environ, "LD_PRELOAD": str(BUILD / "libverbs_spy.so")}


def start_worker(*flags, geometry=GEOMETRY, host=HOST, **options):
    """With two seats, since pinning their memory is most of what a start takes in the guest."""
    return Worker("--max-connections", 2, *flags, geometry=geometry, host=host, **options)


def schemes_of(worker):
    return [endpoint.split("://")[0] for endpoint in worker.ready["endpoints"] if "shm" not in endpoint]


def refusal_to_start(*flags, host=HOST):
    done = run("serve", *listen_flags(host, 0, flags), "--max-connections", 2, *flags)
    assert done.returncode == 1, done.stderr
    return json.loads(done.stdout)["error"]["message"]


def run_tool(tool, endpoint, *flags, geometry=GEOMETRY):
    return run(tool, endpoint, *geometry.flags(), "--timeout-ms", 1000 * PATIENCE_S, *flags, timeout=5 * PATIENCE_S)


def spy_counts(log):
    return json.loads(re.search(r"^spy: (.*)", log, re.MULTILINE)[1])


class Engine:
    """The client library in a process of its own. Every draft that it gives is checked against the true window."""

    def __init__(self, endpoint, spin_ms=1, **options):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        self.process = subprocess.Popen([BUILD / "rdma_engine", endpoint, str(spin_ms)], text=True, **pipes, **options)
        self.position, self.log = 0, ""

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind is not None:
            self.process.kill()
        self.log = self.process.communicate(timeout=PATIENCE_S)[1]
        print(self.log)
        assert kind is not None or self.process.returncode == 0

    def ask(self, command):
        self._say(command)
        return self.process.stdout.readline().strip()

    def wait_for_link(self, pattern=""):
        """Gives the client's words on the endpoint that it has."""
        return eventually(lambda: re.fullmatch(f"1 ({pattern}.*)", self.ask("status")), 2 * PATIENCE_S)[1]

    def begin_round(self, rows=1):
        self.position += rows
        self._say(f"draft {rows}")

    def end_round(self):
        """Gives the outcome."""
        outcome, *ids = self.process.stdout.readline().split()
        if outcome == "drafted":
            positions = range(max(0, self.position - GEOMETRY.window), self.position)
            window = [(position, bytes([position % 256]) * GEOMETRY.row_bytes) for position in positions]
            expected = wire.hash_drafts(window, 7, self.position, GEOMETRY.num_spec, GEOMETRY.vocab_size)[0]
            assert list(map(int, ids)) == expected
        return outcome

    def round(self, rows=1):
        self.begin_round(rows)
        return self.end_round()

    def draft(self, rounds=1, rows=1):
        assert [self.round(rows) for _ in range(rounds)] == ["drafted"] * rounds

    def wait_for_drafts(self):
        eventually(lambda: self.wait_for_link() and self.round() == "drafted", 2 * PATIENCE_S)

    def _say(self, command):
        print(command, file=self.process.stdin, flush=True)
