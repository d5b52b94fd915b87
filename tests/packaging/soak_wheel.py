"""Builds both kinds of wheel, and uses them far from the checkout. Each compiles for minutes."""

import json
import os
import re
import subprocess
import sys
import zipfile

import pytest
from support import wire
from support.worker import DATA, ROOT, SMALL

pytestmark = pytest.mark.timeout(3600)
OUTSIDE = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "DSPARKD_PYTHON")}


@pytest.fixture(scope="module")
def manylinux_wheel():
    subprocess.run([ROOT / "scripts" / "wheel"], env=OUTSIDE, check=True)
    return max((ROOT / "dist").glob(f"*-cp3{sys.version_info.minor}-manylinux_2_28_*.whl"), key=os.path.getmtime)


@pytest.fixture(scope="module", params=["git", "manylinux"])
def home(request, tmp_path_factory):
    """A folder with the package installed in `venv`, and the first drafter of docs/python.md."""
    folder = tmp_path_factory.mktemp("home")
    source = f"git+{ROOT.as_uri()}" if request.param == "git" else request.getfixturevalue("manylinux_wheel")
    for command in ([sys.executable, "-m", "venv", "venv"], ["venv/bin/pip", "install", source]):
        subprocess.run(command, cwd=folder, env=OUTSIDE, check=True)
    (folder / "repeat.py").write_text(
        re.search(r"# repeat.py\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)[1]
    )
    return folder


def test_the_manylinux_wheel_has_the_licences_of_what_it_bundles(manylinux_wheel):
    folders = {
        name.split("/")[2] for name in zipfile.ZipFile(manylinux_wheel).namelist() if "dsparkd/licenses/" in name
    }
    assert {"openssl", "libsodium", "liburing"} <= folders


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
    command = ["venv/bin/dsparkd", "serve", "--listen=127.0.0.1:0", f"--drafter=torch:{DATA}/checkpoints/vanilla"]
    done = subprocess.run(command, cwd=home, env=OUTSIDE, capture_output=True, text=True, check=False)
    assert done.returncode == 1 and "install dsparkd[torch]" in done.stdout


def test_it_carries_its_types(home):
    (package,) = home.glob("venv/lib/*/site-packages/dsparkd")
    assert (package / "py.typed").exists() and (package / "_core.pyi").exists()


# Serves with the `dsparkd` on the path at $1, and hammers that with the scheme $2.
SERVE_AND_HAMMER = """
dsparkd serve --listen "$1:18620" --allow "$1" --max-connections 2 --hidden 64 >ready & worker=$!
trap 'kill $worker' EXIT
until [ -s ready ]; do kill -0 $worker; sleep 0.1; done
dsparkd hammer "$2$1:18620?bind=$1" --hidden 64 --expect hash --skip idle --rounds 5 --timeout-ms 60000 --json
"""


def hammer_report(*command):
    output = subprocess.run(command, cwd=ROOT, env=OUTSIDE, stdout=subprocess.PIPE, check=True).stdout
    report = json.loads(output.splitlines()[-1])
    assert report["verdict"] == "clean" and report["drafts_hashed"] > 0
    return report


def test_the_manylinux_wheel_brings_no_rdma_core_of_its_own(manylinux_wheel):
    libraries = [name for name in zipfile.ZipFile(manylinux_wheel).namelist() if ".so" in name]
    assert libraries and not [name for name in libraries if re.search("verbs|rdmacm", name)]


def test_the_manylinux_wheel_serves_tcp_on_a_machine_with_nothing_but_python(manylinux_wheel):
    wheels = ROOT / "build-wheel" / "with-dependencies"
    subprocess.run([sys.executable, "-m", "pip", "download", "--quiet", "--dest", wheels, manylinux_wheel], check=True)
    install = f"""
        rm -rf venv ready && python3 -m venv venv && PATH=$PWD/venv/bin:$PATH
        pip install --no-index --find-links /src/{wheels.relative_to(ROOT)} /src/{manylinux_wheel.relative_to(ROOT)}
        python -c 'import dsparkd'
    """
    chroot = ("scripts/chroot", "bare", "bookworm", "python3-venv")
    report = hammer_report(*chroot, "sh", "-ec", install + SERVE_AND_HAMMER, "sh", "127.0.0.1", "")
    assert report["endpoint"].startswith("o1tcp://") and "rdma-core is not installed" in report["endpoint"]


def test_the_manylinux_wheel_drafts_over_rdma_in_the_guest(manylinux_wheel):
    venv = ROOT / "build-wheel" / "guest"
    subprocess.run([sys.executable, "-m", "venv", "--clear", venv], check=True)
    subprocess.run([venv / "bin" / "pip", "install", "--quiet", manylinux_wheel], env=OUTSIDE, check=True)
    script = f'PATH={venv}/bin:$PATH; cd /tmp; set -- "$ROCE_ADDR" rdma://' + SERVE_AND_HAMMER
    report = hammer_report("env", "ROCE_VM_CPU=Nehalem", "scripts/roce-vm", "sh", "-ec", script)
    assert report["endpoint"].startswith("rdma://")
