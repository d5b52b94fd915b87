"""Text from files, children and peers stays text on a terminal."""

import json
import os
import subprocess
import unicodedata

import pytest
from support import checkpoint_edits as edits
from support import model_cases as cases
from support.worker import DSPARKD, PATIENCE_S

# It clears the screen in two ways, sets the title, goes back over the line, and turns the rest round.
STEERING = "<\x1b[2J\x9b2J\x1b]0;title\x07\r\x08\u202e>"


def printed(*arguments):
    """All of it, after a check that it is UTF-8 with no control character but line feeds."""
    done = subprocess.run([DSPARKD, *arguments], capture_output=True, timeout=PATIENCE_S, check=False)
    text = (done.stdout + done.stderr).decode()
    assert {each for each in text if unicodedata.category(each) in ("Cc", "Cf")} == {"\n"}
    return text


def as_a_pickle(folder):
    (folder / edits.WEIGHTS).rename(folder / f"{STEERING}\nforged.bin")


def as_a_cut_off_shard(folder):
    (folder / edits.WEIGHTS).unlink()
    (folder / f"{STEERING}\nforged").write_bytes(b"")
    (folder / edits.INDEX).write_text(json.dumps({"weight_map": {"a": f"{STEERING}\nforged"}}))


@pytest.mark.parametrize("command", ["inspect {}", "inspect --json {}", "serve --check --drafter=dspark:{}"])
@pytest.mark.parametrize("rename", [as_a_pickle, as_a_cut_off_shard])
def test_a_checkpoints_file_names(tmp_path, command, rename):
    rename(cases.Fixture("vanilla").copy_to(tmp_path))
    text = printed(*command.format(tmp_path).split())
    assert r"<\x1b[2J" in text and r"\x0aforged" in text


@pytest.mark.parametrize("line", ["status-file = /{}/a", "key-file = /{}", "drafter = exec:{}", "drafter = dspark:{}"])
def test_a_config_files_values_while_letters_stay(tmp_path, line):
    value = "Zoë".encode() + STEERING.replace("\r", "").encode() + b"\xff"
    (tmp_path / "conf").write_bytes(line.encode().replace(b"{}", value))
    assert r"Zoë<\x1b[2J\xc2\x9b" in printed("serve", "--check", "--config", tmp_path / "conf")


def test_a_childs_output_and_its_error(tmp_path):
    error = json.dumps({"event": "error", "generation": 1, "kind": "config", "message": f"said{STEERING}\nforged"})
    (tmp_path / "output").write_bytes(f"printed{STEERING}\n".encode())
    (tmp_path / "error").write_text(error + "\n")
    child = tmp_path / "child"
    child.write_text(f"#!/bin/sh\nread -r load <&3; cat {tmp_path}/output; cat {tmp_path}/error >&3; cat <&3\n")
    os.chmod(child, 0o755)
    text = printed("serve", "--listen=127.0.0.1:0", f"--drafter=exec:{child}")
    assert r"printed<\x1b[2J" in text and r"said<\x1b[2J" in text and "\nforged" not in text
