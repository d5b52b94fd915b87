"""Many slots and long windows over RDMA, with rows narrow enough for the guest."""

import json
import subprocess
from dataclasses import replace

import pytest
from support.rdma import start_worker
from support.worker import DSPARKD, PATIENCE_S, SMALL, run

MANY_SLOTS = replace(SMALL, max_slots=256, max_rows=1024)
LONG_WINDOW = replace(SMALL, hidden=2, window=32768, max_slots=1, max_rows=512)


@pytest.mark.parametrize(("geometry", "scheme"), [(MANY_SLOTS, "o1rdma"), (LONG_WINDOW, "rdma")])
def test_hammer_is_clean_across_a_kill(geometry, scheme):
    first = start_worker(geometry=geometry)
    command = [DSPARKD, "hammer", first.endpoint(scheme), "--expect=hash", "--json", "--rounds=3"]
    command += ["--skip=idle,oversubscribe", f"--timeout-ms={1000 * PATIENCE_S}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as hammer:
        try:
            with first:
                # Once there is a session, only a cut in the middle of the run makes a connection.
                first.wait_for_log("(?s)began a greedy session.* connected")
                first.kill()
            with start_worker(geometry=geometry, port=first.port):
                report = json.loads(hammer.communicate(timeout=8 * PATIENCE_S)[0])
        finally:
            hammer.kill()
    assert report["verdict"] == "clean" and report["outages"] > 0, report


@pytest.mark.parametrize(("options", "limit_mib"), [("", 72), (f"?max_req={16 << 20}", 24)])
def test_rings_far_larger_than_the_machine_lock_only_one_requests_memory(options, limit_mib):
    # Root would ignore the limit.
    limited = ["prlimit", f"--memlock={limit_mib << 20}", "setpriv", "--inh-caps=-ipc_lock", "--bounding-set=-ipc_lock"]
    with start_worker(geometry=replace(SMALL, hidden=1024, window=32768, max_slots=256)) as worker:
        flags = ("--hello", "--json", "--count=1", f"--timeout-ms={1000 * PATIENCE_S}")
        over_rdma = subprocess.check_output([*limited, DSPARKD, "probe", worker.endpoint("rdma") + options, *flags])
        over_tcp = run("probe", worker.endpoint("tcp"), *flags).stdout
    assert json.loads(over_rdma)["draft"]["ids"] == json.loads(over_tcp)["draft"]["ids"]
