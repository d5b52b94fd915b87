"""What a container or a chroot may forbid. Each skips the test that calls it, visibly."""

import socket
import subprocess

import pytest


def mount_namespace():
    """Gives the command prefix."""
    for prefix in (["unshare", "--map-root-user", "--mount"], ["unshare", "--mount"]):
        if subprocess.run([*prefix, "true"], capture_output=True, check=False).returncode == 0:
            return prefix
    pytest.skip("this machine allows no mount namespace")


def ipv6_loopback():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no ::1")
