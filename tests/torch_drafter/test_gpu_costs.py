"""What the GPU's path asks of a GPU at the 4B drafter's shape, by the counts of bench/gpu; and that it compiles."""

import sys
from functools import cache
from types import SimpleNamespace

import pytest
import torch
import triton
from support.worker import ROOT
from triton.backends.compiler import GPUTarget

sys.path.append(str(ROOT / "bench" / "gpu"))

import counting
import workload

# The most that one program may have.
SHARED_MEMORY_KIB = {80: 163, 89: 99, 90: 227}


@cache
def model(dtype=torch.bfloat16):
    return workload.random_model(counting.META, dtype)


@cache
def counts(batch, sampled):
    return counting.count_step(model(), [workload.WINDOW] * batch, sampled)


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("batch", workload.BATCHES)
def test_a_step_moves_little_but_weights_and_cache_and_waits_once(batch, sampled):
    step = counts(batch, sampled)
    least = workload.needed_weight_bytes(model()) + step.live_cache_bytes
    assert least <= step.device_bytes <= 1.3 * (workload.weight_bytes(model()) + step.live_cache_bytes)
    assert step.launches <= counts(1, sampled).launches
    # The plan, and then the rows from where they arrived.
    assert step.uploads[1:] == [batch * workload.NEW_ROWS * 25600]
    assert (len(step.downloads), step.waits) == (1, 1) and step.downloads[0] < 4000 * batch


@pytest.mark.parametrize("capability", SHARED_MEMORY_KIB)
def test_the_kernels_compile_and_fit(capability, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    gpu = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", gpu)
    calls = counts(1, False).triton_calls + counts(256, True).triton_calls
    if capability == min(SHARED_MEMORY_KIB, key=SHARED_MEMORY_KIB.get):
        calls += counting.count_step(model(torch.float32), [1]).triton_calls
    compiled = {kernel.run(*args, **options | {"warmup": True}) for kernel, args, options in calls}
    assert {kernel.name for kernel in compiled} == {"_activate", "_attend", "_norm_and_rotate", "_score"}
    for kernel in compiled:
        assert f".target sm_{capability}" in kernel.asm["ptx"] and kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_MEMORY_KIB[capability] << 10, kernel.name
