"""These tests run in .venv-vllm, on the installed package. `scripts/test vllm` sets that up."""

import os
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE))
os.environ["PYTHONPATH"] = str(HERE)
# The tests read the figures themselves, so no log line may reset them.
os.environ["VLLM_LOG_STATS_INTERVAL"] = "86400"
# No test may start from a spec that another run has saved. What vLLM knows of models is slow to find, and kept.
CACHE, MODELS = tempfile.TemporaryDirectory(), Path.home() / ".cache" / "vllm" / "modelinfos"
MODELS.mkdir(parents=True, exist_ok=True)
Path(CACHE.name, MODELS.name).symlink_to(MODELS)
os.environ["VLLM_CACHE_ROOT"] = CACHE.name

import on_cpu  # noqa: E402, F401
