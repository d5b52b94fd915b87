"""What a container or a chroot may forbid. Each skips the test that calls it, visibly."""

import os
import socket
import subprocess
from contextlib import contextmanager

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


@contextmanager
def acting_as(user):
    own = os.geteuid()
    try:
        os.seteuid(user)
    except OSError:
        pytest.skip("only root can act as another user")
    try:
        yield
    finally:
        os.seteuid(own)
