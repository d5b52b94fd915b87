"""Watches and disturbs the child of a worker."""

import json
import os
import re
import subprocess
from pathlib import Path

from support import wire
from support.monitor import scrape
from support.worker import DSPARKD, PATIENCE_S, eventually


def child_pid(worker, generation=1):
    """Waits until that child is ready."""
    return int(worker.wait_for_log(rf"ready: generation {generation}, process (\d+)")[1])


def has_ended(pid):
    """An orphan may stay a zombie where the first process reaps nobody."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def await_drafter(session):
    eventually(lambda: wire.frame_status(session.hello()) == wire.OK)


def signal_under_hammer(worker, number):
    """Sends the child a signal while `dsparkd hammer` checks every draft. The worker must serve metrics.

    `hammer` repeats a step until it is answered, so a clean run with an outage shows that drafting resumed.
    """
    command = [DSPARKD, "hammer", worker.endpoint(), *worker.geometry.flags(), "--expect", "hash", "--json"]
    command += ["--seconds", "1", "--skip", "idle", "--timeout-ms", str(1000 * PATIENCE_S)]

    def steps():
        return scrape(worker.ready["metrics_port"])["dsparkd_steps_total"]

    for _ in range(5):  # On a loaded machine the signal may come after the run.
        enough = steps() + 20
        with subprocess.Popen(command, stdout=subprocess.PIPE) as hammer:
            eventually(lambda: steps() > enough or hammer.poll() is not None)  # noqa: B023
            os.kill(int(re.findall(r"generation \d+, process (\d+)", worker.log)[-1]), number)
            report = json.loads(hammer.communicate()[0])
        assert hammer.returncode == 0, report
        if report["outages"]:
            return report
    raise AssertionError("the signal never disturbed a run")
