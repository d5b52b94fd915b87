"""The examples and the demo, at a size that only shows that they work."""

import os
import re
import subprocess
import sys

from support.worker import BUILD, ROOT

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"


def example(name, *arguments):
    command = [sys.executable, ROOT / "examples" / name, *map(str, arguments)]
    env = {**os.environ, "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, capture_output=True, text=True, env=env, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_drafter_trained_on_one_answer_drafts_that_answer(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    from prompts import HELD_OUT, training_prompts

    assert not set(HELD_OUT) & set(training_prompts())
    example("train_drafter.py", tmp_path, "--prompts=1", "--answer-tokens=12", "--steps=20")
    assert len({file.stat().st_mode for file in tmp_path.iterdir()}) == 1
    flags = ["--target", TARGET, "--drafter", tmp_path, "--max-new-tokens=12", "--drafts=4"]
    output = example("speculate.py", training_prompts()[0], *flags)
    assert re.search(r"\[.+\]", output.split("Accepted drafts")[0])
    drafted, alone = map(float, re.findall(r"11 tokens, accepted length ([\d.]+), [\d.]+ tokens/s", output))
    assert drafted > 1.3
    assert alone == 1


def test_the_demo_drafts_its_own_prompt():
    """Run as the script would run it, since the script itself would rebuild beside the other tests."""
    script = (ROOT / "scripts" / "demo").read_text()
    command = script[script.index("(($#))") :].replace("build/python", str(BUILD / "python"))
    env = {**os.environ, "OMP_NUM_THREADS": "1"}
    output = subprocess.check_output(["bash", "-c", command], cwd=ROOT, env=env, text=True)
    drafted, alone = map(float, re.findall(r"accepted length ([\d.]+), [\d.]+ tokens/s", output))
    assert drafted > 1.5
    assert alone == 1
