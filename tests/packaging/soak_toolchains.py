"""Builds and serves with the newest and the oldest tools that are promised. Each compiles for minutes."""

import os
import subprocess

import pytest
from support.streams import Engine
from support.worker import DATA, ROOT, Worker

pytestmark = pytest.mark.timeout(3600)

# The versions of Ubuntu 22.04, whose liburing is too old to be used.
OLDEST = "gxx_linux-64=11 sysroot_linux-64=2.28 cmake=3.22 spdlog=1.9.2 fmt=8 libhwy=1.1"
COMMON = "ninja pkg-config cli11 libsodium nlohmann_json openssl rdma-core zlib"


def output_of(*command, **options):
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    assert done.returncode == 0, done.stdout
    return done.stdout


def build_and_draft(folder, *options, cmake="cmake", **run_options):
    log = output_of(cmake, "--preset", "release", "-B", folder, "-DDSPARK_WERROR=ON", *options, **run_options)
    output_of(cmake, "--build", folder, **run_options)
    instead = ["sh", "-c", 'shift; exec "$0" "$@"', folder / "dsparkd"]
    with Worker(prefix=instead) as worker, Engine.on(worker) as engine:
        engine.decode(10)
    with Worker("--drafter", f"dspark:{DATA}/checkpoints/vanilla", geometry=None, prefix=instead) as worker:
        worker.wait_for_log("native drafter")
    return log


def test_debian_13_builds_and_serves_as_the_readme_says():
    script = """
        mkdir -p dsparkd && cd dsparkd
        tar -C /src --exclude='./build*' --exclude='./.*' --create . | tar --extract
        scripts/run
    """
    assert "clean: 5 rounds checked" in output_of("scripts/chroot", "trixie", "trixie", "", "sh", "-ec", script)


def test_clang_builds_and_serves():
    build_and_draft(ROOT / "build-clang", "-DCMAKE_C_COMPILER=clang", "-DCMAKE_CXX_COMPILER=clang++")


def test_the_oldest_tools_build_without_io_uring_and_say_so():
    tools = ROOT / "build-oldest" / "toolchain"
    if not tools.exists():
        channel = ("--override-channels", "--channel", "conda-forge")
        output_of("micromamba", "create", "--yes", "--prefix", tools, *channel, *OLDEST.split(), *COMMON.split())
        output_of("cp", "-r", "/usr/include/Random123", tools / "include")
    environment = {
        **os.environ,
        "PATH": f"{tools}/bin:{os.environ['PATH']}",
        "CMAKE_PREFIX_PATH": str(tools),
        "PKG_CONFIG_LIBDIR": f"{tools}/lib/pkgconfig",
        "CC": "x86_64-conda-linux-gnu-gcc",
        "CXX": "x86_64-conda-linux-gnu-g++",
        "LDFLAGS": f"-Wl,--as-needed,-rpath,{tools}/lib",
    }
    log = build_and_draft(tools.parent / "build", cmake=tools / "bin" / "cmake", env=environment)
    assert "Building without io_uring" in log
