"""The doctor on a machine with no RDMA device. A mount namespace stands in for other machines' /sys."""

import errno
import json
import subprocess

import pytest
from support import needs
from support.worker import BUILD, DSPARKD, PATIENCE_S, run

HUGE_PAGES = "kernel/mm/hugepages/hugepages-2048kB/free_hugepages"
SHARED_HUGE_PAGES = "kernel/mm/transparent_hugepage/shmem_enabled"
GOVERNOR = "devices/system/cpu/cpu0/cpufreq/scaling_governor"


@pytest.fixture
def doctor(tmp_path):
    def examine(*flags, sys_files=(), prefix=()):
        """Gives the exit status and the findings by subject."""
        for name, text in dict(sys_files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        namespace = [*needs.mount_namespace(), "sh", "-c", 'mount --bind "$0" /sys && exec "$@"']
        command = [*namespace, tmp_path, *prefix, DSPARKD, "doctor", "--json", *flags]
        result = subprocess.run(command, stdout=subprocess.PIPE, timeout=PATIENCE_S, check=False)
        findings = json.loads(result.stdout)
        assert all(bool(each["fix"]) == (each["verdict"] != "ok") for each in findings)
        return result.returncode, {each["subject"]: each for each in findings}

    return examine


def test_no_device_is_a_warning(doctor):
    status, findings = doctor()
    assert status == 0
    assert list(findings) == [
        "devices",
        "memory",
        "memlock",
        "io_uring",
        "huge pages",
        "NUMA",
        "CPU governor",
        "CPU quota",
    ]
    assert findings["devices"]["verdict"] == "warn"


@pytest.mark.parametrize("address", ["127.0.0.1", "127.0.0.1:18620", "::1", "[::1]", "[::1]:18620"])
def test_no_device_is_a_failure_if_an_address_is_to_serve_rdma(doctor, address):
    status, findings = doctor(address)
    assert (status, findings["devices"]["verdict"]) == (1, "fail")


@pytest.mark.release_only  # Sanitizers make mlock do nothing.
def test_memlock_gives_the_need_the_limit_and_the_settings(doctor):
    _, findings = doctor("--max-connections", "2", prefix=["prlimit", "--memlock=65536"])
    assert findings["memlock"]["verdict"] == "warn"
    for part in ("62.1 MiB must be locked", "the limit is 0.1 MiB", "LimitMEMLOCK=infinity", "--ulimit memlock=-1"):
        assert part in findings["memlock"]["fix"]


def test_io_uring_that_is_forbidden(doctor):
    _, findings = doctor(prefix=[BUILD / "without_io_uring", str(errno.EPERM)])
    assert findings["io_uring"]["verdict"] == "warn"
    assert "not permitted" in findings["io_uring"]["detail"]


@pytest.mark.parametrize(
    ("subject", "sys_files", "fix"),
    [
        ("huge pages", {HUGE_PAGES: "47", SHARED_HUGE_PAGES: "always never [deny]"}, "sysctl vm.nr_hugepages=48"),
        ("huge pages", {HUGE_PAGES: "48", SHARED_HUGE_PAGES: "always never [deny]"}, ""),
        ("huge pages", {HUGE_PAGES: "0", SHARED_HUGE_PAGES: "always advise [never]"}, ""),
        ("CPU governor", {GOVERNOR: "powersave"}, "cpupower frequency-set --governor performance"),
        ("CPU governor", {GOVERNOR: "performance"}, ""),
    ],
)
def test_the_kernels_settings(doctor, subject, sys_files, fix):
    assert doctor(sys_files=sys_files)[1][subject]["fix"] == fix


def test_the_text_has_what_the_json_has():
    text = run("doctor").stdout
    for finding in json.loads(run("doctor", "--json").stdout):
        assert "{verdict:5} {subject}: ".format(**finding) in text
        assert finding["fix"] in text
