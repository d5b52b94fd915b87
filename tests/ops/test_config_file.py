import json

import pytest
from support import wire
from support.worker import DATA, Worker, run

PLAIN = "name = rack four\ntaps = 1,2\nnum-spec = 4\nno-rdma = true\n"
AS_PEOPLE_SAVE_IT = {
    "plain": PLAIN,
    "notepad": "\ufeff" + PLAIN.replace("\n", "\r\n").rstrip(),
    "carriage-returns": PLAIN.replace("\n", "\r"),
    "mixed-line-ends": PLAIN.replace("\n", "\r", 1).replace("\n", "\r\n", 1),
    "comments": "# a = b\n\n; c\n" + PLAIN.replace("\n", " # why\n"),
    "spaces": "\tname=rack four  \n  taps =\t1, 2\nnum-spec =  4\n",
    "toml": 'name = "rack four" # "x"\ntaps = [1, 2,]\nnum_spec = 4\nno_rdma = false\n',
    "shell": "NAME='rack four'\nTAPS=\"1,2\"\nNUM_SPEC=4\nNO_RDMA=Yes\n",
    "flags": "--name=rack four\n--taps=1,2\n--num-spec=4\n",
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "dsparkd.conf"


def settings(path, *flags):
    with Worker("--config", path, "--hidden", 8, *flags, geometry=None) as worker:
        with wire.Session(worker.connect(), wire.Geometry()) as engine:
            name = engine.hello()[120:].rstrip(b"\0").decode()
        geometry = worker.ready["spec"]["geometry"]
        return name, geometry["taps"], geometry["num_spec"]


@pytest.mark.parametrize("form", AS_PEOPLE_SAVE_IT)
def test_every_form_gives_the_same_settings(path, form):
    path.write_bytes(AS_PEOPLE_SAVE_IT[form].encode())
    assert settings(path) == ("rack four", [1, 2], 4)


@pytest.mark.parametrize(
    ("written", "meant"), [("a#1;2", "a#1;2"), ('"a # b"', "a # b"), ("a=b", "a=b"), ("Zoë's", "Zoë's"), ('""', "")]
)
def test_a_value_keeps_its_marks(path, written, meant):
    path.write_bytes(f"name = {written}".encode())
    assert settings(path)[0] == meant


def test_the_command_line_wins(path):
    path.write_text(PLAIN + "listen = nowhere\n")
    assert settings(path, "--num-spec", 3) == ("rack four", [1, 2], 3)


def test_a_repeatable_key_takes_lines_and_lists(path):
    path.write_text('allow = 127.0.0.8\nallow = ["127.0.0.9", 127.0.0.1]\nallow = ::1\n')
    assert settings(path)[0] == "dsparkd"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\nwindwo = 8", ":2: unknown key 'windwo'"),
        (b"# a\r\n\r\nwindow = eight", ":3: window is 'eight': give a number"),
        (b"spin-ms = 2,5", ":1: spin-ms is '2,5'"),
        (b"window: 8", ":1: 'window: 8' has no ="),
        (b"[serve]", ":1: '[serve]' has no ="),
        (b"status-file = # later", ":1: status-file has no value"),
        (b"window = 8\nWINDOW = 9", ":2: WINDOW is set twice"),
        (b'name = "a', ":1: a quote is not closed"),
        (b'name = "a" b', ":1: text follows the value"),
        ("window\u00a0= 8".encode(), r":1: unknown key 'window\xc2\xa0'"),
        (b"taps = [1,\n2]", ":1: a list is not closed"),
        (PLAIN.encode("utf-16"), " is not UTF-8"),
        (b"\xef\xbb\xbf\r\n", " is empty"),
        pytest.param(b"#" * (2 << 20), " is over 1 MiB", id="huge"),
    ],
)
def test_a_mistake_is_named_with_its_line(path, content, message):
    path.write_bytes(content)
    result = run("serve", "--listen", "127.0.0.1:0", "--config", path)
    assert result.returncode == 1
    assert f"{path}{message}" in json.loads(result.stdout)["error"]["message"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [("listen = 127.0.0.1:0", "give 1 to 256"), ("allow = ::1", "16384 or fewer"), ("metrics-allow = ::1", "16384")],
)
def test_a_list_without_end_is_refused(path, line, cause):
    path.write_text(f"{line}\n" * 40_000)
    assert cause in run("serve", "--check", "--config", path).stderr


@pytest.mark.parametrize(("name", "cause"), [("missing", "No such file"), (".", "Is a directory")])
def test_a_file_that_cannot_be_read(tmp_path, name, cause):
    result = run("serve", "--listen", "127.0.0.1:0", "--config", tmp_path / name)
    assert result.returncode == 1
    assert cause in result.stderr


def test_the_other_commands_take_the_workers_file(path, tmp_path):
    (tmp_path / "key").write_text("7" * 64)
    settings = (
        f"drafter = dspark:{DATA}/checkpoints/vanilla\nkey-file = {tmp_path}/key\nmax-slots = 4\nmax-engines = 2\n"
    )
    path.write_text(settings)
    with Worker("--config", path, geometry=None) as worker:
        path.write_text(settings + f"listen = 127.0.0.1:{worker.port}\n")
        for command in ("probe --hello", "bench --rounds=2 --shapes=1x1", "hammer --rounds=1", "inspect", "doctor"):
            done = run(*command.split(), "--config", path)
            assert done.returncode == 0, done.stderr
    assert "a worker locks 89." in done.stdout

    path.write_text(settings + "rdma = require\n")
    assert run("doctor", "--config", path).returncode == 1
    path.write_text("spin-ms = soon\n")
    assert "dsparkd.conf:1: spin-ms is 'soon'" in run("probe", "--config", path).stderr
    assert run("probe").returncode == 2
