"""What the CUDA runner does when CUDA says no. CUDA is a stand-in here; `scripts/test gpu` asks the real one."""

from types import SimpleNamespace

import numpy as np
import torch

from dsparkd.torch_drafter.runner import CudaRunner


def test_buffers_that_cannot_be_registered_cost_a_warning(monkeypatch, caplog):
    for name in ("Stream", "graph_pool_handle", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: None)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: SimpleNamespace(cudaHostRegister=lambda *_: 2))
    CudaRunner(torch.device("cpu")).register(np.zeros(3 << 20, np.uint8))
    assert "could not register the 3 MiB of receive buffers (cudaError 2)" in caplog.text
