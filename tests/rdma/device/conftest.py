import pytest
from support.rdma import DEVICE, GID_INDEX, start_worker


@pytest.fixture(scope="session")
def worker():
    with start_worker("--rdma", "require", "--rdma-device", DEVICE, "--gid-index", GID_INDEX) as shared:
        yield shared
