"""How many rounds miss an engine's deadline while every core is busy. It is timed, so only scripts/soak runs it."""

import json
import os
import subprocess
from contextlib import ExitStack

import pytest
from support import wire
from support.streams import soak_seconds
from support.worker import PATIENCE_S, Worker, run

DEADLINE_US = 50_000
CADENCE_MS = 40


@pytest.mark.parametrize("spin_ms", [500, 0])
def test_under_one_round_in_a_hundred_is_late(spin_ms):
    seconds, geometry = soak_seconds(30), wire.Geometry()
    with (
        Worker("--drafter=null", "--spin-ms", spin_ms, geometry=geometry) as worker,
        ExitStack() as load,
    ):
        for _ in os.sched_getaffinity(0):
            load.callback(load.enter_context(subprocess.Popen(["sh", "-c", "while :; do :; done"])).kill)
        flags = ("--shapes=4x5", f"--rounds={1000 * seconds // CADENCE_MS}", f"--cadence-ms={CADENCE_MS}", "--json")
        result = run("bench", worker.endpoint("o1tcp"), *geometry.flags(), *flags, timeout=2 * seconds + PATIENCE_S)
    assert result.returncode == 0, result.stderr
    (shape,) = json.loads(result.stdout)["shapes"]
    # The bin that holds the deadline counts as late.
    late = sum(each["count"] for each in shape["histogram"] if each["below_us"] > DEADLINE_US)
    print(f"--spin-ms {spin_ms}: at most {late} of {shape['rounds']} rounds were late; in us, {shape['total_us']}")
    assert late < shape["rounds"] / 100
