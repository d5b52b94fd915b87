"""Forks, Ctrl-C and wrong types, which Python programs meet."""

import subprocess
import sys

import pytest
from support import python_drafters as drafters
from support.worker import PATIENCE_S, Worker

import dsparkd

PRELUDE = """
import os, signal, sys, threading
import numpy as np
import dsparkd

client = dsparkd.Client(sys.argv[1], deadline_ms=3_600_000)
client.wait_ready()
rows = np.ones((2, client.spec.geometry.row_bytes), np.uint8)
client.admit(0)
client.append(0, 0, rows)
asks = [dsparkd.Ask(0, anchor_token=7)]
"""


def output_of(worker, script):
    command = [sys.executable, "-c", PRELUDE + script, worker.endpoint()]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=PATIENCE_S, check=True).stdout.split()


def test_a_forked_child_cannot_use_the_client_and_leaves_the_parents_alone():
    script = """
before = client.draft(asks)[0].ids
if os.fork() == 0:
    for call in (lambda: client.append(0, 0, 0 * rows), lambda: client.draft(asks), lambda: client.release(0)):
        try:
            call()
        except dsparkd.UsageError as error:
            print("fork" in str(error), flush=True)
    client.close()
    os._exit(0)
os.wait()
client.append(0, 1, rows[:1])
print((client.draft(asks)[0].ids == before).all())
"""
    with Worker() as worker:
        assert output_of(worker, script) == ["True"] * 4


@pytest.mark.parametrize(
    "call", ["client.draft(asks)", "client.draft_batch([0], 7)", "client.submit(asks), client.wait()"]
)
def test_ctrl_c_ends_the_wait_for_a_round_and_leaves_the_client_usable(call):
    script = f"""
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
try:
    {call}
except KeyboardInterrupt:
    print("interrupted", client.draft(asks)[0].outcome)
"""
    with Worker("--delay-ms", 3_600_000) as worker:
        assert output_of(worker, script) == ["interrupted", "disconnected"]


@pytest.mark.parametrize("value", [5, b"\0", ["a"]], ids=repr)
@pytest.mark.parametrize("option", ["name", "rdma_device", "metrics", "rdma", "tcp_io"])
def test_a_workers_option_of_a_wrong_type_is_named(option, value):
    with pytest.raises(dsparkd.ConfigError, match=f"^{option} is "):
        dsparkd.Worker(drafters.Moody(drafters.geometry_of()), **{option: value})


@pytest.mark.parametrize(
    ("make", "option"), [(dsparkd.Client, "name"), (dsparkd.Client, "key_file"), (dsparkd.fetch_spec, "key_file")]
)
def test_a_clients_option_of_a_wrong_type_is_named(make, option):
    with pytest.raises(dsparkd.ConfigError, match=f"^{option} is 5; give a string"):
        make("127.0.0.1:1", **{option: 5})
