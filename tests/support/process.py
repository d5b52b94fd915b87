"""What /proc says of a running process."""

import os
import re
import signal
from contextlib import contextmanager
from pathlib import Path


def descriptors(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


def resident_kib(pid):
    """0 for one that has just ended."""
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") // 1024


def cpu_seconds(pid):
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def thread(pid, name):
    """The thread's folder in /proc."""
    return next(task for task in Path(f"/proc/{pid}/task").iterdir() if (task / "comm").read_text() == name + "\n")


def status_field(folder, name):
    return int(re.search(rf"^{name}:\s*(\d+)", Path(folder, "status").read_text(), re.MULTILINE)[1])


@contextmanager
def paused(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def captured_stderr():
    """All that `capfd` has caught. Its own `readouterr` empties the file, and can lose another thread's line."""
    return os.pread(2, os.fstat(2).st_size, 0).decode()
