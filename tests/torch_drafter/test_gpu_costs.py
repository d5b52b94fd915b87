"""What the GPU's path asks of a GPU at the 4B drafter's shape, by the counts of bench/gpu; and that it compiles."""

import sys
from functools import cache, partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import triton
from support.worker import ROOT
from triton.backends.compiler import GPUTarget

sys.path.append(str(ROOT / "bench" / "gpu"))

import counting
import workload

from dsparkd.torch_drafter.attention import PAGE_POSITIONS, AttentionRule, Contexts, KeysValues
from dsparkd.torch_drafter.gpu import TritonKernels
from dsparkd.torch_drafter.matrices import Coding, Matrices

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


def calls_of_deepseeks_layers():
    """Experts in each coding, and attention over the wide shared keys of V3 and V4, at their real sizes."""
    empty, calls = partial(torch.empty, device=counting.META, dtype=torch.bfloat16), []
    bytes_, numbers = partial(empty, dtype=torch.uint8), partial(empty, dtype=torch.int64)
    with patch.object(
        triton.JITFunction, "run", lambda kernel, *args, **options: calls.append((kernel, args, options))
    ):
        for matrices in (
            Matrices(empty(256, 2048, 7168)),
            Matrices(bytes_(256, 2048, 7168), Coding.fp8(empty(256, 16, 56).float(), (128, 128))),
            Matrices(bytes_(256, 2048, 3584), Coding.fp4(bytes_(256, 2048, 224))),
        ):
            TritonKernels().project_by_choice(matrices, empty(32, 7168), numbers(32))
        for rows, heads, width in ((1, 128, 576), (5, 64, 512)):
            own, cached = (KeysValues.shared(empty(4, count, 1, width)) for count in (rows, PAGE_POSITIONS))
            contexts = Contexts(numbers(4), numbers(4), numbers(4, 33))
            TritonKernels().attend(empty(4, rows, heads, width), own, cached, contexts, AttentionRule(0.1))
    return calls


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
    names = {"_activate", "_attend", "_norm_and_rotate", "_score"}
    if capability == min(SHARED_MEMORY_KIB, key=SHARED_MEMORY_KIB.get):
        calls += counting.count_step(model(torch.float32), [1]).triton_calls + calls_of_deepseeks_layers()
        names.add("_project")
    compiled = {kernel.run(*args, **options | {"warmup": True}) for kernel, args, options in calls}
    assert {kernel.name for kernel in compiled} == names
    for kernel in compiled:
        assert f".target sm_{capability}" in kernel.asm["ptx"] and kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_MEMORY_KIB[capability] << 10, kernel.name
