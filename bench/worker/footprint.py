"""What a worker with the default geometry and `hash` takes: time to start, memory, and CPU once idle."""

import json
import os
import re
import subprocess
import time
from pathlib import Path

DSPARKD = Path(__file__).resolve().parents[2] / "build" / "dsparkd"
WINDOW_RING_MIB = 4 * 128 * 30720 / 2**20
IDLE_S = 5


def cpu_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


def resident_mib(pid: int) -> tuple[float, float]:
    """At its peak, and in the arena."""
    peak = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    arena = re.findall(r"dspark-arena.*?Rss:\s*(\d+)", Path(f"/proc/{pid}/smaps").read_text(), re.DOTALL)
    return int(peak[0]) / 1024, int(arena[0]) / 1024


def main() -> None:
    began = time.perf_counter()
    command = [os.fspath(DSPARKD), "serve", "--listen=127.0.0.1:0", "--log-level=error"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as worker:
        try:
            assert worker.stdout
            endpoint = json.loads(worker.stdout.readline())["endpoints"][0]
            ready_ms = 1000 * (time.perf_counter() - began)
            traffic = [os.fspath(DSPARKD), "hammer", endpoint, "--rounds=6", "--skip=idle"]
            subprocess.run(traffic, capture_output=True, check=True)
            before = cpu_seconds(worker.pid)
            time.sleep(IDLE_S)
            idle_percent = 100 * (cpu_seconds(worker.pid) - before) / IDLE_S
            peak, arena = resident_mib(worker.pid)
        finally:
            worker.terminate()
    print(f"Ready in {ready_ms:.0f} ms. Idle after traffic: {idle_percent:.2f} % of a core.")
    print(f"Peak memory: {peak:.1f} MiB, of which {peak - arena - WINDOW_RING_MIB:.1f} beyond the arena and the ring.")


if __name__ == "__main__":
    main()
