"""Guards the cost of a round, in client and worker, by what it executes, which no load on the machine can change."""

import re
import subprocess

import pytest
from support.worker import BUILD

ROUNDS = 1000
# GCC 12 needs about 11,400.
MAX_INSTRUCTIONS_PER_ROUND = 13_000


@pytest.mark.release_only
def test_a_four_request_round_is_short_and_neither_allocates_nor_locks(tmp_path):
    output = tmp_path / "callgrind.out"
    callgrind = [
        "valgrind",
        "--tool=callgrind",
        "--toggle-collect=*run_counted_round*",
        f"--callgrind-out-file={output}",
    ]
    subprocess.run([*callgrind, BUILD / "core_bench", "--benchmark_filter=^counted"], check=True, capture_output=True)
    profile = output.read_text()

    per_round = int(re.search(r"^totals: (\d+)", profile, re.MULTILINE)[1]) / ROUNDS
    assert 100 < per_round <= MAX_INSTRUCTIONS_PER_ROUND
    functions = re.findall(r"^c?fn=\(\d+\) (.+)", profile, re.MULTILINE)
    for part in ("PendingRound::make_step", "Dispatcher::handle", "Scheduler::", "PendingRound::settle"):
        assert any(part in name for name in functions)
    assert [name for name in functions if re.match(r"(m|c|re)alloc|operator new|pthread_mutex", name)] == []
