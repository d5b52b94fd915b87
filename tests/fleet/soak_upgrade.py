"""A rolling upgrade of three workers under six engines, which know only a name and a key.

Each worker has a network namespace. `scripts/soak fleet` gives this test its own network and mounts.
"""

import os
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

from support.fleet import Engine
from support.worker import SMALL, Worker, eventually

HOSTS = ["10.77.0.1", "10.77.0.2", "10.77.0.3"]
PORT, PACE_S, ROUNDS_BETWEEN = 18620, 0.02, 100


def shell(script):
    subprocess.run(["sh", "-ec", script], check=True)


def build_network(hosts_file):
    assert os.environ.get("DSPARK_OWN_NAMESPACES"), "run this with `scripts/soak fleet`"
    hosts_file.write_text("".join(f"{host} pool.test\n" for host in HOSTS))
    shell(f"mount --bind {hosts_file} /etc/hosts; mount -t tmpfs tmpfs /run")
    shell("ip link add name switch type bridge; ip address add 10.77.0.100/24 dev switch; ip link set switch up")
    for number, host in enumerate(HOSTS):
        shell(f"""ip netns add {host}; ip link add name port{number} type veth peer name eth0 netns {host}
                  ip link set port{number} master switch up
                  ip -n {host} address add {host}/24 dev eth0; ip -n {host} link set eth0 up""")


def test_over_95_percent_of_rounds_are_drafted(tmp_path):
    build_network(tmp_path / "hosts")
    key, stop = tmp_path / "key", threading.Event()
    key.write_text("7" * 64)
    with ExitStack() as stack:

        def start(host, identity):
            shape = replace(SMALL, window=256, max_slots=6, max_rows=256, identity=identity * 32)
            where = {"host": host, "port": PORT, "prefix": ["ip", "netns", "exec", host]}
            return stack.enter_context(
                Worker("--max-engines=3", f"--key-file={key}", "--spin-ms=0", geometry=shape, **where)
            )

        def let_rounds_pass():
            enough = engines[0].outcomes.total() + ROUNDS_BETWEEN
            eventually(lambda: engines[0].outcomes.total() >= enough)

        workers = [start(host, "aa") for host in HOSTS]
        options = {"key_file": key, "deadline_ms": 50}
        engines = [stack.enter_context(Engine(f"pool.test:{PORT}", str(number), **options)) for number in range(6)]
        with ThreadPoolExecutor(len(engines)) as threads:
            runs = [threads.submit(engine.run, PACE_S, stop) for engine in engines]
            try:
                for index, host in enumerate(HOSTS):
                    let_rounds_pass()
                    workers[index].process.terminate()
                    assert workers[index].wait() == 0
                    let_rounds_pass()
                    workers[index] = start(host, "bb")
                let_rounds_pass()
            finally:
                stop.set()
        for run in runs:
            run.result()
        outcomes = sum((engine.outcomes for engine in engines), Counter())
        print(f"the upgrade: {dict(outcomes)}")
        assert outcomes["drafted"] > 0.95 * outcomes.total()

        # The machine vanishes, which no connection is told of.
        (lost,) = [number for number, worker in enumerate(workers) if engines[0].is_on(worker)]
        shell(f"ip link set port{lost} down")
        began = time.monotonic()
        eventually(engines[0].round)
        print(f"drafting resumed {time.monotonic() - began:.2f} s after a worker's link went down")
