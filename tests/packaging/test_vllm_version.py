"""The manual and the image name the releases of vLLM that the plug-in does."""

import re
import runpy

from support.worker import ROOT


def test_every_mention_agrees_with_the_plug_in():
    entry = runpy.run_path(ROOT / "src/python/dsparkd_vllm_entry/__init__.py")
    paths = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "deploy/Dockerfile.vllm", *ROOT.glob("docs/*.md")]
    text = "\n".join(path.read_text() for path in paths)
    assert set(re.findall(r"(?:vllm==|vllm-openai:v)([\d.]+)", text)) == {entry["NEWEST_TESTED_VLLM"]}
    assert set(re.findall(r"vLLM ([\d.]+) or later", text)) == {entry["OLDEST_VLLM"].rpartition(".")[0]}
