"""Runs the built program as users do."""

import json
import os
import re
import select
import subprocess
import threading
import time
from pathlib import Path

import pytest

from support import wire

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("DSPARK_BUILD", "build")
DSPARKD = BUILD / "dsparkd"
DATA = ROOT / "tests" / "data"
# Reached only when a test is about to fail, so it may be generous.
PATIENCE_S = 60
SMALL = wire.Geometry(hidden=8, taps=(1, 2), window=8, num_spec=4, vocab_size=500, noise_token=499, max_rows=32)


def run(*arguments, timeout=PATIENCE_S, **options):
    """Runs `dsparkd` to its end."""
    command = [DSPARKD, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=False, **options)


def eventually(condition, timeout=PATIENCE_S):
    """Polls for what gives no event to wait on, and returns the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return value


def listen_flags(host, port=0, flags=()):
    """Off loopback they allow this machine's own addresses, unless `flags` already say who may connect."""
    is_settled = host.startswith("127.") or any(str(flag).startswith(("--allow", "--key-file")) for flag in flags)
    own = [host.strip("[]"), os.environ.get("ROCE_ADDR", "127.0.0.1")]
    return ["--listen", f"{host}:{port}", *([] if is_settled else ["--allow", ",".join(own)])]


class Worker:
    """A `dsparkd serve` that is ready. Leaving its `with` block stops it, and checks that it exits with 0.

    `geometry=None` passes no geometry flags. `prefix` is a command to run it under; `options` go to Popen.
    """

    def __init__(self, *flags, geometry=SMALL, host="127.0.0.1", port=0, prefix=(), **options):
        self.geometry, self.host, self.log = geometry, host, ""
        self._logged = threading.Condition()
        self._expects_clean_exit = True
        shape = geometry.flags() if geometry else []
        # A short spin takes the data thread through both polling and sleeping, and leaves the cores to other tests.
        command = [*prefix, DSPARKD, "serve", *listen_flags(host, port, flags), "--spin-ms", "2", *shape]
        command += map(str, flags)
        self.process = subprocess.Popen(command, **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options})
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()
        has_spoken = select.select([self.process.stdout], [], [], 5 * PATIENCE_S)[0]
        self.ready = json.loads((has_spoken and self.process.stdout.readline()) or "{}")
        if not self.ready.get("ready"):
            self.kill()
            if not prefix and "io_uring_setup" in str(self.ready):
                pytest.skip("this machine forbids io_uring")
            raise AssertionError(f"the worker did not start: {self.ready}\n{self.log}")
        self.port = self.ready["port"]

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind is None and self._expects_clean_exit:
            self.process.terminate()
            assert self.wait() == 0, self.log
        else:
            self.kill()
            print(self.log)

    def endpoint(self, scheme="tcp"):
        return f"{scheme}://{self.host}:{self.port}"

    def connect(self, scheme="tcp"):
        return wire.connect(self.endpoint(scheme))

    def session(self, scheme="tcp", **options):
        """A connection whose HELLO has been accepted."""
        session = wire.Session(self.connect(scheme), self.geometry, **options)
        assert wire.frame_status(session.hello()) == 0
        return session

    def wait_for_log(self, pattern, count=1):
        """Gives the `count`th match."""
        with self._logged:
            found = self._logged.wait_for(lambda: list(re.finditer(pattern, self.log))[count - 1 :], PATIENCE_S)
        assert found, f"no {pattern!r} in:\n{self.log}"
        return found[0]

    def wait(self):
        """Gives the exit status, with the log complete."""
        self._expects_clean_exit = False
        try:
            status = self.process.wait(PATIENCE_S)
        finally:
            self.process.kill()
        self._reader.join(PATIENCE_S)
        self.process.stdout.close()
        return status

    def kill(self):
        self.process.kill()
        self.wait()

    def _read_log(self):
        for line in self.process.stderr or ():
            with self._logged:
                self.log += line.decode(errors="replace")
                self._logged.notify_all()
        if self.process.stderr:
            self.process.stderr.close()
