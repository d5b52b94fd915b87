"""The last release and today's build, in every pairing that users can have. `scripts/test released` builds both."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.streams import Engine
from support.worker import BUILD, PATIENCE_S, SMALL, Worker, eventually

RELEASED = Path(os.environ["DSPARK_RELEASED"])
BUILDS = {"released": RELEASED / "build", "today": BUILD}
PAIRS = pytest.mark.parametrize(("client", "worker"), [("released", "today"), ("today", "released")])
CHECKPOINT = min(path.parent for path in (RELEASED / "tests/data/checkpoints").glob("*/config.json"))

# Drafts as the released manual says to, with the spec of the ready line.
PYTHON_CLIENT = """
import json, sys, numpy, dsparkd
spec = dsparkd.Spec.from_json(json.loads(sys.argv[2]))
shape = spec.geometry
with dsparkd.Client(sys.argv[1], spec, deadline_ms=60_000, connect_timeout_ms=60_000) as client:
    client.wait_ready(60)
    client.admit(0)
    rows = numpy.random.default_rng(1).integers(0x3C00, 0x4000, (7, shape.row_bytes // 2), numpy.uint16)
    for first_pos, end in (0, 5), (5, 7):
        client.append(0, first_pos, rows[first_pos:end])
        outcome, ids, *_ = client.draft([dsparkd.Ask(0, 3)])[0]
        print(outcome, ids)
    client.release(0)
"""


def output_of(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def with_package_of(build):
    return {**os.environ, "PYTHONPATH": os.pathsep.join([str(BUILDS[build] / "python"), str(RELEASED / "tests")])}


def serve(build, *flags, **options):
    return Worker(*flags, prefix=["sh", "-c", 'shift; exec "$0" "$@"', BUILDS[build] / "dsparkd"], **options)


def python_drafts(build, worker):
    arguments = (worker.endpoint("o1tcp"), json.dumps(worker.ready["spec"]))
    return output_of(sys.executable, "-c", PYTHON_CLIENT, *arguments, env=with_package_of(build))


@PAIRS
@pytest.mark.parametrize("scheme", ["tcp", "o1tcp"])
def test_the_tools_work_across_releases(client, worker, scheme):
    with serve(worker, "--drafter", "hash") as served:

        def tool(name, *flags):
            common = (served.endpoint(scheme), *SMALL.flags(), "--json", "--timeout-ms", 1000 * PATIENCE_S)
            return json.loads(output_of(BUILDS[client] / "dsparkd", name, *common, *flags))

        assert len(tool("probe", "--hello")["draft"]["ids"]) == SMALL.num_spec
        assert tool("bench", "--rounds", 5)["shapes"][-1]["rounds"] == 5
        for mode in ([], ["--sampled"]):
            report = tool("hammer", "--expect", "hash", "--skip", "idle", "--rounds", 10, *mode)
            assert report["verdict"] == "clean" and report["drafts_hashed"] > 0


@PAIRS
@pytest.mark.parametrize("drafter", ["hash", f"dspark:{CHECKPOINT}"], ids=["hash", "checkpoint"])
def test_a_python_client_made_from_the_ready_line_gets_the_drafts_of_its_own_release(client, worker, drafter):
    shape = SMALL if drafter == "hash" else None
    with serve(worker, "--drafter", drafter, geometry=shape) as other:
        drafts = python_drafts(client, other)
    with serve(client, "--drafter", drafter, geometry=shape) as own:
        assert drafts == python_drafts(client, own) and drafts.count("drafted") == 2


@pytest.mark.parametrize("kind", ["dspark", "torch"])
@pytest.mark.parametrize("flags", [(), ("--max-slots", 8), ("--window", 64), ("--max-rows", 256)], ids=str)
def test_a_released_client_with_a_stored_spec_connects_to_a_worker_with_unchanged_flags(kind, flags):
    flags = ("--drafter", f"{kind}:{CHECKPOINT}", *flags)
    with serve("released", *flags, geometry=None, env=with_package_of("released")) as before:
        spec, drafts = before.ready["spec"], python_drafts("released", before)
    with serve("today", *flags, geometry=None) as after:
        assert after.ready["spec"]["identity"] == spec["identity"]
        after.ready["spec"] = spec
        assert python_drafts("released", after) == drafts


@pytest.mark.parametrize(("child", "worker"), [("released", "today"), ("today", "released")])
def test_a_python_child_runs_under_the_other_worker(child, worker):
    drafter = "python:support.python_drafters:hash_function"
    with serve(worker, "--drafter", drafter, env=with_package_of(child)) as served, Engine.on(served) as engine:
        engine.decode(20)


def test_a_child_written_from_the_released_protocol_runs():
    drafter = f"exec:{RELEASED}/tests/child/plain_child.py"
    with serve("today", "--drafter", drafter) as served, Engine.on(served) as engine:
        engine.decode(20)


def test_the_released_config_file_opens(tmp_path):
    flags = ("--config", RELEASED / "deploy/dsparkd.conf", "--metrics=127.0.0.1:0", f"--status-file={tmp_path}/status")
    with serve("today", *flags) as served, Engine.on(served) as engine:
        engine.decode()


@pytest.mark.parametrize("command", ["serve", "probe", "bench", "hammer", "doctor"])
def test_every_released_flag_remains(command):
    released, today = (
        set(re.findall(r"--[a-z-]+", output_of(build / "dsparkd", command, "--help"))) for build in BUILDS.values()
    )
    assert len(released) > 10 and released <= today


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    output_of("cmake", "--install", BUILD, "--prefix", folder)
    return folder


def test_the_released_example_builds_and_drafts(prefix, tmp_path):
    output_of(
        "cmake", "-G", "Ninja", "-S", RELEASED / "examples/client", "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}"
    )
    output_of("cmake", "--build", tmp_path)
    with serve("today", "--drafter", "hash", geometry=None) as served:
        # A loaded machine can make any round miss the example's deadline.
        eventually(lambda: "drafted" in output_of(tmp_path / "draft_example", served.endpoint("o1tcp")))


def test_the_released_drafter_in_cpp_builds_and_starts(prefix, tmp_path):
    (library,) = prefix.glob("lib*/**/libdspark.so")
    example = re.search(r"```cpp\n(.*?)\nEcho drafter;(.*?)```", (RELEASED / "docs/architecture.md").read_text(), re.S)
    start = example[2].replace("{}", '{.network = {.listen = {"127.0.0.1:0"}}}')
    (tmp_path / "echo.cpp").write_text(f"{example[1]}\nint main() {{ Echo drafter;{start} }}")
    links = (library, f"-Wl,-rpath,{library.parent}")
    output_of("c++", "-std=c++20", f"-I{prefix}/include", tmp_path / "echo.cpp", *links, "-o", tmp_path / "echo")
    output_of(tmp_path / "echo")


def test_the_released_python_examples_run_on_todays_package():
    tests = ("tests/engine/test_examples.py", "tests/python/test_backend.py", "tests/python/test_sample.py")
    output_of(
        sys.executable, "-m", "pytest", "-q", *tests, cwd=RELEASED, env={**os.environ, "DSPARK_BUILD": str(BUILD)}
    )
