"""Runs pytest again where there is an RDMA device. To run a part by hand:

scripts/roce-vm .venv/bin/pytest tests/rdma/guest -k link
"""

import os
import subprocess
import sys

import pytest
from support.worker import BUILD, ROOT

SOAK = os.environ.get("DSPARK_SOAK") == "1"
LIMIT_S = 3000 if SOAK else 1200
CANNOT_RUN_HERE = 77

pytestmark = pytest.mark.timeout(LIMIT_S + 300)


def run_pytest(where, paths, **guest):
    if not (BUILD / "rdma_engine").exists():
        pytest.skip("this build has no RDMA")
    settings = [f"{name}={value}" for name, value in os.environ.items() if name.startswith("DSPARK_")]
    settings += ["DSPARK_SCHEMES=o1rdma,rdma", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1"]
    with_host = ["sh", "-c", 'DSPARK_HOST=$ROCE_ADDR exec "$@"', "sh"]
    inner = [sys.executable, "-m", "pytest", "-p", "pytest_timeout", "-p", "no:cacheprovider", "-q", "--durations=5"]
    done = subprocess.run(
        [ROOT / "scripts" / "roce-vm", *where, "env", *settings, *with_host, *inner, *paths],
        cwd=ROOT,
        # Two virtual cores wait for each other on a busy machine.
        env={**os.environ, "ROCE_VM_CPUS": "1", "ROCE_VM_TIMEOUT": str(LIMIT_S), **guest},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    if done.returncode == CANNOT_RUN_HERE:
        pytest.skip(done.stdout.strip())
    print(done.stdout)
    assert done.returncode == 0, "the run's own report is in the captured output"


def test_traffic_on_a_real_device_or_else_in_the_guest():
    run_pytest(["--unless-device"], ["tests/transport/test_conformance.py", "tests/rdma/device"])


def test_faults_in_the_guest():
    gigabyte_pages = {"ROCE_VM_CPU": "qemu64,+pdpe1gb", "ROCE_VM_BOOT": "default_hugepagesz=1G hugepages=1"}
    run_pytest([], ["tests/rdma/guest"], ROCE_VM_MEM="4G", **gigabyte_pages)
