"""What each of SGLang's processes imports. That takes most of a start, so the tests fork from a process that has it."""

import importlib
import multiprocessing
import os
import runpy
import sys

os.environ["HF_HUB_OFFLINE"] = "1"
for module in ("entrypoints.http_server", "managers.scheduler", "managers.tp_worker", "models.llama"):
    importlib.import_module(f"sglang.srt.{module}")


def launch_server():
    """`python -m sglang.launch_server`, but for how it starts its own processes."""
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_, **__: None
    sys.modules.pop("sglang.launch_server", None)
    runpy.run_module("sglang.launch_server", run_name="__main__")
