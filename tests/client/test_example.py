"""The example of docs/client.md, built as a user builds it: outside the checkout, against the installed library."""

import re
import shutil
import subprocess

import pytest
from support import wire
from support.worker import BUILD, ROOT, Worker, eventually

EXAMPLE = ROOT / "examples" / "client"


def output_of(*command):
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.release_only
def test_the_example_builds_against_the_installed_library_and_drafts(tmp_path):
    prefix, source, build = tmp_path / "prefix", tmp_path / "source", tmp_path / "build"
    output_of("cmake", "--install", BUILD, "--prefix", prefix)
    shutil.copytree(EXAMPLE, source)
    output_of("cmake", "-G", "Ninja", "-S", source, "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}")
    output_of("cmake", "--build", build)
    assert f"{ROOT}/" not in (build / "build.ninja").read_text()

    def drafted_rounds():
        """A loaded machine can make any round miss the default deadline."""
        return re.findall(r"position (\d+): drafted (.*)", output_of(build / "draft_example", worker.endpoint("o1tcp")))

    with Worker("--drafter", "hash", geometry=None) as worker:
        rounds = eventually(drafted_rounds)
    shape = wire.Geometry()
    for end, ids in rounds:
        window = [(position, b"\x3c" * shape.row_bytes) for position in range(int(end))]
        assert (
            list(map(int, ids.split())) == wire.hash_drafts(window, 42, int(end), shape.num_spec, shape.vocab_size)[0]
        )
