"""Mends what keeps SGLang's CUDA wheel from verifying drafts on a CPU. It knows nothing of dsparkd.

A test can watch and hold the target's verifying passes, through files in $CPU_SHIM_FOLDER.
"""

import os
import time
from contextlib import suppress
from copy import copy
from pathlib import Path

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_parallel, get_spec


def build_for_one_width(build, backend, *arguments, **named):
    """As the backends for a GPU do."""
    build(backend, *arguments, **named)
    backend.verified_tokens = get_spec().speculative_num_draft_tokens


def verify_as_a_prefill(forward_extend, backend, q, k, v, layer, batch, *rest, **named):
    """The only attention backend that runs here has no mode for verifying."""
    if batch.forward_mode.is_target_verify():
        cached, batch = batch.seq_lens, copy(batch)
        assert len(q) == len(cached) * backend.verified_tokens, "this backend was built for another width"
        added = torch.full_like(cached, backend.verified_tokens)
        batch.extend_prefix_lens, batch.extend_seq_lens, batch.seq_lens = cached, added, cached + added
        if layer.layer_id == 0 and get_parallel().tp_rank == 0 and (folder := os.environ.get("CPU_SHIM_FOLDER")):
            show_pass(Path(folder), backend.verified_tokens, int(cached.max()))
    return forward_extend(backend, q, k, v, layer, batch, *rest, **named)


def show_pass(folder, width, longest_text):
    with (folder / "passes").open("a") as passes:
        print(width, file=passes)
    with suppress(FileNotFoundError):
        while longest_text >= int(os.readlink(folder / "hold")):
            (folder / "held").touch()
            time.sleep(0.01)


def without_nccl(make_group, *arguments, **named):
    named.update(use_pynccl=False, use_custom_allreduce=False)
    return make_group(*arguments, **named)


def register():
    backend = "layers.attention.torch_native_backend.TorchNativeAttnBackend"
    for target, wrapper in (
        (f"{backend}.__init__", build_for_one_width),
        (f"{backend}.forward_extend", verify_as_a_prefill),
        ("distributed.parallel_state.init_model_parallel_group", without_nccl),
    ):
        HookRegistry.register(f"sglang.srt.{target}", wrapper, HookType.AROUND)
