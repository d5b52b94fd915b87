"""Times the PyTorch drafter at the shape of DeepSeek's for Qwen3-4B, with random weights.

python bench/gpu/run.py [DEVICE]    # with the wheel and its torch extra installed
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from dsparkd.torch_drafter.checkpoint import save
from dsparkd.torch_drafter.config import Config
from dsparkd.torch_drafter.model import Model

DSPARKD = [sys.executable, "-m", "dsparkd"]
CONFIG = Config(
    hidden_size=2560,
    intermediate_size=9728,
    num_hidden_layers=5,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=128,
    vocab_size=151936,
    rms_norm_eps=1e-6,
    rope_theta=1e6,
    target_layer_ids=(1, 9, 17, 25, 33),
    block_size=7,
    mask_token_id=0,
    markov_rank=256,
    enable_confidence_head=True,
    confidence_head_with_markov=True,
)


def time_rounds(config: Config, device: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        with torch.device(device):
            save(Model(config), Path(folder))
        torch.cuda.empty_cache()
        flags = ["--listen=127.0.0.1:0", f"--drafter=torch:{folder}", f"--device={device}", "--window=128"]
        with subprocess.Popen([*DSPARKD, "serve", *flags], stdout=subprocess.PIPE) as worker:
            try:
                assert worker.stdout is not None
                endpoint = f"127.0.0.1:{json.loads(worker.stdout.readline())['port']}"
                subprocess.run([*DSPARKD, "bench", endpoint, "--shapes=1x4,4x4", "--rounds=100"], check=True)
            finally:
                worker.terminate()


if __name__ == "__main__":
    time_rounds(CONFIG, sys.argv[1] if len(sys.argv) > 1 else "cuda")
