"""These tests run in .venv-sglang, on the installed package. `scripts/test sglang` sets that up."""

import importlib.util
import os
import sys
import tempfile
from pathlib import Path

# The workers, drafters and targets are those of vLLM's suite.
FOLDERS = [str(Path(__file__).parent), str(Path(__file__).parents[1] / "vllm_plugin")]
sys.path[:0] = FOLDERS
MODELS = Path(importlib.util.find_spec("sglang").origin).parent / "srt" / "models"
USED_MODELS = {"llama", "qwen2", "gpt2", "gemma3_causal"}
# No test may start from a spec that another run has saved.
CACHE = tempfile.TemporaryDirectory()

os.environ.update(
    PYTHONPATH=os.pathsep.join(FOLDERS),
    SGLANG_CACHE_DIR=CACHE.name,
    # Without these, SGLang aims a socket at a public address to learn its own.
    SGLANG_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="1",
    # The CPU platform, with Triton's kernels interpreted.
    SGLANG_USE_CPU_ENGINE="1",
    CUDA_VISIBLE_DEVICES="",
    TRITON_INTERPRET="1",
    TORCHDYNAMO_DISABLE="1",
    OMP_NUM_THREADS="1",
    # It would import every model's file.
    SGLANG_DISABLED_MODEL_ARCHS=",".join({path.stem for path in MODELS.glob("*.py")} - USED_MODELS),
)
