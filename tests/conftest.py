import os
import sys

import pytest

pytest.register_assert_rewrite("support")

from support.worker import BUILD  # noqa: E402

# The build folder holds the Python package, for the tests and for the drafters that they spawn.
sys.path.insert(0, str(BUILD / "python"))
os.environ["PYTHONPATH"] = os.pathsep.join([str(BUILD / "python"), os.path.dirname(__file__)])
os.environ["DSPARKD_PYTHON"] = sys.executable


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that none is left to run alone at the end."""
    first = ("tests/rdma/", "tests/torch_drafter/", "tests/native/")
    items.sort(key=lambda item: next((i for i, start in enumerate(first) if item.nodeid.startswith(start)), len(first)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A laptop may lack what a test needs. CI may not."""
    report = yield
    if report.skipped and os.environ.get("DSPARK_FORBID_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"skips are forbidden here: {report.longrepr}"
    return report
