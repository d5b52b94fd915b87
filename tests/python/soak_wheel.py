"""Builds the wheel from this repository's git URL, and uses it far from the checkout. It compiles for minutes."""

import json
import os
import re
import subprocess
import sys

import pytest
from support import wire
from support.worker import ROOT, SMALL

pytestmark = pytest.mark.timeout(3600)
OUTSIDE = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "DSPARKD_PYTHON")}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder with the wheel installed in `venv`, and the first drafter of docs/python.md."""
    folder = tmp_path_factory.mktemp("home")

    def run(*command):
        subprocess.run(command, cwd=folder, env=OUTSIDE, check=True)

    run(sys.executable, "-m", "venv", "venv")
    run("venv/bin/pip", "wheel", "--no-deps", f"git+{ROOT.as_uri()}")
    run("venv/bin/pip", "install", *folder.glob("dsparkd-*.whl"))
    (folder / "repeat.py").write_text(
        re.search(r"# repeat.py\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)[1]
    )
    return folder


def test_its_command_serves_a_python_drafter_with_its_own_interpreter(home):
    command = ["venv/bin/dsparkd", "serve", "--listen=127.0.0.1:0", "--drafter=python:repeat:make", *SMALL.flags()]
    with subprocess.Popen(command, cwd=home, env=OUTSIDE, stdout=subprocess.PIPE) as worker:
        try:
            port = json.loads(worker.stdout.readline())["port"]
            with wire.Session(wire.connect(f"tcp://127.0.0.1:{port}"), SMALL) as session:
                session.hello()
                assert session.step([wire.Entry(0, 1, 0, 1, 1, 42)])[0].ids == (42,) * 4
        finally:
            worker.terminate()
    assert worker.returncode == 0


def test_its_worker_and_client_need_numpy_alone(home):
    script = """
import dsparkd, numpy, repeat
drafter = repeat.make(dsparkd.Geometry(hidden=8))
with dsparkd.Worker(drafter) as worker, dsparkd.Client(worker.endpoint, worker.spec, deadline_ms=60_000) as client:
    client.wait_ready(60)
    client.admit(0)
    client.append(0, 0, numpy.zeros((3, 24), numpy.uint16))
    print(client.draft([dsparkd.Ask(0, 42)])[0].ids)
"""
    assert subprocess.check_output(["venv/bin/python", "-c", script], cwd=home, env=OUTSIDE) == b"[42 42 42 42 42]\n"


def test_a_torch_drafter_names_the_extra(home):
    command = ["venv/bin/dsparkd", "serve", "--listen=127.0.0.1:0", "--drafter=torch:model"]
    done = subprocess.run(command, cwd=home, env=OUTSIDE, capture_output=True, text=True, check=False)
    assert done.returncode == 1 and "install dsparkd[torch]" in done.stdout


def test_it_carries_its_types(home):
    (package,) = home.glob("venv/lib/*/site-packages/dsparkd")
    assert (package / "py.typed").exists() and (package / "_core.pyi").exists()
