import json
import os
import re
import stat
from datetime import datetime, timezone

import pytest
from support import wire
from support.worker import Worker, eventually, run


def test_it_has_stats_from_the_start_and_is_replaced_whole(tmp_path):
    path = tmp_path / "status.json"
    began = datetime.now(timezone.utc).replace(microsecond=0)
    with (
        Worker("--status-file", path, "--name", 'a "b" é', env={**os.environ, "TZ": "XYZ-9"}) as worker,
        path.open() as first_file,
        worker.session(session_id=987654321) as engine,
    ):
        engine.step([wire.Entry(0, 1, 0, 2, 2)])
        stats = engine.stats()
        later = eventually(lambda: (status := json.loads(path.read_text()))["steps"] == 1 and status)
        first = json.load(first_file)

    assert (first["steps"], stats["session"], later["session"]) == (0, engine.id, None)
    assert str(engine.id) not in json.dumps(later) + worker.log
    assert later.keys() == stats.keys() | {"listeners", "pid", "time"}
    assert later["worker"] == 'a "b" é'
    assert later["listeners"] == [f"127.0.0.1:{worker.port}"]
    assert later["pid"] == worker.process.pid
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ", later["time"])
    assert began < datetime.strptime(later["time"], "%Y-%m-%dT%H:%M:%S%z") <= datetime.now(timezone.utc)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o027, 0o640), (0o077, 0o600), (0, 0o644)])
def test_it_obeys_the_umask(tmp_path, umask, mode):
    with Worker("--status-file", tmp_path / "status", umask=umask):
        assert stat.S_IMODE((tmp_path / "status").stat().st_mode) == mode


@pytest.mark.parametrize(("name", "cause"), [("no/status", "No such file"), (".", "not a regular file")])
def test_a_path_that_cannot_work_stops_the_start(tmp_path, name, cause):
    result = run("serve", "--listen", "127.0.0.1:0", "--status-file", tmp_path / name)
    assert result.returncode == 1
    assert "--status-file" in result.stderr
    assert cause in result.stderr


def test_a_worker_that_fails_to_start_leaves_the_file_alone(tmp_path):
    path = tmp_path / "status.json"
    with Worker("--status-file", path) as worker:
        second = run("serve", "--listen", "127.0.0.1:0", "--status-file", path, "--metrics", f"127.0.0.1:{worker.port}")
        assert second.returncode == 1
        assert json.loads(path.read_text())["pid"] == worker.process.pid
