"""Guards the state machine's cost by what it executes, which no load on the machine can change."""

import re
import subprocess

import pytest
from support.worker import BUILD

STEPS = 1000
# GCC 12 needs about 2,600.
MAX_INSTRUCTIONS_PER_STEP = 3000


@pytest.mark.release_only
def test_a_four_request_step_is_short_and_neither_allocates_nor_locks(tmp_path):
    output = tmp_path / "callgrind.out"
    callgrind = ["valgrind", "--tool=callgrind", "--toggle-collect=*run_one_step*", f"--callgrind-out-file={output}"]
    subprocess.run([*callgrind, BUILD / "core_bench", "--benchmark_filter=^counted"], check=True, capture_output=True)
    profile = output.read_text()

    per_step = int(re.search(r"^totals: (\d+)", profile, re.MULTILINE)[1]) / STEPS
    assert 100 < per_step <= MAX_INSTRUCTIONS_PER_STEP
    functions = re.findall(r"^c?fn=\(\d+\) (.+)", profile, re.MULTILINE)
    assert any("StateMachine::finish" in name for name in functions)
    assert [name for name in functions if re.match(r"(m|c|re)alloc|operator new|pthread_mutex", name)] == []
